import contextlib
import math
import os
import signal
import tempfile
from collections import defaultdict
from itertools import combinations

import pytest
import torch

from tests.ranks import RankPool

os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
# Ranks share few cores. gloo's thread spins if it takes the core from the thread that woke it.
with contextlib.suppress(OSError):  # A sandbox may refuse, which costs only time.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
# A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Tokens that another version of the code left in the user's cache would hide its faults.
TOKEN_CACHE = tempfile.TemporaryDirectory()
os.environ.update(HF_ASSETS_CACHE=TOKEN_CACHE.name, HF_UPDATE_DOWNLOAD_COUNTS="0")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

with contextlib.suppress(ImportError):  # Some groups of `make gpu-check` do without it.
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, max_examples=25, database=None
    )
    settings.load_profile("seeded")


def thin_out(cases, strength, at_most):
    """Marks as slow all but a few cases, in which any `strength` argument values still meet."""
    meetings = {
        case: set(combinations([(k, repr(v)) for k, v in case.callspec.params.items()], strength))
        for case in cases
    }
    missing = set().union(*meetings.values())
    while missing and len(cases) - len(meetings) < at_most:
        missing -= meetings.pop(max(meetings, key=lambda case: len(meetings[case] & missing)))
    for case in meetings:
        case.add_marker(pytest.mark.slow)


def sampling_of(item):
    """Returns the arguments for `thin_out`, or None. Every sweep on ranks is sampled."""
    if not hasattr(item, "callspec") or any(map(item.get_closest_marker, ("slow", "gpu"))):
        return None
    if marker := item.get_closest_marker("sampled"):
        return marker.args[0], marker.kwargs.get("at_most", math.inf)
    return (1, math.inf) if "ranks" in item.fixturenames else None


def mark_by_device(item):
    """Marks Triton's cases for `make gpu-check`, and skips what this machine cannot run."""
    has_gpu = torch.cuda.is_available()
    if item.get_closest_marker("interpreted"):
        if has_gpu:
            item.add_marker(pytest.mark.skip(reason="the interpreter is off where there is a GPU"))
    elif hasattr(item, "callspec") and item.callspec.params.get("backend") == "triton":
        item.add_marker(pytest.mark.triton)
    if item.get_closest_marker("gpu") and not has_gpu:
        item.add_marker(pytest.mark.skip(reason="needs a CUDA or ROCm device"))


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    sweeps = defaultdict(list)
    for item in items:
        mark_by_device(item)
        if sampling := sampling_of(item):
            sweeps[item.function, sampling].append(item)
    for (_, sampling), cases in sweeps.items():
        thin_out(cases, *sampling)


@pytest.fixture(scope="session")
def rank_pools():
    yield (pools := {})
    for pool in pools.values():
        pool.close()


@pytest.fixture(autouse=True)
def retire_worn_pools(rank_pools):
    yield
    for pool in rank_pools.values():
        if pool.is_usable and pool.is_worn():
            pool.close()


@pytest.fixture(scope="session")
def ranks(rank_pools, tmp_path_factory):
    """`ranks(world, function, *args)` calls the function on that many real processes."""

    def run(world, function, *args, backend="gloo"):
        key = world, backend
        if key not in rank_pools or not rank_pools[key].is_usable:
            rank_pools[key] = RankPool(world, backend, tmp_path_factory.mktemp("ranks"))
        return rank_pools[key].run(function, *args)

    return run
