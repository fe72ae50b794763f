"""The order in which a model, an optimizer and a scheduler are made ready."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim.integrations.deepspeed.arguments import require_one_scheduler
from sharded_optim.integrations.deepspeed.config import Config, ConfigError
from sharded_optim.integrations.deepspeed.engine.training_engine import TrainingEngine
from sharded_optim.model import place
from sharded_optim.model.loading import WeightSource
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.options import GROUP_OPTIONS
from sharded_optim.run.foreign_optimizer import adopt, require_adoptable, with_successors


def assemble(
    config: Config,
    model: nn.Module,
    device: torch.device,
    mpu: Any,
    optimizer: Any,
    params: Any,
    scheduler: Any,
    weights: WeightSource | None = None,
) -> TrainingEngine:
    # Mistakes are looked for first, while the model is still as it came.
    placement = config.placement(device)
    if mpu is not None:
        if config.stage == 3:
            raise ValueError("stage 3 cannot shard a model that mpu splits: use stage 1 or 2")
        placement = placement._replace(sharding=replace(placement.sharding, **_groups_of(mpu)))
    sharding = placement.sharding
    sizes = config.batch_sizes(dist.get_world_size(sharding.group) if dist.is_initialized() else 1)
    groups = _as_groups(model.parameters() if params is None else params)
    if callable(optimizer):
        is_grouped = len(groups) != 1 or len(groups[0]) > 1
        optimizer = optimizer(groups if is_grouped else groups[0]["params"])
    if optimizer is not None:
        require_adoptable(optimizer)
        own = isinstance(optimizer, ShardedOptimizer) and Access(optimizer).setup.sharding
        if mpu is None and any(getattr(own, option, None) for option in GROUP_OPTIONS):
            raise ValueError(
                "the engine must know the optimizer's process groups: pass them as mpu="
            )
        groups = optimizer.param_groups
    elif config.rule is not None and not groups:
        raise ValueError("model_parameters is empty, or an iterator that was used up")
    if config.stage == 3:
        _require_within(model, groups)
    require_one_scheduler(config, optimizer, scheduler)
    if optimizer is None and config.rule is None and (config.has_scheduler or scheduler):
        raise ConfigError(
            f"{config.name}: optimizer: a scheduler needs one: add the block, or pass optimizer="
        )

    successors = place(model, placement, weights)
    if optimizer is not None:
        adopt(optimizer, config.options_for(optimizer) | {"sharding": sharding}, successors)
    elif config.rule is not None:
        chosen = None if params is None else with_successors(groups, successors)
        optimizer = config.build_optimizer(model, chosen, sharding=sharding)
    if scheduler is None:
        scheduler = None if optimizer is None else config.build_scheduler(optimizer)
    elif callable(scheduler):
        scheduler = scheduler(optimizer)
    return TrainingEngine(model, optimizer, scheduler, config, sizes, device, sharding)


def _groups_of(mpu: Any) -> dict[str, Any]:
    """Returns `Sharding`'s groups, from the getters that Megatron and DeepSpeed have for them."""

    def ask(*kinds: str) -> dist.ProcessGroup | None:
        getters = (getattr(mpu, f"get_{kind}_parallel_group", None) for kind in kinds)
        return next((getter() for getter in getters if getter is not None), None)

    pipeline, ranks_in = ask("pipeline_model", "pipe"), dist.get_process_group_ranks
    # In a pipeline, the model's group spans the stages.
    within_stage = ("tensor_model", "slice") if pipeline and pipeline.size() > 1 else ()
    model = ask(*within_stage, "model")
    if pipeline and model and len(set(ranks_in(model)) & set(ranks_in(pipeline))) > 1:
        if model.size() > pipeline.size():
            raise ValueError("mpu has a pipeline, and lacks get_tensor_model_parallel_group")
        model = None
    return {
        "group": mpu.get_data_parallel_group() or dist.group.WORLD,
        "model_group": model,
        "expert_group": ask("expert_model", "expert"),
        "pipeline_group": pipeline,
    }


def _as_groups(params: Any) -> list[dict[str, Any]]:
    """Iterators are read now, since they run over parameters that may be replaced."""
    if isinstance(params, Tensor | set):
        raise TypeError("model_parameters must be a sequence of parameters, or of groups")
    entries = list(params)
    groups = entries if entries and isinstance(entries[0], dict) else [{"params": entries}]
    listed = []
    for group in groups:
        members = group["params"]
        if isinstance(members, set):
            raise TypeError("a set has another order on each rank: list a group's parameters")
        listed.append({**group, "params": [members] if isinstance(members, Tensor) else [*members]})
    return [group for group in listed if group["params"]]  # DeepSpeed drops the empty ones too.


def _tensor_of(entry: Any) -> Any:
    return entry[1] if isinstance(entry, tuple) else entry


def _require_within(model: nn.Module, groups: list[dict[str, Any]]) -> None:
    own = set(model.parameters())
    for number, group in enumerate(groups):
        if any(_tensor_of(entry) not in own for entry in group["params"]):
            raise ValueError(
                f"group {number} has a parameter from outside the model, which stage 3 cannot "
                "shard: make it a part of the model"
            )
