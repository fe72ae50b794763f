"""The parts behind an optimizer, and the order in which a step uses them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from numbers import Real

import torch
from torch import Tensor

from sharded_optim import parameters
from sharded_optim.formats.storage import Storage, resolve_storage
from sharded_optim.gradients.copies import CopyCheck
from sharded_optim.gradients.local import LocalGradients
from sharded_optim.gradients.reducer import GradientReducer
from sharded_optim.hyperparameters import Group, host_rates
from sharded_optim.kernels import BACKENDS, select_backend
from sharded_optim.layout.slot import Slot
from sharded_optim.memo import Memo, each
from sharded_optim.offload.offloader import Offloader, select
from sharded_optim.options import DefaultSize, Offload, Precision, Sharding, require_choice
from sharded_optim.sharding.partition import Partition, Plan, require_distinct_memory
from sharded_optim.sharding.topology import Topology
from sharded_optim.state.store import PublicState, StateStore, size_of
from sharded_optim.updates.adam import AdamUpdater, Conditioning, Outcome
from sharded_optim.updates.requantize import Reconciler

Enlisted = tuple[list[Slot], list[Slot]]


@dataclass(frozen=True)
class Setup:
    """The options of a whole optimizer. With no `sharding` it has no replicas."""

    max_grad_norm: float | None
    skip_nonfinite: bool
    sharding: Sharding | None
    precision: Precision
    offload: Offload | None
    backend: str

    def __post_init__(self) -> None:
        limit = self.max_grad_norm
        if limit is not None and not (isinstance(limit, Real) and float(limit) > 0):
            raise ValueError(f"max_grad_norm must be positive, or None, not {limit!r}")
        for kind in (Sharding, Precision, Offload):
            name = kind.__name__
            if not isinstance(value := getattr(self, name.lower()), kind | None):
                raise TypeError(f"{name.lower()} must be a sharded_optim.{name}, not {value!r}")
        require_choice("backend", self.backend, BACKENDS)

    def facts(self) -> dict[str, object]:
        """What must be the same on every rank."""
        names = [f.name for f in fields(Sharding) if not f.name.endswith("group")]
        return {
            "max_grad_norm": self.max_grad_norm,
            "skip_nonfinite": self.skip_nonfinite,
            "precision": repr(self.precision),
            "where the update runs": self.offload and self.offload.compute,
            **{name: getattr(self.sharding, name, None) for name in names},
            "whether bucket_mb was given": self.sharding
            and not isinstance(self.sharding.bucket_mb, DefaultSize),
        }


class Engine:
    """Groups are passed in afresh, under the rule's names, since scripts change them."""

    def __init__(
        self,
        setup: Setup,
        updater: type[AdamUpdater],
        first: Sequence[Slot],
        public: PublicState,
        topology: Topology | None = None,
    ) -> None:
        """The `first` parameters decide the device and the ranks. They are not yet admitted."""
        trainable = [slot for slot in first if slot.param.requires_grad]
        device = (trainable or first)[0].device if first else torch.device("cpu")
        sharding, backend_name = setup.sharding or Sharding(), setup.backend
        if backend_name == "cpu" and setup.offload and setup.offload.compute == "cpu":
            backend_name = "cpu" if device.type == "cpu" else "auto"  # Norms are the device's.
        backend = select_backend(backend_name, device)

        self.setup, self.public, self.device = setup, public, device
        self.topology = topology or Topology(setup.sharding, first, device)
        self.partition = Partition(self.topology, sharding, device)
        self.slots, self.everyone = self.partition.slots, self.topology.everyone
        self.offloader = Offloader(setup.offload, backend, device)
        self.store = StateStore(device, self.offloader.place)
        self.updater = updater(
            backend, self.partition, self.store, setup.precision, self.offloader.lanes
        )
        listener = self.offloader.mirror.send if self.offloader.mirror else None
        self.gradients = LocalGradients(self.partition, listener)
        if self.partition.comm.world > 1 and sharding.reduce_grads:
            self.gradients = GradientReducer(self.partition, sharding, listener)
        self._copy_check = CopyCheck(self.partition)
        self.reconciler = Reconciler(self.partition, self.store)
        self._enlisted: Memo[Enlisted] = Memo()
        self._loaded_state = False
        self._taken_over: str | None = None
        self._failure: str | None = None

    def admit(
        self,
        new: Sequence[Slot],
        groups: Sequence[Group],
        facts: dict[str, object],
        characterize: Callable[[Sequence[Slot]], None],
    ) -> None:
        """Take on parameters, once every rank is known to have the same ones and `facts`."""
        self.topology.locate(new)
        characterize(new)
        select([slot for slot in new if slot.has_moments], self.setup.offload)
        facts = self.setup.facts() | facts
        facts |= {f"parameter {s.index} of group {s.group}": parameters.describe(s) for s in new}
        if any(self.partition.copies(slot) > 1 for slot in new):
            facts["backend"] = self.updater.backend.name  # All must then compute the same bits.
        self.everyone.require_equal(facts, "Build the same model and optimizer on each")
        trainable = [slot for slot in new if slot.param.requires_grad]
        self._storages_for(trainable)

        self.topology.equalize(new)
        parameters.claim(new, self)
        self.slots += new
        self.store.grow(self.slots, self.public)
        replicas = self.partition.comm.world
        self.updater.follow([replicas if self.gradients.reduces(s) else 1 for s in self.slots])
        self._place(trainable, groups)
        if self.setup.offload is not None:
            self._reserve_offloaded(trainable, groups)

    def step(self, groups: Sequence[Group], conditioning: Conditioning) -> Outcome:
        self.require_ownership()
        self.partition.check_weights()
        self.take_in_edits()

        loaded = self._loaded_state or self.reconciler.sees_edits()
        report = self.gradients.agree(host_rates(groups), loaded)
        if report.loaded_state:
            self.require_same_state()
            self.updater.forget_cuts()
            self.reconciler.run()
            self._loaded_state = False
        indices = list(report.has_grad)
        active, owned = self.enlist(indices, groups)
        grads = self.gradients.collect(report, owned)
        self._copy_check.run(active, owned, grads)

        if (doubt := self.gradients.doubt()) is not None:  # NaN reaches all ranks in the norm.
            scale = 1.0 if conditioning.loss_scale is None else conditioning.loss_scale
            conditioning = Conditioning(
                torch.where(doubt, torch.nan, scale), conditioning.max_norm, True
            )

        self.updater.prepare(indices, owned, grads, _amsgrad_of(groups))
        try:
            outcome = self.updater.run(groups, grads, conditioning)
        except OSError as error:
            self._failure = f"a step failed halfway ({error})"
            raise

        # Kernels write through addresses, so autograd has to be told.
        torch.autograd.graph.increment_version(each("param", active))
        self.partition.publish(set(indices))
        self.reconciler.note_writes()
        self.gradients.end_step(report.has_grad)
        self.offloader.forget_gradients()
        return outcome

    def enlist(self, indices: Sequence[int], groups: Sequence[Group]) -> Enlisted:
        """Make these parameters ready to update. Returns all, and those that we hold a part of."""
        key = indices, _amsgrad_of(groups), self.partition.generation, self.store.generation
        return self._enlisted.get(key, lambda: self._enlist(indices, groups))

    def discard_gradients(self, set_to_none: bool) -> None:
        self.gradients.discard(set_to_none)
        self.offloader.forget_gradients()

    def reduces(self) -> bool:
        return any(map(self.gradients.reduces, self.slots))

    def slots_of(self, params: Tensor | Iterable[Tensor] | None) -> list[Slot]:
        if params is None:
            return self.slots
        by_param = {slot.param: slot for slot in self.slots}
        given = [params] if isinstance(params, Tensor) else list(params)
        if any(param not in by_param for param in given):
            raise ValueError("a tensor was given that is not one of this optimizer's parameters")
        return [by_param[param] for param in given]

    def allocate(self, slots: Iterable[Slot], groups: Sequence[Group]) -> None:
        self.store.allocate(_with_amsgrad(slots, groups), self.public)

    def move_state(self, slots: Sequence[Slot], away: bool) -> None:
        """State that the options offload stays away."""
        self.take_in_edits()
        if not self.offloader.is_elsewhere:
            return
        slots = [slot for slot in slots if slot.has_moments and not slot.is_offloaded]
        if away:
            leaving = (s.index for s in slots if s.index not in self.store.away)
            self.offloader.require_host_memory(self.store.nbytes(leaving), 0, None)
            self.gradients.free_buffers()
        self.updater.release()
        self.offloader.release()
        self.store.move(slots, away, self.public)

    def take_in_edits(self) -> None:
        """To be called before the state is used."""
        if self._failure is not None:
            raise RuntimeError(
                f"{self._failure}, so weights and state do not belong together: load a checkpoint"
            )
        self.store.take_in_edits(self.slots, self.public)

    def replace_state(
        self,
        amsgrad: dict[int, bool],
        groups: Sequence[Group],
        plan: Plan | None = None,
        keep: Iterable[int] = (),
    ) -> None:
        """Leave zeroed state for just the parameters in `amsgrad`, ready to be loaded into.

        A shard fits only the `plan` that it was cut from. State in `keep` is left as it is.
        """
        wanted = [self.slots[index] for index in amsgrad]
        if plan is not None and plan != self.partition.plan:
            self._rearrange(plan)
            wanted, keep = [s for s in self.slots if s.param.requires_grad or s in wanted], ()
        self._place([slot for slot in wanted if not slot.placed], groups)
        self.updater.release()
        for index in self.store.fields.keys() - set(keep):
            self.store.drop(index)
            self.public.pop(self.slots[index].param, None)
            self.store.drop_reservations()  # They may share a file with what was dropped.
        self.store.allocate({self.slots[i]: flag for i, flag in amsgrad.items()}, self.public)
        self.store.reserve(
            _with_amsgrad((s for s in self.slots if s.is_offloaded and s.placed), groups)
        )
        self._loaded_state, self._failure = True, None

    @contextmanager
    def replacing_everything(self) -> Iterator[None]:
        """Weights too, so gradients of the old ones are dropped."""
        self.discard_gradients(set_to_none=True)
        for slot in self.slots:
            slot.grad = None
        try:
            yield
        except BaseException as error:
            self._failure = f"a load failed halfway ({error!r})"
            raise

    def require_same_state(self) -> None:
        if self.everyone.world > 1:
            steps = self.store.steps.tolist()
            facts: dict[str, object] = {
                f"the step count and state of {self.slots[i].label}": (steps[i], sorted(kept))
                for i, kept in self.store.fields.items()
            }
            facts["the buckets"] = self.partition.plan
            self.everyone.require_equal(facts, "Load state from the same checkpoint on every rank")

    def retire(self, reason: str) -> None:
        self._taken_over = reason
        self.partition.await_weights()
        self.gradients.close()
        self.updater.release()
        self.offloader.release()
        self.store.drop_reservations()
        for bucket in self.partition.buckets:
            bucket.weights = None
        for slot in self.slots:
            slot.home = None
        self.partition.generation += 1

    def require_ownership(self) -> None:
        if self._taken_over is not None:
            raise RuntimeError(f"this optimizer was replaced: {self._taken_over}")

    def _enlist(self, indices: Sequence[int], groups: Sequence[Group]) -> Enlisted:
        active = [self.slots[index] for index in indices]
        if unplaced := [slot for slot in active if not slot.placed]:
            self._place(unplaced, groups)
        self.allocate(active, groups)
        return active, [slot for slot in active if slot.stop > slot.start]

    def _storages_for(self, slots: Sequence[Slot]) -> dict[int, Storage]:
        """Raises if any of these parameters cannot be trained."""
        for slot in slots:
            if not slot.placed:
                slot.describe()  # It may have been cast while it was frozen.
            parameters.require_trainable(slot, self.device)
        require_distinct_memory(list({*slots, *(s for s in self.slots if s.placed)}))
        return {slot.index: _storage_of(slot, self.setup.precision) for slot in slots}

    def _place(self, slots: Sequence[Slot], groups: Sequence[Group]) -> None:
        self.store.storages |= self._storages_for(slots)
        self.partition.place(slots)
        self.gradients.follow_partition()

    def _rearrange(self, plan: Plan) -> None:
        if self.gradients.holds_gradients():
            raise RuntimeError("call step() or zero_grad() before loading this state dict")
        self.store.storages |= self._storages_for(
            [self.slots[i] for bucket in plan for i in bucket]
        )
        self.store.drop_reservations()
        self.partition.clear()
        self.partition.extend(plan)

    def _reserve_offloaded(self, slots: Sequence[Slot], groups: Sequence[Group]) -> None:
        """Now, so that a lack of room shows before any training, and on every rank."""
        wanted = _with_amsgrad((slot for slot in slots if slot.is_offloaded), groups)
        state = sum(size_of(self.store.missing(slot, flag)) for slot, flag in wanted.items())
        gradients = sum(
            (slot.stop - slot.start)
            * max(slot.grad_dtype.itemsize, 4 * self.gradients.reduces(slot))
            for slot in wanted
            if slot.has_weight
        )
        self.offloader.require_host_memory(state, gradients, self.everyone)
        with self.everyone.failing_together(OSError, MemoryError):
            self.store.reserve(wanted)


def _storage_of(slot: Slot, precision: Precision) -> Storage:
    if not slot.has_moments:
        precision = replace(precision, exp_avg="fp32", exp_avg_sq="fp32")
    dtype = torch.float32 if slot.is_quantized else slot.dtype
    storage = resolve_storage(precision, dtype, slot.label, bool(slot.blocks))
    return replace(storage, master="fp32") if slot.is_quantized else storage


def _amsgrad_of(groups: Sequence[Group]) -> list[bool]:
    return [bool(group["amsgrad"]) for group in groups]


def _with_amsgrad(slots: Iterable[Slot], groups: Sequence[Group]) -> dict[Slot, bool]:
    return {slot: bool(groups[slot.group]["amsgrad"]) for slot in slots}
