"""`so.gathered`: a block in which divided weights are whole, and one rank may edit them for all."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim._torch.tensors import local_of
from sharded_optim.quant.weight import QuantizedWeight
from sharded_optim.weights.dividing import MARK
from sharded_optim.weights.division import Division, Winner, known_divisions
from sharded_optim.weights.shard import Shard
from sharded_optim.weights.tensor import DividedWeight

_CALL = "so.gathered"


@contextmanager
def gathered(
    model_or_params: nn.Module | Tensor | Iterable[Tensor], modifier_rank: int | None = None
) -> Iterator[None]:
    """Within the block, the parameters of stage 3 are whole, and their views are plain tensors.

    >>> import torch, sharded_optim as so
    >>> model = torch.nn.Linear(4, 2)
    >>> with so.gathered(model), torch.no_grad():
    ...     model.bias[1] = 0

    Enter it on every rank, with the same parameters. Edits are kept, also those made on a single
    rank: of the ranks that changed a tensor, the first one's copy holds. If the block raises, they
    are dropped. Below stage 3 it does nothing, so a script may use it at any stage.

    One rank can run the model in the block at full speed, as for generation. A view that outlasts
    the block is a copy from then on.

    Args:
        modifier_rank: the rank whose copies hold, whichever others have edited theirs.
    """
    blocks = [_Block(*each) for each in _by_division(_parameters(model_or_params)).items()]
    try:
        yield
    except BaseException:
        for block in blocks:
            block.undo()
        raise
    for block in blocks:
        block.end(modifier_rank)


class _Block:
    def __init__(self, division: Division, tensors: Sequence[Tensor]) -> None:
        self._division = division
        self._before: dict[Shard, Tensor | None] = {}  # With edits from before the block.
        self._small = {t: t.detach().clone() for t in tensors if not isinstance(t, DividedWeight)}
        for tensor in tensors:
            if isinstance(tensor, DividedWeight) and (shard := tensor.shard) is not None:
                is_own = shard.is_edited or shard.holds
                whole = division.expose(shard)
                self._before[shard] = whole.clone() if is_own else None
                shard.holds += 1

    @torch.no_grad()
    def undo(self) -> None:
        for tensor, before in self._small.items():
            if _is_edited(tensor, before):
                tensor.copy_(before)
        for shard, earlier in self._before.items():
            shard.holds -= 1
            if earlier is None:
                self._division.end_exposure(shard, keeps_edits=False)
            elif shard.whole is not None:
                shard.whole.copy_(earlier)

    @torch.no_grad()
    def end(self, modifier_rank: int | None) -> None:
        """Collective."""
        division, replicas = self._division, self._division.replicas
        winner: Winner = "editor"
        if modifier_rank is not None and dist.is_initialized() and modifier_rank in replicas.ranks:
            winner = replicas.ranks.index(modifier_rank)
        for shard in self._before:
            shard.holds -= 1
        division.settle(list(self._before), winner, _CALL)
        own = [_is_edited(*pair) for pair in self._small.items()]
        by_tensor = zip(*division.compare(own, _CALL), strict=True)
        for tensor, flags in zip(self._small, by_tensor, strict=True):
            if any(flags):
                values = tensor.detach().clone(memory_format=torch.contiguous_format)
                source = flags.index(True) if winner == "editor" else winner
                assert source is not None
                replicas.broadcast(values.view(-1), source)
                tensor.copy_(values)


def _is_edited(tensor: Tensor, before: Tensor) -> bool:
    """One that has got another shape or type is each rank's own business."""
    if (tensor.shape, tensor.dtype, tensor.device) != (before.shape, before.dtype, before.device):
        return False
    return not torch.equal(*(t.detach().reshape(-1).view(torch.uint8) for t in (tensor, before)))


def _parameters(given: Any) -> list[Tensor]:
    if isinstance(given, set):
        raise TypeError("a set has another order on each rank: give so.gathered a list")
    if isinstance(given, nn.Module):
        given = given.parameters()
    params = [given] if isinstance(given, Tensor) else [p for p in given if p is not None]
    for param in params:
        if not isinstance(param, Tensor):
            raise TypeError(
                f"so.gathered takes a model or parameters, not a {type(param).__name__}"
            )
        if hasattr(param, "device_mesh"):
            raise ValueError(
                "so.gathered takes the parameters of stage 3. For one that FSDP2 or tensor "
                "parallelism has split, call its full_tensor() on every rank"
            )
    return list(dict.fromkeys(params))


def _by_division(params: Sequence[Tensor]) -> dict[Division, list[Tensor]]:
    found: dict[Division, list[Tensor]] = {}
    for param in params:
        weight, key = local_of(param), vars(param).get(MARK)
        tensors = weight.contents if isinstance(weight, QuantizedWeight) else (weight,)
        if isinstance(first := tensors[0], DividedWeight) and first.home is not None:
            division: Division | None = first.home.lease.division
        elif key is not None and type(first) in (Tensor, nn.Parameter):
            division = known_divisions(key[0]).get(key)
        else:
            continue
        if division is not None:
            found.setdefault(division, []).extend(t for t in tensors if not t.is_meta)
    return found
