"""Adam (Kingma and Ba, 2015) with decoupled decay (Loshchilov and Hutter, 2019) and AMSGrad."""

from __future__ import annotations

from typing import Any

from sharded_optim.engine.rule import Rule, require_betas, require_number
from sharded_optim.formats.storage import FIRST, SECOND, SECOND_MAX, Field
from sharded_optim.kernels.formulas import Correction, Decay, Formula, Settings
from sharded_optim.options import require_choice

EXP_AVG = Field("exp_avg", FIRST)
EXP_AVG_SQ = Field("exp_avg_sq", SECOND)
MAX_EXP_AVG_SQ = Field("max_exp_avg_sq", SECOND_MAX, option="amsgrad")
ADAMS_DEFAULTS: dict[str, Any] = {"betas": (0.9, 0.999), "eps": 1e-8}


class AdamRule(Rule):
    name = "adam"
    fields: tuple[Field, ...] = EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ

    def check(self) -> dict[str, object]:
        options = self.options
        require_choice("eps_mode", options["eps_mode"], ("corrected", "raw"))
        numbers = "lr", "eps", "weight_decay", "l2"
        flags = "amsgrad", "bias_correction", "decoupled_weight_decay"
        return {
            "betas": require_betas(options["betas"]),
            **{key: require_number(key, options[key]) for key in numbers},
            **{key: bool(options[key]) for key in flags},
            "eps_mode": options["eps_mode"],
        }

    def formula(self) -> Formula:
        return Formula.AMSGRAD if self.options["amsgrad"] else Formula.ADAM

    def settings(self) -> Settings:
        options = self.options
        beta1, beta2 = options["betas"]
        return Settings(
            lr=options["lr"],
            weight_decay=options["weight_decay"],
            decay=Decay.WEIGHT if options["decoupled_weight_decay"] else Decay.GRADIENT,
            l2=options["l2"],
            beta1=beta1,
            damping1=beta1,
            beta2=beta2,
            damping2=beta2,
            correction=Correction.DIRECTION if options["bias_correction"] else Correction.NONE,
            eps=options["eps"],
            corrects_eps=options["eps_mode"] != "raw",
        )
