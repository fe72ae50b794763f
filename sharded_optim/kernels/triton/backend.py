"""Launches the Triton kernels."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from sharded_optim.kernels.triton.requantize import requantize_kernel, weight_maxima_kernel
from sharded_optim.kernels.triton.squares import chunk_squares_kernel, line_squares_kernel
from sharded_optim.kernels.triton.update import trial_kernel, update_kernel
from sharded_optim.kernels.work import (
    DTYPE_NUMBERS,
    Batch,
    Formula,
    Operands,
    Scaling,
    StepInputs,
    Variant,
    plain_product,
)
from sharded_optim.layout.blocks import Axis


def blocks_of(kernel: Any) -> int:
    """In a tile. With four warps a thread has 8 elements, or 32 if it only sums their squares."""
    return 16 if kernel is chunk_squares_kernel else 4


def update_constants(variant: Variant, architecture: int) -> tuple[int, ...]:
    """Only a variant with 8-bit moments is told the architecture, and so may approximate."""
    return *variant.numbers, architecture if has_8_bit_moments(variant) else 0


def has_8_bit_moments(variant: Variant) -> bool:
    """A storage names both moments' formats, also where the formula keeps one or none."""
    keeps_first = variant.formula != Formula.SGD
    keeps_second = variant.formula in (Formula.ADAM, Formula.AMSGRAD) and variant.axis == Axis.NONE
    first, second = variant.storage.first, variant.storage.second
    return (keeps_first and first in ("fp8", "int8")) or (
        keeps_second and second in ("fp8", "int8")
    )


def options_of(kernel: Any, variant: Variant, is_nvidias: bool) -> dict[str, object]:
    # Without fusion into FMA the bits are those of the other backends, on every path.
    options: dict[str, object] = {"num_warps": 4, "enable_fp_fusion": False}
    if kernel is update_kernel and is_nvidias:
        width = variant.storage.weight.itemsize
        if variant.formula == Formula.AMSGRAD or variant.has_gaps or width == 8:
            options["maxnreg"] = 255  # With no limit, the assembler picks a lower one and spills.
    return options


def _architecture_of(device: torch.device) -> int:
    """Returns 90 for NVIDIA's sm_90, and 0 for AMD's GPUs and the interpreter."""
    if device.type != "cuda" or torch.version.cuda is None:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


class TritonBackend:
    name = "triton"
    chunk = 4096
    line_chunks: Mapping[Axis, int] = {Axis.ROWS: 8, Axis.COLUMNS: 64}

    multiply = staticmethod(plain_product)

    def __init__(self, device: torch.device) -> None:
        is_interpreted = not isinstance(update_kernel, triton.runtime.JITFunction)
        if device.type != ("cpu" if is_interpreted else "cuda"):
            raise RuntimeError(
                f"the parameters are on {device}, and Triton needs them on a GPU, or on the CPU "
                "with TRITON_INTERPRET=1"
            )
        self.architecture = _architecture_of(device)
        self._probe(device)

    def chunk_squares(self, batch: Batch, squares: Tensor) -> None:
        _launch(chunk_squares_kernel, batch, squares, DTYPE_NUMBERS[batch.variant.grad_dtype])

    def line_squares(self, batch: Batch, squares: Tensor) -> None:
        dtype, axis = DTYPE_NUMBERS[batch.variant.grad_dtype], int(batch.variant.axis)
        _launch(line_squares_kernel, batch, squares, dtype, axis)

    def trial(self, batch: Batch, inputs: StepInputs, weights: Tensor, directions: Tensor) -> None:
        formats = batch.variant.numbers[:5]
        _launch(trial_kernel, batch, weights, directions, inputs.coefficients, *formats)

    def update(
        self,
        batch: Batch,
        inputs: StepInputs,
        squares: Tensor | None = None,
        maxima: Tensor | None = None,
    ) -> None:
        measures = squares is not None
        sums = squares if measures else inputs.coefficients  # Any float64 address: it is not used.
        constants = update_constants(batch.variant, self.architecture)
        _launch(update_kernel, batch, sums, *inputs, *constants, measures)
        if maxima is not None:
            formats = batch.variant.weight_format[1:]
            _launch(weight_maxima_kernel, batch, maxima.view(torch.int32), *formats)

    def requantize(self, batch: Batch, scaling: Scaling) -> None:
        _launch(requantize_kernel, batch, *scaling, *batch.variant.weight_format)

    def _probe(self, device: torch.device) -> None:
        """Triton builds its launcher with a C compiler on first use. Learn now if it cannot."""
        values = torch.zeros(1, dtype=torch.float32, device=device)
        batch = Batch(Variant.for_measuring(values.dtype), [Operands(0, 0, 1)], self.chunk, device)
        batch.bind([values])
        try:
            self.chunk_squares(batch, values.double())
        except Exception as error:
            raise RuntimeError(f"Triton cannot run a kernel here ({error})") from error


def _launch(kernel: Any, batch: Batch, *arguments: object) -> None:
    options = options_of(kernel, batch.variant, torch.version.cuda is not None)
    shape = batch.aligned, batch.chunk, blocks_of(kernel)
    with torch.cuda.device(batch.device) if batch.device.type == "cuda" else nullcontext():
        kernel[(batch.chunks,)](batch.table, batch.chunk_rows, *arguments, *shape, **options)
