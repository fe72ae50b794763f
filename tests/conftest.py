import os

import pytest
import torch
from hypothesis import settings
from ranks import RankPool

os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA or ROCm device"))


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """`ranks(world, function, *args)` calls the function on that many real processes."""
    pools = {}

    def run(world, function, *args, backend="gloo"):
        key = world, backend
        if key not in pools or not pools[key].is_usable:
            pools[key] = RankPool(world, backend, tmp_path_factory.mktemp("ranks"))
        return pools[key].run(function, *args)

    yield run
    for pool in pools.values():
        pool.close()
