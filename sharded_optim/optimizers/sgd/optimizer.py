"""SGD."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from sharded_optim.engine.rule import Group, Rule
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.record import Rates, RuleRecord
from sharded_optim.optimizers.saved_forms import with_step_counts
from sharded_optim.optimizers.sgd.rule import SGDRule


class SGD(ShardedOptimizer):
    """`torch.optim.SGD`, sharded. Without momentum it keeps no state but a 16-bit weight's master.

    >>> import torch, sharded_optim as so
    >>> weight = torch.nn.Parameter(torch.zeros(2))
    >>> opt = so.SGD([weight], lr=0.5, momentum=0.9)
    >>> weight.grad = torch.tensor([1.0, -2.0])
    >>> opt.step(); weight.tolist()
    [-0.5, 1.0]

    The keywords from `max_grad_norm` on are `AdamW`'s, and `Precision`'s `exp_avg` is the format
    of the momentum.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        **options: Any,
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "momentum": momentum, "dampening": dampening}
        defaults |= {"weight_decay": weight_decay, "nesterov": nesterov}
        super().__init__(params, defaults, **options)

    def _rule(self, group: Group) -> Rule:
        return SGDRule(group)

    def _import(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        return with_step_counts(state_dict, SGDRule.fields)


PLAIN_SGD = RuleRecord(
    "sgd", SGD, Rates(1e-2, 1e-1, 1e-1), {"momentum": 0.9}, replaces=("torch.SGD",)
)
