"""Checkpoints that survive crashes and load under any split.

torch.distributed.checkpoint is slow to import, so the modules that use it load on first use.
`background` loads now, so that its exit handler runs after those of the script.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from torch import nn

from sharded_optim.checkpoint import background as _background  # noqa: F401
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer


def save(
    path: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: ShardedOptimizer | Sequence[ShardedOptimizer],
    extra: Any = None,
    *,
    background: bool = False,
) -> Future[None] | None:
    """Write the model, the optimizer and `extra` to the folder `path`. Call it on every rank.

    A checkpoint that is already there stays whole until this one is on disk.

    Args:
        model: a module, or a list of the pipeline's stages that this rank holds.
        optimizer: one, or a list or tuple of several that span the same ranks.
        extra: tensors and plain Python values, such as a scheduler's state dict.
        background: copy this rank's share to host memory and write it while training goes on.
            The result of the returned future is ready once the checkpoint is complete. A failure
            that the script does not take from it is raised by the next save or load, or else ends
            the process with status 1.

    Raises:
        RuntimeError: a trainable weight differs among replicas. Nothing has been written.
    """
    from sharded_optim.checkpoint import saver

    return saver.save(Path(path), model, _ours(optimizer), extra, background)


def load(
    path: str | os.PathLike[str],
    model: nn.Module | Sequence[nn.Module],
    optimizer: ShardedOptimizer | Sequence[ShardedOptimizer],
) -> Any:
    """Restore what `save` wrote, and return its `extra`. Call it on every rank.

    World size, split, formats and offload may all differ. With as many ranks as saved it, each
    gets its own `extra`; otherwise, or if it gave none, rank 0's. `path` may also be a checkpoint
    of DeepSpeed's, whose `client_state` is then returned.

    Args:
        optimizer: one, or a list or tuple. They may be any of the saved ones, in any order.

    Raises:
        FileNotFoundError: `path` holds no complete checkpoint.
        ValueError: it is damaged, too new, or of another model. Nothing has changed.
    """
    from sharded_optim.checkpoint import loader

    return loader.load(Path(path), model, _ours(optimizer))


def _ours(given: object) -> list[ShardedOptimizer]:
    optimizers: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers:
        raise ValueError("the list of optimizers is empty: pass at least one")
    for number, optimizer in enumerate(optimizers):
        label = "the optimizer" if optimizer is given else f"optimizer {number} of the list"
        if not isinstance(optimizer, ShardedOptimizer):
            raise TypeError(
                f"{label} is a {type(optimizer).__name__}, not one of sharded_optim's. If it "
                "wraps one, pass its .optimizer"
            )
        if optimizer in optimizers[:number]:
            raise ValueError(f"{label} is listed twice: pass each optimizer once")
        ranks, firsts = Access(optimizer).ranks.ranks, Access(optimizers[0]).ranks.ranks
        if ranks != firsts:
            raise ValueError(
                f"{label} spans ranks {ranks}, and optimizer 0 ranks {firsts}: build them over "
                "the same ranks, or give each a folder of its own"
            )
    return optimizers
