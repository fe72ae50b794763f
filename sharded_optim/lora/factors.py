"""Moves factors between the ranks' fragments and stacks of whole pairs with one shape."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim.formats.floats import BLOCK
from sharded_optim.formats.storage import MASTER
from sharded_optim.layout.box import window
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.layout.regions import Run
from sharded_optim.layout.slot import Slot
from sharded_optim.lora.pairs import Pair
from sharded_optim.sharding.partition import Partition
from sharded_optim.state.store import StateStore


class Stack(NamedTuple):
    """`a[0]` holds the masters of these pairs' A, and `a[1]` the gradients or the results."""

    pairs: list[Pair]
    a: Tensor
    b: Tensor


class _Place(NamedTuple):
    """A box of one of our fragments, and the same box in both layers of its stack."""

    slot: Slot
    own: Tensor
    offset: int  # Within the fragment.
    masters: Tensor
    values: Tensor

    def of(self, fragment: Tensor) -> Tensor:
        """A fragment is flat, or is the whole local tensor."""
        if not self.slot.is_cut:
            return fragment if fragment.shape == self.own.shape else self.slot.unflatten(fragment)
        offset = int(fragment.storage_offset()) + self.offset
        return fragment.as_strided(self.own.shape, self.own.stride(), offset)


class Factors:
    """Each rank writes what it holds into zeros, so a sum over ranks is right under any split."""

    def __init__(self, pairs: Sequence[Pair], partition: Partition, dtype: torch.dtype) -> None:
        self._everyone = partition.everyone
        slots = [slot for pair in pairs for slot in (pair.a, pair.b)]
        total = sum(slot.box.whole.numel() for slot in slots)
        self._layers = torch.zeros(2, total, dtype=dtype, device=partition.device)
        self.stacks = list(self._stacks(pairs))
        # The result for each fragment that is ours.
        self.results = self._fragments([slot for slot in slots if slot.stop > slot.start])
        self._places = [place for stack in self.stacks for place in self._places_in(stack)]
        self._copied = []
        for place in self._places:  # The kernel can read a whole tensor where it lies.
            if not place.slot.is_cut and place.values.is_contiguous() and place.own.is_contiguous():
                self.results[place.slot.index] = place.values.view(-1)
            else:
                self._copied.append(place)

    def gather(self, store: StateStore, grads: Mapping[int, Tensor]) -> None:
        """Collective. An element that several ranks update arrives that many times over."""
        if self._everyone.world > 1:
            self._layers.zero_()
        if places := self._places:
            masters = {p.slot.index: _master(p.slot, store) for p in places if p.offset == 0}
            for layer, fragments in (("masters", masters), ("values", grads)):
                sources = [place.of(fragments[place.slot.index]) for place in places]
                torch._foreach_copy_([getattr(place, layer) for place in places], sources)
        self._everyone.sum(self._layers)

    def clear_values(self) -> None:
        self._layers[1].zero_()

    def scatter(self) -> None:
        """Collective. Sums what the ranks have put in place of the gradients into `results`."""
        self._everyone.sum(self._layers[1])
        if places := self._copied:
            torch._foreach_copy_([p.own for p in places], [p.values for p in places])

    def _stacks(self, pairs: Sequence[Pair]) -> Iterator[Stack]:
        by_sizes: dict[tuple[int, int, int], list[Pair]] = {}
        for pair in pairs:
            by_sizes.setdefault(pair.sizes, []).append(pair)
        at = 0
        for (outputs, rank, inputs), alike in by_sizes.items():
            a = self._layers[:, at : (at := at + len(alike) * rank * inputs)]
            b = self._layers[:, at : (at := at + len(alike) * outputs * rank)]
            yield Stack(alike, a.view(2, -1, rank, inputs), b.view(2, -1, outputs, rank))

    def _fragments(self, slots: Sequence[Slot]) -> dict[int, Tensor]:
        """They begin on blocks, which lets the kernels use wide loads."""
        rooms = [ceil_div(slot.stop - slot.start, BLOCK) * BLOCK for slot in slots]
        parts = zip(slots, self._layers.new_zeros(sum(rooms)).split(rooms), strict=False)
        return {slot.index: part[: slot.stop - slot.start] for slot, part in parts}

    def _places_in(self, stack: Stack) -> Iterator[_Place]:
        for number, pair in enumerate(stack.pairs):
            for slot, layers in ((pair.a, stack.a), (pair.b, stack.b)):
                if (fragment := self.results.get(slot.index)) is not None:
                    wholes = [layer[number].view(slot.box.whole) for layer in layers]
                    run = Run(slot.box, slot.order, slot.start, slot.stop)
                    for corner, own in run.regions(fragment):
                        offset = int(own.storage_offset()) - int(fragment.storage_offset())
                        masters, values = (window(whole, corner, own.shape) for whole in wholes)
                        yield _Place(slot, own, offset, masters, values)


def _master(slot: Slot, store: StateStore) -> Tensor:
    assert slot.home is not None
    stored = store.fields[slot.index].get(MASTER)
    weight = slot.own_part(slot.home) if slot.is_cut or stored is not None else slot.home
    if stored is None:
        return weight
    return store.storages[slot.index].master_codec.decode(weight, stored.to(weight.device))
