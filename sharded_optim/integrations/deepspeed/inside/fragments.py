"""Presents one of DeepSpeed's flat partitions to a rule as fragments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sharded_optim.engine.plan import GroupSettings, OptionCheck, PlanKey, StepPlan
from sharded_optim.engine.rule import Rule
from sharded_optim.engine.sharded_state import ShardedState, storage_of
from sharded_optim.engine.stepper import Stepper
from sharded_optim.gradients.reducer import Collected
from sharded_optim.integrations.deepspeed.inside.zero import Layout
from sharded_optim.kernels.work import Conditioning
from sharded_optim.offload.offloader import Offloader
from sharded_optim.options import Precision, Sharding
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Part, Slot, Split
from sharded_optim.sharding.topology import Topology
from sharded_optim.state.restore import SavedEntry, restore_entry


class _PieceSlot(Slot):
    """Its `param` is a meta tensor of the full shape, and its `home` our flat piece alone."""

    def own_part(self, tensor: Tensor) -> Tensor:
        return tensor if tensor is self.part.home else super().own_part(tensor)


class Fragments:
    """DeepSpeed steps its partitions one by one, so each has its own stepper and state.

    Every rank has a slot for every member, even an empty one, so their collectives match.
    """

    def __init__(
        self,
        layout: Layout,
        members: Sequence[Slot],
        rule: Rule,
        precision: Precision,
        offloader: Offloader,
        topology: Topology,
    ) -> None:
        """`members` describe the whole parameters, in the order of the layout's pieces."""
        # Noise is keyed by a slot's number, and each partition counts from 0.
        precision = replace(precision, seed=(precision.seed + members[0].index) % 2**64)
        partition = Partition(topology, Sharding(stage=1), layout.flat.device)
        self._state = ShardedState(partition, precision, offloader, defaultdict(dict))
        self.layout, self.slots, self.store = layout, self._state.slots, self._state.store
        for index, member in enumerate(members):
            slot = _PieceSlot(index, 0, member.param, member.name, member.treatment)
            slot.device, slot.split = partition.device, Split(slot.split.box, topology.replicas)
            self.store.storages[index] = storage_of(slot, precision)
            self._state.add([slot])
        self._plan: StepPlan | None = None
        self._follow_weights()
        self.stepper, self._option_check = Stepper(self._state), OptionCheck()
        self.stepper.admit(self.slots, rule)
        for extension in self.stepper.extensions.values():
            extension.follow_cuts()

    def step(self, rule: Rule) -> None:
        """Collective."""
        flat, grad = self.layout.flat, self.layout.flat.grad
        # Kernels read and write by address.
        if grad is None or not _is_like(grad, flat, self.store.device):
            raise RuntimeError(
                f"DeepSpeed's partition and its gradient are not both ready on {self.store.device}"
                ": step through engine.step(), and after offload_states() call reload_states()"
            )
        if flat.data_ptr() != self._address:  # `reload_states` gives a partition new memory.
            self._follow_weights()
        grads = [piece.of(grad) for piece in self.layout.pieces if piece.stop > piece.start]
        key = PlanKey(
            range(len(self.slots)),
            [rule.formula()],
            [False],
            [rule.maximizes],
            [1] * len(self.slots),
            [grad.dtype] * len(grads),
        )
        if self._plan is None or self._plan.key != key:
            self._state.allocate(self.slots, [rule.options])
            self._plan = self.stepper.plan(key, [rule])
        self._option_check.run([rule], settings := GroupSettings([rule]))
        self._plan.settings.write(settings)
        # DeepSpeed has averaged, unscaled and clipped the gradients, and decided not to skip.
        self.stepper.run(self._plan, [rule], Collected(grads), Conditioning())

    def restore(self, entries: Mapping[Slot, SavedEntry]) -> None:
        """Replaces all state by these entries."""
        self._plan = None
        for index in list(self.store.fields):
            self.store.drop(index)
        for slot, entry in entries.items():
            self.store.allocate({slot: list(entry.fields)})
            restore_entry(entry, slot, self.store)

    def _follow_weights(self) -> None:
        for slot, piece in zip(self.slots, self.layout.pieces, strict=True):
            slot.part = Part(piece.start, piece.stop, is_cut=True, home=piece.of(self.layout.flat))
        self._address = self.layout.flat.data_ptr()
        self._plan = None


def _is_like(grad: Tensor, flat: Tensor, device: torch.device) -> bool:
    return all(
        (t.shape, t.dtype, t.device) == (flat.shape, torch.float32, device) and t.is_contiguous()
        for t in (flat, grad)
    )
