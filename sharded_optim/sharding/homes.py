"""Moves weights into their buckets, and takes along whatever else refers to their memory."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from sharded_optim._torch_internals import can_swap_memory, swap_memory, tensors_on
from sharded_optim.layout.order import is_dense, unflatten
from sharded_optim.sharding.slot import Part, Slot


def memory_range(dense: Tensor) -> tuple[int, int]:
    return dense.data_ptr(), dense.data_ptr() + dense.nbytes


def is_at_home(slot: Slot) -> bool:
    """A storage can keep its identity and change its address, as in `share_memory_()`."""
    memory, home = slot.memory, slot.part.home
    assert home is not None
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
    """Make the weight live in `place`, or with an empty one wherever it is dense in its order.

    `slots` are all of the optimizer's.
    """
    if not slot.has_weight:
        return replace(part, home=slot.memory.detach())
    if place.memory is not None or not is_dense(slot.memory, slot.order):
        _move(slot, place.memory, slots)
    if slot.group_size:
        part = replace(part, scales_home=_settle_scales(slot, place.scales))
    home = slot.memory.detach()
    vars(home.untyped_storage()).setdefault("lies_in_bucket", False)
    vars(home.untyped_storage())["lies_in_bucket"] |= place.memory is not None
    return replace(part, home=home, memory_range=memory_range(home))


def _settle_scales(slot: Slot, place: Tensor | None) -> Tensor:
    scales, former = slot.quantized.scales, slot.part.scales_home
    if place is not None and scales.data_ptr() != place.data_ptr():
        if former is not None and former.data_ptr() == place.data_ptr():
            _vacate(former, slot)
        scales.data = place.view(scales.shape).copy_(scales)
    elif not scales.is_contiguous():
        scales.data = scales.contiguous()
    return scales.detach()


def _move(slot: Slot, place: Tensor | None, slots: Sequence[Slot]) -> None:
    weight, former = slot.memory, slot.part.home
    storage: Any = weight.untyped_storage()
    is_shared = tensors_on(storage) > 1 and slot.numel > 0
    if place is not None and former is not None and former.data_ptr() == place.data_ptr():
        _vacate(former, slot)
    can_take_along = is_dense(weight, slot.order) and storage.nbytes() == weight.nbytes
    if is_shared and place is not None and can_take_along and can_swap_memory():
        place.copy_(slot.flatten(weight.detach()))
        # NumPy and mapped files hold plain addresses, which must stay valid.
        keeps_memory = not storage.resizable() and not getattr(storage, "lies_in_bucket", False)
        swap_memory(storage, place.untyped_storage())
        storage.former_memory = place.untyped_storage() if keeps_memory else None
        return
    # An earlier optimizer's own references do not matter, and nor do other weights beside it.
    if is_shared and not hasattr(storage, "lies_in_bucket"):
        neighbours = sum(s.has_weight and s.memory.untyped_storage() is storage for s in slots)
        if tensors_on(storage) > neighbours:
            _warn(slot, "other tensors share the memory of {}, and will not follow its updates")
    values = slot.flatten(weight.detach())
    weight.data = unflatten(
        values if place is None else place.copy_(values), weight.shape, slot.order
    )


def _vacate(former: Tensor, slot: Slot) -> None:
    """The script has replaced `.data`, and may keep the old tensor to put it back later."""
    storage = former.untyped_storage()
    if tensors_on(storage) > 1 and slot.numel > 0 and storage is not slot.memory.untyped_storage():
        if can_swap_memory():
            swap_memory(storage, storage.clone())  # type: ignore[no-untyped-call]
        else:
            _warn(slot, "the tensor that was the .data of {} is about to be overwritten")


def _warn(slot: Slot, finding: str) -> None:
    warnings.warn(
        f"{finding.format(slot.label)}, because sharding keeps weights in buckets: use the "
        "Parameter itself or a clone, or Sharding(stage=0)",
        RuntimeWarning,
        stacklevel=2,
    )
