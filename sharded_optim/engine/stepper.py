"""The device's part of a step: measure the gradients, prepare the coefficients, and update."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from sharded_optim.devices import Uploaded, is_capturing, require_no_capture
from sharded_optim.engine.plan import PlanKey, SettingsTable, StepPlan, Watch
from sharded_optim.engine.requantize import Requantizer, update_and_measure
from sharded_optim.engine.rule import Extension, Rule, Step
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.engine.skips import SkipLog
from sharded_optim.formats.noise import key_from_seed
from sharded_optim.formats.storage import AVERAGE, EMA_FIELD, MASTER
from sharded_optim.gradients.reducer import Collected
from sharded_optim.kernels.formulas import Coefficients, Formula, Traits
from sharded_optim.kernels.lanes import Lane, Meter, Task
from sharded_optim.kernels.work import Conditioning, Gradients, Status, StepInputs, StepTables, Sums
from sharded_optim.offload.lane import StreamedLane, Update
from sharded_optim.sharding.slot import Slot

_TERMS = Traits._fields.index("terms")


class Stepper:
    def __init__(self, state: ShardedState) -> None:
        self._state, self._backend = state, state.offloader.backend
        self._job = state.partition.topology.job
        self.skips = SkipLog(state.device)
        self.squared_norm = torch.zeros((), dtype=torch.float64, device=state.device)
        self.extensions: dict[type[Rule], Extension] = {}
        self._captured: list[StepPlan] = []
        self._has_factors = False  # Whether the last step divided the terms by the script's.

    def admit(self, slots: Sequence[Slot], rule: Rule) -> None:
        """Collective. These parameters of one class of rule have been added to the state."""
        if extension := self.extensions.get(type(rule)) or rule.new_extension(self._state):
            self.extensions[type(rule)] = extension
            extension.admit(slots)

    def plan(
        self, key: PlanKey, rules: Sequence[Rule], watched: Sequence[ShardedState] = ()
    ) -> StepPlan:
        state, slots, device = self._state, self._state.slots, self._state.device
        require_no_capture(device)
        active = [slots[index] for index in key.active]
        owned = [slot for slot in active if slot.part.length > 0]
        tasks = [
            state.task(slot, key.formulas[slot.group], dtype, place, key.averages[slot.group])
            for place, (slot, dtype) in enumerate(zip(owned, key.grad_dtypes, strict=True))
        ]
        meter = Meter(self._backend, tasks, len(slots), device, key.grads_away)
        tasks = [_with_lines_at(task, meter.lines_at[task.operands.parameter]) for task in tasks]
        requantizer = None
        if state.partition.quantized:
            requantizer = Requantizer(state.partition, (s for s in active if s.is_quantized))
            tasks = list(map(requantizer.marked, tasks))
            requantizer.lanes = state.lanes(requantizer.tasks(tasks))
        phases = [
            extension.plan([s for s in active if type(rules[s.group]) is kind], tasks, meter)
            for kind, extension in self.extensions.items()
        ]
        for phase in phases:
            tasks = [task for task in map(phase.adapt, tasks) if task is not None]

        is_active, settings = set(key.active), SettingsTable(len(rules), device)
        lanes = state.lanes(tasks)
        terms = [-n if key.maximizes[s.group] else n for s, n in zip(slots, key.terms, strict=True)]
        traits = [
            Traits(s.group, s.index in is_active, s.treatment.lr_ratio, s.treatment.decays, count)
            for s, count in zip(slots, terms, strict=True)
        ]
        shape, status = (len(slots), len(Coefficients._fields)), self.skips.status
        tables = StepTables(
            settings.table,
            state.floats(traits).view(-1, len(Traits._fields)),
            torch.full(shape, torch.nan, dtype=torch.float64, device=device),
            state.store.steps,
            status,
            self.squared_norm,
        )
        noise_key = key_from_seed(state.precision.seed)
        shares = state.floats([s.split.is_counted / state.partition.copies(s) for s in slots])
        signed_terms = state.floats(terms)
        inputs = StepInputs(tables.coefficients, tables.steps, status[Status.SKIP], noise_key)
        gains = None
        if any(key.averages):
            inputs = inputs._replace(average_gains=torch.empty_like(shares))
            gains = Uploaded(cast(Tensor, inputs.average_gains))
        return StepPlan(
            key=key,
            watch=Watch(watched) if watched else None,
            active=active,
            params=[slot.param for slot in active],
            states=watched,
            owned=owned,
            settings=settings,
            tables=tables,
            inputs=inputs,
            shares=shares,
            terms=signed_terms,
            weights=shares / signed_terms.square(),
            has_blocks=any(slot.treatment.blocks for slot in active),
            meter=meter,
            phases=phases,
            lanes=lanes,
            lane_sums=[lane.new_sums(1) for lane in lanes],
            resting=state.lanes(self._resting_tasks(key)),
            average_gains=gains,
            requantizer=requantizer,
        )

    def run(
        self,
        plan: StepPlan,
        rules: Sequence[Rule],
        collected: Collected,
        conditioning: Conditioning,
        may_defer: bool = False,
    ) -> Update | None:
        """The plan's settings have been written. Returns the part that goes on in a thread."""
        if is_capturing(self._state.device):  # The graph holds only the addresses of its tables.
            self._captured.append(plan)
        grads = Gradients(collected.grads)
        if collected.factors is not None or self._has_factors:
            # A replay leaves its factors in the tables, and does not tell us.
            self._has_factors = collected.factors is not None or bool(self._captured)
            factors = 1 if collected.factors is None else collected.factors
            terms = plan.tables.traits[:, _TERMS].copy_(plan.terms / factors)
            torch.div(plan.shares, terms.square(), out=plan.weights)
        squares = None if plan.has_blocks else collected.squares  # Blocks need the sums of lines.
        # With no clip, guard or phase, nothing waits for the norm and the update measures it.
        if squares is None and (
            conditioning.guard or conditioning.max_norm is not None or plan.phases
        ):
            plan.meter.run(grads)
            squares = plan.meter.sums.totals
            if self._job.world > 1:
                squares = squares[0] @ plan.weights
                if conditioning.loss_scale is not None:  # NaN on any rank skips the step on all.
                    squares.add_(conditioning.loss_scale * 0)
                self._job.sum(squares)
        self._backend.prepare(plan.tables, squares, conditioning)

        if plan.average_gains is not None:
            gains = [1 - rule.ema_decay for rule in rules]
            plan.average_gains.write([gains[slot.group] for slot in self._state.slots])
        maxima: list[Tensor] = []
        update = partial(_update, plan.requantizer, maxima)
        step = Step(grads, plan.inputs, plan.lanes, rules, update)
        for phase in plan.phases:
            step = phase.run(step)
        # Scales that span ranks, and a norm that the update measures, need its end.
        may_defer &= squares is not None and not (plan.requantizer and plan.requantizer.lanes)
        last = plan.lanes[-1] if may_defer and plan.lanes else None
        later = last if isinstance(last, StreamedLane) and last.can_run_later else None
        now = plan.lanes if later is None else plan.lanes[:-1]
        update(now, step.grads, step.inputs, plan.lane_sums if squares is None else None)
        if plan.resting:
            update(plan.resting, [], plan.inputs)
        if plan.requantizer is not None:
            plan.requantizer.run(maxima, step.inputs.skip)
        if squares is None:
            self._take_norm_from_lanes(plan, conditioning.loss_scale)
        if conditioning.guard:
            self.skips.poll()
        if later is None:
            return None
        inputs, pieces = later.begin(step.inputs, step.grads)
        launch = partial(later.backend.update, inputs=inputs)
        return None if inputs.skip else later.start(pieces, launch)

    def _resting_tasks(self, key: PlanKey) -> list[Task]:
        if not any(key.averages):
            return []
        state, active, tasks = self._state, set(key.active), []
        for index, fields in sorted(state.store.fields.items()):
            slot = state.slots[index]
            is_averaged = EMA_FIELD in fields and key.averages[slot.group]
            if is_averaged and slot.part.length and index not in active:
                task = state.task(slot, Formula.HOLD, torch.float32, None, averages=True)
                tasks.append(task.keeping(MASTER, AVERAGE))
        return tasks

    def _take_norm_from_lanes(self, plan: StepPlan, loss_scale: Tensor | None) -> None:
        total = self.squared_norm.zero_()
        for sums in plan.lane_sums:
            total += sums.totals[0].to(total.device) @ plan.weights
        self._job.sum(total)
        if loss_scale is not None:
            total /= loss_scale.double().square()


def _update(
    requantizer: Requantizer | None,
    maxima: list[Tensor],
    lanes: Sequence[Lane],
    grads: Sequence[Tensor],
    inputs: StepInputs,
    sums: Sequence[Sums] | None = None,
) -> None:
    """Adds to `maxima` what each lane has found in the masters of quantized weights."""
    begun = [lane.begin(inputs, grads) for lane in lanes]
    for number, (lane, (its_inputs, its_grads)) in enumerate(zip(lanes, begun, strict=True)):
        its_sums = None if sums is None else sums[number]
        update = partial(lane.backend.update, inputs=its_inputs, sums=its_sums)
        if requantizer is not None:
            found = next((x for x in maxima if x.device == lane.device), None)
            if found is None:
                maxima.append(found := requantizer.zeros(lane.device))
            update = partial(update_and_measure, update, found)
        lane.sweep(its_grads, update, writes=True)


def _with_lines_at(task: Task, place: int) -> Task:
    return task._replace(operands=task.operands._replace(lines_at=place))
