"""SGD with momentum, dampening and Nesterov's form, as torch defines them."""

from __future__ import annotations

from sharded_optim.engine.rule import Rule, require_number
from sharded_optim.formats.storage import FIRST, Field
from sharded_optim.kernels.formulas import Decay, Formula, Settings


class SGDRule(Rule):
    name = "sgd"
    fields = (Field("momentum_buffer", FIRST, option="momentum", restarts_count=True),)

    def check(self) -> dict[str, object]:
        keys = "lr", "momentum", "dampening", "weight_decay"
        nesterov = bool(self.options["nesterov"])
        numbers = {key: require_number(key, self.options[key]) for key in keys}
        if nesterov and (numbers["dampening"] or not numbers["momentum"]):
            raise ValueError("nesterov=True needs a momentum above 0, and dampening=0")
        return {**numbers, "nesterov": nesterov}

    def formula(self) -> Formula:
        return Formula.SGD_MOMENTUM if self.options["momentum"] else Formula.SGD

    def settings(self) -> Settings:
        """The second pair blends the new momentum and the gradient into the direction."""
        options = self.options
        beta2, damping2 = (options["momentum"], 0.0) if options["nesterov"] else (1.0, 1.0)
        return Settings(
            options["lr"],
            options["weight_decay"],
            Decay.GRADIENT,
            beta1=options["momentum"],
            damping1=options["dampening"],
            damps_first_step=False,
            beta2=beta2,
            damping2=damping2,
        )
