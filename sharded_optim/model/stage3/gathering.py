"""Lets a script read and write stage 3's shards as whole tensors: `so.gathered` and `.data =`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sharded_optim._torch import fsdp_patches as fsdp
from sharded_optim._torch.tensors import local_of
from sharded_optim.model.whole_weights import own_part, whole_of
from sharded_optim.optimizers.access import held_by
from sharded_optim.quant.weight import QuantizedWeight
from sharded_optim.sharding.gathered import put_shards_back


@contextmanager
def gathered(model_or_params: nn.Module | Tensor | Iterable[Tensor]) -> Iterator[None]:
    shards = _shards_among(model_or_params)
    if not shards:
        yield
        return

    def refuse_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if not held_by(optimizer).isdisjoint(shards):
            _refuse_training()

    with ExitStack() as stack:
        stack.enter_context(register_optimizer_step_pre_hook(refuse_step))
        stack.enter_context(fsdp.leaving_alone(shards, _refuse_partial_unit))
        wholes = [_trainable_like(shard) for shard in shards]
        for shard, whole in zip(shards, wholes, strict=True):
            stack.enter_context(fsdp.standing_for(shard, whole))
        yield
    for shard, whole in zip(shards, wholes, strict=True):
        if (whole.shape, whole.dtype) != (shard.shape, shard.dtype):
            raise RuntimeError(
                f"a {shard.dtype} parameter of shape {tuple(shard.shape)} became {whole.dtype} "
                f"{tuple(whole.shape)} in so.gathered: stage 3 fixes both, so change them before "
                "the model is sharded"
            )
    for shard, whole in zip(shards, wholes, strict=True):
        _keep_edits(shard, whole.detach())


@torch.no_grad()
def set_data(shard: DTensor, values: Tensor) -> None:
    """Does `shard.data = values`. torch's own setter would leave the local tensor as it was."""
    if (values.shape, values.dtype) != (shard.shape, shard.dtype):
        raise RuntimeError(
            f"a {shard.dtype} tensor of shape {tuple(shard.shape)} cannot become {values.dtype} "
            f"{tuple(values.shape)} at stage 3: cast or resize the model before it is sharded"
        )
    local = local_of(shard)
    if isinstance(values, DTensor):
        part = local_of(values.redistribute(shard.device_mesh, shard.placements))
    else:
        part = local_of(own_part(values, shard))
    if isinstance(local, QuantizedWeight):
        local.detach().copy_(part)
    elif part.device != local.device or not part.is_set_to(local):  # As after `.data += x`.
        # New memory, since the script may keep the former `.data` to put it back later.
        local.data = part.to(local.device, copy=True, memory_format=torch.contiguous_format)
        fsdp.follow_new_memory([shard])


def _shards_among(given: Any) -> list[DTensor]:
    if isinstance(given, set):
        raise TypeError("a set has another order on each rank: give so.gathered a list")
    if isinstance(given, nn.Module):
        put_shards_back(given)
        given = given.parameters()
    params = [given] if isinstance(given, Tensor) else [p for p in given if p is not None]
    for param in params:
        if not isinstance(param, Tensor):
            raise TypeError(
                f"so.gathered takes a model or parameters, not a {type(param).__name__}"
            )
    shards = [param for param in dict.fromkeys(params) if isinstance(param, DTensor)]
    if shards and not fsdp.fsdp_only_ids().issuperset(map(id, shards)):
        raise ValueError(
            "so.gathered takes the parameters that stage 3 has sharded. For a gradient, a copy or "
            "a weight under tensor parallelism, call its full_tensor() on every rank"
        )
    return shards


@torch.inference_mode(False)
def _trainable_like(shard: DTensor) -> Tensor:
    """The whole tensor. Its gradient would be lost with it, so it refuses one."""
    whole = whole_of(shard).detach().clone().requires_grad_(shard.requires_grad)
    if whole.requires_grad:
        whole.register_hook(_refuse_training)
    return whole


@torch.inference_mode(False)
@torch.no_grad()
def _keep_edits(shard: DTensor, whole: Tensor) -> None:
    """Edits through `.data` leave no trace, so the tensor is compared with a second gather."""
    before, mesh = whole_of(shard), shard.device_mesh
    whole = whole.to(before.device, copy=whole.is_inference()).contiguous()
    is_edited = not torch.equal(_bytes(whole), _bytes(before))
    for group in mesh.get_all_groups():
        first = torch.tensor(group.rank() if is_edited else group.size(), device=whole.device)
        dist.all_reduce(first, dist.ReduceOp.MIN, group)
        if is_edited := int(first) < group.size():
            dist.broadcast(_bytes(whole), group=group, group_src=int(first))
    if is_edited:
        local_of(shard).detach().copy_(local_of(own_part(whole, shard)))
        torch.autograd.graph.increment_version(shard)


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _refuse_training(*_: Any) -> NoReturn:
    raise RuntimeError(
        "stage 3 cannot train the weights of so.gathered: run the forward pass, backward and the "
        "step outside the block. For a term of the weights in the loss, use their full_tensor()"
    )


def _refuse_partial_unit() -> NoReturn:
    raise RuntimeError(
        "so.gathered holds only some of the weights that stage 3 gathers for this call: gather "
        "the whole model, or call it outside the block"
    )
