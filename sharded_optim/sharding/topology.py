"""Works out which ranks train the model together, and which of them are data-parallel replicas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from sharded_optim._torch_internals import fsdp_parameter_ids
from sharded_optim.layout.order import flatten, unflatten
from sharded_optim.options import Sharding
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot, Split
from sharded_optim.sharding.splits import declared_box, dtensor_box

Ranks = Sequence[int]


class Topology:
    """`everyone` holds all parts and copies of the model. `replicas` hold the same part as we do:
    it is among them that we average gradients and cut state.

    With no `sharding`, this rank is its only replica.
    """

    def __init__(
        self, sharding: Sharding | None, slots: Sequence[Slot], device: torch.device
    ) -> None:
        self._sharding = sharding
        self._model_group = sharding.model_group if sharding else None
        self._model_ranks: Ranks = ()
        self._has_split_layers = False
        # Each part of the model has a set of replicas. This is ours, and how many there are.
        self.replica_set, self.replica_sets = 0, 1
        if not dist.is_initialized():
            self.everyone = self.replicas = Communicator()
            return
        meshes = list(dict.fromkeys(slot.mesh for slot in slots if slot.mesh is not None))
        groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        if sharding is not None:
            groups += filter(None, [sharding.group, sharding.model_group])
            if sharding.group is None:
                groups = [dist.group.WORLD]
        self.everyone = Communicator.joining(list(dict.fromkeys(groups)), device)

        if self._model_group is not None:
            self._model_ranks = dist.get_process_group_ranks(self._model_group)
        else:
            self._model_ranks = max(map(_ranks_of, meshes), key=len, default=[dist.get_rank()])
        self.replicas = self.everyone.among(self._find_replicas())
        if sharding is not None and self.replicas is not self.everyone:
            firsts = sorted(set(self.everyone.gather_objects(self.replicas.ranks[0])))
            self.replica_set, self.replica_sets = firsts.index(self.replicas.ranks[0]), len(firsts)

    def find_boxes(self, slots: Sequence[Slot]) -> None:
        """Collective. Raises on all ranks or on none."""
        shapes = self.everyone.gather_objects([tuple(slot.shape) for slot in slots])
        with self.everyone.failing_together(ValueError):
            for number, slot in enumerate(slots):
                if slot.mesh is not None:
                    slot.split = Split(dtensor_box(slot))
                elif slot.declares_split and self._sharding is not None:
                    self._locate_declared(slot, number, shapes)

    def locate(self, slots: Sequence[Slot]) -> None:
        """Like `find_boxes`, and also says whose replicas are ours to keep equal."""
        self.find_boxes(slots)
        managed = fsdp_parameter_ids() if any(slot.mesh is not None for slot in slots) else set()
        with self.everyone.failing_together(ValueError):
            for slot in slots:
                is_fsdp = id(slot.param) in managed
                is_ours = slot.mesh is None or self._is_ours_to_replicate(slot, is_fsdp)
                slot.split = Split(slot.split.box, self.replicas if is_ours else None, is_fsdp)
        self._has_split_layers |= any(slot.is_tensor_parallel for slot in slots)
        for slot in slots if self._has_split_layers else ():
            is_plain_copy = slot.mesh is None and slot.split.box.parts == 1
            slot.split = replace(slot.split, is_sent_in_step=is_plain_copy)

    def equalize(self, slots: Sequence[Slot]) -> None:
        """Start every copy of a weight from rank 0's, as DDP does."""
        if self._sharding is None:
            return
        slots = [slot for slot in slots if slot.split.replicas is not None and slot.plain_tensors]
        whole = [slot for slot in slots if slot.mesh is None and slot.split.box.parts == 1]
        declares = self._model_group is not None and self._model_group.size() > 1
        for slot in slots:
            is_everywhere = not declares and slot.mesh is None
            _broadcast(slot, self.everyone if is_everywhere else self.replicas)
        if declares:
            # Overwriting would destroy a split that the user forgot to declare.
            self.everyone.require_equal(
                {f"the checksum of {slot.label}": _checksum(slot) for slot in whole},
                "If it is split across model_group, set its tensor_model_parallel and "
                "partition_dim. If not, give it the same values on every rank",
            )

    def _find_replicas(self) -> Ranks:
        if self._sharding is None:
            return [dist.get_rank()]
        if self._sharding.group is not None:
            return dist.get_process_group_ranks(self._sharding.group)
        if self._model_group is None and len(self._model_ranks) == self.everyone.world:
            return self.everyone.ranks  # No DTensor has another replica, and plain tensors do.
        position = self._model_ranks.index(dist.get_rank())
        positions = zip(self.everyone.ranks, self.everyone.gather_objects(position), strict=True)
        return [rank for rank, theirs in positions if theirs == position]

    def _is_ours_to_replicate(self, slot: Slot, is_fsdp: bool) -> bool:
        mesh, everyone = set(_ranks_of(slot.mesh)), set(self.everyone.ranks)
        replicas = set(self.replicas.ranks)
        if not mesh <= everyone:
            raise ValueError(
                f"{slot.label} is on a mesh with ranks that the optimizer was not built for: "
                "give it to the constructor"
            )
        if is_fsdp:
            # Along the model's other dimensions its copies get equal gradients anyway.
            model = set(self._model_ranks)
            if len(mesh) * len(model) // len(mesh & model) == len(everyone):
                return False
            raise ValueError(
                f"FSDP2 shards {slot.label} over {len(mesh)} of {len(everyone)} ranks, and nobody "
                "averages over the others: give fully_shard a 2-D mesh of them all, or pass its "
                "group as Sharding(group=...) if the others train apart"
            )
        if mesh == everyone:
            self._refuse_a_second_average(slot, replicas)
            return False
        fills = len(mesh) * len(replicas) == len(everyone) or self._model_group is not None
        if len(mesh & replicas) == 1 and (fills or self._sharding is None):
            return True
        raise ValueError(
            f"it is not clear who averages the gradient of {slot.label}, whose mesh has ranks "
            f"{sorted(mesh)} where the replicas are {sorted(replicas)}: pass Sharding(group=...) "
            "with one rank of each copy of the mesh"
        )

    def _refuse_a_second_average(self, slot: Slot, replicas: set[int]) -> None:
        sharding, param = self._sharding, slot.param
        if sharding is None or sharding.group is None or not sharding.reduce_grads:
            return
        for group, placement in zip(slot.mesh.get_all_groups(), param.placements, strict=True):  # type: ignore[attr-defined]
            shared = replicas.intersection(dist.get_process_group_ranks(group))
            if placement.is_replicate() and len(shared) > 1:
                raise ValueError(
                    f"{slot.label} is replicated over Sharding's group by its own mesh, so it is "
                    "not clear who averages its gradient: put it on the model's sub-mesh, or "
                    "leave out group= if torch does"
                )

    def _locate_declared(self, slot: Slot, number: int, shapes: Sequence[Any]) -> None:
        if self._model_group is None:
            if self.everyone.world > 1:
                raise ValueError(
                    f"{slot.label} has tensor_model_parallel set: pass the ranks that it is split "
                    "across as Sharding(model_group=...)"
                )
            return
        by_rank = dict(zip(self.everyone.ranks, shapes, strict=True))
        if any(number >= len(by_rank[rank]) for rank in self._model_ranks):
            raise ValueError(f"ranks disagree on the parameters: not all have {slot.label}")
        parts = [by_rank[rank][number] for rank in self._model_ranks]
        slot.split = Split(declared_box(slot, parts, self._model_ranks.index(dist.get_rank())))


def _ranks_of(mesh: Any) -> list[int]:
    return mesh.mesh.flatten().tolist()


def _broadcast(slot: Slot, comm: Communicator) -> None:
    for tensor in slot.plain_tensors if comm.world > 1 else ():
        order = slot.order[: tensor.ndim]
        flat = flatten(tensor.detach(), order)
        comm.broadcast(flat)
        if flat.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(unflatten(flat, tensor.shape, order))


def _checksum(slot: Slot) -> int:
    """Of the bits, by position within stretches that bound the temporaries.

    `floats.checksum` ignores order, so it would take the parts of an identity matrix for copies.
    """
    total = 0
    for part in slot.flatten(slot.memory.detach()).view(torch.uint8).split(1 << 22):
        positions = torch.arange(1, len(part) + 1, device=part.device)
        total = (total * 31 + int((part * positions).sum())) % 2**61
    return total
