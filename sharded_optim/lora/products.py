"""The moments of the products, kept by a second optimizer whose parameters are mere shapes.

It gives them every format, offload, state dicts and checkpoints. Laid end to end, they are cut
evenly among all ranks, however the factors are split.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sharded_optim.adam import AdamW
from sharded_optim.engine import Engine
from sharded_optim.layout.slot import Slot
from sharded_optim.lora.pairs import Pair
from sharded_optim.lora.tiles import ProductUpdater
from sharded_optim.options import Sharding
from sharded_optim.sharding.topology import Topology

_ONE_BUCKET_MB = 2.0**40


class Products(AdamW):
    _updater_type = ProductUpdater

    def __init__(self, outer: Engine, pairs: Sequence[Pair], dtype: torch.dtype) -> None:
        # Not `outer` itself: in a cycle, its hooks would outlive a discarded optimizer.
        self._ranks, self._device, self._dtype = outer.topology.flattened(), outer.device, dtype
        self.slot_of: dict[Slot, Slot] = {}  # By the pair's B.
        self._b_of: dict[Tensor, Slot] = {}
        setup, offload = outer.setup, outer.setup.offload
        if offload is not None and callable(select := offload.select):
            b_of = self._b_of
            offload = replace(offload, select=lambda name, shape: select(name, b_of[shape].param))
        stage = min(1, setup.sharding.stage) if setup.sharding else 0
        super().__init__(
            [self._group(pairs)],
            sharding=Sharding(stage, reduce_grads=False, bucket_mb=_ONE_BUCKET_MB),
            precision=setup.precision,
            offload=offload,
            backend=setup.backend,
        )

    def add_pairs(self, pairs: Sequence[Pair]) -> None:
        self.add_param_group(self._group(pairs))

    def enlist(self, pairs: Sequence[Pair]) -> list[Slot]:
        """Make these pairs' moments ready for a step."""
        engine, indices = self._engine, [self.slot_of[pair.b].index for pair in pairs]
        engine.take_in_edits()
        active, owned = engine.enlist(indices, self._rule_groups())
        engine.updater.prepare(
            indices, owned, [s.param for s in owned], [False] * len(self.param_groups)
        )
        self._consolidated = None
        return active

    def _group(self, pairs: Sequence[Pair]) -> dict[str, Any]:
        named = []
        for pair in pairs:
            outputs, _, inputs = pair.sizes
            one = torch.zeros((), dtype=self._dtype, device=self._device)
            shape = nn.Parameter(one.expand(outputs, inputs), pair.b.param.requires_grad)
            self._b_of[shape] = pair.b
            named.append((pair.b.name or str(pair.b.index), shape))
        return {"params": named}

    def _topology(self) -> Topology:
        return self._ranks

    def _characterize(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            slot.has_weight = False
            self.slot_of[self._b_of[slot.param]] = slot
