"""A step of Adam, with the phases that the other rules fill in."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim.devices import is_capturing, require_no_capture, upload
from sharded_optim.formats.noise import key_from_seed
from sharded_optim.formats.storage import FIELDS
from sharded_optim.hyperparameters import Group, SettingsTable
from sharded_optim.kernels.work import Backend, Formula, Operands, StepInputs, Variant
from sharded_optim.layout.slot import Slot
from sharded_optim.memo import each
from sharded_optim.options import Precision
from sharded_optim.rules import adam
from sharded_optim.sharding.partition import Partition
from sharded_optim.state.store import StateStore
from sharded_optim.updates.lanes import Arguments, Lane, Task
from sharded_optim.updates.requantize import Requantizer, update_and_measure

# From the tasks whose state is on the device, the others, and the number of parameters.
LaneMaker = Callable[[Sequence[Task], Sequence[Task], int], list[Lane]]


class Conditioning(NamedTuple):
    """How gradients are treated on their way into the rule."""

    loss_scale: Tensor | None
    max_norm: float | None
    guard: bool


class Outcome(NamedTuple):
    norm: Tensor
    skipped: Tensor


class Step(NamedTuple):
    """What is known once the gradients are measured. Vectors have a value for each parameter."""

    groups: Sequence[Group]
    grads: Sequence[Tensor]
    grad_factor: Tensor
    skipped: Tensor


class AdamUpdater:
    rule = "adam"
    _can_measure_while_updating = True

    def __init__(
        self,
        backend: Backend,
        partition: Partition,
        store: StateStore,
        precision: Precision,
        make_lanes: LaneMaker,
    ) -> None:
        self.backend, self._make_lanes = backend, make_lanes
        self._partition, self._store, self._device = partition, store, partition.device
        self._stochastic = precision.rounding == "stochastic"
        self._noise_key = key_from_seed(precision.seed)
        self._captured: list[object] = []
        self._not_skipped = torch.zeros((), dtype=torch.int64, device=self._device)
        self._no_lines = torch.zeros(1, dtype=torch.float64, device=self._device)
        self.release()

    def follow(self, terms: Sequence[int]) -> None:
        """Parameters were added. A parameter's gradient is the sum of so many `terms`."""
        slots = self._partition.slots
        self._settings = SettingsTable(slots, self._device)
        self._terms = self._floats(terms)
        self._means = self._terms.reciprocal()
        # Every element counts once in a sum over ranks, however many of them hold it.
        self._shares = self._floats([1 / self._partition.copies(slot) for slot in slots])
        self._norm_weights = self._shares / self._terms.square()
        self.release()

    def release(self) -> None:
        """Drop the work tables, which keep state alive."""
        self._key: object = None
        self._lanes: list[Lane] = []
        self._requantizer: Requantizer | None = None

    def forget_cuts(self) -> None:
        """Loading may have moved them. All ranks are told together."""

    def prepare(
        self,
        active: Sequence[int],
        owned: Sequence[Slot],
        grads: Sequence[Tensor],
        amsgrad: Sequence[bool],
    ) -> None:
        """Work tables are rebuilt only when something other than a gradient's address changed."""
        generations = self._partition.generation, self._store.generation
        key = generations, active, amsgrad, each("dtype", grads)
        if key != self._key:
            require_no_capture(self._device)
            self._key, self._lanes = None, []
            pairs = enumerate(zip(owned, grads, strict=True))
            tasks = [self._task(s, g.dtype, amsgrad[s.group], at) for at, (s, g) in pairs]
            self._build(self._prepare_quantized(tasks, set(active)))
            is_active = torch.zeros(len(self._terms), dtype=torch.int64, device="cpu")
            is_active[list(active)] = 1
            self._is_active = upload(is_active, self._device)
            self._key = key

    def run(
        self, groups: Sequence[Group], grads: Sequence[Tensor], conditioning: Conditioning
    ) -> Outcome:
        scale, max_norm, guard = conditioning
        if is_capturing(self._device):  # The graph holds only the addresses of our tables.
            self._captured.append([v for v in vars(self).values() if v is not self._captured])
        factor, weights, skipped, norm = self._means, self._norm_weights, self._not_skipped, None
        if scale is not None:
            scale = scale.reshape(()).to(self._device, torch.float64)
            factor, weights = factor / scale, weights / scale.square()
        # With no clip and no guard, nothing waits for the norm and the update measures it.
        if guard or max_norm is not None or not self._can_measure_while_updating:
            norm = self._norm(self._measure(grads), weights)
            if guard:
                skipped = (norm < torch.inf).logical_not().long()
            if max_norm is not None:
                factor = factor / (norm / max_norm).clamp(min=1)

        self._store.steps.add_(self._is_active > skipped if guard else self._is_active)
        inputs = self._take_statistics(Step(groups, grads, factor, skipped))
        squares = self._update(grads, inputs, measure=norm is None)
        return Outcome(self._norm(squares, weights) if norm is None else norm, skipped)

    def _task(self, slot: Slot, grad_dtype: torch.dtype, amsgrad: bool, grad: int) -> Task:
        assert slot.home is not None
        storage, fields = self._store.storages[slot.index], self._store.fields[slot.index]
        if slot.is_quantized:
            storage = replace(storage, master="none")  # The master stands in for the weight.
        stochastic = self._stochastic and storage.uses_noise
        numbering = slot.box.numbering(slot.order)
        has_gaps = stochastic and numbering.run > 0
        operands = Operands(
            slot.index,
            slot.start,
            slot.stop - slot.start,
            slot.own_part(slot.home) if slot.has_weight and not slot.is_quantized else None,
            {field: fields[field] for field in FIELDS if field in fields},
            numbering=numbering,
        )
        variant = Variant(storage, grad_dtype, Formula(amsgrad), stochastic, has_gaps=has_gaps)
        return Task(variant, operands, grad)

    def _build(self, tasks: Sequence[Task]) -> None:
        self._lanes, self._meter = self._lanes_for(tasks), self._meter_for(tasks)

    def _meter_for(self, tasks: Sequence[Task]) -> Lane:
        whole = [for_measuring(task) for task in tasks if not task.variant.axis]
        return Lane(self.backend, whole, len(self._terms), self._device)

    def _prepare_quantized(self, tasks: list[Task], active: Container[int]) -> list[Task]:
        if slots := self._partition.quantized():
            requantizer = Requantizer(self._partition, (s for s in slots if s.index in active))
            self._requantizer, tasks = requantizer, list(map(requantizer.marked, tasks))
            requantizer.lanes = self._lanes_for(requantizer.tasks(tasks))
        return tasks

    def _lanes_for(self, tasks: Sequence[Task]) -> list[Lane]:
        here, away = (
            [task for task in tasks if (task.operands.parameter in self._store.away) is is_away]
            for is_away in (False, True)
        )
        return self._make_lanes(here, away, len(self._terms))

    def _measure(self, grads: Sequence[Tensor]) -> Tensor:
        """This rank's sum of squared gradients for each parameter."""
        squares = self._meter.chunks.vector()
        self._meter.sweep(grads, partial(self.backend.chunk_squares, squares=squares), writes=False)
        return self._meter.chunks.sum(squares)

    def _norm(self, squares: Tensor, weights: Tensor) -> Tensor:
        """Summed in float64, it is finite exactly when all gradients are: it is the flag too."""
        total = (squares * weights).sum()
        self._partition.everyone.sum(total)
        return total.sqrt()

    def _take_statistics(self, step: Step) -> StepInputs:
        settings = self._settings.read(step.groups)
        return self._inputs(adam.coefficients(settings, self._store.steps, step.grad_factor), step)

    def _inputs(self, coefficients: adam.Coefficients, step: Step) -> StepInputs:
        table = torch.stack(coefficients, dim=1)
        return StepInputs(table, self._store.steps, step.skipped, self._no_lines, self._noise_key)

    def _update(self, grads: Sequence[Tensor], inputs: StepInputs, measure: bool) -> Tensor:
        total, maxima = torch.zeros_like(self._terms), []
        for lane, (its_inputs, its_grads) in self._begin_lanes(inputs, grads):
            squares = lane.chunks.vector() if measure else None
            update = partial(lane.backend.update, inputs=its_inputs, squares=squares)
            if self._requantizer is not None:
                maxima.append(self._requantizer.zeros(lane.device))
                update = partial(update_and_measure, update, maxima[-1])
            lane.sweep(its_grads, update, writes=True)
            if squares is not None:
                total += lane.chunks.sum(squares).to(self._device)
        if self._requantizer is not None:
            self._requantizer.run(maxima, inputs.skip)
        return total

    def _begin_lanes(
        self, inputs: StepInputs, grads: Sequence[Tensor]
    ) -> list[tuple[Lane, Arguments]]:
        return [(lane, lane.begin(inputs, grads)) for lane in self._lanes]

    def _floats(self, values: Sequence[float]) -> Tensor:
        return upload(torch.tensor(values, dtype=torch.float64, device="cpu"), self._device)


def for_measuring(task: Task) -> Task:
    variant = Variant.for_measuring(task.variant.grad_dtype, task.variant.axis)
    return Task(variant, task.operands._replace(weight=None, state={}), task.grad)
