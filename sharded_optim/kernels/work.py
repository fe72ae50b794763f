"""The interface between the optimizer and its backends."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from types import MappingProxyType
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sharded_optim.devices import Uploaded, addresses_of, upload
from sharded_optim.formats.floats import Stored
from sharded_optim.formats.storage import (
    ELEMENTWISE,
    FIRST,
    MASTER,
    REMAINDER,
    SECOND,
    Kind,
    Storage,
)
from sharded_optim.kernels.formulas import Formula
from sharded_optim.layout.blocks import Axis, Lines
from sharded_optim.layout.box import Numbering
from sharded_optim.layout.buckets import ceil_div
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
    AVERAGE = 10
    LENGTH = 12
    PARAMETER = 13
    START = 14
    FIRST_CHUNK = 15
    SUMS_AT = 16
    ORIGIN = 17
    RUN = 18
    PITCH = 19
    AXIS = 20
    WIDTH = 21
    FIRST_LINE = 22
    LINES = 23
    LINES_AT = 24
    SCALES_WIDTH = 25
    SCALES_AT = 26
    CODES = 27
    GROUP_SCALES = 28


ROW_WIDTH = Column.GROUP_SCALES + 1


class Scales(NamedTuple):
    """The width of a quantized weight's rows, and its first place in a vector of scales."""

    width: int = 0
    at: int = 0


class Operands(NamedTuple):
    """`length` elements from `start` of a parameter's local tensor. All tensors are flat."""

    parameter: int
    start: int
    length: int
    # With no weight, an update is made to the master alone. To quantize, the weight is the codes.
    weight: Tensor | None = None
    state: Mapping[Kind, Stored] = MappingProxyType({})
    sums_at: int = 0  # The place of its first chunk, or line, among the partial sums.
    numbering: Numbering = Numbering()
    lines: Lines = Lines()
    lines_at: int = 0  # Where `lines.first` is in a vector with a value for each line.
    scales: Scales = Scales()
    # The codes and scales of a weight with groups, which an update derives from the new master.
    coded: tuple[Tensor, ...] = ()

    def in_place_of_weight(self) -> Operands:
        """With a master that has no weight moved to where the kernels expect a weight."""
        if self.weight is not None or MASTER not in self.state:
            return self
        state = dict(self.state)
        weight = state.pop(MASTER).codes
        if REMAINDER in state:
            state[MASTER] = state.pop(REMAINDER)
        return self._replace(weight=weight, state=state)

    def part(self, begin: int, end: int, chunk: int) -> Operands:
        """`begin` counts from `start`, and is a multiple of `chunk`."""

        def cut(tensor: Tensor) -> Tensor:
            packing = self.length // len(tensor)
            return tensor[begin // packing : end // packing]

        return self._replace(
            start=self.start + begin,
            length=end - begin,
            weight=None if self.weight is None else cut(self.weight),
            coded=tuple(map(cut, self.coded)),
            state={field: kept.part(begin, end) for field, kept in self.state.items()},
            sums_at=self.sums_at + begin // chunk,
        )

    def parts(self, size: int, chunk: int) -> Iterator[Operands]:
        """Cuts it into parts of `size` elements, which is a multiple of `chunk`."""
        for begin in range(0, self.length, size):
            yield self.part(begin, min(begin + size, self.length), chunk)


@dataclass(frozen=True)
class Variant:
    """Everything that selects code in a kernel."""

    storage: Storage
    grad_dtype: torch.dtype
    formula: Formula = Formula.ADAM
    stochastic: bool = False
    has_gaps: bool = False  # In the numbering of its elements, which only noise depends on.
    quantizer: Quantizer | None = dataclass_field(default=None, hash=False)
    averages: bool = False  # Whether its fragments have an average to move.

    @classmethod
    def for_measuring(cls, grad_dtype: torch.dtype) -> Variant:
        return cls(Storage(torch.float32, "fp32", "fp32", "none"), grad_dtype)

    @cached_property
    def weight_format(self) -> tuple[int, int, int, int]:
        """The kind of codes, the rotation's size, whether rows have scales, and a group's size."""
        kind, rotation, group_size = (self.quantizer and self.quantizer._format) or (0, 1, 0)
        return int(kind), rotation, int(bool(self.quantizer and self.quantizer.per_row)), group_size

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
            int(self.has_gaps),
        )


class Gradients(list[Tensor]):
    """A step's gradients, whose addresses are read once for all of its launches."""

    def __init__(self, grads: Sequence[Tensor]) -> None:
        super().__init__(grads)
        self.addresses = addresses_of(grads)


class Batch:
    """Fragments of one variant, which a backend handles in one launch.

    A batch outlives a step; only its gradients are bound anew. A chunk has `chunk` elements. For
    measuring, that of a fragment with lines has as many of those as `line_chunks` says.
    """

    def __init__(
        self,
        variant: Variant,
        operands: Sequence[Operands],
        chunk: int,
        device: torch.device,
        line_chunks: Mapping[Axis, int] = MappingProxyType({}),
    ) -> None:
        operands = [fragment.in_place_of_weight() for fragment in operands]
        self.variant, self.operands, self.chunk, self.device = variant, operands, chunk, device
        self.elements = sum(fragment.length for fragment in operands)
        self.axes = sum({1 << fragment.lines.axis for fragment in operands})  # A bit for each.
        self.grads: Sequence[Tensor] = ()
        self._counts = [
            ceil_div(o.lines.total, line_chunks[o.lines.axis])
            if o.lines.axis in line_chunks
            else ceil_div(o.length, chunk)
            for o in operands
        ]
        *firsts, self.chunks = accumulate(self._counts, initial=0)
        rows = list(map(_row, operands, firsts))
        self.table = upload(torch.tensor(rows, dtype=torch.int64, device="cpu"), device)
        self._grad_column = Uploaded(self.table[:, Column.GRAD])
        by_lines = (o for o in operands if o.lines.axis in line_chunks)
        sizes = [n for o in by_lines for n in (o.start, o.length, o.lines.width)]
        addresses = [
            address for row in rows for address in (*row[: Column.LENGTH], row[Column.CODES])
        ]
        self.aligned = self._rest_aligned = all(number % 16 == 0 for number in addresses + sizes)

    def bind(self, grads: Sequence[Tensor]) -> None:
        """Each gradient is dense in memory, and in the order of its fragment."""
        self.grads = grads
        addresses = grads.addresses if isinstance(grads, Gradients) else addresses_of(grads)
        if self._grad_column.write(addresses):
            self.aligned = self._rest_aligned and math.gcd(*addresses) % 16 == 0

    @cached_property
    def chunk_rows(self) -> Tensor:
        """The row of the table that each chunk belongs to."""
        counts = upload(torch.tensor(self._counts, device="cpu"), self.device)
        return torch.repeat_interleave(counts, output_size=self.chunks).int()


def _row(fragment: Operands, first_chunk: int) -> list[int]:
    tensors = [None, fragment.weight]
    for kind in ELEMENTWISE:
        tensors += fragment.state.get(kind, (None, None))
    return [
        *(0 if tensor is None else tensor.data_ptr() for tensor in tensors),
        *(fragment.length, fragment.parameter, fragment.start, first_chunk, fragment.sums_at),
        *fragment.numbering,
        *fragment.lines,
        fragment.lines_at,
        *fragment.scales,
        *([tensor.data_ptr() for tensor in fragment.coded] or (0, 0)),
    ]


class Sums(NamedTuple):
    """Where a launch leaves its float64 sums of squares. There is a row for each quantity.

    Each chunk or line has a place in `partials`. Once a fragment's are all written, the launch adds
    them up in a fixed order, from its parameter's first place to its own last. So a parameter that
    is worked on in several launches has its whole sum in `totals` after the last. One launch
    has at most one fragment of a parameter.
    """

    partials: Tensor
    totals: Tensor  # A column for each parameter. Those with no fragment are not written.
    firsts: Tensor  # int64: each parameter's first place.
    tickets: Tensor  # int32, one for each parameter, and zero between launches: for a GPU to count.

    @classmethod
    def allocate(cls, lengths: Sequence[int], rows: int, device: torch.device) -> Sums:
        *firsts, total = accumulate(lengths, initial=0)
        return cls(
            torch.zeros(rows, total, dtype=torch.float64, device=device),
            torch.zeros(rows, len(lengths), dtype=torch.float64, device=device),
            upload(torch.tensor(firsts, dtype=torch.int64, device="cpu"), device),
            torch.zeros(len(lengths), dtype=torch.int32, device=device),
        )


class Conditioning(NamedTuple):
    """How gradients are treated on their way into the rule."""

    loss_scale: Tensor | None = None  # A float32 or float64 scalar on the device.
    max_norm: float | None = None
    guard: bool = False  # Whether a norm that is not finite skips the step.


class Status(IntEnum):
    """The places of an int64 vector that tells how the steps went."""

    SKIP = 0  # 1 if the last step was skipped.
    CALLS = 1
    SKIPS = 2
    LAST_SKIPPED_CALL = 3


class StepTables(NamedTuple):
    """What `prepare` reads and writes. All are contiguous, and float64 unless noted."""

    settings: Tensor  # A row of `Settings` for each group.
    traits: Tensor  # A row of `Traits` for each parameter.
    coefficients: Tensor  # A row of `Coefficients` for each parameter.
    steps: Tensor  # int64, one for each parameter.
    status: Tensor  # int64: see `Status`.
    squared_norm: Tensor  # A scalar.


class BlockRun(NamedTuple):
    """Some of a parameter's blocks, all of one size. An int64 table has these as its rows."""

    parameter: int
    blocks: int  # At most MOST_BLOCKS.
    lines: int  # Of each block, on this rank.
    size: int  # The elements of each block, on all ranks together.
    lines_at: int  # The place of the first block's first line.
    moments: int  # The address of the first block's second moment.
    is_fp64: int  # Whether the moments are. Otherwise they are fp32.
    # The first block's place among the sums that ranks have completed, or -1 if it is whole here.
    completed_at: int


MOST_BLOCKS = 256


class BlockRuns(NamedTuple):
    table: Tensor
    rows: Sequence[tuple[BlockRun, Tensor]]  # The same, each with its moments.


class StepInputs(NamedTuple):
    """What changes from step to step. The tensors are on the device, so the host never waits."""

    coefficients: Tensor  # float64, a row a parameter
    steps: Tensor  # int64, one a parameter, this step included
    skip: Tensor  # int64 scalar; if it is not 0, no weight or state may be written
    noise_key: int
    inverses: Tensor | None = None  # float64, one a line: Adam-mini's inverse denominators
    # float64 [2, parameters]: the whole tensors' sums from a trial, which give the trust ratios
    trial_squares: Tensor | None = None
    average_gains: Tensor | None = None  # float64, one a parameter: 1 less its average's decay

    def to(self, device: torch.device) -> StepInputs:
        return StepInputs._make(x.to(device) if isinstance(x, Tensor) else x for x in self)


class Scaling(NamedTuple):
    scales: Tensor  # fp32
    skip: Tensor

    def to(self, device: torch.device) -> Scaling:
        return Scaling(self.scales.to(device), self.skip.to(device))


class Backend(Protocol):
    name: str
    chunk: int  # Elements in a unit of parallel work; a multiple of the block size.
    line_chunks: Mapping[Axis, int]  # Lines in one.

    def measure(self, batch: Batch, sums: Sums) -> None:
        """Sum the squares of the gradients as they are given, by lines where a fragment has any."""

    def prepare(
        self, tables: StepTables, squares: Tensor | None, conditioning: Conditioning
    ) -> None:
        """Find the norm from the whole tensors' `squares`, decide on the clip and the skip, count.

        Unless the step is skipped, advance the active parameters' steps and write their
        coefficients. With no `squares` there is neither clip nor guard, and no norm is written.
        A scalar in their place is the squared norm itself, of gradients that still have the loss
        scale.
        """

    def update_blocks(
        self, runs: BlockRuns, lines: Tensor, completed: Tensor, inputs: StepInputs
    ) -> None:
        """Update Adam-mini's second moments from the sums of `lines`, and write `inverses`."""

    def trial(self, batch: Batch, inputs: StepInputs, sums: Sums) -> None:
        """Sum the squares of the weights and of Adam's direction before any rate. It updates
        nothing, and in a skipped step it leaves the totals as they are."""

    def update(
        self,
        batch: Batch,
        inputs: StepInputs,
        sums: Sums | None = None,
        maxima: Tensor | None = None,
    ) -> None:
        """Update in place, and with `sums` measure the gradients by chunks in the same pass.

        A step that may be skipped was measured beforehand, so never asks for both. With
        `maxima`, raise each scale's to what the quantizer finds in the new weights. An average
        moves towards the master as that was stored, and groups are coded from it.
        """

    def requantize(self, batch: Batch, scaling: Scaling) -> None:
        """Write the codes of the masters."""

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
        """Set `out` to `left @ right`, or add that. Rows of `out` and `right` are contiguous."""


def plain_product(out: Tensor, left: Tensor, right: Tensor, adds: bool) -> None:
    out.addmm_(left, right, beta=int(adds))
