"""Starts every copy of a weight from the first rank's, as DDP does."""

from __future__ import annotations

from collections.abc import Sequence

from sharded_optim.checksums import fingerprint
from sharded_optim.layout.order import flatten, unflatten
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.holdings import require_equal_by_parameter
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.topology import Topology


def equalize(slots: Sequence[Slot], topology: Topology) -> None:
    """Collective. Gives all copies of these parameters the first one's values."""
    if topology.sharding is None:
        return
    slots = [s for s in slots if s.split.replicas is not None and s.plain_tensors and not s.shard]
    declares = topology.model_group is not None and topology.model_group.size() > 1
    for slot in slots:
        holders = topology.with_our_experts if slot.split.is_expert else topology.everyone
        is_everywhere = not declares and slot.mesh is None
        comm = holders if is_everywhere else topology.team_of(slot).replicas
        # gloo's thread lets go of what it has sent a little later. Stage 3 would take that for an
        # alias of the weight, and leave it whole.
        broadcast(slot, comm, through_copy=topology.sharding.stage == 3)
    if declares:
        # Overwriting would destroy a split that the user forgot to declare.
        whole = [slot for slot in slots if slot.mesh is None and slot.split.box.parts == 1]
        require_equal_by_parameter(
            "the checksum",
            {slot: fingerprint(slot.flatten(slot.memory.detach())) for slot in whole},
            topology.everyone,
            "If it is split across model_group, set its tensor_model_parallel and "
            "partition_dim. If not, give it the same values on every rank",
        )


def broadcast(slot: Slot, comm: Communicator, source: int = 0, through_copy: bool = False) -> None:
    if comm.world == 1:
        return
    for tensor in slot.plain_tensors:
        order = slot.order[: tensor.ndim]
        flat = flatten(tensor.detach(), order)
        flat = flat.clone() if through_copy else flat
        comm.broadcast(flat, source)
        if flat.data_ptr() != tensor.data_ptr():
            tensor.data.copy_(unflatten(flat, tensor.shape, order))
