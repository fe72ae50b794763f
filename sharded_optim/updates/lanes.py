"""Groups fragments into launches, and turns the sums of their chunks into those of parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from sharded_optim.devices import upload
from sharded_optim.kernels.work import Backend, Batch, Operands, Scaling, StepInputs, Variant
from sharded_optim.layout.buckets import ceil_div

Launch = Callable[[Batch], None]
Inputs = TypeVar("Inputs", StepInputs, Scaling, Tensor)
Arguments = tuple[StepInputs, Sequence[Tensor]]


class Task(NamedTuple):
    variant: Variant
    operands: Operands
    grad: int | None  # Its place in the list of gradients, if it needs one.


class Segments:
    """Sums consecutive stretches of a float64 vector, in a fixed order."""

    def __init__(self, lengths: Tensor, device: torch.device) -> None:
        self.total = int(lengths.sum())
        self._offsets = upload(torch.cat([lengths.new_zeros(1), lengths.cumsum(0)]), device)

    @classmethod
    def by_parameter(cls, lengths: dict[int, int], count: int, device: torch.device) -> Segments:
        every = [lengths.get(parameter, 0) for parameter in range(count)]
        return cls(torch.tensor(every, dtype=torch.int64, device="cpu"), device)

    def vector(self) -> Tensor:
        return self._offsets.new_empty(self.total, dtype=torch.float64)

    def sum(self, vector: Tensor) -> Tensor:
        if self.total == 0:
            return vector.new_zeros(len(self._offsets) - 1)
        # Checking the offsets would wait for the device.
        return torch.segment_reduce(vector, "sum", offsets=self._offsets, unsafe=True, initial=0)


class Launches:
    """One batch for each variant among the tasks."""

    def __init__(
        self, backend: Backend, tasks: Sequence[Task], device: torch.device, by_lines: bool = False
    ) -> None:
        by_variant: dict[Variant, list[Task]] = {}
        for task in tasks:
            by_variant.setdefault(task.variant, []).append(task)
        self._batches = []
        for variant, alike in by_variant.items():
            chunk = backend.line_chunks[variant.axis] if by_lines else backend.chunk
            batch = Batch(variant, [task.operands for task in alike], chunk, device, by_lines)
            self._batches.append((batch, [t.grad for t in alike if t.grad is not None]))

    def run(self, grads: Sequence[Tensor], launch: Launch) -> None:
        for batch, places in self._batches:
            if places:
                batch.bind(list(map(grads.__getitem__, places)))
            launch(batch)
            batch.grads = ()  # Or zero_grad() could not free them.


class Lane:
    """The fragments that one backend works on in one way: here, where they lie."""

    def __init__(
        self, backend: Backend, tasks: Sequence[Task], parameters: int, device: torch.device
    ) -> None:
        """`tasks` are in the order of their parameters."""
        self.backend, self.device = backend, device
        chunks = {t.operands.parameter: ceil_div(t.operands.length, backend.chunk) for t in tasks}
        self.chunks = Segments.by_parameter(chunks, parameters, device)
        places = zip(tasks, accumulate(chunks.values(), initial=0), strict=False)
        self._arrange([t._replace(operands=t.operands._replace(sums_at=at)) for t, at in places])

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
