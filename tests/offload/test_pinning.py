from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sharded_optim.streams.cuda import CudaLink


def test_a_failure_to_pin_leaves_no_error_for_the_next_kernel():
    """As in CUDA, the next launch reports the last error and so clears it."""
    last_errors, fill = [], torch.Tensor.fill_

    def register(*_):
        last_errors.append("out of memory")
        return 2

    def launch(tensor, value):
        if last_errors:
            raise RuntimeError(last_errors.pop())
        return fill(tensor, value)

    runtime = SimpleNamespace(cudaHostRegister=register)
    stand_ins = {"Stream": mock.Mock(), "device": nullcontext, "cudart": lambda: runtime}
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.object(torch.Tensor, "fill_", launch),
        pytest.raises(MemoryError, match="cannot pin 4,096 more bytes"),
    ):
        CudaLink(torch.device("cpu")).pin(4096)
    assert not last_errors


@pytest.mark.gpu
def test_kernels_run_after_cuda_has_refused_to_pin():
    link, runtime = CudaLink(torch.device("cuda")), torch.cuda.cudart()
    register = runtime.cudaHostRegister
    refusing = SimpleNamespace(cudaHostRegister=lambda _, nbytes, flags: register(0, nbytes, flags))
    with mock.patch.object(torch.cuda, "cudart", lambda: refusing), pytest.raises(MemoryError):
        link.pin(4096)
    assert torch.ones(3, device="cuda").sum().item() == 3
