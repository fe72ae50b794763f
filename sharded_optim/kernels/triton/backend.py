"""Launches the Triton kernels."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from sharded_optim.formats.storage import Storage
from sharded_optim.kernels.triton.adam import adam_kernel, sum_of_squares_kernel
from sharded_optim.kernels.work import DTYPE_NUMBERS, Batch, Operands, StepInputs, Variant
from sharded_optim.layout.buckets import BLOCK

BLOCKS = 8
# Eight elements a thread. Without fusion into FMA the bits are those of the other backends.
LAUNCH_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False}


class TritonBackend:
    name = "triton"
    chunk = BLOCKS * BLOCK

    def __init__(self, device: torch.device) -> None:
        is_interpreted = not isinstance(adam_kernel, triton.runtime.JITFunction)
        if device.type != ("cpu" if is_interpreted else "cuda"):
            raise RuntimeError(
                f"the parameters are on {device}, and Triton needs them on a GPU, or on the CPU "
                "with TRITON_INTERPRET=1"
            )
        self._device = device
        self._probe()

    def sum_of_squares(self, batch: Batch) -> Tensor:
        squares = torch.empty(batch.chunks, dtype=torch.float64, device=batch.device)
        with self._on_device():
            sum_of_squares_kernel[(batch.chunks,)](
                batch.table,
                batch.chunk_rows,
                squares,
                DTYPE_NUMBERS[batch.variant.grad_dtype],
                batch.aligned,
                BLOCKS,
                **LAUNCH_OPTIONS,
            )
        return squares.sum()

    def adam(self, batch: Batch, inputs: StepInputs, measure: bool) -> Tensor | None:
        size = batch.chunks if measure else 1
        squares = torch.empty(size, dtype=torch.float64, device=batch.device)
        with self._on_device():
            adam_kernel[(batch.chunks,)](
                batch.table,
                batch.chunk_rows,
                squares,
                *inputs,
                *batch.variant.numbers,
                measure,
                batch.aligned,
                BLOCKS,
                **LAUNCH_OPTIONS,
            )
        return squares.sum() if measure else None

    def _on_device(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def _probe(self) -> None:
        """Triton builds its launcher with a C compiler on first use. Learn now if it cannot."""
        values = torch.zeros(1, dtype=torch.float32, device=self._device)
        variant = Variant(Storage(values.dtype, "fp32", "fp32", "none"), values.dtype, False, False)
        batch = Batch(variant, [Operands(0, 0, values, {})], self.chunk)
        batch.bind([values])
        try:
            self.sum_of_squares(batch)
        except Exception as error:
            raise RuntimeError(f"Triton cannot run a kernel here ({error})") from error
