"""Holding back any one of a GPU's streams changes no bit of the result.

On CPUs the same functions run on the simulated device.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.offload import queues
from sharded_optim.sharding import communicator
from tests.simulated import Queue
from tests.simulated_nccl import simulated_nccl
from tests.training import batch, device, flat, ours, plain_loss, rank, sharding, under_rule

PATHS = ["simulated", pytest.param("nccl", marks=pytest.mark.gpu)]
STREAMS = "compute", "traffic", "upload", "download"
CYCLES = 20_000_000  # About 10 ms, in which the host queues far more than the next piece of work.
# The rule, the stage, whether gathers overlap, and where an offloaded update runs.
SETUPS = {
    "stage-0": ("adamw", 0, False, None),
    "stage-1": ("lamb", 1, True, None),
    "stage-2": ("adamw", 2, False, None),
    "overlapped": ("adamw", 2, True, None),
    "muon": ("muon", 2, True, None),
    "streamed": ("adamw", 2, True, "device"),
    "from-files": ("adamw", 1, False, "files"),
    "on-the-host": ("adamw", 2, True, "cpu"),
}
CASES = [
    (name, stream)
    for name, (*_, place) in SETUPS.items()
    for stream in (STREAMS if place else STREAMS[:2])
]


def keep_the_stream_busy():
    """Queues a kernel that spins on the current stream, and returns at once."""
    if device().type == "cuda":
        torch.cuda._sleep(CYCLES)


@dataclass(eq=False)
class Delays:
    """The stream that is held back, and one that is made to wait for no other."""

    late: str | None = None
    heedless: str | None = None
    count: int = 0

    def hold_compute(self):
        if self.late == "compute":
            self.count += 1
            keep_the_stream_busy()

    def late_gradient(self, grad):
        self.hold_compute()
        return grad.clone()


@dataclass(frozen=True)
class DelayedStream:
    stream: object
    name: str
    delays: Delays

    def __getattr__(self, name):
        return getattr(self.stream, name)

    def run(self, work):
        self._hold()
        self.stream.run(work)

    def copy(self, pairs):
        self._hold()
        self.stream.copy(pairs)

    def wait(self, event):
        if self.name != self.delays.heedless:
            self.stream.wait(event)

    def _hold(self):
        if self.name == self.delays.late:
            self.delays.count += 1
            self.stream.run(keep_the_stream_busy)


@dataclass(frozen=True)
class DelayedLink:
    link: object
    delays: Delays

    def __getattr__(self, name):
        value = getattr(self.link, name)
        if name in ("upload", "download") and device().type == "cpu":
            value.eagerness = int(name != self.delays.late)  # The simulation's way of being late.
        return DelayedStream(value, name, self.delays) if name in STREAMS else value


@contextmanager
def delayed(delays):
    """Optimizers that are built in this block get delayed streams."""

    def wrapping(module, name):
        open_link = getattr(module, name)
        return mock.patch.object(module, name, lambda *args: DelayedLink(open_link(*args), delays))

    with wrapping(communicator, "nccl_link"), wrapping(queues, "link_to"):
        yield


def train(setup, folder, delays):
    """Returns the losses, the norms and the weights. It waits for the device only at the end."""
    rule, stage, overlaps, place = SETUPS[setup]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(13, 256), *(nn.Linear(256, 256) for _ in range(6))).to(device())
    for param in model.parameters():
        param.register_hook(delays.late_gradient)
    options = {"sharding": sharding(stage, bucket_mb=0.3, overlap_gather=overlaps)}
    if place:  # There are more windows than buffers, so each buffer is filled again.
        compute, directory = ("device", folder) if place == "files" else (place, None)
        options["offload"] = so.Offload(compute, directory=directory, staging_mb=0.5)
    steps, seen = [[batch(2 * step + n, rank()) for n in range(2)] for step in range(4)], []
    with delayed(delays):
        opt = under_rule(rule, lambda: ours(model, lr=0.001, max_grad_norm=0.1, **options))
        for batches in steps:
            for x in batches:
                delays.hold_compute()
                loss = plain_loss(model, x, rank())
                loss.backward()
                seen.append(loss.detach())
            delays.hold_compute()
            opt.step()
            seen.append(opt.grad_norm.to(device(), copy=True))
            opt.zero_grad()
    results = flat([*seen, *model.parameters()]).cpu()
    if device().type == "cuda":
        torch.cuda.synchronize()  # After a missing wait, late work may still use these buffers.
    return results


def equals_an_undelayed_run(setup, folder, late, heedless):
    """The undelayed run comes first and loads the kernels, which may synchronise the device."""
    expected, delays = train(setup, folder, Delays()), Delays(late, heedless)
    found = train(setup, folder, delays)
    assert expected.isfinite().all()
    assert delays.count >= 4, f"the {late} stream was not held back in every step"
    return torch.equal(found, expected)


def on_simulated_streams(*args):
    with (
        simulated_nccl(offloads=True) as link,
        mock.patch.object(queues, "worker", lambda: Queue(link)),  # It knows no threads.
    ):
        return equals_an_undelayed_run(*args)


def compare(path, ranks, *args):
    if path == "simulated":
        return all(ranks(2, on_simulated_streams, *args))
    return all(ranks(2, equals_an_undelayed_run, *args, backend=path))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("setup", "late"), CASES)
def test_a_late_stream_changes_no_bit(ranks, setup, late, path, tmp_path):
    assert compare(path, ranks, setup, tmp_path, late, None)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("setup", "late", "heedless"),
    [
        ("stage-2", "compute", "traffic"),
        ("stage-2", "traffic", "compute"),
        ("streamed", "upload", "compute"),
        ("streamed", "download", "upload"),
    ],
)
def test_the_delays_expose_a_missing_wait(ranks, setup, late, heedless, path, tmp_path):
    """Streams that share a hardware queue wait for each other anyway. Each try gets other ones."""
    assert not all(compare(path, ranks, setup, tmp_path, late, heedless) for _ in range(3))
