"""Hands work tables to the compiled module."""

from __future__ import annotations

import torch
from torch import Tensor

from sharded_optim.devices import kernel_threads
from sharded_optim.kernels.cpu._native import adam, instruction_sets, sum_of_squares
from sharded_optim.kernels.work import Batch, StepInputs


class CpuBackend:
    name = "cpu"
    chunk = 1 << 16

    def __init__(self, isa: str | None = None) -> None:
        self._isa = isa or instruction_sets()[0]

    def sum_of_squares(self, batch: Batch) -> Tensor:
        total = sum_of_squares(
            self._work(batch), batch.variant.numbers, self._isa, kernel_threads()
        )
        return torch.tensor(total, dtype=torch.float64, device="cpu")

    def adam(self, batch: Batch, inputs: StepInputs, measure: bool) -> Tensor | None:
        if inputs.skip:
            return None
        step = (
            inputs.coefficients.data_ptr(),
            inputs.steps.data_ptr(),
            float(inputs.grad_factor),
            inputs.noise_key,
            measure,
        )
        total = adam(self._work(batch), batch.variant.numbers, self._isa, kernel_threads(), step)
        return torch.tensor(total, dtype=torch.float64, device="cpu") if measure else None

    def _work(self, batch: Batch) -> tuple[int, int, int, int]:
        return batch.table.data_ptr(), len(batch.operands), batch.chunks, self.chunk
