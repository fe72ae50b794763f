"""Casts a model, makes its copies equal, splits it, loads it and moves it, in that order."""

from __future__ import annotations

import os

import torch
from torch import Tensor, nn

from sharded_optim.bootstrap import init_distributed
from sharded_optim.engine.engine import Engine
from sharded_optim.engine.parameters import disown, owner_of
from sharded_optim.model import equalizing, loading
from sharded_optim.model.casting import cast
from sharded_optim.model.loading import WeightSource
from sharded_optim.model.placement import Placement
from sharded_optim.optimizers import prepared
from sharded_optim.options import (
    FLOAT_DTYPES,
    GROUP_OPTIONS,
    Offload,
    Sharding,
    require_choice,
    require_option_object,
)
from sharded_optim.sharding.experts import is_marked
from sharded_optim.weights import changes, divide, slots_of


def prepare(
    model: nn.Module,
    sharding: Sharding | None = None,
    offload: Offload | None = None,
    weights: str | os.PathLike[str] | None = None,
    dtype: torch.dtype | None = None,
) -> nn.Module:
    """Cast, load and place a model, in place, and return it. Call it on every rank.

    >>> import torch, sharded_optim as so
    >>> model = so.prepare(torch.nn.Linear(4, 2), so.Sharding(stage=3), dtype=torch.bfloat16)
    >>> opt = so.AdamW(model.parameters())  # It takes the model's sharding and offload.

    The model goes to the device of `init_distributed`, with the first replica's values. At stage
    3 only this rank's pieces do, so the whole need not fit there.

    A tensor that `weights` lack keeps the first replica's values if it is meant to be new. On the
    meta device, a Transformers model's unsaved buffers and new head, and LoRA factors with PEFT's
    default or Gaussian start, begin as in a new model, though with other random numbers. Tensors
    that only the files have are passed over with a warning.

    Args:
        sharding: at stage 3, the weights are divided among the ranks. With `model_group` or
            `pipeline_group`, also give `group`: only those ranks get equal weights.
        offload: where the optimizer is to keep its state, and with `params` where the weights are.
        weights: a safetensors file, a folder that `save_pretrained` wrote, or a checkpoint. Each
            rank reads only its part of them, so the model may be on the meta device. A tensor
            that Transformers assembles from several is built whole, beside its parts.
        dtype: of the weights and running statistics, but for those that a Transformers model
            lists for fp32.
    """
    require_module(model)
    require_option_object(Sharding, sharding)
    require_option_object(Offload, offload)
    require_choice("dtype", dtype, (None, *FLOAT_DTYPES))
    sharding, offload = options = prepared.options_for(model.parameters(), sharding, offload)
    placement = Placement(init_distributed(), sharding or Sharding(), dtype, offload=offload)
    place(model, placement, weights)
    prepared.note(model, options)
    return model


def place(model: nn.Module, placement: Placement, weights: WeightSource | None = None) -> None:
    """Does `prepare`'s work. `weights` are read last, when each rank knows its part and type."""
    sharding, offload = prepared.options_for(
        model.parameters(), placement.sharding, placement.offload
    )
    sharding = sharding or placement.sharding
    device = torch.empty(0, device=placement.device).device  # Accelerate's "cpu:0" is "cpu".
    replicas = equalizing.communicator_of(sharding.group, device)
    _require_fitting_groups(sharding, is_loading=weights is not None)
    _require_placeable(model, placement, replicas.world)
    with loading.matched(model, weights, replicas) as found:
        changes.settle(slots_of(dict(model.named_parameters())), "placing a model", winner=0)
        cast(model, placement)
        equalizing.equalize_model(model, replicas, device)
        if placement.split_layers is not None:
            placement.split_layers(model)
        if sharding.stage == 3:
            new = {name: p for name, p in model.named_parameters() if not _trains_at_stage_3(p)}
            for param in new.values():
                disown(param, "its model was placed at stage 3 since it was built")
            divide(new, sharding, offload, device)
            prepared.note(model, prepared.Prepared(sharding, offload))
        loading.fill(model, found, device)
    if placement.moves:
        model.to(device)
    if placement.sums_in_fp32:
        for param in model.parameters():
            if param.requires_grad:
                param.grad_dtype = torch.float32


def require_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    return model


def _trains_at_stage_3(param: Tensor) -> bool:
    """Its optimizer has then divided it, or left it whole, and goes on working."""
    owner = owner_of(param)
    return isinstance(owner, Engine) and owner.is_in_use and owner.partition.sharding.stage == 3


def _require_fitting_groups(sharding: Sharding, is_loading: bool) -> None:
    for option in GROUP_OPTIONS:
        if getattr(sharding, option) is None:
            continue
        if is_loading and option != "group":
            raise ValueError(f"weights= cannot tell how {option} splits the model: use so.load")
        if sharding.group is None and option != "expert_group":
            raise ValueError(
                f"with {option}, ranks hold different parts of the model: also pass those that "
                "hold the same part, as Sharding(group=...)"
            )


def _require_placeable(model: nn.Module, placement: Placement, replicas: int) -> None:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError("the optimizer averages gradients itself: pass the model without DDP")
    for name, param in model.named_parameters():
        if hasattr(param, "device_mesh"):
            raise ValueError(
                f"{name!r} is split already: pass a whole model, or build an optimizer such as "
                "sharded_optim.AdamW on this one"
            )
        if "ds_id" in vars(param):
            raise ValueError(
                f"DeepSpeed has partitioned {name!r}: give the model to sharded_optim.initialize, "
                "or in place of deepspeed.zero.Init build it on the meta device and pass weights="
            )
        if is_marked(param) and replicas > 1 and placement.sharding.expert_group is None:
            raise ValueError(
                f"{name!r} is marked as an expert that differs among ranks, and would be averaged "
                "with the others: give sharded_optim.initialize an mpu with "
                "get_expert_model_parallel_group(), or pass a Sharding(expert_group=...)"
            )
        is_a_part = getattr(param, "tensor_model_parallel", False)
        if is_a_part and replicas > 1 and placement.sharding.group is None:
            raise ValueError(
                f"{name!r} has tensor_model_parallel set, so rank 0's part would overwrite the "
                "others: give sharded_optim.initialize an mpu, or pass a Sharding with group and "
                "model_group"
            )
