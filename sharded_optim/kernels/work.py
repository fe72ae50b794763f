"""The interface between the optimizer and its backends."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sharded_optim.devices import Uploaded, upload
from sharded_optim.formats.floats import Stored
from sharded_optim.formats.storage import FIELDS, FIRST, MASTER, SECOND, Storage
from sharded_optim.layout.blocks import Axis, Lines
from sharded_optim.layout.box import Numbering
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.memo import addresses_of
from sharded_optim.quant.protocol import Quantizer

DTYPE_NUMBERS = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}


class Column(IntEnum):
    """The work table's columns. A state field has two: its codes, then its scales."""

    GRAD = 0
    WEIGHT = 1
    MASTER = 2
    FIRST = 4
    SECOND = 6
    SECOND_MAX = 8
    LENGTH = 10
    PARAMETER = 11
    START = 12
    FIRST_CHUNK = 13
    SUMS_AT = 14
    ORIGIN = 15
    RUN = 16
    PITCH = 17
    WIDTH = 18
    FIRST_LINE = 19
    LINES = 20
    LINES_AT = 21
    SCALES_WIDTH = 22
    SCALES_AT = 23


ROW_WIDTH = Column.SCALES_AT + 1


class Formula(IntEnum):
    """The element-wise arithmetic of a rule. Each backend has a function for each."""

    ADAM = 0  # With an `axis` it is Adam-mini's, which keeps only the first moment.
    AMSGRAD = 1
    LION = 2
    SGD = 3
    SGD_MOMENTUM = 4


class Scales(NamedTuple):
    """Of a quantized weight: the width of its rows, and its first place in a vector of scales."""

    width: int = 0
    at: int = 0


class Operands(NamedTuple):
    """`length` elements from `start` of a parameter's local tensor. All tensors are flat."""

    parameter: int
    start: int
    length: int
    # With no weight, an update is made to the master alone. To quantize, the weight is the codes.
    weight: Tensor | None = None
    state: Mapping[str, Stored] = MappingProxyType({})
    sums_at: int = 0  # Where its first chunk is in a vector with a value for each chunk.
    numbering: Numbering = Numbering()
    lines: Lines = Lines()
    lines_at: int = 0  # Where `lines.first` is in a vector with a value for each line.
    scales: Scales = Scales()

    def in_place_of_weight(self) -> Operands:
        """With a master that has no weight moved to where the kernels expect an fp32 weight."""
        if self.weight is not None or MASTER not in self.state:
            return self
        others = {field: kept for field, kept in self.state.items() if field != MASTER}
        return self._replace(weight=self.state[MASTER].codes, state=others)

    def part(self, begin: int, end: int, chunk: int) -> Operands:
        """`begin` counts from `start`, and is a multiple of `chunk`."""
        weight = self.weight
        if weight is not None:
            packing = self.length // len(weight)
            weight = weight[begin // packing : end // packing]
        return self._replace(
            start=self.start + begin,
            length=end - begin,
            weight=weight,
            state={field: kept.part(begin, end) for field, kept in self.state.items()},
            sums_at=self.sums_at + begin // chunk,
        )


@dataclass(frozen=True)
class Variant:
    """Everything that selects code in a kernel."""

    storage: Storage
    grad_dtype: torch.dtype
    formula: Formula = Formula.ADAM
    stochastic: bool = False
    axis: Axis = Axis.NONE
    has_gaps: bool = False  # In the numbering of its elements, which only noise depends on.
    quantizer: Quantizer | None = dataclass_field(default=None, hash=False)

    @classmethod
    def for_measuring(cls, grad_dtype: torch.dtype, axis: Axis = Axis.NONE) -> Variant:
        return cls(Storage(torch.float32, "fp32", "fp32", "none"), grad_dtype, axis=axis)

    @property
    def weight_format(self) -> tuple[int, int, int]:
        """The kind of codes, the size of the rotation, and whether each row has a scale."""
        kind, rotation = (self.quantizer and self.quantizer._format) or (0, 1)
        return int(kind), rotation, int(bool(self.quantizer and self.quantizer.per_row))

    @property
    def tempers_noise(self) -> bool:
        divides = self.formula in (Formula.ADAM, Formula.AMSGRAD)
        return self.stochastic and divides and self.storage.first_is_coarser

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        return (
            DTYPE_NUMBERS[self.storage.weight],
            DTYPE_NUMBERS[self.grad_dtype],
            int(self.storage.master_codec.kind),
            int(self.storage.moment_codec(FIRST).kind),
            int(self.storage.moment_codec(SECOND).kind),
            int(self.formula),
            int(self.stochastic),
            int(self.tempers_noise),
            int(self.axis),
            int(self.has_gaps),
        )


class Batch:
    """Fragments of one variant, which a backend handles in one launch.

    A batch outlives a step; only its gradients are bound anew. Its chunks count elements, or
    with `by_lines` lines.
    """

    def __init__(
        self,
        variant: Variant,
        operands: Sequence[Operands],
        chunk: int,
        device: torch.device,
        by_lines: bool = False,
    ) -> None:
        operands = [fragment.in_place_of_weight() for fragment in operands]
        self.variant, self.operands, self.chunk, self.device = variant, operands, chunk, device
        self.grads: Sequence[Tensor] = ()
        self._counts = [ceil_div(o.lines.total if by_lines else o.length, chunk) for o in operands]
        *firsts, self.chunks = accumulate(self._counts, initial=0)
        rows = list(map(_row, operands, firsts))
        self.table = upload(torch.tensor(rows, dtype=torch.int64, device="cpu"), device)
        self._grad_column = Uploaded(self.table[:, Column.GRAD])
        sizes = [n for o in operands if by_lines for n in (o.start, o.length, o.lines.width)]
        addresses = [address for row in rows for address in row[: Column.LENGTH]]
        self.aligned = self._rest_aligned = all(number % 16 == 0 for number in addresses + sizes)

    def bind(self, grads: Sequence[Tensor]) -> None:
        """Each gradient is dense in memory, and in the order of its fragment."""
        self.grads = grads
        addresses = addresses_of(grads)
        if self._grad_column.write(addresses):
            self.aligned = self._rest_aligned and math.gcd(*addresses) % 16 == 0

    @cached_property
    def chunk_rows(self) -> Tensor:
        """The row of the table that each chunk belongs to."""
        counts = upload(torch.tensor(self._counts, device="cpu"), self.device)
        return torch.repeat_interleave(counts, output_size=self.chunks).int()


def _row(fragment: Operands, first_chunk: int) -> list[int]:
    tensors = [None, fragment.weight]
    for field in FIELDS:
        tensors += fragment.state.get(field, (None, None))
    return [
        *(0 if tensor is None else tensor.data_ptr() for tensor in tensors),
        *(fragment.length, fragment.parameter, fragment.start, first_chunk, fragment.sums_at),
        *fragment.numbering,
        *fragment.lines[1:],
        fragment.lines_at,
        *fragment.scales,
    ]


class StepInputs(NamedTuple):
    """What changes from step to step. The tensors are on the device, so the host never waits."""

    coefficients: Tensor  # float64, a row a parameter
    steps: Tensor  # int64, one a parameter, this step included
    skip: Tensor  # int64 scalar; if it is not 0, no weight or state may be written
    inverses: Tensor  # float64, one a line: Adam-mini's inverse denominators
    noise_key: int

    def to(self, device: torch.device) -> StepInputs:
        tensors = self.coefficients, self.steps, self.skip, self.inverses
        return StepInputs._make([*(tensor.to(device) for tensor in tensors), self.noise_key])


class Scaling(NamedTuple):
    scales: Tensor  # fp32
    skip: Tensor

    def to(self, device: torch.device) -> Scaling:
        return Scaling(self.scales.to(device), self.skip.to(device))


class Backend(Protocol):
    """Sums are taken in float64 in a fixed order, and written to the vectors that are passed."""

    name: str
    chunk: int  # Elements in a unit of parallel work; a multiple of the block size.
    line_chunks: Mapping[Axis, int]  # Lines in one.

    def chunk_squares(self, batch: Batch, squares: Tensor) -> None:
        """Of the gradients as they are given, for each chunk."""

    def line_squares(self, batch: Batch, squares: Tensor) -> None:
        """The same for each line."""

    def trial(self, batch: Batch, inputs: StepInputs, weights: Tensor, directions: Tensor) -> None:
        """Sum the squares of each chunk's weights and of its direction, and update nothing."""

    def update(
        self,
        batch: Batch,
        inputs: StepInputs,
        squares: Tensor | None = None,
        maxima: Tensor | None = None,
    ) -> None:
        """Update in place, and with `squares` do `chunk_squares` in the same pass.

        A step that may be skipped was measured beforehand, so never asks for both. With
        `maxima`, raise each scale's to what the quantizer finds in the new weights.
        """

    def requantize(self, batch: Batch, scaling: Scaling) -> None:
        """Write the codes of the masters."""

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
        """Set `out` to `left @ right`, or add that. Rows of `out` and `right` are contiguous."""


def plain_product(out: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
    out.addmm_(left, right, beta=int(adds))
