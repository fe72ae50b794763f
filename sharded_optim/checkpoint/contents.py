"""Names what a model and its optimizers hold."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.layout.box import Box
from sharded_optim.optimizers.access import Access
from sharded_optim.sharding.slot import Slot


class Contents(NamedTuple):
    """Tied weights appear once, under their first name. What no optimizer has, has the index -1."""

    slots: dict[str, Slot]
    aliases: dict[str, str]  # Each other name, and the first.
    loose: dict[str, Any]  # Entries that the model makes up when asked for its state dict.
    keys: dict[str, str]  # What it calls them there.

    def names(self) -> dict[Slot, str]:
        return {slot: name for name, slot in self.slots.items()}


def _without_wrappers(key: str, model: nn.Module) -> str:
    """DDP and torch.compile each add a part to the names of what they wrap."""
    parts: list[str] = []
    module: object = model
    for part in key.split("."):
        if part != "_orig_mod" and not isinstance(module, nn.parallel.DistributedDataParallel):
            parts.append(part)
        module = getattr(module, part, None)
    return ".".join(parts)


def survey(model: nn.Module, accesses: Sequence[Access]) -> Contents:
    """Collective."""
    state, held = accesses[0].state, [slot for each in accesses for slot in each.state.slots]
    entries = model.state_dict(keep_vars=True)  # FSDP2 puts its shards back for this.
    live = {id(tensor) for tensor in chain(model.parameters(), model.buffers())}
    ours, names = {id(slot.param): slot for slot in held}, dict[int, str]()
    contents, others = Contents({}, {}, {}, {}), []
    with state.everyone.failing_together(ValueError):
        for key, value in entries.items():
            name = _without_wrappers(key, model)
            if id(value) not in live:
                contents.loose[name], contents.keys[name] = value, key
            elif names.setdefault(id(value), name) != name:
                contents.aliases[name] = names[id(value)]
            elif id(value) in ours:
                contents.slots[name] = ours[id(value)]
            else:
                others.append(contents.slots.setdefault(name, _slot_for(value, name)))
        for slot in held:
            if id(slot.param) not in names:
                raise ValueError(
                    f"{slot.label} is in the optimizer and not in the model: pass a module that "
                    "holds them all, such as a ModuleDict of your models"
                )
    state.everyone.require_equal(
        {"the model's tensors": list(contents.slots)}, "Build the same model on each"
    )
    state.partition.topology.find_boxes(others)
    return contents


def _slot_for(tensor: Tensor, name: str) -> Slot:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
    if not is_dense or not (slot := Slot(-1, -1, tensor, name)).plain_tensors:
        raise ValueError(f"{name!r} is not a plain dense tensor, so a checkpoint cannot hold it")
    return slot


def named_slots(access: Access, contents: Contents) -> dict[str, Slot]:
    """Returns the optimizer's parameters in the model's order."""
    own = set(access.state.slots)
    return {name: slot for name, slot in contents.slots.items() if slot in own}


def named_states(access: Access, contents: Contents) -> list[tuple[ShardedState, dict[str, Slot]]]:
    """Each of the optimizer's states, with its tensors by their names in a checkpoint."""
    names = contents.names()
    return [(access.state, named_slots(access, contents))] + [
        (annex.state, {names[owner] + annex.suffix: s for owner, s in annex.slot_of.items()})
        for annex in access.annexes
    ]


def quantized_boxes(slot: Slot) -> list[Box]:
    """Where each of its plain tensors sits in the full weight's."""
    (codes, scales, statistics), (whole, _, (row, column), parts) = (
        slot.plain_tensors,
        slot.split.box,
    )
    of_codes = torch.Size([whole[0], whole[1] // slot.packing])
    per_row = slot.quantized.quantizer.per_row
    return [
        Box(of_codes, codes.shape, (row, column // slot.packing), parts),
        Box(whole[:1], scales.shape, (row,)) if per_row else Box.around(scales.shape),
        Box.around(statistics.shape),
    ]
