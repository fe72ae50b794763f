"""Hands work tables to the compiled module."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import sharded_optim.kernels.cpu._native as _native
from sharded_optim.cores import kernel_threads
from sharded_optim.kernels.work import (
    Batch,
    BlockRuns,
    Conditioning,
    Scaling,
    StepInputs,
    StepTables,
    Sums,
    plain_product,
)
from sharded_optim.layout.blocks import Axis


class CpuBackend:
    name = "cpu"
    chunk = 1 << 16
    line_chunks: Mapping[Axis, int] = {Axis.ROWS: 32, Axis.COLUMNS: 1024}

    def __init__(self, isa: str | None = None) -> None:
        self._isa = isa or _native.instruction_sets()[0]

    def measure(self, batch: Batch, sums: Sums) -> None:
        _native.measure(*self._work(batch, *self.line_chunks.values()), _outputs(sums))

    def prepare(
        self, tables: StepTables, squares: Tensor | None, conditioning: Conditioning
    ) -> None:
        scale, max_norm, guard = conditioning
        numbers = (
            1.0 if scale is None else float(scale),
            math.inf if max_norm is None else max_norm,
            guard,
            squares is not None and squares.ndim == 0,
        )
        count = tables.steps.numel()
        if not count:  # Empty squares have no address, and look like none.
            tables.squared_norm.zero_()
        _native.prepare(tuple(map(_address, tables)), count, _address(squares), numbers)

    def update_blocks(
        self, runs: BlockRuns, lines: Tensor, completed: Tensor, inputs: StepInputs
    ) -> None:
        if not inputs.skip:
            tensors = runs.table, inputs.coefficients, lines, completed, inputs.inverses
            _native.update_blocks(tuple(map(_address, tensors)), len(runs.rows), kernel_threads())

    def trial(self, batch: Batch, inputs: StepInputs, sums: Sums) -> None:
        if not inputs.skip:
            _native.trial(*self._work(batch), _outputs(sums), _step(inputs))

    def update(
        self,
        batch: Batch,
        inputs: StepInputs,
        sums: Sums | None = None,
        maxima: Tensor | None = None,
    ) -> None:
        if not inputs.skip:
            first, _, *totals = _outputs(sums)
            _native.update(*self._work(batch), (first, _address(maxima), *totals), _step(inputs))

    def requantize(self, batch: Batch, scaling: Scaling) -> None:
        if not scaling.skip:
            _native.requantize(*self._work(batch), (scaling.scales.data_ptr(), 0, 0, 0, 0))

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
        if out.dtype != torch.float32:
            return plain_product(out, left, right, adds)
        addresses = out.data_ptr(), left.data_ptr(), right.data_ptr()
        sizes = *left.shape, out.shape[1]
        strides = out.stride(0), *left.stride(), right.stride(0)
        _native.multiply(addresses, sizes, strides, adds, self._isa, kernel_threads())

    def _work(self, batch: Batch, rows: int = 0, columns: int = 0) -> tuple[Any, ...]:
        """With `rows` and `columns`, a fragment that has lines is cut into chunks of so many."""
        count = len(batch.operands)
        table = batch.table.data_ptr(), count, batch.chunks, batch.chunk, rows, columns
        numbers = *batch.variant.numbers, *batch.variant.weight_format
        # Waking other threads takes longer than one chunk's work.
        return table, numbers, self._isa, kernel_threads() if batch.elements > self.chunk else 1


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _two_rows(matrix: Tensor | None) -> tuple[int, int]:
    """Their addresses, with 0 for one that is missing."""
    if matrix is None or matrix.shape[0] == 1:
        return _address(matrix), 0
    return matrix.data_ptr(), matrix.data_ptr() + matrix.nbytes // 2


def _outputs(sums: Sums | None) -> tuple[int, ...]:
    if sums is None:
        return 0, 0, 0, 0, 0
    return *_two_rows(sums.partials), *_two_rows(sums.totals), sums.firsts.data_ptr()


def _step(inputs: StepInputs) -> tuple[int, ...]:
    tensors = inputs.coefficients, inputs.steps, inputs.inverses
    squares, gains = _two_rows(inputs.trial_squares), _address(inputs.average_gains)
    return *map(_address, tensors), *squares, gains, inputs.noise_key
