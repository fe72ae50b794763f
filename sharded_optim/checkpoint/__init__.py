"""Checkpoints that survive crashes and load under any split.

torch.distributed.checkpoint is slow to import, so the modules that use it load on first use.
"""

from __future__ import annotations

import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch import nn

from sharded_optim.optimizers.base import ShardedOptimizer


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: ShardedOptimizer,
    extra: Any = None,
    *,
    background: bool = False,
) -> Future[None] | None:
    """Write the model, the optimizer and `extra` to the folder `path`. Call it on every rank.

    A checkpoint that is already there stays whole until this one is on disk.

    Args:
        extra: tensors and plain Python values, such as a scheduler's state dict.
        background: copy this rank's share to host memory and write it while training goes on.
            The result of the returned future is ready once the checkpoint is complete.
    """
    from sharded_optim.checkpoint import saver

    return saver.save(Path(path), model, _ours(optimizer), extra, background)


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: ShardedOptimizer) -> Any:
    """Restore what `save` wrote, and return its `extra`. Call it on every rank.

    World size, split, formats and offload may all differ. With as many ranks as saved it, each
    gets its own `extra`; otherwise, or if it gave none, rank 0's.

    Raises:
        FileNotFoundError: `path` holds no complete checkpoint.
        ValueError: it is damaged, too new, or of another model. Nothing has changed.
    """
    from sharded_optim.checkpoint import loader

    return loader.load(Path(path), model, _ours(optimizer))


def _ours(optimizer: object) -> ShardedOptimizer:
    if not isinstance(optimizer, ShardedOptimizer):
        raise TypeError(
            f"the optimizer is a {type(optimizer).__name__}, not one of sharded_optim's. If it "
            "wraps one, pass its .optimizer"
        )
    return optimizer
