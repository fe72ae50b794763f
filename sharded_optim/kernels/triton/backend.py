"""Launches the Triton kernels."""

from __future__ import annotations

import struct
from collections.abc import Mapping
from typing import Any

import torch
import triton
from torch import Tensor

from sharded_optim.kernels.formulas import Formula
from sharded_optim.kernels.triton import launcher
from sharded_optim.kernels.triton.blocks import blocks_kernel
from sharded_optim.kernels.triton.prepare import prepare_kernel
from sharded_optim.kernels.triton.requantize import (
    groups_kernel,
    requantize_kernel,
    weight_maxima_kernel,
)
from sharded_optim.kernels.triton.squares import measure_kernel
from sharded_optim.kernels.triton.update import trial_kernel, update_kernel
from sharded_optim.kernels.work import (
    DTYPE_NUMBERS,
    Batch,
    BlockRuns,
    Conditioning,
    Operands,
    Scaling,
    StepInputs,
    StepTables,
    Sums,
    Variant,
    plain_product,
)
from sharded_optim.layout.blocks import Axis
from sharded_optim.layout.buckets import ceil_div

BLOCKS_IN_TILE = 4  # With four warps, a thread has 8 elements.
PARAMETERS_IN_TILE = 128
# Measuring a chunk is so little work that its ticket would show. A program takes several, as long
# as that leaves enough programs to fill a large GPU a few times over.
LONGEST_SPAN = 8
FEWEST_PROGRAMS = 8192
_NO_LINES = 1 << Axis.NONE
_NO_SUMS = (None,) * len(Sums._fields)


def has_8_bit_moments(variant: Variant) -> bool:
    """A storage names both moments' formats, also where the formula keeps one or none."""
    keeps_first = variant.formula not in (Formula.SGD, Formula.HOLD)
    keeps_second = variant.formula in (Formula.ADAM, Formula.AMSGRAD)
    first, second = variant.storage.first, variant.storage.second
    return (keeps_first and first in ("fp8", "int8")) or (
        keeps_second and second in ("fp8", "int8")
    )


def _register_limit(batch: Batch) -> int | None:
    """With no limit, NVIDIA's assembler picks a low one for the largest updates, and spills."""
    variant = batch.variant
    is_wide = variant.storage.weight.itemsize == 8
    return 255 if variant.formula == Formula.AMSGRAD or variant.has_gaps or is_wide else None


def _float64_bits(value: float) -> int:
    """Triton would narrow a Python float to fp32."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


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

    def measure(self, batch: Batch, sums: Sums) -> None:
        span = 1  # A chunk of lines is already long.
        if batch.axes == _NO_LINES:
            span = min(max(batch.chunks // FEWEST_PROGRAMS, 1), LONGEST_SPAN)
        arguments = batch.table, batch.chunk_rows, *sums, batch.chunks, span
        lines = self.line_chunks[Axis.ROWS], self.line_chunks[Axis.COLUMNS]
        dtype = DTYPE_NUMBERS[batch.variant.grad_dtype]
        constants = dtype, batch.axes, *lines, batch.aligned, batch.chunk
        programs = ceil_div(batch.chunks, span)
        # Left to itself, NVIDIA's assembler may spill to save a few registers.
        registers = 64 if self.architecture and batch.axes == _NO_LINES else None
        launcher.launch(measure_kernel, programs, batch.device, arguments, constants, registers)

    def prepare(
        self, tables: StepTables, squares: Tensor | None, conditioning: Conditioning
    ) -> None:
        scale, max_norm, guard = conditioning
        parameters = tables.traits.shape[0]
        arguments = *tables, squares, scale, _float64_bits(max_norm or 0.0), parameters
        has_total = squares is not None and squares.ndim == 0
        constants = max_norm is not None, guard, has_total, PARAMETERS_IN_TILE
        programs = max(ceil_div(parameters, PARAMETERS_IN_TILE), 1)  # The call is always counted.
        device, registers = tables.status.device, 255 if self.architecture else None  # No spills.
        launcher.launch(prepare_kernel, programs, device, arguments, constants, registers)

    def update_blocks(
        self, runs: BlockRuns, lines: Tensor, completed: Tensor, inputs: StepInputs
    ) -> None:
        arguments = runs.table, lines, completed, inputs.inverses, inputs.coefficients, inputs.skip
        launcher.launch(blocks_kernel, len(runs.rows), lines.device, arguments, ())

    def trial(self, batch: Batch, inputs: StepInputs, sums: Sums) -> None:
        strides = sums.partials.stride(0), sums.totals.stride(0)
        arguments = *sums, *strides, inputs.coefficients, inputs.skip
        registers = 72 if self.architecture else None  # Else it spills on sm_80, to stay at 64.
        _launch_by_chunks(trial_kernel, batch, arguments, batch.variant.numbers[:5], registers)

    def update(
        self,
        batch: Batch,
        inputs: StepInputs,
        sums: Sums | None = None,
        maxima: Tensor | None = None,
    ) -> None:
        variant, squares = batch.variant, inputs.trial_squares
        if inputs.average_gains is not None and not variant.averages:
            inputs = inputs._replace(average_gains=None)
        arguments = *(sums or _NO_SUMS), *inputs, 0 if squares is None else squares.stride(0)
        # Only a variant with 8-bit moments is told the architecture, and so may approximate.
        architecture = self.architecture if has_8_bit_moments(variant) else 0
        constants = *variant.numbers, architecture, batch.axes
        registers = _register_limit(batch) if self.architecture else None
        _launch_by_chunks(update_kernel, batch, arguments, constants, registers)
        if maxima is not None:
            as_integers = maxima.view(torch.int32)
            _launch_by_chunks(
                weight_maxima_kernel, batch, (as_integers,), variant.weight_format[1:3]
            )
        kind, rotation, _, group_size = variant.weight_format
        if group_size:
            weight, _, master = variant.numbers[:3]
            constants = weight, master, kind, rotation, group_size
            _launch_by_chunks(groups_kernel, batch, (inputs.skip,), constants)

    def requantize(self, batch: Batch, scaling: Scaling) -> None:
        _launch_by_chunks(requantize_kernel, batch, scaling, batch.variant.weight_format[:3])

    def _probe(self, device: torch.device) -> None:
        """Triton builds its launcher with a C compiler on first use. Learn now if it cannot."""
        values = torch.zeros(1, dtype=torch.float32, device=device)
        batch = Batch(Variant.for_measuring(values.dtype), [Operands(0, 0, 1)], self.chunk, device)
        batch.bind([values])
        try:
            self.measure(batch, Sums.allocate([1], 1, device))
        except Exception as error:
            raise RuntimeError(f"Triton cannot run a kernel here ({error})") from error


def _launch_by_chunks(
    kernel: Any,
    batch: Batch,
    arguments: tuple[launcher.Argument, ...],
    constants: tuple[int, ...],
    registers: int | None = None,
) -> None:
    arguments = batch.table, batch.chunk_rows, *arguments
    constants = *constants, batch.aligned, batch.chunk, BLOCKS_IN_TILE
    launcher.launch(kernel, batch.chunks, batch.device, arguments, constants, registers)
