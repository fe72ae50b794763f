"""Stage 3: torch's FSDP2, made to behave as scripts that were written for whole models expect.

A unit is a module whose weights FSDP2 gathers together. Between its calls, its parameters are
shards: DTensors of which each rank holds some rows. DTensors are slow to import, so the other
modules here load on first use.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager

from torch import Tensor, nn


def gathered(
    model_or_params: nn.Module | Tensor | Iterable[Tensor],
) -> AbstractContextManager[None]:
    """Within the block, parameters that stage 3 has sharded are whole, plain tensors on every rank.

    >>> import torch, sharded_optim as so
    >>> model = torch.nn.Linear(4, 2)
    >>> with so.gathered(model), torch.no_grad():
    ...     model.bias[1] = 0

    Enter it on every rank, with the same parameters. Edits are kept, also those made on a single
    rank: of the ranks that changed a tensor, the first one's copy holds. If the block raises, they
    are dropped. The model can run in the block, without gradients, if all of it is gathered.

    Parameters that are whole already are left alone, so a script may use it at any stage.
    """
    from sharded_optim.model.stage3 import gathering

    return gathering.gathered(model_or_params)
