"""Turns parameters into divided ones, in place, so that whatever holds them goes on working."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from sharded_optim._torch.layers import convert_in_place
from sharded_optim._torch.subclasses import become, replace_local
from sharded_optim.devices import return_freed_memory
from sharded_optim.formats.floats import BLOCK
from sharded_optim.layout.buckets import piece_of
from sharded_optim.layout.order import flatten, is_dense
from sharded_optim.offload.residence import Residence, residence_for
from sharded_optim.options import Offload, Sharding
from sharded_optim.quant.weight import QuantizedWeight
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.homes import is_shared, memory_range
from sharded_optim.sharding.slot import Slot
from sharded_optim.streams.files import let_go
from sharded_optim.weights.division import Cut, Division, Lease, division_of
from sharded_optim.weights.saving import have_transformers_save_whole_weights
from sharded_optim.weights.shard import Shard
from sharded_optim.weights.source import DividedSource
from sharded_optim.weights.tensor import DividedWeight, Home

MARK = "_stage_3"  # On each parameter of a divided model, also a whole one: its division's key.
_LONGEST_WHOLE_VECTOR = 1 << 17
_log = logging.getLogger("sharded_optim")


class _Part(NamedTuple):
    """A plain tensor of a weight: the weight itself, its codes or the scales of its groups."""

    tensor: Tensor
    each: int  # So many of the weight's elements go with one of its own.


def divides(slot: Slot, sharding: Sharding, offload: Offload | None, device: torch.device) -> bool:
    """Whether stage 3 would divide it, if it is large enough."""
    replicas = slot.split.replicas
    if replicas is None or slot.split.tie is not None:
        return False
    is_alone = min(replicas.world, sharding.weight_ranks or replicas.world) == 1
    return not is_alone or residence_for(offload, device) is not None


def divide_slots(
    slots: Sequence[Slot],
    sharding: Sharding,
    offload: Offload | None,
    device: torch.device,
    minds_aliases: bool = False,
) -> None:
    """Collective. The slots are located, and replicas have equal values or none yet.

    Small weights stay whole, and with `minds_aliases` so do those whose memory other tensors use.
    """
    if offload is not None and offload.params and sharding.weight_ranks is not None:
        raise ValueError("offloaded weights are divided among all ranks: leave out weight_ranks")
    by_replicas: dict[Communicator, list[Slot]] = {}
    for slot in slots:
        if divides(slot, sharding, offload, device):
            assert slot.split.replicas is not None
            by_replicas.setdefault(slot.split.replicas, []).append(slot)
    residence = residence_for(offload, device)
    for replicas, members in by_replicas.items():
        _require_same_replicas(members, replicas)
        division = division_of(replicas, sharding, device)
        chosen = large_slots([slot for slot in members if not slot.shard], sharding, replicas.world)
        chosen = _unshared(_of_our_types(chosen, replicas), slots, division, minds_aliases)
        if residence is not None:
            keep_in(residence, members)
        if chosen:
            _divide(chosen, Lease(division, sharding, offload), residence)
        for slot in members:
            vars(slot.param).setdefault(MARK, division.key)
    if by_replicas:
        convert_in_place(DividedWeight)
        nn.Parameter.full_tensor = QuantizedWeight.full_tensor = property(_full_tensor)  # type: ignore[attr-defined]
        have_transformers_save_whole_weights()
        return_freed_memory()


def keep_in(residence: Residence | None, slots: Iterable[Slot]) -> None:
    """Moves our rows of these weights there, or to the device. It does not communicate."""
    moving: dict[Division, list[Shard]] = {}
    for slot in slots:
        for tensor in slot.divided_tensors:
            lease, shard, _ = tensor.home
            if shard.residence != residence:
                moving.setdefault(lease.division, []).append(shard)
    for division, shards in moving.items():
        division.move(shards, residence)


def cast_divided(dtypes: Mapping[Any, torch.dtype]) -> None:
    """Collective, once the edits of these weights are settled. No rank holds one whole for it."""
    alike: dict[tuple[Division, Residence | None], list[Any]] = {}
    for weight in dtypes:
        alike.setdefault((weight.home.lease.division, weight.shard.residence), []).append(weight)
    for (division, residence), weights in alike.items():
        lease = copy.copy(weights[0].home.lease)
        cuts = [Cut(weight.shard.numel, weight.shard.piece, dtypes[weight]) for weight in weights]
        for shard, weight in zip(division.add(cuts, lease, residence), weights, strict=True):
            weight.shard.await_writes()
            shard.rows.copy_(weight.shard.rows)
            for rows in (shard.rows, weight.shard.rows):
                let_go(rows)
            weight.home = Home(lease, shard, weight.home.like.to(dtypes[weight]))
            weight.show(DividedSource(lease, shard), weight.home.like)


def _full_tensor(param: Tensor) -> Callable[[], Tensor]:
    """Every parameter of a divided model has this method, whether it is small or quantized."""
    if MARK not in vars(param):
        raise AttributeError("full_tensor")
    return param.clone


def _require_same_replicas(slots: Sequence[Slot], replicas: Communicator) -> None:
    for slot in slots:
        for tensor in slot.divided_tensors:
            if (ranks := tensor.home.lease.division.replicas.ranks) != replicas.ranks:
                raise ValueError(
                    f"{slot.label} is divided among ranks {ranks}, and its replicas are now "
                    f"{replicas.ranks}: give so.prepare and the optimizer the same groups"
                )


def large_slots(slots: Sequence[Slot], sharding: Sharding, world: int) -> list[Slot]:
    """By default vectors stay whole, which also serves kernels that take a norm's address."""
    room, large = sharding.whole_at_most, []
    for slot in slots:
        limit = sharding.whole_below
        if limit is None:
            limit = max(BLOCK * world, _LONGEST_WHOLE_VECTOR if len(slot.shape) < 2 else 0)
        if slot.numel < limit and (room is None or slot.numel <= room):
            room = room and room - slot.numel
        elif slot.numel:
            large.append(slot)
    return large


def _of_our_types(slots: Sequence[Slot], replicas: Communicator) -> list[Slot]:
    def is_ours(slot: Slot) -> bool:
        is_known = slot.is_quantized or type(slot.weight) in (Tensor, nn.Parameter, DividedWeight)
        return is_known and slot.weight.layout == torch.strided and not slot.weight.is_complex()

    if (foreign := [slot for slot in slots if not is_ours(slot)]) and replicas.rank == 0:
        message = "stage 3 cannot divide a %s, so %s and %d more stay whole on every rank"
        _log.warning(message, type(foreign[0].weight).__name__, foreign[0].label, len(foreign) - 1)
    return list(filter(is_ours, slots))


def _unshared(
    slots: Sequence[Slot], all_slots: Sequence[Slot], division: Division, minds_aliases: bool
) -> list[Slot]:
    """Collective. Other tensors on a weight's memory could not follow it once it is divided."""
    plain = [s for s in slots if type(s.weight) in (Tensor, nn.Parameter) and not s.weight.is_meta]
    shared = {slot for slot in plain if not is_dense(slot.weight, slot.order)}
    ranges = {slot: memory_range(slot.weight) for slot in plain if slot not in shared}
    for low, high in pairwise(sorted(ranges, key=ranges.__getitem__)):
        if ranges[low][1] > ranges[high][0]:
            shared |= {low, high}
    for slot in plain:
        if minds_aliases and slot.mesh is None and is_shared(slot, all_slots):
            shared.add(slot)
    own = [at for at, slot in enumerate(slots) if slot in shared]
    kept = sorted(set[int]().union(*division.replicas.gather_objects(own)))
    if kept and division.replicas.rank == 0:
        _log.warning(
            "%s and %d more stay whole at stage 3, since other tensors use their memory, as a "
            "state dict or a loss's graph does: delete those first",
            slots[kept[0]].label,
            len(kept) - 1,
        )
    return [slot for at, slot in enumerate(slots) if at not in kept]


@torch.no_grad()
@torch.inference_mode(False)
def _divide(slots: Sequence[Slot], lease: Lease, residence: Residence | None) -> None:
    division, world = lease.division, lease.division.replicas.world
    cuts = [
        Cut(slot.numel // each, piece_of(slot.numel, world) // each, tensor.dtype)
        for slot in slots
        for tensor, each in _parts_of(slot)
    ]
    shards = division.add(cuts, lease, residence)
    for slot in slots:
        divided = []
        for part, shard in zip(_parts_of(slot), shards, strict=False):
            order = range(2) if slot.is_quantized else slot.order
            if not part.tensor.is_meta:
                shard.keep_own_rows(flatten(part.tensor.detach(), order))
            shape, dtype = part.tensor.shape, part.tensor.dtype
            like = torch.empty_permuted(shape, tuple(order), dtype=dtype, device="meta")
            divided.append(DividedWeight.at(Home(lease, shard, like)))
        _install(slot, divided)
        slot.describe()
    next(shards, None)  # It ends by shelving the last.


def _parts_of(slot: Slot) -> list[_Part]:
    parts = [_Part(slot.memory, slot.packing)]
    if slot.group_size:
        parts.append(_Part(slot.quantized.scales, slot.group_size))
    return parts


def _install(slot: Slot, divided: Sequence[Tensor]) -> None:
    param: Any = slot.param
    if slot.is_quantized:
        weight = slot.quantized
        inner = *divided, weight.scales.to(divided[0].device)
        weight.data = weight.like(inner[:2], shape=tuple(weight.shape))
    elif slot.mesh is not None:
        replace_local(param, divided[0])
    elif (former := become(param, divided[0])).requires_grad:
        former.register_hook(_refuse_old_graph)


def _refuse_old_graph(_: Tensor) -> NoReturn:
    raise RuntimeError(
        "this loss was computed before stage 3 divided the weights, so its gradients would be "
        "lost: build the optimizer before the forward pass"
    )
