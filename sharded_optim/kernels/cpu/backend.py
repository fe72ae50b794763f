"""Hands work tables to the compiled module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sharded_optim.cores import kernel_threads
from sharded_optim.kernels.cpu._native import (
    chunk_squares,
    instruction_sets,
    line_squares,
    multiply,
    requantize,
    trial,
    update,
)
from sharded_optim.kernels.work import Batch, Scaling, StepInputs, plain_product
from sharded_optim.layout.blocks import Axis


class CpuBackend:
    name = "cpu"
    chunk = 1 << 16
    line_chunks: Mapping[Axis, int] = {Axis.ROWS: 32, Axis.COLUMNS: 1024}

    def __init__(self, isa: str | None = None) -> None:
        self._isa = isa or instruction_sets()[0]

    def chunk_squares(self, batch: Batch, squares: Tensor) -> None:
        chunk_squares(*self._work(batch), (squares.data_ptr(), 0))

    def line_squares(self, batch: Batch, squares: Tensor) -> None:
        line_squares(*self._work(batch), (squares.data_ptr(), 0))

    def trial(self, batch: Batch, inputs: StepInputs, weights: Tensor, directions: Tensor) -> None:
        trial(*self._work(batch), (weights.data_ptr(), directions.data_ptr()), _step(inputs))

    def update(
        self,
        batch: Batch,
        inputs: StepInputs,
        squares: Tensor | None = None,
        maxima: Tensor | None = None,
    ) -> None:
        if not inputs.skip:
            first, second = (
                0 if vector is None else vector.data_ptr() for vector in (squares, maxima)
            )
            update(*self._work(batch), (first, second), _step(inputs))

    def requantize(self, batch: Batch, scaling: Scaling) -> None:
        if not scaling.skip:
            requantize(*self._work(batch), (scaling.scales.data_ptr(), 0))

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
        if out.dtype != torch.float32:
            return plain_product(out, left, right, adds)
        addresses, sizes = (
            (out.data_ptr(), left.data_ptr(), right.data_ptr()),
            (*left.shape, out.shape[1]),
        )
        strides = out.stride(0), *left.stride(), right.stride(0)
        multiply(addresses, sizes, strides, adds, self._isa, kernel_threads())

    def _work(self, batch: Batch) -> tuple[Any, ...]:
        table = batch.table.data_ptr(), len(batch.operands), batch.chunks, batch.chunk
        numbers = *batch.variant.numbers, *batch.variant.weight_format
        return table, numbers, self._isa, kernel_threads()


def _step(inputs: StepInputs) -> tuple[int, ...]:
    tensors = inputs.coefficients, inputs.steps, inputs.inverses
    return *(tensor.data_ptr() for tensor in tensors), inputs.noise_key
