"""Cuts fragments into windows of bounded size, and gives their tensors places in a buffer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from sharded_optim.formats.floats import BLOCK, Stored
from sharded_optim.kernels.lanes import Task
from sharded_optim.kernels.work import Operands
from sharded_optim.layout.buckets import pack
from sharded_optim.streams.files import PAGE, padded

# Pieces are multiples of this many elements: their scales then fill whole pages, and every
# backend's chunks stay what they are without offload, and with them all sums.
GRAIN = PAGE // 4 * BLOCK


class WindowTask(NamedTuple):
    task: Task
    begin: int  # Within its fragment.


Window = list[WindowTask]
Contents = Callable[[Operands], list[Tensor]]


def state_of(operands: Operands) -> list[Tensor]:
    return [tensor for stored in operands.state.values() for tensor in stored.tensors()]


def weight_of(operands: Operands) -> list[Tensor]:
    return list(operands.coded) if operands.weight is None else [operands.weight]


def cut(tasks: Sequence[Task], nbytes: float, chunk: int) -> list[Window]:
    """No window has more than `nbytes` of state, unless that is less than one grain."""
    pieces = (piece for task in tasks for piece in _pieces(task, nbytes, chunk))
    return pack(pieces, lambda piece: _size(piece.task.operands), nbytes)


def _size(operands: Operands) -> int:
    return max(sum(padded(t.nbytes) for t in of(operands)) for of in (state_of, weight_of))


def _pieces(task: Task, nbytes: float, chunk: int) -> Iterator[WindowTask]:
    whole = task.operands
    step = GRAIN * max(1, int(nbytes // _size(whole.part(0, min(GRAIN, whole.length), chunk))))
    for part in whole.parts(step, chunk):
        yield WindowTask(task._replace(operands=part), part.start - whole.start)


class Packing:
    """Some of a window's tensors, one after another on whole pages."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.places: list[tuple[Tensor, int]] = []
        self.nbytes = 0
        for tensor in tensors:
            self.places.append((tensor, self.nbytes))
            self.nbytes += padded(tensor.nbytes)

    @classmethod
    def of(cls, window: Window, contents: Contents) -> Packing:
        return cls(tensor for piece in window for tensor in contents(piece.task.operands))

    def views(self, buffer: Tensor) -> list[Tensor]:
        return [buffer[at : at + home.nbytes].view(home.dtype) for home, at in self.places]

    def homes(self) -> list[Tensor]:
        return [home for home, _ in self.places]


def with_state(operands: Operands, tensors: Iterator[Tensor]) -> Operands:
    """The inverse of `state_of`."""
    state = {
        field: Stored(*(next(tensors) for _ in stored.tensors()))
        for field, stored in operands.state.items()
    }
    return operands._replace(state=state)
