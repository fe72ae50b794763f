"""The interface between the optimizer and its backends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from sharded_optim.devices import upload
from sharded_optim.formats.floats import Stored
from sharded_optim.formats.storage import FIELDS, FIRST, SECOND, Storage
from sharded_optim.layout.buckets import ceil_div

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


ROW_WIDTH = Column.FIRST_CHUNK + 1


class Operands(NamedTuple):
    """One fragment: the elements from `start` of parameter number `parameter`, all flat."""

    parameter: int
    start: int
    weight: Tensor
    state: dict[str, Stored]


@dataclass(frozen=True)
class Variant:
    """Everything that selects code in a kernel."""

    storage: Storage
    grad_dtype: torch.dtype
    amsgrad: bool
    stochastic: bool

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        return (
            DTYPE_NUMBERS[self.storage.weight],
            DTYPE_NUMBERS[self.grad_dtype],
            int(self.storage.master_codec.kind),
            int(self.storage.moment_codec(FIRST).kind),
            int(self.storage.moment_codec(SECOND).kind),
            int(self.amsgrad),
            int(self.stochastic),
        )


class Batch:
    """Fragments of one variant, which a backend handles in one launch.

    A batch outlives a step; only its gradients are bound anew.
    """

    def __init__(self, variant: Variant, operands: Sequence[Operands], chunk: int) -> None:
        self.variant = variant
        self.operands = operands
        self.device = operands[0].weight.device
        self.grads: Sequence[Tensor] = ()
        self.chunks = 0
        self.aligned = False
        self._chunk = chunk
        self._grad_addresses: list[int] = []
        rows = []
        for fragment in operands:
            rows.append(_row(fragment, self.chunks))
            self.chunks += ceil_div(fragment.weight.numel(), chunk)
        self.table = upload(torch.tensor(rows, dtype=torch.int64), self.device)
        self._state_aligned = all(
            address % 16 == 0 for row in rows for address in row[: Column.LENGTH]
        )

    def bind(self, grads: Sequence[Tensor]) -> None:
        """Each gradient is dense in memory, and in the order of its fragment."""
        self.grads = grads
        addresses = [grad.data_ptr() for grad in grads]
        if addresses != self._grad_addresses:
            self.table[:, Column.GRAD] = upload(torch.tensor(addresses), self.device)
            self.aligned = self._state_aligned and all(address % 16 == 0 for address in addresses)
            self._grad_addresses = addresses

    @cached_property
    def chunk_rows(self) -> Tensor:
        """The row of the table that each chunk belongs to."""
        counts = (self.table[:, Column.LENGTH] + self._chunk - 1) // self._chunk
        return torch.repeat_interleave(counts, output_size=self.chunks).int()


def _row(fragment: Operands, first_chunk: int) -> list[int]:
    row = [0, fragment.weight.data_ptr()]
    for field in FIELDS:
        pair = fragment.state.get(field, (None, None))
        row += [0 if tensor is None else tensor.data_ptr() for tensor in pair]
    return [*row, fragment.weight.numel(), fragment.parameter, fragment.start, first_chunk]


class StepInputs(NamedTuple):
    """What changes from step to step. The tensors are on the device, so the host never waits."""

    coefficients: Tensor  # float64, a row a parameter
    steps: Tensor  # int64, one a parameter, this step included
    grad_factor: Tensor  # float64 scalar that averages, unscales and clips
    skip: Tensor  # int64 scalar; if it is not 0, nothing may be written
    noise_key: int


class Backend(Protocol):
    name: str
    chunk: int  # Elements in a unit of parallel work; a multiple of the block size.

    def sum_of_squares(self, batch: Batch) -> Tensor:
        """Of the gradients as they are given, summed in float64 in a fixed order."""

    def adam(self, batch: Batch, inputs: StepInputs, measure: bool) -> Tensor | None:
        """Update in place. With `measure`, return `sum_of_squares` from the same pass.

        A step that may be skipped was measured beforehand, so never asks for both.
        """
