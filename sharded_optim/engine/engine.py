"""The parts behind an optimizer, and the order in which a step uses them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter

import torch
from torch import Tensor

from sharded_optim.devices import is_capturing
from sharded_optim.engine import parameters, rewriting
from sharded_optim.engine.divided import DividedSlots
from sharded_optim.engine.lending import Lending
from sharded_optim.engine.pipeline import Pipeline
from sharded_optim.engine.plan import GroupSettings, OptionCheck, PlanKey, StepPlan
from sharded_optim.engine.reconcile import Reconciler
from sharded_optim.engine.rule import Annex, Rule
from sharded_optim.engine.setup import Setup
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.engine.stepper import Stepper
from sharded_optim.formats.storage import EMA_FIELD, Field
from sharded_optim.gradients import nccl
from sharded_optim.gradients.agreement import AVERAGING, STEP, Report
from sharded_optim.gradients.copies import CopyCheck
from sharded_optim.gradients.reducer import Reducer
from sharded_optim.kernels.formulas import Settings
from sharded_optim.kernels.work import Conditioning
from sharded_optim.offload.offloader import Offloader, select
from sharded_optim.options import Sharding
from sharded_optim.sharding.drift import WriteCheck, require_same_order
from sharded_optim.sharding.equalizing import equalize
from sharded_optim.sharding.partition import BucketPlan, Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.topology import Topology
from sharded_optim.state.store import GroupOptions, PublicState
from sharded_optim.weights import changes

_OPTION_NAMES = (
    *Settings._fields,
    "amsgrad or momentum",
    "maximize",
    "ema_decay",
    "a checksum of its other options",
)


class Engine:
    """Owns an optimizer's partition, state, gradients and step plan, and runs a step with them.
    Rules and options are passed in afresh each time, since scripts change them."""

    def __init__(self, setup: Setup, first: Sequence[Slot], public: PublicState) -> None:
        """The `first` parameters decide the device and the ranks. They are not yet admitted."""
        trainable = [slot for slot in first if slot.param.requires_grad]
        device = (trainable or first)[0].device if first else torch.device("cpu")
        sharding = setup.sharding or Sharding()
        offloader = Offloader(setup.offload, setup.backend, device)
        topology = Topology(setup.sharding, first, device)
        sends = setup.sharding is not None and sharding.stage >= 2 and sharding.reduce_grads
        sends_alone = sends and offloader.takes_gradients and topology.replicas.world == 1
        partition = Partition(topology, sharding, device, sends_alone)

        self.setup, self.device, self.partition = setup, device, partition
        self.state = ShardedState(partition, setup.precision, offloader, public)
        self.slots, self.everyone = partition.slots, partition.everyone
        self.stepper = Stepper(self.state)
        self.gradients = Reducer(partition, offloader)
        self._divided = DividedSlots(partition, offloader) if sharding.stage == 3 else None
        has_stages = partition.topology.stages > 1
        self._pipeline = Pipeline(partition, setup.precision) if has_stages else None
        self.reconciler = Reconciler(partition, self.state.store)
        self._copy_check, self._option_check = CopyCheck(partition), OptionCheck()
        self._write_check = WriteCheck(self.slots, self.everyone)
        self.lending = Lending(self.state, self.stepper.extensions)
        self._plan: StepPlan | None = None
        self._kinds: dict[int, type[Rule]] = {}  # Of each group's rule, which its state fits.
        self._shows_average = False
        self._has_loaded_state, self._has_new_cuts = False, True
        self._taken_over: str | None = None
        self._failure: str | None = None

    @property
    def annexes(self) -> list[Annex]:
        return [each.annex for each in self.stepper.extensions.values() if each.annex is not None]

    @property
    def states(self) -> list[ShardedState]:
        return [self.state, *(annex.state for annex in self.annexes)]

    def admit(
        self,
        new: Sequence[Slot],
        rules: Mapping[int, Rule],
        facts: dict[str, object],
        characterize: Callable[[Sequence[Slot]], None],
        is_constructing: bool,
    ) -> None:
        """Take on new groups, once every rank is known to have the same ones and `facts`."""
        self.partition.topology.locate(new)
        if self._pipeline and is_constructing:
            self._pipeline.join(new, self.setup.facts() | {"the class": facts["the optimizer"]})
        elif self._pipeline:
            self._pipeline.read_marks(new)
        characterize(new)
        takes_all = bool(self.setup.offload and self.setup.offload.params)
        stateful = (s for s in new if takes_all or s.treatment.fields or rules[s.group].ema_decay)
        select([slot for slot in stateful if not slot.split.follows], self.setup.offload)
        facts = self.setup.facts() | facts
        facts |= {f"parameter {s.index} of group {s.group}": parameters.describe(s) for s in new}
        if any(self.partition.copies(slot) > 1 for slot in new):
            facts["backend"] = self.state.offloader.backend.name  # All must compute the same bits.
        self.everyone.require_equal(facts, "Build the same model and optimizer on each")
        self.state.storages_for([slot for slot in new if slot.param.requires_grad])
        require_same_order(new, self.everyone)

        equalize(new, self.partition.topology)
        if self._pipeline and is_constructing:
            self._pipeline.equalize()
        if self._divided is not None:
            self._divided.admit(new, self.gradients)
        self._plan, is_first = None, not self.slots
        self.state.add(new)
        if not is_first:
            parameters.claim(new, self)
        try:
            self._take_on(new, rules)
        except BaseException:
            if is_first:  # An earlier optimizer of these parameters goes on working.
                self.retire("its constructor failed")
            raise
        parameters.claim(new, self)
        self._write_check.admit()
        self._warm_up()

    def step(self, rules: Sequence[Rule], conditioning: Conditioning) -> None:
        settings, formulas = GroupSettings(rules), [rule.formula() for rule in rules]
        maximizes, pipeline = [rule.maximizes for rule in rules], self._pipeline
        averages = [rule.ema_decay > 0 for rule in rules]
        self.settle()
        if is_capturing(self.device):
            self._require_replayable()
        if pipeline is None:
            report = self._agree(rules, settings, formulas, maximizes)
            indices, needing_parts = list(report.has_grad), []
        else:
            agree = partial(self._agree, rules, settings, formulas, maximizes)
            report = pipeline.together(STEP, agree, attrgetter("has_grad"))
            indices, needing_parts = pipeline.active(report.has_grad), pipeline.due
        # All ranks must make the same buckets, whichever experts have a gradient.
        anywhere = indices
        if report.siblings_with_grad or needing_parts:
            anywhere = sorted({*indices, *report.siblings_with_grad})
            self._place(
                self.slots[i] for i in sorted({*anywhere, *(s.index for s in needing_parts)})
            )
        plan = self._plan
        if plan is not None and plan.key[:3] == (indices, formulas, averages):
            active, owned = plan.active, plan.owned
        else:
            self._plan = plan = None
            self.lending.let_go_of_dropped_state()
            active, owned = self._enlist(indices, rules)
        for extension in self.stepper.extensions.values():
            extension.check(active)
        if pipeline is None:
            collected, terms = self.gradients.collect(report, owned), self.gradients.terms
        else:
            collected, terms = pipeline.collect(self.gradients, report, owned)
        self._copy_check.run(anywhere, owned, collected.grads)

        dtypes = list(map(attrgetter("dtype"), collected.grads))
        key = PlanKey(indices, formulas, averages, maximizes, terms, dtypes, self.gradients.away)
        is_steady = plan is not None and plan.key == key
        if plan is None or not is_steady:
            self._plan = plan = None  # So that two plans' buffers are never held at once.
            self._plan = plan = self.stepper.plan(key, rules, self.states)
        plan.settings.write(settings)
        # Until this is cleared, the state is refused, also by a save.
        self._failure = "a step was interrupted"
        for state in plan.states:
            state.consolidated = None
        try:
            run = partial(self.stepper.run, plan, rules, collected, self._on_device(conditioning))
            with self.lending.stepping(is_steady):
                if self._divided is None:
                    run()
                else:
                    self.lending.note_update(self._divided.step(active, key.grads_away, run))
            self._publish(plan.params, indices, pipeline.share_weights() if pipeline else ())
            self.state.offloader.forget_gradients()
        except BaseException as error:
            self._failure = f"a step failed halfway ({error!r})"
            raise
        self._failure = None
        self.gradients.end_step()
        self.stepper.skips.require_progress()

    def meet(self, call: str, across_stages: bool = False) -> None:
        """Begins a collective call. If ranks are in different calls, it raises on all of them."""
        if self._pipeline and across_stages:
            self._pipeline.together(call, partial(self.gradients.meet, call), lambda _: ())
        else:
            self.gradients.meet(call)

    def rewrite(self, fragments: Mapping[Slot, Tensor]) -> None:
        """Collective. Gives our fragments of these weights and their masters new values."""
        self.state.consolidated = None
        with self._writing_weights(), self.lending.changing_together():
            rewriting.write_masters(fragments, self.state)

    def follow_quantized_weights(self) -> None:
        """Collective. Does now what the next step would: a loaded weight wins over its master."""
        is_due = self._has_loaded_state or self.reconciler.sees_edits()
        if self.partition.quantized and any(self.everyone.gather_objects(is_due)):
            self.reconciler.run()

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Shows the moving average in the model for the block. Both ends are collective."""
        self.meet(AVERAGING, across_stages=True)
        self.settle()
        kept = {self.slots[i]: its for i, its in self.state.store.fields.items()}
        averages = {s: its[EMA_FIELD].codes for s, its in kept.items() if EMA_FIELD in its}
        with self._writing_weights():
            restore = rewriting.swap_in(averages, self.partition)
        self._shows_average = True
        try:
            yield
        finally:
            self._shows_average = False
            with self._writing_weights():
                restore()

    def settle(self) -> None:
        """Takes in the script's edits of weights and state, and raises if they are unusable."""
        self.require_ownership()
        self.partition.await_weights()
        is_intact = self._plan and self._plan.watch and self._plan.watch.is_intact()
        if self._failure or not is_intact:
            self._plan = None
            if self._divided is not None:
                self._divided.bring_back()
            self.partition.take_in_weights()
            self.take_in_edits()

    def discard_gradients(self, set_to_none: bool) -> None:
        self.gradients.discard(set_to_none)
        self.state.offloader.forget_gradients()

    def slots_of(self, params: Tensor | Iterable[Tensor] | None) -> list[Slot]:
        if params is None:
            return self.slots
        by_param = {slot.param: slot for slot in self.slots}
        given = [params] if isinstance(params, Tensor) else list(params)
        if any(param not in by_param for param in given):
            raise ValueError("a tensor was given that is not one of this optimizer's parameters")
        return [by_param[param] for param in given]

    def move_state(self, slots: Sequence[Slot], away: bool) -> None:
        self.take_in_edits()
        if not self.state.offloader.is_elsewhere:
            return
        self._plan = None  # It keeps the state alive where it is.
        self.state.offloader.release()
        if away:
            self.gradients.free_buffers()
        with self.lending.moving():
            for annex in self.annexes:
                annex.state.move([annex.slot_of[s] for s in slots if s in annex.slot_of], away)
            self.state.move(slots, away)

    def follow_moved_weights(self) -> None:
        """Lets go of the memory that divided weights have left. The next step brings them back."""
        self._plan = None
        self.partition.take_in_weights()

    def await_update(self) -> None:
        """Waits for a step that goes on in a thread. If that has failed, the state is torn."""
        try:
            self.state.offloader.await_update()
        except Exception as error:
            self._failure, self.state.offloader.update = f"a step failed halfway ({error!r})", None

    def lend_state(self, tensors: Iterable[Tensor] = ()) -> None:
        """The script is given the state, or these aliases of it, and may read them after a step."""
        self.await_update()
        if self._divided is not None:
            self._divided.note_lent_state(tensors)

    def take_in_edits(self) -> None:
        """Takes in the script's edits of `optimizer.state`. Call it before the state is used."""
        self.await_update()
        if self._failure is not None:
            raise RuntimeError(
                f"{self._failure}, so weights and state do not belong together: load a checkpoint"
            )
        for state in self.states:
            state.store.take_in_edits()

    def replace_state(
        self,
        state: ShardedState,
        fields: Mapping[int, Iterable[Field]],
        groups: GroupOptions,
        plan: BucketPlan | None = None,
        keep: Iterable[int] = (),
    ) -> None:
        """`ShardedState.replace` for one of our `states`."""
        if plan not in (None, state.partition.plan) and self.gradients.holds_gradients():
            raise RuntimeError("call step() or zero_grad() before loading this state dict")
        self._plan = None
        state.replace(fields, groups, plan, keep)
        self.gradients.follow_partition([slot for slot in self.slots if slot.placed])
        self._has_loaded_state, self._failure = True, None
        self.lending.note_update(None)

    @contextmanager
    def replacing_everything(self) -> Iterator[None]:
        """The weights are replaced too, so gradients of the old ones are dropped."""
        self.discard_gradients(set_to_none=True)
        try:
            with self.lending.changing_together():
                yield
        except BaseException as error:
            self._failure = f"a load failed halfway ({error!r})"
            raise

    def retire(self, reason: str) -> None:
        self.await_update()
        self._taken_over, self._plan = reason, None
        self.gradients.close()
        self.state.offloader.release()
        self.partition.release_weights()
        for state in self.states:
            state.store.drop_reservations()

    @property
    def is_in_use(self) -> bool:
        return self._taken_over is None

    def require_ownership(self) -> None:
        if self._taken_over is not None:
            raise RuntimeError(f"this optimizer was replaced: {self._taken_over}")
        self.await_update()
        self.require_no_ema_shown()

    def require_no_ema_shown(self) -> None:
        if self._shows_average:
            raise RuntimeError(
                "the model holds its averaged weights, which do not belong with the optimizer's "
                "state: step, save and load outside averaged_weights()"
            )

    @contextmanager
    def _writing_weights(self) -> Iterator[None]:
        """Publishes the fragments that the block writes outside a step."""
        self.partition.take_in_weights()
        self._has_loaded_state |= self.reconciler.sees_edits()
        placed = [slot for slot in self.slots if slot.placed]
        changes.settle(placed, "a call that writes the weights")
        with torch.no_grad():
            with changes.changing(placed):
                yield
            if self._pipeline:
                self._pipeline.share_weights(every=True)
            self._publish([slot.param for slot in placed], [slot.index for slot in placed], ())
        self.partition.await_weights()
        # FSDP2 may have kept gathered copies from a forward pass.
        for unit in {slot.split.fsdp for slot in placed}:
            if unit is not None:
                unit.reshard()

    def _publish(self, params: list[Tensor], indices: list[int], tied: Sequence[Slot]) -> None:
        """Our fragments of these weights have been written."""
        if tied:
            params, indices = params + [s.param for s in tied], indices + [s.index for s in tied]
        # Kernels write through addresses, so autograd has to be told.
        torch.autograd.graph.increment_version(params)
        self._write_check.note_versions()
        if self.partition.forward_order:
            self.partition.publish(set(indices))
        self.reconciler.note_writes()

    def _take_on(self, new: Sequence[Slot], rules: Mapping[int, Rule]) -> None:
        self._kinds |= {number: type(rule) for number, rule in rules.items()}
        self.gradients.admit(new)
        placed = self._place(slot for slot in new if slot.param.requires_grad)
        if self.setup.offload is not None:
            mirrored = sum(
                slot.part.length * max(slot.grad_dtype.itemsize, 4 * slot.part.is_cut)
                for slot in placed
                if slot.treatment.is_offloaded
            )
            groups = {number: rule.options for number, rule in rules.items()}
            self.state.reserve_offloaded(placed, groups, mirrored)
            with self.everyone.failing_together(OSError, MemoryError):
                self.gradients.reserve()
        for rule in {type(rule): rule for rule in rules.values()}.values():
            self.stepper.admit([s for s in new if type(rules[s.group]) is type(rule)], rule)

    def _warm_up(self) -> None:
        """Collective. Has NCCL take its memory now, while the card has room."""
        if self.everyone.link is None:
            return
        topology = self.partition.topology
        for replicas in (topology.replicas, topology.experts.replicas):
            replicas.warm_up(2 * self.partition.bucket_bytes())  # A ring sums in fp32.
        nccl.prepare_narrow_sending(self.partition)
        for extension in self.stepper.extensions.values():
            self.everyone.warm_up_messages(extension.peers())

    def _require_replayable(self) -> None:
        """A graph replays only the device's work, and would leave out what the host does."""
        sharding, has_peers = self.partition.sharding, self.everyone.world > 1
        obstacles = {
            "offloaded state": any(state.store.away for state in self.states),
            "ranks that communicate by gloo": has_peers and self.everyone.link is None,
            "stage 3": any(slot.part.is_divided for slot in self.slots),
            "overlap_gather=True": has_peers and sharding.overlap_gather,
            "an optimizer from shard()": any(s.treatment.has_keeper for s in self.slots),
        }
        for obstacle in filter(obstacles.get, obstacles):
            raise RuntimeError(f"a CUDA graph cannot capture a step with {obstacle}")

    def _place(self, slots: Iterable[Slot]) -> list[Slot]:
        if placed := self.state.place(slots):
            self.gradients.follow_partition(placed)
            self._plan, self._has_new_cuts = None, True
        return placed

    def _follow_loaded_state(self) -> None:
        for state in self.states:
            state.require_same_on_all_ranks()
        self.reconciler.run()
        self.stepper.skips.resume_after(self.state.store.steps)
        self._plan, self._has_loaded_state, self._has_new_cuts = None, False, True

    def _enlist(
        self, indices: Sequence[int], rules: Sequence[Rule]
    ) -> tuple[list[Slot], list[Slot]]:
        """Make these parameters ready to update. Returns all, and those that we hold a part of."""
        for number, kind in self._kinds.items():
            if type(rules[number]) is not kind:
                raise RuntimeError(
                    f"group {number} was changed to another rule: build a new optimizer"
                )
        active = [self.slots[index] for index in indices]
        self._place(active)
        self.state.allocate(active, [rule.options for rule in rules])
        if self._has_new_cuts:
            for extension in self.stepper.extensions.values():
                extension.follow_cuts()
            self._has_new_cuts = False
        return active, [slot for slot in active if slot.part.length > 0]

    def _agree(
        self,
        rules: Sequence[Rule],
        settings: GroupSettings,
        formulas: Sequence[int],
        maximizes: Sequence[bool],
    ) -> Report:
        report = Report(loaded_state=self._has_loaded_state or self.reconciler.sees_edits())
        if self.everyone.world > 1:
            width, report.written = len(Settings._fields), self._write_check.written()
            rows = (
                settings.values[at : at + width] for at in range(0, len(settings.values), width)
            )
            report.options = [
                x
                for row, rule, *more in zip(rows, rules, formulas, maximizes, strict=True)
                for x in (*row, *more, rule.ema_decay, rule.other_options())
            ]
        if self._divided is not None:
            report.written = {*report.written, *self._divided.edited()}
        agreed = self.gradients.agree(report, _OPTION_NAMES)
        self._option_check.run(rules, settings)  # After the vote, so that all ranks raise.
        if agreed.written:
            changes.settle((self.slots[index] for index in sorted(agreed.written)), STEP)
            self._write_check.run(agreed.written)
        if agreed.loaded_state:
            self._follow_loaded_state()
        return agreed

    def _on_device(self, conditioning: Conditioning) -> Conditioning:
        if (scale := conditioning.loss_scale) is None:
            return conditioning
        dtype = torch.promote_types(scale.dtype, torch.float32)
        return conditioning._replace(loss_scale=scale.reshape(()).to(self.device, dtype))
