"""Lion (Chen et al., 2023): a step of fixed size along the sign of the momentum."""

from __future__ import annotations

from sharded_optim.engine.rule import Rule, require_betas, require_number
from sharded_optim.formats.storage import FIRST, Field
from sharded_optim.kernels.formulas import Formula, Settings


class LionRule(Rule):
    name = "lion"
    fields = (Field("exp_avg", FIRST),)

    def check(self) -> dict[str, object]:
        numbers = {key: require_number(key, self.options[key]) for key in ("lr", "weight_decay")}
        return {"betas": require_betas(self.options["betas"]), **numbers}

    def formula(self) -> Formula:
        return Formula.LION

    def settings(self) -> Settings:
        """The first beta blends the gradient in for the sign, and the second for the momentum."""
        lr, decay, (beta1, beta2) = (self.options[key] for key in ("lr", "weight_decay", "betas"))
        return Settings(lr, decay, beta1=beta1, damping1=beta1, beta2=beta2, damping2=beta2)
