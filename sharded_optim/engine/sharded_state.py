"""A set of tensors' optimizer state: who owns each element, and where that rank keeps it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharded_optim._torch.tensors import local_of
from sharded_optim.devices import upload
from sharded_optim.formats.storage import (
    AVERAGE,
    BLOCK_SECOND,
    EMA_FIELD,
    MASTER_FIELDS,
    Field,
    Storage,
    quantized_storage,
    resolve_storage,
)
from sharded_optim.kernels.formulas import Formula
from sharded_optim.kernels.lanes import Lane, Task
from sharded_optim.kernels.work import Operands, Variant
from sharded_optim.layout.blocks import Lines
from sharded_optim.offload.offloader import Offloader
from sharded_optim.offload.windows import weight_of
from sharded_optim.options import FLOAT_DTYPES, Precision
from sharded_optim.sharding.holdings import require_equal_by_parameter
from sharded_optim.sharding.partition import BucketPlan, Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.state import saving
from sharded_optim.state.first_master import claim_origins
from sharded_optim.state.keys import HEADER
from sharded_optim.state.store import GroupOptions, PublicState, StateStore, needed_fields, size_of


@dataclass
class Consolidated:
    """All ranks' state, on the one that asked for it."""

    entries: saving.Entries
    of_keepers: dict[int, Any]  # What `shard`'s class keeps for each parameter.


class ShardedState:
    def __init__(
        self, partition: Partition, precision: Precision, offloader: Offloader, public: PublicState
    ) -> None:
        self.partition, self.precision, self.offloader = partition, precision, offloader
        self.slots, self.everyone = partition.slots, partition.everyone
        self.device = partition.device
        self.store = StateStore(self.slots, public, self.device, offloader.place)
        self.consolidated: Consolidated | None = None  # Until the state next changes.

    def add(self, slots: Sequence[Slot]) -> None:
        claim_origins(slots, self.everyone)
        self.partition.add(slots)
        self.store.grow()
        self.consolidated = None

    def storages_for(self, slots: Sequence[Slot]) -> dict[int, Storage]:
        """Raises if any of these parameters cannot be trained."""
        for slot in slots:
            if not slot.placed:
                slot.describe()  # It may have been cast while it was frozen.
            _require_trainable(slot, self.device)
        self.partition.require_distinct_memory(slots)
        return {slot.index: storage_of(slot, self.precision) for slot in slots}

    def place(self, slots: Iterable[Slot]) -> list[Slot]:
        """Gives a part to those that have none yet, and returns them."""
        if unplaced := [slot for slot in slots if not slot.placed]:
            self.store.storages |= self.storages_for(unplaced)
            self.partition.place(unplaced)
        return unplaced

    def allocate(self, slots: Iterable[Slot], groups: GroupOptions) -> None:
        self.store.allocate({slot: needed_fields(slot, groups) for slot in slots})

    def reserve_offloaded(
        self, slots: Iterable[Slot], groups: GroupOptions, gradient_bytes: int
    ) -> None:
        """Collective. A lack of room then shows before any training, and on every rank."""
        wanted = {s: needed_fields(s, groups) for s in slots if s.treatment.is_offloaded}
        nbytes = sum(size_of(self.store.missing(slot, fields)) for slot, fields in wanted.items())
        self.offloader.require_host_memory(nbytes, gradient_bytes, self.everyone)
        with self.everyone.failing_together(OSError, MemoryError):
            self.store.reserve(wanted)

    def move(self, slots: Iterable[Slot], away: bool) -> None:
        """State that the options offload stays away."""
        has_state = (
            s
            for s in slots
            if s.treatment.fields or EMA_FIELD in self.store.fields.get(s.index, ())
        )
        movable = [slot for slot in has_state if not slot.treatment.is_offloaded]
        if away:
            leaving = (slot.index for slot in movable if slot.index not in self.store.away)
            self.offloader.require_host_memory(self.store.nbytes(leaving), 0, None)
        self.store.move(movable, away)

    def replace(
        self,
        fields: Mapping[int, Iterable[Field]],
        groups: GroupOptions,
        plan: BucketPlan | None = None,
        keep: Iterable[int] = (),
    ) -> None:
        """Leave just these `fields` of these parameters, zeroed and ready to be loaded into.

        A shard fits only the `plan` that it was cut from. State in `keep` is left as it is.
        """
        store, wanted = self.store, [self.slots[index] for index in fields]
        if plan is not None and plan != self.partition.plan:
            store.storages |= self.storages_for([self.slots[i] for bucket in plan for i in bucket])
            store.drop_reservations()
            self.partition.clear()
            self.partition.extend(plan)
            wanted, keep = [s for s in self.slots if s.param.requires_grad or s.index in fields], ()
        self.place(wanted)
        for index in store.fields.keys() - set(keep):
            store.drop(index)
            store.drop_reservations()  # They may share a file with what was dropped.
        store.allocate(
            {self.slots[i]: [f for f in its if f not in MASTER_FIELDS] for i, its in fields.items()}
        )
        offloaded = (slot for slot in self.slots if slot.treatment.is_offloaded and slot.placed)
        store.reserve({slot: needed_fields(slot, groups) for slot in offloaded})
        self.consolidated = None

    def require_same_on_all_ranks(self) -> None:
        if self.everyone.world > 1:
            steps = self.store.steps.tolist()
            remedy, fields = "Load state from the same checkpoint on every rank", self.store.fields
            facts = {
                slot: (steps[i], sorted(f.name for f in fields[i])) if i in fields else None
                for i, slot in enumerate(self.slots)
            }
            require_equal_by_parameter("the step count and state", facts, self.everyone, remedy)
            self.everyone.require_equal({"the buckets": self.partition.plan}, remedy)

    def consolidate(self, to: int) -> None:
        for slot in self.slots:
            saving.require_no_siblings(slot)
        self.require_same_on_all_ranks()
        entries = saving.consolidated_entries(self.partition, self.store, to)
        self.consolidated = None if entries is None else Consolidated(entries, {})

    def state_dict(
        self, groups: GroupOptions, is_consolidated: bool, has_dtensors: bool
    ) -> dict[str, Any]:
        """Unless consolidated it is this rank's. `groups` have their parameters' numbers."""
        if is_consolidated and self.consolidated is not None:
            return {
                "state": {i: dict(e) for i, e in self.consolidated.entries.items()},
                "param_groups": groups,
            }
        entries = saving.stored_entries(self.partition, self.store)
        if not has_dtensors:
            entries = {i: {k: local_of(x) for k, x in its.items()} for i, its in entries.items()}
        header = saving.header(self.partition, entries, self.store)
        return {
            "state": entries,
            "param_groups": groups,
            **({HEADER: header} if header else {}),
        }

    def task(
        self,
        slot: Slot,
        formula: Formula,
        grad_dtype: torch.dtype,
        grad: int | None,
        averages: bool = False,
    ) -> Task:
        """The update of our fragment of it."""
        storage, fields = self.store.storages[slot.index], self.store.fields[slot.index]
        part = slot.part
        stochastic = self.precision.rounding == "stochastic" and storage.uses_noise
        numbering = slot.split.box.numbering(slot.order)
        assert part.home is not None
        kept = {
            field.kind: stored for field, stored in fields.items() if field.kind != BLOCK_SECOND
        }
        if not averages:
            kept.pop(AVERAGE, None)
        weight = None
        if slot.has_weight and not slot.is_quantized:
            weight = slot.own_memory() if part.is_divided else slot.own_part(part.home)
        operands = Operands(
            slot.index,
            part.start,
            part.length,
            weight,
            kept,
            numbering=numbering,
            lines=Lines() if slot.treatment.blocks is None else slot.reach().lines,
        )
        has_gaps = stochastic and numbering.run > 0
        variant = Variant(storage, grad_dtype, formula, stochastic, has_gaps, averages=averages)
        return Task(variant, operands, grad)

    def lanes(self, tasks: Sequence[Task]) -> list[Lane]:
        here, away, streamed = list[Task](), list[Task](), list[Task]()
        for task in tasks:
            is_away = task.operands.parameter in self.store.away
            (streamed if self._streams_weight(task) else away if is_away else here).append(task)
        return self.offloader.lanes(here, away, streamed, len(self.slots))

    def _streams_weight(self, task: Task) -> bool:
        """A rule may have put a buffer of its own in the weight's place."""
        slot, weights = self.slots[task.operands.parameter], weight_of(task.operands)
        if not (slot.part.is_divided and slot.shard.residence and weights):
            return False
        return weights[0].data_ptr() == slot.shard.own.data_ptr()

    def shares(self) -> Tensor:
        """Factors under which every element counts once in a sum over ranks."""
        return self.floats([1 / self.partition.copies(slot) for slot in self.slots])

    def floats(self, values: Sequence[Any]) -> Tensor:
        return upload(torch.tensor(values, dtype=torch.float64, device="cpu"), self.device)


def storage_of(slot: Slot, precision: Precision) -> Storage:
    dtype = torch.float32 if slot.is_quantized else slot.dtype
    storage = resolve_storage(precision, dtype, slot.label, {f.kind for f in slot.treatment.fields})
    if not slot.is_quantized:
        return storage
    return quantized_storage(storage, precision.master if slot.group_size else "fp32")


def _require_trainable(slot: Slot, device: torch.device) -> None:
    if slot.weight.shape != slot.shape:
        raise ValueError(f"{slot.label} was resized after the optimizer was built")
    if slot.dtype not in FLOAT_DTYPES or not slot.plain_tensors:
        raise ValueError(
            f"{slot.label} is a {slot.dtype} {type(slot.weight).__name__}: only plain float32, "
            "bfloat16, float16 and float64 tensors can be trained"
        )
    if slot.device != device:
        raise ValueError(
            f"{slot.label} is on {slot.device}, and the optimizer on {device}: move the whole "
            "model to one device before building the optimizer"
        )
