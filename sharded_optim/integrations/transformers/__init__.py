"""Transformers' `Trainer` on a sharded optimizer. It needs the `transformers` extra."""

from importlib.util import find_spec

if find_spec("transformers") is None or find_spec("accelerate") is None:
    raise ImportError("ShardedTrainer needs this package's 'transformers' extra")

from sharded_optim.integrations.transformers.trainer import ShardedTrainer

__all__ = ["ShardedTrainer"]
