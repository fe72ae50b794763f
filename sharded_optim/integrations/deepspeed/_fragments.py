"""Presents one of DeepSpeed's flat partitions to a rule's updater as fragments."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sharded_optim.formats.storage import resolve_storage
from sharded_optim.hyperparameters import Group
from sharded_optim.integrations.deepspeed._zero import Layout
from sharded_optim.kernels.work import Backend
from sharded_optim.layout.slot import Slot
from sharded_optim.offload.offloader import Offloader
from sharded_optim.options import Precision, Sharding
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.topology import Topology
from sharded_optim.state.store import PublicState, StateStore
from sharded_optim.updates.adam import AdamUpdater, Conditioning

# DeepSpeed has averaged, unscaled and clipped the gradients, and decided not to skip.
_AS_GIVEN = Conditioning(loss_scale=None, max_norm=None, guard=False)


class _PieceSlot(Slot):
    """Its `param` is a meta tensor of the full shape, and its `home` our flat piece alone."""

    def own_part(self, tensor: Tensor) -> Tensor:
        return tensor if tensor is self.home else super().own_part(tensor)


class Fragments:
    """DeepSpeed steps its partitions one by one, so each has its own updater and state.

    Every rank has a slot for every member, even an empty one, so their collectives match.
    """

    def __init__(
        self,
        layout: Layout,
        members: Sequence[Slot],
        updater: type[AdamUpdater],
        precision: Precision,
        backend: Backend,
        topology: Topology,
    ) -> None:
        """`members` describe the whole parameters, in the order of the layout's pieces."""
        self.layout, device = layout, layout.flat.device
        offloader = Offloader(None, backend, device)
        self._partition = Partition(topology, Sharding(stage=1), device)
        self.slots, self.store = self._partition.slots, StateStore(device, offloader.place)
        for index, (member, piece) in enumerate(zip(members, layout.pieces, strict=True)):
            slot = _PieceSlot(index, 0, member.param, member.name, is_cut=True)
            slot.device, slot.start, slot.stop = device, piece.start, piece.stop
            slot.blocks, slot.decays = member.blocks, member.decays
            self.slots.append(slot)
            self.store.storages[index] = resolve_storage(
                precision, slot.dtype, slot.label, slot.blocks is not None
            )
        self._aliases: PublicState = defaultdict(dict)
        self.store.grow(self.slots, self._aliases)

        # Noise is keyed by a slot's number, and each partition counts from 0.
        precision = replace(precision, seed=(precision.seed + members[0].index) % 2**64)
        self.updater = updater(backend, self._partition, self.store, precision, offloader.lanes)
        self.updater.follow([1] * len(self.slots))
        self._address: int | None = None

    def step(self, options: Group) -> None:
        """Collective."""
        flat, amsgrad = self.layout.flat, bool(options["amsgrad"])
        grad = flat.grad
        # Kernels read and write by address.
        if grad is None or not _is_like(grad, flat, self.store.device):
            raise RuntimeError(
                f"DeepSpeed's partition and its gradient are not both ready on {self.store.device}"
                ": step through engine.step(), and after offload_states() call reload_states()"
            )
        self._follow_weights()
        self.allocate(self.slots, amsgrad)
        owned = [slot for slot in self.slots if slot.stop > slot.start]
        grads = [self.layout.pieces[slot.index].of(grad) for slot in owned]
        self.updater.prepare(list(range(len(self.slots))), owned, grads, [amsgrad])
        self.updater.run([options], grads, _AS_GIVEN)

    def allocate(self, slots: Iterable[Slot], amsgrad: bool) -> None:
        self.store.allocate(dict.fromkeys(slots, amsgrad), self._aliases)

    def drop_state(self) -> None:
        self.updater.release()
        for index in list(self.store.fields):
            self.store.drop(index)
        self._aliases.clear()

    def _follow_weights(self) -> None:
        """DeepSpeed's `reload_states` gives a partition new memory."""
        if self.layout.flat.data_ptr() != self._address:
            for slot, piece in zip(self.slots, self.layout.pieces, strict=True):
                slot.home = piece.of(self.layout.flat)
            self._address = self.layout.flat.data_ptr()
            self._partition.generation += 1


def _is_like(grad: Tensor, flat: Tensor, device: torch.device) -> bool:
    return all(
        (t.shape, t.dtype, t.device) == (flat.shape, torch.float32, device) and t.is_contiguous()
        for t in (flat, grad)
    )
