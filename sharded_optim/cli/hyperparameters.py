"""The rule's options, and the batch size and length of a run, as the flags ask for them."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from sharded_optim.cli.models import TINY
from sharded_optim.optimizers.catalogue import RULES
from sharded_optim.optimizers.record import RuleRecord

# The flag for each option that only some rules take.
OPTION_FLAGS = {"betas": "betas", "eps": "eps", "momentum": "momentum", "moments": "lora_moments"}


def rule_of(flags: Namespace) -> RuleRecord:
    """A config has more types, whose "auto" is filled as for AdamW."""
    return RULES.get(flags.optimizer, RULES["adamw"])


def peak_rate(flags: Namespace) -> float:
    return rule_of(flags).rates[flags.model == TINY] if flags.lr is None else flags.lr


def rule_options(flags: Namespace) -> dict[str, Any]:
    """The options for the rule's `build`: its defaults, and the flags that were given."""
    options = {
        "lr": peak_rate(flags),
        "weight_decay": flags.weight_decay,
        **rule_of(flags).defaults,
    }
    for option, flag in OPTION_FLAGS.items():
        if flag in flags.given:
            value = getattr(flags, flag)
            options[option] = tuple(value) if isinstance(value, list) else value
    return options


def default_batch_size(replicas: int) -> int:
    return max(4, replicas)


def steps_for_epochs(
    epochs: float, sequences: int, batch_size: int, progress: Mapping[str, Any] | None
) -> int:
    """It counts on from a resumed run's `progress`, which may be at another batch size."""
    done, used = (progress["step"], progress["sequences"]) if progress else (0, 0)
    wanted = max(1, round(epochs * sequences))
    return done + math.ceil((wanted - used) / batch_size)


def warmup_steps(flags: Namespace) -> int:
    return flags.steps // 10 if flags.warmup_steps is None else flags.warmup_steps


def rate_factor(flags: Namespace, finished: int) -> float:
    warmup = warmup_steps(flags)
    if finished < warmup:
        return (finished + 1) / warmup
    progress = (finished - warmup) / max(1, flags.steps - warmup)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return {"cosine": cosine, "linear": 1 - progress, "constant": 1.0}[flags.schedule]
