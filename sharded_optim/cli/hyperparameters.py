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
_DEMO_STEPS = 30  # Of a run without --data.


def rule_of(flags: Namespace) -> RuleRecord:
    """A config has more types, whose "auto" is filled as for AdamW."""
    return RULES.get(flags.optimizer, RULES["adamw"])


def default_rule(lora_moments: str | None) -> str:
    """AdamW, unless LoRA-Pro's own flag is given."""
    return "lora-pro" if lora_moments else "adamw"


def take_default_rule_and_length(flags: Namespace) -> None:
    """Fills those of them that no flag has set, and notes them in `flags.defaults`."""
    moments = flags.lora_moments if "lora_moments" in flags.given else None
    flags.defaults.setdefault("optimizer", default_rule(moments))
    flags.defaults.setdefault("length", {"epochs": 1} if flags.data else {"steps": _DEMO_STEPS})
    if "optimizer" not in flags.given:
        flags.optimizer = flags.defaults["optimizer"]
    if flags.given.isdisjoint({"steps", "epochs"}):
        vars(flags).update(flags.defaults["length"])


def default_rate(rule: RuleRecord, model: str, lora_rank: int | None, moments: str | None) -> float:
    if model == TINY:
        return rule.rates.tiny
    has_full_moments = "moments" in rule.defaults and moments == "full"
    return rule.rates.factors if lora_rank and not has_full_moments else rule.rates.weights


def peak_rate(flags: Namespace) -> float:
    if flags.lr is not None:
        return flags.lr
    today = default_rate(rule_of(flags), flags.model, flags.lora_rank, flags.lora_moments)
    return flags.defaults.get("lr", today)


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
