"""Casts a model, moves it, makes its copies equal, loads it, and at stage 3 hands it to FSDP2."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from sharded_optim.config import Config
from sharded_optim.integrations.casting import cast
from sharded_optim.integrations.loading import filling
from sharded_optim.integrations.loading.sources import WeightSource
from sharded_optim.integrations.replicas import Replicas
from sharded_optim.sharding.experts import is_marked


def place(
    model: nn.Module,
    config: Config,
    device: torch.device,
    replicas: Replicas,
    weights: WeightSource | None = None,
    divides_experts: bool = False,
) -> dict[Tensor, Tensor]:
    """Returns the parameter that now stands for each of the model's old ones.

    `weights` are read last, when each rank knows its part and its type.
    """
    before = dict(model.named_parameters())
    offloads = config.offloads_parameters and device.type != "cpu"
    _require_placeable(model, offloads, may_have_experts=divides_experts or replicas.world == 1)
    with filling.matched(model, weights, replicas) as found:
        wide = cast(model, config, offloads)
        replicas.equalize_model(model, device)
        is_asked = config.values.data_types.grad_accum_dtype == "fp32"
        sums_in_fp32 = is_asked and config.dtype is not None
        if config.stage == 3 and (replicas.world > 1 or offloads):
            from sharded_optim.integrations.stage3.units import shard  # It is slow to import.

            shard(model, config, device, sums_in_fp32, wide)
            filling.fill(model, found, device, offloads)
        else:
            filling.fill(model, found, device)
            model.to(device)
            for param in model.parameters() if sums_in_fp32 else ():
                if param.requires_grad:
                    param.grad_dtype = torch.float32
    after = dict(model.named_parameters())
    return {param: after[name] for name, param in before.items()}


def moved(
    groups: Iterable[dict[str, Any]], successors: Mapping[Tensor, Tensor]
) -> list[dict[str, Any]]:
    """Parameter groups, with what `place` has put in their members' stead."""

    def follow(entry: Any) -> Any:
        if isinstance(entry, tuple):
            return entry[0], follow(entry[1])
        return successors.get(entry, entry)

    return [{**group, "params": list(map(follow, group["params"]))} for group in groups]


def _require_placeable(model: nn.Module, offloads: bool, may_have_experts: bool) -> None:
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError("the engine averages gradients itself: pass the model without DDP")
    for name, param in model.named_parameters():
        if hasattr(param, "device_mesh"):
            raise ValueError(
                f"{name!r} is split already: pass a whole model, or build an optimizer such as "
                "sharded_optim.AdamW on this one"
            )
        if hasattr(param, "ds_id"):
            raise ValueError(
                f"DeepSpeed has partitioned {name!r}: in place of deepspeed.zero.Init and "
                "HfDeepSpeedConfig, build the model on the meta device and pass weights=, or use "
                "sharded_optim.integrations.deepspeed"
            )
        if is_marked(param) and not may_have_experts:
            raise ValueError(
                f"{name!r} is marked as an expert that differs among ranks, and would be averaged "
                "with the others: give sharded_optim.initialize an mpu with "
                "get_expert_model_parallel_group(), or the optimizer a Sharding(expert_group=...)"
            )
        if offloads and param.dim() == 0:
            raise ValueError(
                f"{name!r} is a scalar, which FSDP2 cannot offload: give it the shape (1,), or "
                "leave out offload_param"
            )
