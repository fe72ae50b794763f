"""Decides which parameters an optimizer may take, and which optimizer has each."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sharded_optim.engine.rule import require_number
from sharded_optim.formats.storage import Field
from sharded_optim.sharding.slot import Slot, Treatment

LrRatio = Callable[[Tensor], float]
DecayFilter = Callable[[str], bool]


class Owner(Protocol):
    def retire(self, reason: str) -> None: ...


_owners = WeakIdKeyDictionary()


def claim(slots: Iterable[Slot], owner: Owner) -> None:
    """Hooks, buckets and masters cannot be shared, so an earlier optimizer is retired."""
    for slot in slots:
        previous = owner_of(slot.param)
        if previous is not None and previous is not owner:
            previous.retire(
                f"a second optimizer was built on {slot.label}. A parameter has one optimizer at a "
                "time, so use the newer one"
            )
        _owners[slot.param] = weakref.ref(owner)


def owner_of(param: Tensor) -> Owner | None:
    return _owners[param]() if param in _owners else None


def has_optimizer(param: Tensor) -> bool:
    return owner_of(param) is not None


def disown(param: Tensor, reason: str) -> None:
    """It has left the model, so its optimizer would train a weight that nothing uses."""
    if (owner := owner_of(param)) is not None:
        owner.retire(f"{reason}. Build a new one")


def named_by(module: nn.Module, params: Any) -> Any:
    """A group's parameters, each with the name that it has in `module`."""
    if isinstance(params, set):  # For torch to refuse.
        return params
    names, named = {param: name for name, param in module.named_parameters()}, []
    entries: Any = [params] if isinstance(params, Tensor) else params
    for entry in entries:
        param = entry[1] if isinstance(entry, tuple) else entry
        if param not in names and not isinstance(entry, tuple):
            raise ValueError(
                "a parameter from outside the model needs a name: pass (name, parameter)"
            )
        named.append((names[param], param) if param in names else entry)
    return named


def make_slots(
    group: Mapping[str, Any],
    number: int,
    first_index: int,
    fields: tuple[Field, ...],
    lr_ratio: LrRatio | None,
    decay_filter: DecayFilter | None,
    grad_attribute: str,
) -> list[Slot]:
    params = group["params"]
    names = group.get("param_names", [None] * len(params))
    if len(set(params)) < len(params):
        raise ValueError(f"group {number} holds a parameter twice: list a tied weight once")
    slots = []
    for index, (param, name) in enumerate(zip(params, names, strict=True), start=first_index):
        if param.layout != torch.strided or param.is_meta:
            raise ValueError(
                f"parameter {name or index!r} is a sparse or meta tensor: only dense tensors with "
                "memory of their own are supported"
            )
        slot = Slot(index, number, param, name, Treatment(fields), grad_attribute)
        if lr_ratio is not None:
            slot.treat(lr_ratio=require_number(f"lr_ratio of {slot.label}", lr_ratio(param)))
        if decay_filter is not None:
            if name is None:
                raise ValueError("decay_filter needs names: pass model.named_parameters()")
            slot.treat(decays=bool(decay_filter(name)))
        slots.append(slot)
    return slots


def describe(slot: Slot) -> str:
    """What must be the same on every rank."""
    traits = (
        f"order {slot.order}, lr_ratio {slot.treatment.lr_ratio}, decay {slot.treatment.decays}"
    )
    if slot.split.box.parts > 1:
        traits += f", in {slot.split.box.parts} parts"
    if slot.is_quantized:
        traits += f", {slot.quantized.quantizer.name}"
    if slot.shard:
        traits += ", divided"
    if slot.treatment.is_offloaded:
        traits += ", offloaded"
    if slot.treatment.matrices is not None:
        traits += f", {slot.treatment.matrices}"
    if slot.treatment.blocks is not None:
        traits += f", blocks of {slot.treatment.blocks.signature}"
    role = "trainable" if slot.param.requires_grad else "frozen"
    name = "an expert" if slot.split.sibling.of > 1 else slot.name or "a tensor"
    return f"{name} ({role} {slot.dtype} {tuple(slot.split.box.whole)}, {traits})"
