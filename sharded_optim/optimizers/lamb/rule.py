"""LAMB (You et al., 2020): Adam's direction with its decay, rescaled for each tensor.

A trial sums the squares of weights and directions, and the fused update takes their ratio.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharded_optim.engine.rule import Extension, Group, Phase, Step, require_number
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.kernels import formulas
from sharded_optim.kernels.formulas import Coefficients, Correction, Decay, Settings, Trust
from sharded_optim.kernels.lanes import Meter, Task
from sharded_optim.kernels.work import Sums
from sharded_optim.optimizers.adam.rule import EXP_AVG, EXP_AVG_SQ, AdamRule
from sharded_optim.options import require_choice
from sharded_optim.sharding.places import Places
from sharded_optim.sharding.slot import Slot

# Each limit, and what None stands for.
_LIMITS = {"weight_norm_cap": math.inf, "min_trust_ratio": 0.0, "max_trust_ratio": math.inf}
_FLAGS = ("always_adapt", "adam", "grad_averaging", "adam_w_mode", "eps_inside_sqrt")


# Our names for two options of DeepSpeed's LAMB.
DEEPSPEED_OPTIONS = {"max_coeff": "max_trust_ratio", "min_coeff": "min_trust_ratio"}


def in_our_names(group: Group) -> dict[str, Any]:
    return {DEEPSPEED_OPTIONS.get(key, key): value for key, value in group.items()}


class LambRule(AdamRule):
    name = "lamb"
    fields = EXP_AVG, EXP_AVG_SQ

    def __init__(self, group: Group) -> None:
        if group.get("amsgrad"):
            raise ValueError("Lamb has no amsgrad")
        limits = {key: none if group[key] is None else group[key] for key, none in _LIMITS.items()}
        as_adam = {"amsgrad": False, "decoupled_weight_decay": group["adam_w_mode"]}
        super().__init__({**group, **limits, **as_adam})

    def check(self) -> dict[str, object]:
        options = self.options
        require_choice("correct_in", options["correct_in"], ("update", "rate"))
        limits = {
            k: None if options[k] == math.inf else require_number(k, options[k]) for k in _LIMITS
        }
        if options["min_trust_ratio"] > options["max_trust_ratio"]:
            raise ValueError("min_trust_ratio is above max_trust_ratio")
        flags = {key: bool(options[key]) for key in _FLAGS}
        return {**super().check(), **limits, **flags, "correct_in": options["correct_in"]}

    def settings(self) -> Settings:
        options, adams = self.options, super().settings()
        corrects_rate = options["bias_correction"] and options["correct_in"] == "rate"
        eps_is_inside = options["eps_inside_sqrt"]
        adapted = Trust.ALL if options["always_adapt"] else Trust.DECAYING
        return adams._replace(
            decay=Decay.DIRECTION if options["adam_w_mode"] else Decay.GRADIENT,
            damping1=adams.damping1 if options["grad_averaging"] else 0.0,
            correction=Correction.RATE if corrects_rate else adams.correction,
            eps=0.0 if eps_is_inside else adams.eps,
            eps_inside=adams.eps if eps_is_inside else 0.0,
            trust=Trust.NONE if options["adam"] else adapted,
            norm_cap=options["weight_norm_cap"],
            min_ratio=options["min_trust_ratio"],
            max_ratio=options["max_trust_ratio"],
        )

    def new_extension(self, state: ShardedState) -> Extension:
        return TrustRatios(state)


class TrustRatios(Extension):
    def __init__(self, state: ShardedState) -> None:
        self._state, self._trial = state, _Trial(state)
        self._earlier = torch.zeros(0, dtype=torch.float64, device=state.device)

    def plan(self, active: Sequence[Slot], tasks: Sequence[Task], meter: Meter) -> Phase:
        self._earlier, self._trial = self._latest(), _Trial(self._state)
        return self._trial

    def by_parameter(self) -> dict[str | int, float]:
        """The ratio that each parameter's last update used, by name or else by number."""
        ratios = zip(self._state.slots, self._latest().tolist(), strict=False)
        return {s.name or s.index: ratio for s, ratio in ratios if not math.isnan(ratio)}

    def _latest(self) -> Tensor:
        """NaN stands for a parameter that has not been updated."""
        if self._trial.last is None:
            return self._earlier
        table, squares = self._trial.last
        c = Coefficients(*table.unbind(dim=1))
        earlier = torch.cat([self._earlier, c.rate[len(self._earlier) :] * torch.nan])
        return torch.where(c.rate.isnan(), earlier, formulas.trust_ratios(c, *squares))


class _Trial(Phase):
    def __init__(self, state: ShardedState) -> None:
        self._everyone, self._shares = state.everyone, state.shares()
        self._places = Places([slot.split.sibling for slot in state.slots], state.device)
        self._sums: list[Sums] | None = None
        # The coefficients and the sums. A skipped step leaves both as they were.
        self.last: tuple[Tensor, Tensor] | None = None

    def run(self, step: Step) -> Step:
        if self._sums is None:
            self._sums = [lane.new_sums(2) for lane in step.lanes]
        begun = [lane.begin(step.inputs, step.grads) for lane in step.lanes]
        for lane, sums, (inputs, grads) in zip(step.lanes, self._sums, begun, strict=True):
            lane.sweep(grads, partial(lane.backend.trial, inputs=inputs, sums=sums), writes=False)
        first, *others = [s.totals.to(self._shares.device) for s in self._sums] or [
            self._shares.new_zeros(2, len(self._shares))
        ]
        squares = sum(others, first)
        if self._everyone.world > 1:
            squares = self._places.complete(squares * self._shares, self._everyone.sum)
        self.last = step.inputs.coefficients, squares
        return step._replace(inputs=step.inputs._replace(trial_squares=squares))
