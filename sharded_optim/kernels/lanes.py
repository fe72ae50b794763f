"""Groups fragments into launches."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from itertools import accumulate
from types import MappingProxyType
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from sharded_optim.formats.storage import MASTER, REMAINDER, Kind
from sharded_optim.kernels.work import Backend, Batch, Operands, Scaling, StepInputs, Sums, Variant
from sharded_optim.layout.blocks import Axis
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.streams.files import let_go

Launch = Callable[[Batch], None]
Inputs = TypeVar("Inputs", StepInputs, Scaling, Tensor)


class Task(NamedTuple):
    """What a kernel is to do with one fragment."""

    variant: Variant
    operands: Operands
    grad: int | None  # Its place in the list of gradients, if it needs one.

    def keeping(self, *kinds: Kind) -> Task:
        """With only these kinds of its state, so that the others need not be moved to it."""
        if MASTER in kinds:
            kinds += (REMAINDER,)
        state = {kind: kept for kind, kept in self.operands.state.items() if kind in kinds}
        return self._replace(operands=self.operands._replace(state=state))


class Launches:
    """One batch for each variant among the tasks."""

    def __init__(
        self,
        backend: Backend,
        tasks: Sequence[Task],
        device: torch.device,
        line_chunks: Mapping[Axis, int] = MappingProxyType({}),
    ) -> None:
        by_variant: dict[Variant, list[Task]] = {}
        for task in tasks:
            by_variant.setdefault(task.variant, []).append(task)
        self._batches: list[tuple[Batch, list[int]]] = []
        for variant, alike in by_variant.items():
            operands = [task.operands for task in alike]
            batch = Batch(variant, operands, backend.chunk, device, line_chunks)
            self._batches.append((batch, [task.grad for task in alike if task.grad is not None]))

    def run(self, grads: Sequence[Tensor], launch: Launch) -> None:
        for batch, places in self._batches:
            if places:
                has_all = len(places) == len(grads)  # Places only ever rise.
                batch.bind(grads if has_all else list(map(grads.__getitem__, places)))
            launch(batch)
            batch.grads = ()  # Or zero_grad() could not free them.


def with_sums(
    tasks: Sequence[Task], counts: Sequence[int], parameters: int
) -> tuple[list[Task], list[int]]:
    """Gives each task so many places among the partial sums. Also returns each parameter's count.

    The tasks are in the order of their parameters.
    """
    by_parameter = [0] * parameters
    for task, count in zip(tasks, counts, strict=True):
        by_parameter[task.operands.parameter] = count
    places = zip(tasks, accumulate(counts, initial=0), strict=False)
    return [t._replace(operands=t.operands._replace(sums_at=at)) for t, at in places], by_parameter


class Meter:
    """Sums the squares of gradients on the device."""

    def __init__(
        self,
        backend: Backend,
        tasks: Sequence[Task],
        parameters: int,
        device: torch.device,
        away: Container[int] = (),
    ) -> None:
        """The gradients of the parameters that are `away` are brought there, one at a time."""
        counts = [o.lines.total or ceil_div(o.length, backend.chunk) for _, o, _ in tasks]
        tasks, by_parameter = with_sums(tasks, counts, parameters)
        # The lines' inverse denominators will be laid out like their sums.
        self.lines_at = {o.parameter: o.sums_at for _, o, _ in tasks}
        self.sums = Sums.allocate(by_parameter, 1, device)
        bare = [
            Task(Variant.for_measuring(v.grad_dtype), o._replace(weight=None, state={}), grad)
            for v, o, grad in tasks
        ]
        launches = partial(Launches, backend, device=device, line_chunks=backend.line_chunks)
        self._launches = launches([task for task in bare if task.operands.parameter not in away])
        self._visitors = [
            (task.grad, launches([task._replace(grad=0)]))
            for task in bare
            if task.operands.parameter in away and task.grad is not None
        ]
        self._backend, self._device = backend, device

    def run(self, grads: Sequence[Tensor]) -> None:
        measure = partial(self._backend.measure, sums=self.sums)
        self._launches.run(grads, measure)
        for place, launches in self._visitors:
            launches.run([grads[place].to(self._device)], measure)
            let_go(grads[place])


class Lane:
    """The fragments that one backend updates in one way. This class does it where they lie."""

    def __init__(
        self, backend: Backend, tasks: Sequence[Task], parameters: int, device: torch.device
    ) -> None:
        self.backend, self.device = backend, device
        counts = [ceil_div(task.operands.length, backend.chunk) for task in tasks]
        tasks, self._chunks = with_sums(tasks, counts, parameters)
        self._arrange(tasks)

    def new_sums(self, rows: int) -> Sums:
        return Sums.allocate(self._chunks, rows, self.device)

    def begin(self, inputs: Inputs, grads: Sequence[Tensor]) -> tuple[Inputs, Sequence[Tensor]]:
        """Called on every lane before any sweeps. Returns both as this lane needs them."""
        return inputs, grads

    def sweep(
        self, grads: Sequence[Tensor], launch: Launch, writes: bool, writes_weights: bool = False
    ) -> None:
        """Launch a kernel on every batch. It `writes` weights and state, or only weights."""
        self._launches.run(grads, launch)

    def _arrange(self, tasks: Sequence[Task]) -> None:
        self._launches = Launches(self.backend, tasks, self.device)
