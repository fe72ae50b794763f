"""Names what a model and its optimizers hold."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sharded_optim.checkpoint.names import Entry, join_names
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.layout.box import Box
from sharded_optim.optimizers.access import Access
from sharded_optim.sharding.experts import expert_prefixes, is_marked
from sharded_optim.sharding.slot import Slot

# A rank that holds several stages of a pipeline may give them as a list.
Model = nn.Module | Sequence[nn.Module]


class StateDictEntry(NamedTuple):
    """An entry of a module's state dict. One that is no parameter or buffer is called *loose*."""

    module: nn.Module
    key: str
    value: Any


class Contents(NamedTuple):
    """What this rank holds, by the checkpoint's names. A tied weight has its first name. What no
    optimizer has, has the index -1."""

    slots: dict[str, Slot]
    copies: dict[str, Slot]  # Of tensors that another stage saves.
    loose: dict[str, StateDictEntry]
    firsts: dict[str, str]  # For every name in the whole model: the first of that tensor.

    @property
    def aliases(self) -> dict[str, str]:
        return {name: first for name, first in self.firsts.items() if name != first}

    def names(self) -> dict[Slot, str]:
        return {slot: name for name, slot in self.slots.items()}

    def preferring(self, firsts: Mapping[str, str]) -> Contents:
        """Returns these contents with each tied weight under the first name that `firsts` gives
        it."""
        slots, copies = ({firsts[n]: slot for n, slot in each.items()} for each in self[:2])
        return Contents(slots, copies, self.loose, dict(firsts))


def without_wrappers(key: str, model: nn.Module) -> str:
    """DDP and torch.compile each add a part to the names of what they wrap."""
    parts: list[str] = []
    module: object = model
    for part in key.split("."):
        if part != "_orig_mod" and not isinstance(module, nn.parallel.DistributedDataParallel):
            parts.append(part)
        module = getattr(module, part, None)
    return ".".join(parts)


def survey(model: Model, accesses: Sequence[Access]) -> Contents:
    """Collective. Lists this rank's tensors under their names in a checkpoint."""
    topology = accesses[0].state.partition.topology
    with topology.job.failing_together(ValueError):
        entries, slots, loose = _survey_stage(model, accesses)
    names = join_names(entries, topology)
    contents = Contents({}, {}, {names.own[name]: it for name, it in loose.items()}, names.firsts)
    for name, slot in slots.items():
        kind = contents.slots if name in names.saved_here else contents.copies
        kind[names.firsts[names.own[name]]] = slot
    return contents


def _survey_stage(
    model: Model, accesses: Sequence[Access]
) -> tuple[dict[str, Entry], dict[str, Slot], dict[str, StateDictEntry]]:
    topology = accesses[0].state.partition.topology
    ours = {id(slot.param): slot for access in accesses for slot in access.state.slots}
    tied = (access.state.partition.sharding.tied or {} for access in accesses)
    keys = {id(weight): key for each in tied for key, weight in each.items()}
    entries, slots, loose = dict[str, Entry](), dict[str, Slot](), dict[str, StateDictEntry]()
    firsts, in_experts = dict[int, str](), set[str]()
    with topology.everyone.failing_together(ValueError):
        for name, found, is_live, is_expert in _entries_of(model):
            value = found.value
            if is_expert and topology.expert_rank.of > 1:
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
        for slot in ours.values():
            if id(slot.param) not in firsts:
                raise ValueError(
                    f"{slot.label} is in the optimizer and not in the model: pass a module that "
                    "holds them all, such as a ModuleDict of your models"
                )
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


def _entries_of(model: Model) -> Iterator[tuple[str, StateDictEntry, bool, bool]]:
    """Each one's name, and whether it is a parameter or buffer, and belongs to a plain expert."""
    for part in [model] if isinstance(model, nn.Module) else model:
        entries = part.state_dict(keep_vars=True)  # FSDP2 puts its shards back for this.
        live = {id(tensor) for tensor in chain(part.parameters(), part.buffers())}
        experts = expert_prefixes(part)
        for key, value in entries.items():
            found, name = StateDictEntry(part, key, value), without_wrappers(key, part)
            yield name, found, id(value) in live, key.startswith(experts)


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
