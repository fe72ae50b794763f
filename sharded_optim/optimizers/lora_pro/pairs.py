"""Finds the pairs of LoRA factors in a PEFT model, or checks those that a script lists."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple

from torch import Tensor, nn

from sharded_optim.sharding.slot import Slot


class Triple(NamedTuple):
    a: Tensor
    b: Tensor
    read_scale: Callable[[], Any]
    unsupported: str | None = None  # What kind of layer it is, if LoRA-Pro does not cover that.


class Pair(NamedTuple):
    a: Slot
    b: Slot
    read_scale: Callable[[], Any]

    def scale(self) -> float:
        """Returns the pair's scale as it is now, since scripts change it."""
        scale = self.read_scale()
        is_number = isinstance(scale, float | Real) or (
            isinstance(scale, Tensor) and scale.numel() == 1
        )
        if not (is_number and math.isfinite(scale) and scale != 0):
            raise ValueError(
                f"the scale of {self.b.label} must be a finite number but 0, not {scale!r}"
            )
        return float(scale)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Outputs, rank and inputs. A convolution's kernel counts among its inputs."""
        a, b = self.a.split.box.whole, self.b.split.box.whole
        return b[0], a[0], a[1:].numel()


def in_model(model: nn.Module) -> Iterator[Triple]:
    """Those of every adapter: one that is not active has no gradients until it is."""
    for layer in model.modules():
        scales = getattr(layer, "scaling", None)
        if not isinstance(scales, dict) or not hasattr(layer, "lora_A"):
            continue
        for adapter, scale in scales.items():
            for kind in ("lora_", "lora_embedding_"):
                if adapter in getattr(layer, f"{kind}A", ()):
                    a, b = (getattr(layer, kind + factor)[adapter] for factor in "AB")
                    a, b = (getattr(held, "weight", held) for held in (a, b))
                    read_scale = partial(_scale_in, layer, adapter, scale)
                    yield Triple(a, b, read_scale, _unsupported(layer, adapter))


def _scale_in(layer: Any, adapter: str, once_deleted: Any) -> Any:
    return layer.scaling.get(adapter, once_deleted)


def _unsupported(layer: Any, adapter: str) -> str | None:
    if getattr(layer, "use_dora", {}).get(adapter):
        return "DoRA"
    if adapter in getattr(layer, "lora_E", ()):
        return "AdaLoRA"
    if variant := getattr(layer, "lora_variant", {}).get(adapter):
        return type(variant).__name__
    if getattr(layer, "num_experts", 1) > 1:
        return "LoRA on stacked experts"
    is_grouped = getattr(getattr(layer, "base_layer", None), "groups", 1) != 1
    return "LoRA on a grouped convolution" if is_grouped else None


def as_listed(triples: Iterable[Any]) -> list[Triple]:
    listed = []
    for number, triple in enumerate(triples):
        is_triple = isinstance(triple, Sequence) and len(triple) == 3
        if not (is_triple and all(isinstance(factor, Tensor) for factor in triple[:2])):
            raise TypeError(
                f"LoRAPro takes a PEFT model, or (A, B, scale) triples. Entry {number} is a "
                f"{type(triple).__name__}"
            )
        listed.append(Triple(triple[0], triple[1], partial(triple.__getitem__, 2)))
    return listed


def among(slots: Sequence[Slot], triples: Iterable[Triple]) -> list[Pair]:
    """The pairs that these parameters form, in their order."""
    by_param, pairs, taken = {slot.param: slot for slot in slots}, [], set[Slot]()
    for a_param, b_param, read_scale, unsupported in triples:
        a, b = by_param.get(a_param), by_param.get(b_param)
        if (one := a or b) is None:
            continue
        if unsupported:
            raise ValueError(
                f"{one.label} belongs to {unsupported}, which LoRA-Pro's mathematics does not "
                "cover: use plain LoRA, or AdamW"
            )
        if a is None or b is None or a_param.requires_grad != b_param.requires_grad:
            raise ValueError(
                f"{one.label} is one factor of a pair, and LoRA-Pro trains both or neither: give "
                "both to the optimizer at once, or use AdamW"
            )
        if a is b or taken.intersection((a, b)):
            raise ValueError(f"{a.label} or {b.label} is a factor of two pairs, not of one")
        taken.update((a, b))
        pairs.append(_checked(a, b, read_scale))
    return sorted(pairs, key=lambda pair: pair.b.index)


def _checked(a: Slot, b: Slot, read_scale: Callable[[], Any]) -> Pair:
    a_shape, b_shape = a.split.box.whole, b.split.box.whole
    are_matrices = min(len(a_shape), len(b_shape)) >= 2 and a_shape.numel() * b_shape.numel() > 0
    if not (are_matrices and a_shape[0] == b_shape[1] == b_shape[1:].numel()):
        raise ValueError(
            f"{a.label} and {b.label} are {tuple(a_shape)} and {tuple(b_shape)}, where a pair "
            "is A [rank, in] and B [out, rank]"
        )
    if a.is_quantized or b.is_quantized:
        raise ValueError(f"{a.label} or {b.label} is quantized: quantize only the base model")
    return Pair(a, b, read_scale)
