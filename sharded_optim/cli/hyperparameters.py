"""The rate, betas, momentum, batch size and length of a run, as the flags ask for them."""

from __future__ import annotations

import math
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from sharded_optim.cli.models import TINY

# For a pretrained model, and for the tiny one. LAMB's rate is a share of each weight's norm.
_DEFAULT_RATES = {
    "adamw": (1e-4, 3e-3),
    "adam-mini": (2e-5, 3e-3),
    "lamb": (2e-4, 2e-2),
    "lion": (1e-5, 1e-3),
    "sgd": (1e-2, 1e-1),
    "muon": (1e-4, 1e-2),
    "lora-pro": (1e-4, 3e-3),
}


def peak_rate(flags: Namespace) -> float:
    rates = _DEFAULT_RATES.get(flags.optimizer, _DEFAULT_RATES["adamw"])  # A config has more types.
    return rates[flags.model == TINY] if flags.lr is None else flags.lr


def betas_of(flags: Namespace) -> list[float]:
    is_lions_default = flags.optimizer == "lion" and "betas" not in flags.given
    return [0.9, 0.99] if is_lions_default else list(flags.betas)


def momentum_of(flags: Namespace) -> float | None:
    """None for a rule that has none."""
    is_muons_default = flags.optimizer == "muon" and "momentum" not in flags.given
    if flags.optimizer not in ("sgd", "muon"):
        return None
    return 0.95 if is_muons_default else flags.momentum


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
