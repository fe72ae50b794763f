"""Transformers' `Trainer` on a sharded optimizer. It needs the `transformers` extra."""

from sharded_optim import versions

versions.require("transformers", "accelerate")

from sharded_optim.integrations.transformers.trainer import ShardedTrainer

__all__ = ["ShardedTrainer"]
