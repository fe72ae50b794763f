"""Turns a rank's state dict into the one that a single process would have, and back.

Nothing is fetched until a tensor is used or written, so a library that saves and loads the state
at once, or a script that keeps a copy for a rollback, pays only for this rank's part.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharded_optim._torch.tensors import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from sharded_optim.formats.floats import BLOCK, Stored
from sharded_optim.formats.storage import BLOCK_SECOND, Field, decode_alone
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.sharding.holdings import Holding, one_copy, own_holding
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.state import saving
from sharded_optim.state.guards import Entries
from sharded_optim.state.keys import HEADER, codes_key, scales_key
from sharded_optim.state.shelf import Share
from sharded_optim.state.store import StateStore
from sharded_optim.state.whole_tensor import StateReader, WholeSource, WholeTensor

_CODES, _SCALES, _KEPT = 0, 1, "kept"


@dataclass(frozen=True)
class Kept:
    """Stands for a tensor of `shard`'s class, in what its keeper tells the other ranks."""

    number: int
    shape: torch.Size
    dtype: torch.dtype
    is_on_host: bool


def share_of(
    states: Sequence[tuple[Partition, StateStore]], kept: Mapping[Slot, Mapping[Any, Any]]
) -> Share:
    """A tensor's key is its state's number, its parameter's, the field, and codes or scales."""
    tensors: dict[Hashable, Tensor] = {}
    holdings: dict[Hashable, Holding] = {}
    for number, (partition, store) in enumerate(states):
        for slot in partition.slots:
            holdings[number, slot.index] = own_holding(slot, partition.everyone)
            for field, stored in store.fields.get(slot.index, {}).items():
                for part, tensor in enumerate(stored.tensors()):
                    tensors[number, slot.index, field.name, part] = tensor
    outlines = {}
    for slot, entry in kept.items():
        leaves, structure = tree_flatten(entry)
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Tensor):
                tensors[_KEPT, slot.index, at] = leaf
                leaves[at] = Kept(at, leaf.shape, leaf.dtype, leaf.is_cpu)
        outlines[slot.index] = tree_unflatten(leaves, structure)
    return Share(tensors, holdings, outlines)


def make_whole(
    state_dict: dict[str, Any],
    number: int,
    partition: Partition,
    store: StateStore,
    reader: StateReader,
) -> None:
    """`state_dict` has this rank's entries of the state with that `number`."""
    header, entries, formats = state_dict.pop(HEADER, None), Entries(state_dict["state"]), {}
    if header is not None:  # DTensors are of use without the other ranks' parts.
        reader.require_all_parts()
    for index, fields in store.fields.items():
        slot, entry = partition.slots[index], entries[index]
        for field in fields:
            if not (slot.part.is_cut or slot.distinct_parts > 1):
                continue
            local = {key: entry[key] for key in _keys_of(field) if key in entry}
            wholes = dict(_whole_tensors(number, slot, field, store, reader, local, header))
            if header is None:  # They are DTensors, which torch's checkpoints need to see.
                entries.write_as(local[field.name], wholes[field.name])
            else:
                entries[index] = entry = {k: x for k, x in entry.items() if k not in local} | wholes
        if any(codes_key(field) in entry for field in fields):
            formats[index] = saving.formats_of(index, store)
    state_dict["state"] = entries
    if formats:
        state_dict[HEADER] = saving.whole_header(partition, formats)


def kept_entries(reader: StateReader, slots: Sequence[Slot]) -> dict[int, Any]:
    """What `shard`'s class keeps for each parameter, on whichever rank."""

    def whole(rank: int, slot: Slot, kept: Kept) -> Tensor:
        key, device = (_KEPT, slot.index, kept.number), torch.device("cpu")
        own = {_KEPT: reader.share.tensors[key]} if rank == reader.everyone.rank else {}
        fetch = partial(_fetch_kept, slot, rank, key, kept)
        device = device if kept.is_on_host else slot.device
        source = WholeSource(reader, device, kept.shape.numel(), fetch, [key], key, own)
        return WholeTensor(source, torch.empty(kept.shape, dtype=kept.dtype, device="meta"))

    by_rank = list(enumerate(reader.ask_all("outlines")))
    by_rank.append(by_rank[reader.everyone.rank])  # Other ranks' experts are not ours.
    return {
        index: tree_map_only(Kept, partial(whole, rank, slots[index]), outline)
        for rank, outlines in by_rank
        for index, outline in outlines.items()
    }


def with_values(nest: Any) -> Any:
    """Puts real tensors in the place of those that are fetched."""

    def real(tensor: WholeTensor) -> Tensor:
        own = tensor.source.local.get(_KEPT)
        return own if own is not None and not tensor.is_view else tensor.on_host()

    has_any = any(isinstance(leaf, WholeTensor) for leaf in tree_leaves(nest))
    return tree_map_only(WholeTensor, real, nest) if has_any else nest


def as_local(state_dict: Mapping[str, Any]) -> dict[str, Any] | None:
    """The `local_state_dict()` that it was made from, or None if there is none, or if the script
    has moved or replaced any of its tensors."""
    entries, header = {}, None
    for index, entry in state_dict["state"].items():
        items = entry.items() if isinstance(entry, dict) else ()
        wholes = {key: x for key, x in items if isinstance(x, WholeTensor)}
        entries[index] = {key: x for key, x in items if key not in wholes} if wholes else entry
        for key, tensor in wholes.items():
            source = tensor.source
            header = header or source.local_header
            if tensor.is_view or source.place != (index, key) or source.local_header != header:
                return None
            entries[index] |= source.local
    if header is None:
        return None
    for index, fields in header["formats"].items():
        entry = state_dict["state"].get(index) or {}
        keys = (key for name in fields for key in (name, f"{name}_codes", f"{name}_scales"))
        is_divided = header["boxes"][index] is not None or header["world_size"] > 1
        if is_divided and not all(isinstance(entry[k], WholeTensor) for k in keys if k in entry):
            return None
    return {**state_dict, "state": entries, HEADER: header}


def _keys_of(field: Field) -> tuple[str, str, str]:
    return field.name, codes_key(field), scales_key(field)


def _whole_tensors(
    number: int,
    slot: Slot,
    field: Field,
    store: StateStore,
    reader: StateReader,
    local: dict[str, Tensor],
    header: Mapping[str, Any] | None,
) -> Iterator[tuple[str, Tensor]]:
    """Codes stay codes, so that a resumed run has the same bits. Those of a split tensor are
    decoded, since each part has blocks of its own."""
    stored, shape = store.fields[slot.index][field], slot.split.box.whole
    key, dtype = (number, slot.index, field.name), stored.codes.dtype

    def whole(name: str, like: Tensor, fetch: Any, own: dict[str, Tensor]) -> tuple[str, Tensor]:
        own_keys = [(*key, _CODES), (*key, _SCALES)]
        where = stored.codes.device, like.numel(), partial(_fetch, slot, key, fetch)
        source = WholeSource(reader, *where, own_keys, (slot.index, name), own, header)
        return name, WholeTensor(source, like)

    meta = partial(torch.empty, device="meta")
    if stored.scales is not None and slot.split.box.parts == 1:
        for part, name in ((_CODES, codes_key(field)), (_SCALES, scales_key(field))):
            unit, kind = (BLOCK, torch.float32) if part == _SCALES else (1, dtype)
            like = meta(ceil_div(slot.numel, unit), dtype=kind)
            yield whole(name, like, partial(_join_flat, like, part, unit), {name: local[name]})
        return
    scaled_as = None
    if stored.scales is not None:
        scaled_as = store.storages[slot.index].format_name(field.kind), dtype
        dtype = torch.float32
    like = torch.empty_permuted(shape, slot.order, dtype=dtype, device="meta")
    if field.kind == BLOCK_SECOND:
        assert slot.treatment.blocks is not None
        like = meta(slot.treatment.blocks.count, dtype=dtype)
    yield whole(field.name, like, partial(_join_values, slot, field, dtype, scaled_as), local)


def _fetch(slot: Slot, key: tuple[Any, ...], join: Any, reader: StateReader) -> Tensor:
    saving.require_no_siblings(slot)
    sources = one_copy(reader.holdings_of(key[:2]), reader.everyone.rank)
    return join(sources, lambda target, rank, part: reader.fill(target, rank, (*key, part)))


def _fetch_kept(slot: Slot, rank: int, key: Hashable, kept: Kept, reader: StateReader) -> Tensor:
    saving.require_no_siblings(slot)
    flat = torch.empty(kept.shape.numel(), dtype=kept.dtype, device="cpu")
    reader.fill(flat, rank, key)
    return flat


def _join_flat(like: Tensor, part: int, unit: int, sources: list[Holding], read: Any) -> Tensor:
    """Fragments begin on blocks, so their codes and scales only have to be put in a row."""
    flat = torch.empty_like(like, device="cpu")
    for source in sources:
        start, stop = source.span
        read(flat[start // unit : ceil_div(stop, unit)], source.rank, part)
    return flat


def _join_values(
    slot: Slot,
    field: Field,
    dtype: torch.dtype,
    scaled_as: tuple[str, torch.dtype] | None,
    sources: list[Holding],
    read: Any,
) -> Tensor:
    def fill(target: Tensor, source: Holding) -> None:
        if scaled_as is None:
            return read(target, source.rank, _CODES)
        codes = torch.empty_like(target, dtype=scaled_as[1])
        scales = target.new_empty(ceil_div(len(target), BLOCK))
        read(codes, source.rank, _CODES)
        read(scales, source.rank, _SCALES)
        target.copy_(decode_alone(field.kind, scaled_as[0], Stored(codes, scales)))

    whole = saving.assemble(slot, field, dtype, sources, fill)
    return whole.as_strided((whole.numel(),), (1,))
