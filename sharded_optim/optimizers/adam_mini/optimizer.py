"""Adam-mini."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from sharded_optim.engine.rule import Betas, Group, Rule
from sharded_optim.optimizers.adam.rule import ADAMS_DEFAULTS, EXP_AVG
from sharded_optim.optimizers.adam_mini.block_choice import BlockChoice, BlockChooser
from sharded_optim.optimizers.adam_mini.rule import BLOCK_EXP_AVG_SQ, AdamMiniRule
from sharded_optim.optimizers.anatomy import Heads, module_and_params
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.record import Rates, RuleRecord
from sharded_optim.sharding.slot import Slot

_log = logging.getLogger("sharded_optim")


class BlockDescription(NamedTuple):
    kind: str
    blocks: int
    decays: bool


class AdamMini(ShardedOptimizer):
    """Adam-mini (Zhang et al., 2025): AdamW with one second moment a head, neuron or tensor.

    >>> import torch, sharded_optim as so
    >>> model = torch.nn.TransformerEncoderLayer(32, nhead=4)
    >>> opt = so.AdamMini(model, blocks={"linear?.weight": "tensor"})
    >>> opt.describe_blocks()["self_attn.in_proj_weight"]
    BlockDescription(kind='qkv', blocks=40, decays=True)

    Args:
        model: a module, or named parameters, alone or in groups.
        params: with a module, the parameters or groups to train. The default is all.
        dim, n_heads, n_kv_heads, head_dim: for attention that the model does not describe. The
            head size is `head_dim`, or else what the counts imply, or else what the model says.
        blocks: maps names, which may hold `*`, to "element", "tensor", "row", "column", "head",
            "qkv" or "qkv_interleaved". The first match wins. "qkv" is [Q; K; V], and
            "qkv_interleaved" repeats [q, k, v] for each key head.

    The other keywords are `AdamW`'s, without `l2` and `amsgrad`. Biases and norms do not decay,
    unless a `decay_filter` says so.
    """

    def __init__(
        self,
        model: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        params: ParamsT | None = None,
        dim: int | None = None,
        n_heads: int | None = None,
        n_kv_heads: int | None = None,
        head_dim: int | None = None,
        blocks: Mapping[str, str] | None = None,
        bias_correction: bool = True,
        eps_mode: str = "corrected",
        **options: Any,
    ) -> None:
        self._module, params = module_and_params(model, params)
        heads = Heads(dim, n_heads, n_kv_heads, head_dim)
        self._chooser = BlockChooser(self._module, heads, blocks or {})
        self._choices: dict[int, BlockChoice] = {}
        defaults: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "bias_correction": bias_correction}
        defaults |= {"eps_mode": eps_mode, "l2": options.pop("l2", 0.0)}
        defaults |= {"amsgrad": options.pop("amsgrad", False)}
        super().__init__(params, defaults, **options)

    def describe_blocks(self) -> dict[str, BlockDescription]:
        """For each parameter's name: its kind of block, how many there are, and if it decays."""
        described = {}
        for slot in self._engine.slots:
            kind, blocks, _ = self._choices[slot.index]
            count = slot.split.box.whole.numel() if blocks is None else blocks.count
            described[str(slot.name)] = BlockDescription(kind, count, slot.treatment.decays)
        return described

    def _characterize(self, slots: Sequence[Slot]) -> None:
        if any(slot.name is None for slot in slots):
            raise ValueError("AdamMini needs names: pass the model or model.named_parameters()")
        names = self._from_all_ranks([str(slot.name) for slot in slots])
        self._choices |= self._chooser.choose(slots, chain.from_iterable(names))
        for slot in slots:
            _, blocks, decays = self._choices[slot.index]
            if blocks is not None:
                slot.treat(blocks=blocks, fields=(EXP_AVG, BLOCK_EXP_AVG_SQ))
            if self._decay_filter is None:
                slot.treat(decays=decays)
        counts = Counter(self._choices[slot.index].kind for slot in slots)
        _log.info("AdamMini: tensors for each kind of block: %s", dict(counts))

    def _rule(self, group: Group) -> Rule:
        return AdamMiniRule(group)


ADAM_MINI = RuleRecord(
    "adam-mini", AdamMini, Rates(2e-5, 1e-3, 3e-3), ADAMS_DEFAULTS, takes_model=True
)
