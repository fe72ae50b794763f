"""Adam and AdamW."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from sharded_optim.engine.rule import Betas, Group, Rule
from sharded_optim.optimizers.adam.rule import ADAMS_DEFAULTS, AdamRule
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.record import Rates, RuleRecord
from sharded_optim.state.whole_tensor import StateReader

_AS_IN_TORCH = {"l2": 0, "bias_correction": True, "eps_mode": "corrected"}


class Adam(ShardedOptimizer):
    """Adam (Kingma and Ba, 2015). As in torch, `weight_decay` is an L2 term in the gradient.

    It takes the options of `AdamW`.
    """

    _decoupled = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        l2: float = 0.0,
        bias_correction: bool = True,
        eps_mode: str = "corrected",
        **options: Any,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "l2": l2,
            "bias_correction": bias_correction,
            "eps_mode": eps_mode,
            "decoupled_weight_decay": self._decoupled,
        }
        super().__init__(params, defaults, **options)

    def _rule(self, group: Group) -> Rule:
        return AdamRule(group)

    def _export(
        self, state_dict: dict[str, Any], is_consolidated: bool, reader: StateReader | None
    ) -> dict[str, Any]:
        """`torch.distributed.checkpoint` loads only files that have every key of ours."""
        if not is_consolidated and any(slot.mesh is not None for slot in self._engine.slots):
            for group in state_dict["param_groups"]:
                for key in (key for key, value in _AS_IN_TORCH.items() if group[key] == value):
                    del group[key]
        return state_dict


class AdamW(Adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), sharded across ranks.

    >>> import torch, sharded_optim as so
    >>> model = torch.nn.Linear(4, 2)
    >>> opt = so.AdamW(model.parameters(), max_grad_norm=1.0, sharding=so.Sharding(stage=2))
    >>> model(torch.ones(4)).sum().backward()
    >>> opt.step(); opt.zero_grad()

    The positional arguments are those of `torch.optim.AdamW`. By keyword:

    Args:
        l2: coupled L2, added to the gradient after clipping.
        bias_correction: False leaves both moments uncorrected.
        eps_mode: add eps to the "corrected" root of the second moment, or to the "raw" one.
        max_grad_norm: clip the global norm of the averaged gradients to this.
        skip_nonfinite: skip the step on every rank if any gradient is inf or NaN.
        sharding: a `Sharding`. The default is stage 2 over the whole world.
        precision: a `Precision`. The default is fp32 moments and exact masters.
        offload: an `Offload`. By default state stays with its weight.
        backend: "auto", "triton", "cpu" or "reference".
        maximize: ascend. `foreach`, `fused`, `capturable` and `differentiable=False` are accepted.
        ema_decay: keep a moving average of the weights, which `averaged_weights()` swaps in.
        lr_ratio: maps a parameter to a factor on its learning rate.
        decay_filter: maps a parameter's name to whether `weight_decay` applies to it.
    """

    _decoupled = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)

    def _import(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        # As in torch, an AdamW stays one whatever saved the state.
        groups = [{**group, "decoupled_weight_decay": True} for group in state_dict["param_groups"]]
        return {**state_dict, "param_groups": groups}


_THEIRS = "torch.Adam", "torch.AdamW", "deepspeed.FusedAdam", "deepspeed.DeepSpeedCPUAdam"
ADAMW = RuleRecord("adamw", AdamW, Rates(1e-4, 1e-3, 3e-3), ADAMS_DEFAULTS, replaces=_THEIRS)
