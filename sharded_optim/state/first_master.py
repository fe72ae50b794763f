"""The values that a quantized weight's master starts from.

A master that starts from its codes sits in the middle of each, so no update shows until it has
added up to half a code. The wide weight, where a file still has it, does not have that delay.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from torch import Tensor

from sharded_optim.quant import coding
from sharded_optim.sharding.slot import Slot


def first_values(slot: Slot) -> Iterator[tuple[int, Tensor]]:
    """Pieces of our fragment, each with its start. A missing file raises now, not in the loop."""
    return _pieces(slot, _take_wide_fragment(slot))


def _take_wide_fragment(slot: Slot) -> Tensor | None:
    """Our fragment of the weight as it was before it was quantized. Only one master gets it."""
    origin, box = slot.quantized.origin, slot.split.box
    if origin is None or origin.shape != box.whole:
        return None
    try:
        wide = box.select(origin.read())
    except (OSError, ValueError) as error:
        raise OSError(
            f"the master of {slot.label} starts from the files that quantize_linears was given, so "
            f"keep them until the first step: {error}"
        ) from error
    slot.quantized.origin = None
    return slot.own_part(wide)


def _pieces(slot: Slot, wide: Tensor | None) -> Iterator[tuple[int, Tensor]]:
    """Codes that were written since the file was read win over it."""
    quantizer: Any = slot.quantized.quantizer
    for piece, codes, scales in slot.quantized.pieces(slot.part.start, slot.part.length):
        if wide is None:
            yield piece.begin, quantizer.dequantize(codes, scales).reshape(-1)
        else:
            values = piece.of(wide).to(codes.device).float()
            fits = quantizer.could_give(values, codes, scales, 0.0)
            yield piece.begin, coding.keep_fitting(quantizer, values, fits, codes, scales)


def warn_of_delay(slots: Iterable[Slot]) -> None:
    """Takes the parameters that are about to get their first state."""
    if any(slot.group_size and slot.quantized.origin is None for slot in slots):
        _warn_once()


@cache
def _warn_once() -> None:
    logging.getLogger("sharded_optim").warning(
        "the masters of quantized weights start from their codes, so a weight changes only once "
        "its updates add up to half a code. A fine-tune learns sooner from the wide weights: give "
        "quantize_linears their safetensors files as weights="
    )
