"""Moves weights into their buckets, and keeps whatever else refers to their memory following them.

A weight whose memory is shared takes the other tensors along where torch can do that. Otherwise it
stays *outside* its bucket, and its new values are gathered through a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim._torch.tensors import can_swap_memory, swap_memory, tensors_on
from sharded_optim.layout.order import flatten, is_dense, unflatten
from sharded_optim.sharding.slot import Part, Slot
from sharded_optim.sharding.stand_in import StandIn


def memory_range(dense: Tensor) -> tuple[int, int]:
    return dense.data_ptr(), dense.data_ptr() + dense.nbytes


def is_at_home(slot: Slot) -> bool:
    """A storage can keep its identity and change its address, as in `share_memory_()`."""
    memory, home = slot.memory, slot.part.home
    assert home is not None
    if slot.part.is_divided:
        return slot.shard is not None and slot.shard.rows is home
    is_same = memory.dtype == home.dtype and memory.device == home.device and memory.is_set_to(home)
    if (scales := slot.part.scales_home) is not None:
        is_same = is_same and slot.quantized.scales.is_set_to(scales)
    return is_same and memory_range(memory) == slot.part.memory_range


class BucketViews(NamedTuple):
    """Where a weight lives in its bucket."""

    memory: Tensor | None = None
    scales: Tensor | None = None  # Of its groups.


def place_in(buffers: Sequence[Tensor], offset: int, slot: Slot) -> BucketViews:
    """`buffers` are the bucket's: none, one for weights, or those for codes and for scales."""
    pairs = zip(buffers, (slot.packing, slot.group_size), strict=False)
    return BucketViews(
        *(_view(buffer, offset // each, slot.numel // each) for buffer, each in pairs)
    )


def _view(bucket: Tensor, offset: int, numel: int) -> Tensor:
    """It has a storage object of its own, so that saving it does not save the bucket."""
    if numel == 0:
        return bucket.new_empty(0)
    size = bucket.element_size()
    storage = bucket.untyped_storage()[offset * size : (offset + numel) * size]
    return bucket.new_empty(0).set_(storage, 0, (numel,), (1,))


def settled(slot: Slot, part: Part, place: BucketViews, slots: Sequence[Slot]) -> Part:
    """Makes the weight live in `place` if it can, and in any case dense in its order.

    `slots` are all of the optimizer's.
    """
    if not slot.has_weight:
        return replace(part, home=slot.memory.detach())
    if shard := slot.shard:
        span = memory_range(shard.rows)
        return replace(part, home=shard.rows, memory_range=span, is_divided=True)
    left_behind, is_outside = list[Tensor](), False
    for (tensor, order), its_place in zip(_tensors_of(slot), place, strict=False):
        kept = _vacate(its_place, tensor, slot)
        left_behind += kept
        address = its_place.data_ptr() if its_place is not None and slot.numel else None
        _move(tensor, order, None if kept else its_place, slot, slots)
        if tensor.data_ptr() == address:
            vars(tensor.untyped_storage())["lies_in_bucket"] = True
        elif address is not None:
            is_outside = True
    home = slot.memory.detach()
    return replace(
        part,
        home=home,
        memory_range=memory_range(home),
        scales_home=slot.quantized.scales.detach() if slot.group_size else None,
        is_outside=is_outside,
        left_behind=tuple(left_behind),
    )


def gather_through_copy(
    slots: Sequence[Slot],
    offsets: Sequence[int],
    buffers: Sequence[Tensor],
    gather: Callable[[Tensor], list[Any]],
) -> None:
    """Collective. Gathers the weights of a bucket of which some are outside."""
    copies = list(map(torch.zeros_like, buffers))
    pairs = [
        (flatten(tensor.data, order), place)  # Writes through `.data` do not count as edits.
        for slot, offset in zip(slots, offsets, strict=True)
        for (tensor, order), place in zip(
            _tensors_of(slot), place_in(copies, offset, slot), strict=False
        )
        if place is not None
    ]
    for flat, place in pairs:
        place.copy_(flat)
    for work in [work for copy in copies for work in gather(copy)]:
        work.wait()
    for flat, place in pairs:
        flat.copy_(place)


def _tensors_of(slot: Slot) -> list[tuple[Tensor, Sequence[int]]]:
    """Returns what a bucket holds of the weight, each with the order of its dimensions."""
    if not slot.group_size:
        return [(slot.memory, slot.order)]
    scales = slot.quantized.scales
    return [(slot.memory, slot.order), (scales, range(scales.ndim))]


def _own_references(slot: Slot) -> list[Tensor]:
    homes = slot.part.home, slot.part.scales_home, *slot.part.left_behind
    return [home for home in homes if home is not None]


def is_shared(slot: Slot, slots: Sequence[Slot]) -> bool:
    """Whether tensors other than these weights use this one's memory."""
    storage = slot.memory.untyped_storage()
    return _is_shared(storage, [slot] if storage.nbytes() == slot.memory.nbytes else slots)


def _is_shared(storage: torch.UntypedStorage, slots: Sequence[Slot]) -> bool:
    """Whether anything uses it but these weights and our own references to them."""
    weights = (tensor for slot in slots if slot.has_weight for tensor, _ in _tensors_of(slot))
    weights = (tensor for tensor in weights if not isinstance(tensor, StandIn))
    ours = *weights, *(home for slot in slots for home in _own_references(slot))
    return tensors_on(storage) > sum(tensor.untyped_storage() is storage for tensor in ours)


def _vacate(place: Tensor | None, tensor: Tensor, slot: Slot) -> list[Tensor]:
    """Frees `place` of the `.data` that the script has replaced, and may keep to put it back.

    Returns that, if it has to stay there.
    """
    if place is None or slot.numel == 0 or tensor.data_ptr() == place.data_ptr():
        return []
    for former in _own_references(slot):
        storage = former.untyped_storage()
        if former.data_ptr() == place.data_ptr() and _is_shared(storage, [slot]):
            if not can_swap_memory():
                return [former]
            swap_memory(storage, storage.clone())  # type: ignore[no-untyped-call]
    return []


def _move(
    tensor: Tensor, order: Sequence[int], place: Tensor | None, slot: Slot, slots: Sequence[Slot]
) -> None:
    has_gaps = not is_dense(tensor, order)
    if not has_gaps and (place is None or place.data_ptr() == tensor.data_ptr()):
        return
    storage = tensor.untyped_storage()
    fills_storage = storage.nbytes() == tensor.nbytes
    if slot.numel == 0 or not _is_shared(storage, [slot] if fills_storage else slots):
        values = flatten(tensor.detach(), order)
        tensor.data = unflatten(
            values if place is None else place.copy_(values), tensor.shape, order
        )
    elif has_gaps or place is None:
        raise ValueError(
            f"{slot.label} is a strided view of another tensor, which could not follow its "
            "updates: give it memory of its own, with .contiguous()"
        )
    # NumPy and mapped files hold plain addresses, so their storages are not resizable.
    elif (
        fills_storage
        and can_swap_memory()
        and (storage.resizable() or "lies_in_bucket" in vars(storage))
    ):
        place.copy_(flatten(tensor.detach(), order))
        swap_memory(storage, place.untyped_storage())
