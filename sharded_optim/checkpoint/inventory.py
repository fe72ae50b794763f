"""Lists the tensors of a model and its optimizers under their names in a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sharded_optim.checkpoint.call import Call
from sharded_optim.checkpoint.names import Entry, join_names, without_wrappers
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.layout.box import Box
from sharded_optim.optimizers.access import Access
from sharded_optim.sharding.experts import expert_prefixes, is_marked
from sharded_optim.sharding.slot import Slot


class ModelEntry(NamedTuple):
    """An entry of a module's state dict. One that is no parameter or buffer is called *loose*."""

    name: str
    value: Any
    module: nn.Module
    key: str  # In that module's state dict.
    is_loose: bool
    is_expert: bool  # Whether it belongs to a plain expert.


class Inventory(NamedTuple):
    """What this rank holds, by the checkpoint's names. A tied weight has its first name. What no
    optimizer has, has the index -1."""

    slots: dict[str, Slot]
    copies: dict[str, Slot]  # Of tensors that another stage saves.
    loose: dict[str, ModelEntry]
    firsts: dict[str, str]  # For every name in the whole model: the first of that tensor.

    def names(self) -> dict[Slot, str]:
        return {slot: name for name, slot in self.slots.items()}

    def under(self, firsts: Mapping[str, str]) -> Inventory:
        """Returns it with each tied weight under the first name that `firsts` gives it."""
        slots, copies = ({firsts[n]: slot for n, slot in each.items()} for each in self[:2])
        return Inventory(slots, copies, self.loose, {name: firsts[name] for name in self.firsts})


def list_entries(call: Call) -> Iterator[ModelEntry]:
    """Yields all that this rank has of the model."""
    for part in call.modules:
        entries = part.state_dict(keep_vars=True)  # FSDP2 puts its shards back for this.
        if call.only == "optimizer":  # Such files have these names, whatever hooks make of them.
            entries = dict(part.named_parameters(remove_duplicate=False))
        live = {id(tensor) for tensor in chain(part.parameters(), part.buffers())}
        experts = expert_prefixes(part)
        for key, value in entries.items():
            traits = id(value) not in live, key.startswith(experts)
            yield ModelEntry(without_wrappers(key, part), value, part, key, *traits)


def select_entries(entries: Sequence[ModelEntry], call: Call) -> list[ModelEntry]:
    """Collective. Returns those that `only=` asks for."""
    chosen = list(entries)
    with call.comm.failing_together(Exception):
        if slot := lacked_parameter(entries, call):
            raise ValueError(
                f"{slot.label} is in the optimizer and not in the model: pass a module that "
                "holds them all, such as a ModuleDict of your models"
            )
        if call.only == "optimizer":
            trained = call.trained()
            chosen = [entry for entry in entries if id(entry.value) in trained]
        elif callable(call.only):
            chosen = [entry for entry in entries if call.only(entry.name, entry.value)]
        if slot := lacked_parameter(chosen, call):
            raise ValueError(
                f"only= leaves out {slot.label}, whose state needs it: build the optimizer "
                "without it, or pass no optimizer"
            )
    if callable(call.only) and not any(call.comm.gather_objects(bool(chosen))):
        raise ValueError("only= chooses none of the entries of the model's state dict")
    return chosen


def lacked_parameter(entries: Sequence[ModelEntry], call: Call) -> Slot | None:
    """Returns a parameter whose state is part of the call, and that is not among the entries."""
    listed = {id(entry.value) for entry in entries}
    return next((slot for key, slot in call.trained().items() if key not in listed), None)


def take_inventory(chosen: Sequence[ModelEntry], call: Call) -> Inventory:
    """Collective. Finds the box that this rank has of each entry, and its name on all ranks."""
    with call.comm.failing_together(ValueError):
        entries, slots, loose = _survey_stage(chosen, call)
    names = join_names(entries, call.topology)
    inventory = Inventory({}, {}, {names.own[name]: it for name, it in loose.items()}, names.firsts)
    for name, slot in slots.items():
        kind = inventory.slots if name in names.saved_here else inventory.copies
        kind[names.firsts[names.own[name]]] = slot
    return inventory


def _survey_stage(
    chosen: Sequence[ModelEntry], call: Call
) -> tuple[dict[str, Entry], dict[str, Slot], dict[str, ModelEntry]]:
    topology = call.topology
    ours = {id(slot.param): slot for access in call.accesses for slot in access.state.slots}
    shardings = [topology.sharding, *(access.setup.sharding for access in call.accesses)]
    ties = (each.tied for each in shardings if each and each.tied)
    keys = {id(weight): key for tied in ties for key, weight in tied.items()}
    entries, slots, loose = dict[str, Entry](), dict[str, Slot](), dict[str, ModelEntry]()
    firsts, in_experts = dict[int, str](), set[str]()
    with topology.everyone.failing_together(ValueError):
        for found in chosen:
            name, value, is_live = found.name, found.value, not found.is_loose
            if found.is_expert and topology.expert_rank.of > 1:
                in_experts.add(name)
            if name in entries and is_live and firsts.get(id(value)) != entries[name].first:
                if isinstance(value, nn.Parameter):
                    raise ValueError(f"two stages have {name!r}: name it as the whole model does")
                continue
            first = firsts.setdefault(id(value), name) if is_live else name
            entries[name] = Entry(first, isinstance(value, nn.Parameter), keys.get(id(value)))
            if not is_live:
                loose[name] = found
            elif first == name:
                slots[name] = ours.get(id(value)) or _slot_for(value, name)
        others = [slot for slot in slots.values() if slot.index < 0]
        topology.require_expert_group(others)
    may_differ = in_experts | {name for name, slot in slots.items() if slot.split.sibling.of > 1}
    listed = [None if n in may_differ or is_marked(s.param) else n for n, s in slots.items()]
    topology.everyone.require_equal({"the model's tensors": listed}, "Build the same model on each")
    topology.find_boxes(others)
    for slot in others:
        if slot.name in in_experts and not slot.split.is_expert:
            slot.split = replace(slot.split, is_expert=True, sibling=topology.expert_rank)
    for name, entry in entries.items():
        held = slots.get(entry.first)
        differs = name in in_experts if held is None else held.split.sibling.of > 1
        entries[name] = entry._replace(is_expert=differs)
    return entries, slots, loose


def _slot_for(tensor: Tensor, name: str) -> Slot:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)
    if not is_dense or not (slot := Slot.alone(tensor, name)).plain_tensors:
        raise ValueError(f"{name!r} is not a plain dense tensor, so a checkpoint cannot hold it")
    return slot


def named_slots(access: Access, inventory: Inventory) -> dict[str, Slot]:
    """Returns the optimizer's parameters in the model's order."""
    own = set(access.state.slots)
    return {name: slot for name, slot in inventory.slots.items() if slot in own}


def named_states(
    access: Access, inventory: Inventory
) -> list[tuple[ShardedState, dict[str, Slot]]]:
    """Each of the optimizer's states, with its tensors by their names in a checkpoint."""
    names = inventory.names()
    return [(access.state, named_slots(access, inventory))] + [
        (annex.state, {names[owner] + annex.suffix: s for owner, s in annex.slot_of.items()})
        for annex in access.annexes
    ]


def quantized_boxes(slot: Slot) -> list[Box]:
    """Returns where this rank's codes and scales lie in the whole weight's."""
    (codes, scales), (whole, _, (row, column), parts) = slot.quantized.contents, slot.split.box

    def of_runs(tensor: Tensor, length: int) -> Box:
        shape = torch.Size([whole[0], whole[1] // length])
        return Box(shape, tensor.shape, (row, column // length), parts)

    if slot.group_size:
        of_scales = of_runs(scales, slot.group_size)
    elif slot.quantized.quantizer.per_row:
        of_scales = Box(whole[:1], scales.shape, (row,))
    else:
        of_scales = Box.around(scales.shape)
    return [of_runs(codes, slot.packing), of_scales]
