"""The values that a quantized weight's master starts from.

A master that starts from its codes sits in the middle of each, so no update shows until it has
added up to half a code. The wide weight does not have that delay.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim.checksums import checksum
from sharded_optim.layout.box import overlap, window
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.quant import coding
from sharded_optim.quant.origin import Origin
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot


class _Offer(NamedTuple):
    """What one rank has of a weight's wide values."""

    part: object  # Equal on the ranks whose values must be.
    checksum: list[int] | None  # Of values in memory.


def claim_origins(slots: Sequence[Slot], everyone: Communicator) -> None:
    """Collective. Replicas take the first one's wide values, as they have taken its codes."""
    quantized = [slot for slot in slots if slot.is_quantized]
    if not quantized:
        return
    for slot in quantized:
        slot.quantized.origin.is_claimed = slot.param.requires_grad
        slot.quantized.origin.note_frozen()
    if everyone.world == 1:
        return
    by_rank = everyone.gather_objects(list(map(_offer, quantized)))
    for slot, offers in zip(quantized, zip(*by_rank, strict=True), strict=True):
        _follow_first(slot.quantized.origin, offers, everyone)


def _offer(slot: Slot) -> _Offer:
    origin = slot.quantized.origin
    part = slot.split.sibling, origin.offsets, origin.shape
    return _Offer(part, None if origin.on_host is None else checksum(origin.on_host).tolist())


def _follow_first(origin: Origin, offers: Sequence[_Offer], comm: Communicator) -> None:
    peers = [rank for rank, offer in enumerate(offers) if offer.part == offers[comm.rank].part]
    first = peers[0]
    unlike = [rank for rank in peers if offers[rank].checksum != offers[first].checksum]
    if not unlike:
        return
    if origin.on_host is None or any(offers[rank].checksum is None for rank in peers):
        origin.replace_values(None)
    elif comm.rank == first:
        for rank in unlike:
            comm.move_on_host(origin.on_host.float().reshape(-1), first, rank)
    elif comm.rank in unlike:
        values = torch.empty(origin.shape, dtype=torch.float32, device="cpu")
        comm.move_on_host(values.view(-1), first, comm.rank)
        origin.replace_values(values)


def first_values(slot: Slot) -> Iterator[tuple[int, Tensor]]:
    """Pieces of our fragment, each with its start. A missing file raises now, not in the loop."""
    return _pieces(slot, _take_wide(slot))


def _take_wide(slot: Slot) -> Tensor | None:
    """The local tensor as it was before it was quantized, flat. Only one master gets it."""
    origin, box = slot.quantized.origin, slot.split.box
    try:
        wide = origin.read()
    except (OSError, ValueError) as error:
        raise OSError(
            f"the master of {slot.label} starts from the files that quantize_linears was given, so "
            f"keep them until the first step: {error}"
        ) from error
    origin.replace_values(None)
    common = overlap((origin.offsets, origin.shape), (box.offsets, box.shape))
    if wide is None or common is None or common.shape != box.shape:
        return None
    return slot.flatten(window(wide, common.in_first, box.shape))


def _pieces(slot: Slot, wide: Tensor | None) -> Iterator[tuple[int, Tensor]]:
    """Codes that were written since the weight was quantized win over the wide values."""
    quantizer: Any = slot.quantized.quantizer
    rows_fit = None if wide is None or slot.group_size else _rows_that_fit(slot, wide)
    for piece, codes, scales in slot.own_pieces(0, slot.part.length):
        if wide is None:
            yield piece.begin, quantizer.dequantize(codes, scales).reshape(-1)
            continue
        values = piece.of(wide[slot.part.start :]).to(codes.device).float()
        if rows_fit is None:
            fits = quantizer.could_give(values, codes, scales, 0.0)
        else:
            fits = piece.lines(rows_fit, per_row=True)[:, None].expand(values.shape)
            fits = fits.to(codes.device).contiguous()
        yield piece.begin, coding.keep_fitting(quantizer, values, fits, codes, scales)


def _rows_that_fit(slot: Slot, wide: Tensor) -> Tensor:
    """Whether each row that our fragment reaches gives its codes. A cut row is judged whole."""
    weight, width = slot.quantized, slot.shape[1]
    start, stop = slot.part.start // width * width, ceil_div(slot.part.stop, width) * width
    fits = torch.zeros(len(weight), dtype=torch.bool, device=weight.device)
    for piece, codes, scales in weight.pieces(start, stop - start):
        values = piece.of(wide[start:]).to(codes.device).float()
        derived = weight.quantizer.quantize(values, scales).contiguous()
        same = derived.view(torch.uint8) == codes.view(torch.uint8)
        piece.lines(fits, per_row=True).copy_(same.all(dim=1))
    return fits
