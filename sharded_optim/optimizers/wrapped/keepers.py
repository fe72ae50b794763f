"""Gives each tensor to one rank, its keeper, and moves its values there and back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby

import torch
from torch import Tensor

from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.layout.box import Box
from sharded_optim.sharding.holdings import Holding, gather_holdings
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.whole import Assignment, Ends, Transfer, peers_of

Fragments = Callable[[Slot], Tensor]
# So many tensors travel at once, or one for each rank if that is more.
_FEWEST_IN_TRANSFER = 8


class Keepers:
    """Each tensor's keeper depends on the sizes alone, and never changes."""

    def __init__(self, state: ShardedState) -> None:
        self._state, self._loads = state, Counter[int]()
        self._holdings: dict[Slot, list[Holding]] = {}
        self.rank_of: dict[Slot, int] = {}

    def assign(self, slots: Sequence[Slot]) -> None:
        """Collective."""
        holdings = gather_holdings(slots, self._state.everyone)
        for is_sibling in (False, True):
            # Ranks do not see each other's plain experts, so those must not sway the others.
            loads = self._loads.copy() if is_sibling else self._loads
            alike = (slot for slot in slots if (slot.split.sibling.of > 1) == is_sibling)
            for slot in sorted(alike, key=lambda s: (not s.placed, -s.split.box.whole.numel())):
                rank = min((holding.rank for holding in holdings[slot]), key=loads.__getitem__)
                self.rank_of[slot] = rank
                loads[rank] += slot.split.box.whole.numel() if slot.placed else 1

    def follow_cuts(self) -> None:
        """Collective."""
        slots = [slot for slot in self.rank_of if slot.placed]
        self._holdings = gather_holdings(slots, self._state.everyone)

    def peers(self) -> set[int]:
        return peers_of(map(self._job_for, self._holdings), self._state.everyone.rank)

    def is_ours(self, slot: Slot) -> bool:
        return self.rank_of.get(slot) == self._state.everyone.rank

    def gather(self, slots: Sequence[Slot], fragment_of: Fragments) -> dict[Slot, Tensor]:
        """Collective. Returns the whole tensors that we keep, which may be views of fragments."""
        wholes = {}
        for batch in self._batches(slots):
            ends = {}
            for slot in batch:
                fragment, whole = fragment_of(slot) if slot.part.length else None, None
                if fragment is not None and self._stays(slot):
                    wholes[slot] = slot.unflatten(fragment)
                    continue
                if self.is_ours(slot):
                    whole = wholes[slot] = self._empty(slot, slot.split.box.whole)
                ends[slot] = Ends(fragment, whole)
            self._move(ends, is_inward=True)
        return wholes

    def scatter(self, slots: Sequence[Slot], wholes: dict[Slot, Tensor]) -> dict[Slot, Tensor]:
        """Collective. Returns our fragments, and empties `wholes` as it goes."""
        fragments = {}
        for batch in self._batches(slots):
            ends = {}
            for slot in batch:
                whole = wholes.pop(slot, None)
                if whole is not None and self._stays(slot):
                    fragments[slot] = slot.flatten(whole)
                else:
                    fragments[slot] = self._empty(slot, [slot.part.length])
                    ends[slot] = Ends(fragments[slot], whole)
            self._move(ends, is_inward=False)
        return fragments

    def _batches(self, slots: Sequence[Slot]) -> Iterator[list[Slot]]:
        size = max(self._state.everyone.world, _FEWEST_IN_TRANSFER)
        for _, members in groupby(sorted(slots, key=_kind_of), _kind_of):
            alike = list(members)
            yield from (alike[at : at + size] for at in range(0, len(alike), size))

    def _stays(self, slot: Slot) -> bool:
        holders = [h for h in self._holdings[slot] if h.span[0] < h.span[1]]
        return self.is_ours(slot) and [h.rank for h in holders] == [self.rank_of[slot]]

    def _empty(self, slot: Slot, shape: Sequence[int]) -> Tensor:
        dtype = torch.promote_types(slot.dtype, torch.float32)
        return torch.empty(shape, dtype=dtype, device=self._state.device)

    def _job_for(self, slot: Slot) -> Assignment:
        whole = Box.around(slot.split.box.whole)
        return Assignment(slot, self._holdings[slot], self.rank_of[slot], whole)

    def _move(self, ends: Mapping[Slot, Ends], is_inward: bool) -> None:
        jobs = [(self._job_for(slot), its) for slot, its in ends.items()]
        if jobs:
            transfer = Transfer(jobs, self._state.everyone, is_inward)
            transfer.use(self._empty(jobs[0][0].slot, [transfer.size])).run()


def _kind_of(slot: Slot) -> tuple[bool, int]:
    return slot.dtype == torch.float64, slot.split.sibling.of
