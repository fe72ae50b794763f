"""LAMB."""

from __future__ import annotations

from typing import Any, cast

from torch import Tensor
from torch.optim.optimizer import ParamsT

from sharded_optim.engine.rule import Betas, Group, Rule
from sharded_optim.optimizers.adam.rule import ADAMS_DEFAULTS
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.lamb.rule import LambRule, TrustRatios
from sharded_optim.optimizers.record import Rates, RuleRecord
from sharded_optim.options import require_choice

_APEX: dict[str, Any] = {
    "eps": 1e-6,
    "weight_decay": 0.01,
    "bias_correction": True,
    "correct_in": "update",
    "weight_norm_cap": None,
    "min_trust_ratio": None,
    "max_trust_ratio": None,
    "always_adapt": False,
    "adam": False,
    "grad_averaging": True,
    "adam_w_mode": True,
    "eps_inside_sqrt": False,
    "eps_mode": "corrected",
    "l2": 0.0,
    "max_grad_norm": 1.0,
}
_UNDECAYED = _APEX | {"weight_decay": 0.0, "always_adapt": True, "max_grad_norm": None}
_VARIANTS = {
    "apex": _APEX,
    "timm": _APEX,
    "npu": _UNDECAYED | {"bias_correction": False, "weight_norm_cap": 10.0},
    "deepspeed": _UNDECAYED
    | {"eps": 1e-8, "correct_in": "rate", "min_trust_ratio": 0.01, "max_trust_ratio": 10.0},
}


class Lamb(ShardedOptimizer):
    """LAMB (You et al., 2020), with each tensor's norms taken over all of its shards.

    >>> import torch, sharded_optim as so
    >>> model = torch.nn.Linear(4, 2)
    >>> opt = so.Lamb(model.named_parameters(), variant="deepspeed", max_trust_ratio=3.0)
    >>> model(torch.ones(4)).sum().backward()
    >>> opt.step(); list(opt.trust_ratios())
    ['weight', 'bias']

    `variant` is "apex", "timm", "npu" or "deepspeed". It sets the defaults of `eps`,
    `weight_decay`, `max_grad_norm`, `bias_correction` and these keywords. The others are `AdamW`'s.

    Args:
        correct_in: correct the bias in the "update", before its norm is taken, or in the "rate".
        weight_norm_cap: the most that a weight's norm counts for, or None.
        min_trust_ratio, max_trust_ratio: bounds on the ratio, or None.
        always_adapt: apply the ratio to tensors without weight decay too.
        adam: fix the ratio at 1.
        grad_averaging: False adds the whole gradient to the first moment.
        adam_w_mode: False adds the decay to the gradient instead of the update.
        eps_inside_sqrt: divide by sqrt(v + eps).
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float | None = None,
        weight_decay: float | None = None,
        *,
        variant: str = "apex",
        **options: Any,
    ) -> None:
        require_choice("variant", variant, list(_VARIANTS))
        given = {"eps": eps, "weight_decay": weight_decay}
        options |= {key: value for key, value in given.items() if value is not None}
        defaults = {key: options.pop(key, preset) for key, preset in _VARIANTS[variant].items()}
        options["max_grad_norm"] = defaults.pop("max_grad_norm")
        super().__init__(params, {"lr": lr, "betas": betas, **defaults}, **options)

    def trust_ratios(self) -> dict[str | int, float]:
        """The ratio that each parameter's last update used, by name, or by number if it has none.

        It does not communicate. On a GPU it waits for the last step.
        """
        return cast(TrustRatios, self._engine.stepper.extensions[LambRule]).by_parameter()

    def _rule(self, group: Group) -> Rule:
        return LambRule(group)

    def _import(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        # timm and apex keep the clip in every group, and timm has its own name for a bound of 1.
        groups = [dict(group) for group in state_dict["param_groups"]]
        for group in groups:
            group.pop("max_grad_norm", None)
            if group.pop("trust_clip", False):
                group["max_trust_ratio"] = 1.0
        return {**state_dict, "param_groups": groups}


def _keywords_for(**options: Any) -> dict[str, Any]:
    """Without decay no tensor would get a trust ratio, which would turn it into Adam."""
    return options if options["weight_decay"] else {"always_adapt": True, **options}


LAMB = RuleRecord(
    "lamb",
    Lamb,
    Rates(2e-4, 3e-4, 2e-2),  # Shares of each weight's norm.
    ADAMS_DEFAULTS | {"eps": _APEX["eps"]},
    replaces=("deepspeed.FusedLamb",),
    keywords_for=_keywords_for,
)
