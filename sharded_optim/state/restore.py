"""Restores saved state into the store, from whatever source, and converts formats on the way.

A source checks what it has, and describes it with the records here. No value is read until
`restore_entry` asks for a run of it, so a rank holds only its share and one piece.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sharded_optim.formats.floats import BLOCK, Stored, spread
from sharded_optim.formats.masters import MASTER_CODECS, joined
from sharded_optim.formats.storage import (
    BLOCK_SECOND,
    MASTER_FIELD,
    MASTER_FIELDS,
    REMAINDER_FIELD,
    Field,
    Storage,
    decode_alone,
)
from sharded_optim.layout.regions import Run
from sharded_optim.sharding.partition import BucketPlan
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.store import StateStore, pieces
from sharded_optim.streams.files import let_go

VALUES = "values"  # The format of any plain float tensor.


class SavedField(NamedTuple):
    """One field of one parameter, as it was stored.

    `read(run, into)` may put the codes straight into that tensor. Where the run's blocks are not
    the saved ones, it gives a scale for each element.
    """

    format: str
    read: Callable[[Run, Tensor | None], Stored]
    in_memory: Stored | None = None


def field_in_memory(format: str, stored: Stored, first: int = 0) -> SavedField:
    """`stored` is flat, and begins with that element of the local tensor, or that block."""

    def read(run: Run, _: Tensor | None) -> Stored:
        start, stop = run.start - first, run.stop - first
        if stored.scales is not None and len(stored.scales) == len(stored.codes):
            return Stored(stored.codes[start:stop], stored.scales[start:stop])
        return stored.part(start, stop)

    return SavedField(format, read, stored)


@dataclass
class SavedEntry:
    """The saved state of one parameter."""

    step: int
    fields: dict[Field, SavedField]
    ties_away: bool = False  # Whether a bf16 weight is its master with ties rounded away from zero.
    weight: Callable[[Run], Tensor] | None = None  # That the master completes, or stands for one.
    weight_dtype: torch.dtype | None = None  # If the source knows it.

    def values(self, field: Field, run: Run) -> Tensor:
        """Decodes a run of a field. A master has all the precision that was saved."""
        saved = self.fields.get(field)
        stored = saved.read(run, None) if saved else None
        if field == MASTER_FIELD and self.weight is not None:
            weight = self.weight(run).to(stored.codes.device) if stored else self.weight(run)
            return MASTER_CODECS[saved.format if saved else "none"].decode(weight, stored)
        assert saved is not None and stored is not None
        if field == MASTER_FIELD and stored.scales is None:
            remainder = self.fields.get(REMAINDER_FIELD)
            return joined(stored.codes, remainder.read(run, None).codes if remainder else None)
        if saved.format == VALUES:
            return stored.codes
        return decode_alone(field.kind, saved.format, stored)

    def is_stored_as(self, field: Field, storage: Storage) -> bool:
        """Whether its codes can be copied. A master's hold only beside a weight of their dtype."""
        is_cast = field == MASTER_FIELD and self.weight_dtype not in (None, storage.weight)
        saved = self.fields.get(field)
        return saved is not None and saved.format == storage.format_name(field.kind) and not is_cast

    def is_in_place(self, live: dict[Field, Stored]) -> bool:
        """Whether it is that very state, as when a wrapper saves and loads at once."""

        def addresses(stored: Stored | None) -> object:
            return stored and [(tensor.data_ptr(), tensor.nbytes) for tensor in stored.tensors()]

        ours = {field: addresses(stored) for field, stored in live.items()}
        return ours == {field: addresses(saved.in_memory) for field, saved in self.fields.items()}


class SavedState(NamedTuple):
    """The entries of an optimizer's parameters, or of an annex's tensors, by their index."""

    entries: dict[int, SavedEntry]
    plan: BucketPlan | None = None  # A shard fits only the buckets that it was cut from.


class SavedOptimizer(NamedTuple):
    """What a source has for one optimizer, once that is known to fit."""

    groups: list[dict[str, Any]]  # As they will be after the load.
    states: list[SavedState]  # Its own, and then those of its annexes.
    foreign: dict[int, dict[Any, Any]]  # What other code keeps in each parameter's entry.
    loose: dict[Any, Any]  # And what it keeps under keys that are not parameters.
    skipped_steps: int | None = None  # A state dict has no such count.
    whole: dict[Slot, Any] | None = None  # What `shard`'s class keeps for whole tensors.


def require_same_blocks(saved: str | None, slot: Slot) -> None:
    blocks = None if slot.treatment.blocks is None else slot.treatment.blocks.signature
    if saved != blocks:
        theirs, ours = (f"blocks of {b}" if b else "no blocks" for b in (saved, blocks))
        raise ValueError(
            f"the saved second moment of {slot.label} has {theirs}, and this optimizer's has "
            f"{ours}: load it with the rule and the blocks that it was saved with"
        )


def restore_entry(entry: SavedEntry, slot: Slot, store: StateStore) -> None:
    """Writes this rank's part of each field that the entry can give, and leaves the others."""
    storage, store.steps[slot.index] = store.storages[slot.index], entry.step
    ties_away = entry.ties_away and storage.weight == torch.bfloat16
    for field, target in store.fields[slot.index].items():
        origin = MASTER_FIELD if field in MASTER_FIELDS else field  # Also of a master's remainder.
        if origin not in entry.fields and not (origin == MASTER_FIELD and entry.weight):
            continue
        for begin, end in pieces(len(target.codes)):
            run, part, kept = _run_of(slot, field, begin, end), target.part(begin, end), None
            if entry.is_stored_as(origin, storage):
                kept = entry.fields[field].read(run, part.codes if part.scales is None else None)
                if kept.tensors()[-1].shape == part.tensors()[-1].shape:  # It has our blocks.
                    part.write(kept)
                    let_go(part.codes)
                    continue
            encoded = storage.encode(field.kind, entry.values(origin, run), ties_away)
            part.write(encoded if kept is None else _keep_what_fits(kept, encoded))
            let_go(part.codes)


def _run_of(slot: Slot, field: Field, begin: int, end: int) -> Run:
    """Where `begin:end` of this rank's part of a field lies in the whole."""
    if field.kind != BLOCK_SECOND:
        return Run(slot.split.box, slot.order, slot.part.start + begin, slot.part.start + end)
    assert slot.treatment.blocks is not None
    first = slot.reach().first
    return Run.row_major(torch.Size([slot.treatment.blocks.count]), first + begin, first + end)


def _keep_what_fits(by_element: Stored, encoded: Stored) -> Stored:
    """A block whose elements all had one scale keeps it, and their codes."""
    codes, scales = by_element.tensors()
    blocks = pad(scales[None], (0, -len(scales) % BLOCK), mode="replicate").view(-1, BLOCK)
    fits = (blocks == blocks[:, :1]).all(dim=1)
    return Stored(
        torch.where(spread(fits, len(codes)), codes, encoded.codes),
        torch.where(fits, blocks[:, 0], encoded.tensors()[1]),
    )
