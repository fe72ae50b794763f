"""Lion."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from sharded_optim.engine.rule import Betas, Group, Rule
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.lion.rule import LionRule
from sharded_optim.optimizers.record import Rates, RuleRecord
from sharded_optim.optimizers.saved_forms import with_step_counts


class Lion(ShardedOptimizer):
    """Lion (Chen et al., 2023), which keeps one moment and moves every weight by `lr`.

    >>> import torch, sharded_optim as so
    >>> weight = torch.nn.Parameter(torch.zeros(2))
    >>> opt = so.Lion([weight], lr=0.5)
    >>> weight.grad = torch.tensor([0.01, -7.0])
    >>> opt.step(); weight.tolist()
    [-0.5, 0.5]

    `weight_decay` is decoupled. The keywords from `max_grad_norm` on are `AdamW`'s, and
    `Precision`'s `exp_avg` is the format of the momentum.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "weight_decay": weight_decay}, **options
        )

    def _rule(self, group: Group) -> Rule:
        return LionRule(group)

    def _import(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return with_step_counts(state_dict, LionRule.fields)


_THEIRS = "deepspeed.FusedLion", "deepspeed.DeepSpeedCPULion"
LION = RuleRecord("lion", Lion, Rates(3e-5, 3e-4, 1e-3), {"betas": (0.9, 0.99)}, replaces=_THEIRS)
