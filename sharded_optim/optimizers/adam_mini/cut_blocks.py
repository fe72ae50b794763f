"""Numbers, alike on all ranks, the Adam-mini blocks that no single rank holds whole."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from sharded_optim.layout.blocks import Reach
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot


class CutBlocks:
    def __init__(self, reaches: Mapping[Slot, Reach], comm: Communicator) -> None:
        """Collective. `reaches` maps each parameter to what this rank holds of it."""
        self.count = 0
        # For each parameter: a run of cut blocks, and the place of its first.
        self._runs: dict[tuple[int, int], list[tuple[int, int, int]]] = {}
        own = [
            (_key(slot), first, end)
            for slot, reach in reaches.items()
            for first, end in _cut_runs(reach)
        ]
        for key, first, end in sorted(set().union(*comm.gather_objects(own))):
            runs = self._runs.setdefault(key, [])
            first = max(first, runs[-1][1]) if runs else first
            if first < end:
                runs.append((first, end, self.count))
                self.count += end - first

    def places(self, slot: Slot, reach: Reach) -> Tensor:
        """The number of each block in reach, or -1 where it is whole on every rank that has it."""
        places = torch.full_like(reach.sizes, -1)
        for first, end, place in self._runs.get(_key(slot), ()):
            low, high = max(first, reach.first), min(end, reach.blocks.stop)
            if low < high:
                numbers = torch.arange(low, high, device="cpu") + (place - first)
                places[low - reach.first : high - reach.first] = numbers
        return places


def _key(slot: Slot) -> tuple[int, int]:
    return slot.index, slot.split.sibling.number


def _cut_runs(reach: Reach) -> list[list[int]]:
    edges = pad(reach.is_cut.int(), (1, 1)).diff().nonzero()
    return (edges.view(-1, 2) + reach.first).tolist()
