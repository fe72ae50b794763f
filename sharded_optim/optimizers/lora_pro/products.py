"""The moments of the products, as an annex whose slots are mere shapes.

That gives them every format, offload, state dicts and checkpoints. Laid end to end, they are cut
evenly among all ranks, however the factors are split.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch

from sharded_optim._torch.tensors import foreach_zero_
from sharded_optim.engine.rule import Annex
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.kernels.formulas import Formula
from sharded_optim.kernels.lanes import Lane
from sharded_optim.offload.offloader import select
from sharded_optim.optimizers.adam.rule import EXP_AVG, EXP_AVG_SQ
from sharded_optim.optimizers.lora_pro.pairs import Pair
from sharded_optim.options import Sharding
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot, Split, Treatment

STATE_DICT_KEY = "lora_products"
_ONE_BUCKET_MB = 2.0**40
# The ranks that work on a pair, and those among them whose results, added up, are the result.
Crew = tuple[Sequence[int], Sequence[int]]


class Products:
    def __init__(self, factors: ShardedState, dtype: torch.dtype) -> None:
        sharding = Sharding(min(1, factors.partition.sharding.stage), bucket_mb=_ONE_BUCKET_MB)
        partition = Partition(factors.partition.topology, sharding, factors.device)
        self._state = ShardedState(
            partition, factors.precision, factors.offloader, defaultdict(dict)
        )
        self._factors, self._dtype, self._slot_of = factors, dtype, dict[Slot, Slot]()
        self.annex = Annex(STATE_DICT_KEY, ":product", self._state, self._slot_of)

    def add(self, pairs: Sequence[Pair]) -> None:
        """Collective."""
        state, new = self._state, list[Slot]()
        group = state.slots[-1].group + 1 if state.slots else 0
        for index, pair in enumerate(pairs, start=len(state.slots)):
            (outputs, _, inputs), name = pair.sizes, pair.b.name or str(pair.b.index)
            shape = torch.zeros((), dtype=self._dtype, device=state.device).expand(outputs, inputs)
            param = torch.nn.Parameter(shape, pair.b.param.requires_grad)
            slot = Slot(
                index, group, param, name, Treatment((EXP_AVG, EXP_AVG_SQ)), has_weight=False
            )
            sibling, topology = pair.b.split.sibling, state.partition.topology
            holders = topology.with_our_experts if sibling.of > 1 else topology.everyone
            slot.split = Split(slot.split.box, holders, is_expert=sibling.of > 1, sibling=sibling)
            new.append(self._slot_of.setdefault(pair.b, slot))
        options = state.offloader.options
        if options is not None and callable(chooses := options.select):
            b_of = {slot.param: b.param for b, slot in self._slot_of.items()}
            options = replace(options, select=lambda name, shape: chooses(name, b_of[shape]))
        select(new, options)
        state.add(new)
        placed = self.place()
        if options is not None:
            state.reserve_offloaded(placed, (), gradient_bytes=0)

    def place(self) -> list[Slot]:
        """Gives a part to the products whose pairs train, and returns them."""
        return self._state.place(slot for b, slot in self._slot_of.items() if b.placed)

    def crew(self, pair: Pair) -> Crew:
        """The ranks that hold moments of its product. At stage 0 the first one's result counts."""
        slot = self._slot_of[pair.b]
        assert slot.split.replicas is not None
        number_of = {rank: number for number, rank in enumerate(self._state.everyone.ranks)}
        holders = [number_of[rank] for rank in slot.split.replicas.ranks]
        if not slot.part.is_cut:
            return holders, holders[:1]
        bucket = next(bucket for bucket in self._state.partition.buckets if slot in bucket.slots)
        member = bucket.slots.index(slot)
        ranks = [holders[r] for s in bucket.layout.stripes if s.member == member for r in s.ranks]
        return ranks, ranks

    def lanes(self, pairs: Sequence[Pair]) -> list[Lane]:
        """Makes these pairs' moments ready, and returns the lanes that update them."""
        state, steps = self._state, self._factors.store.steps.tolist()
        slots = [self._slot_of[pair.b] for pair in pairs]
        state.allocate(slots, ())
        for pair, slot in zip(pairs, slots, strict=True):
            if steps[pair.b.index] == 0:  # The script may have deleted its state.
                for stored in state.store.fields[slot.index].values():
                    foreach_zero_(stored.tensors())
        owned = sorted((slot for slot in slots if slot.part.length), key=lambda slot: slot.index)
        return state.lanes([state.task(slot, Formula.ADAM, self._dtype, None) for slot in owned])
