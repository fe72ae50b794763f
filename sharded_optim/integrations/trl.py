"""TRL's names, with each trainer made a `ShardedTrainer`: import from here in place of `trl`."""

from __future__ import annotations

from functools import cache
from typing import Any

from sharded_optim import versions

versions.require("trl", "transformers", "accelerate")

import transformers
import trl

from sharded_optim.integrations.transformers import ShardedTrainer


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # Such as __path__, which would make this module a package.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    member = getattr(trl, name)
    is_trainer = isinstance(member, type) and issubclass(member, transformers.Trainer)
    return _sharded(member) if is_trainer else member


@cache
def _sharded(trainer: type) -> type:
    return type(trainer.__name__, (ShardedTrainer, trainer), {"__module__": __name__})
