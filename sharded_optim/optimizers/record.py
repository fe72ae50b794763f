"""The record in which a rule describes itself to configs, trainers, `train` and `plan`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import nn

from sharded_optim.optimizers.base import ShardedOptimizer


class Rates(NamedTuple):
    """`train`'s default rates. The manual has the runs behind them."""

    weights: float  # For a pretrained model, where the rule has state for whole weights.
    factors: float  # Where it has state for LoRA's factors.
    tiny: float  # For the model that `train` builds, which starts from random values.


class RuleRecord(NamedTuple):
    """What front ends need beyond the constructor, whose keywords are a config's keys."""

    name: str  # For --optimizer, and as a config's type.
    optimizer: type[ShardedOptimizer]
    rates: Rates
    # `train`'s other options. The rule takes betas, eps or momentum only if they are here.
    defaults: Mapping[str, Any]
    takes_model: bool = False  # Then it takes its parameters as `params=`.
    needs_adapter: bool = False
    replaces: tuple[str, ...] = ()  # Classes with the same update, each as "library.Class".
    why_not_flat: str = ""  # Why it cannot step another engine's flat partitions, if it cannot.
    # Makes the constructor's keywords from the options of a trainer that knows no rule.
    keywords_for: Callable[..., dict[str, Any]] = dict

    def build(self, model: nn.Module, params: Any = None, **options: Any) -> ShardedOptimizer:
        """Builds it from a trainer's options, on `params` or else on all of the model's."""
        construct: Any = self.optimizer
        keywords = self.keywords_for(**options)
        if self.takes_model:
            return construct(model, params=params, **keywords)
        return construct(model.named_parameters() if params is None else params, **keywords)
