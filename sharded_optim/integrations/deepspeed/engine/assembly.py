"""The order in which a model, an optimizer and a scheduler are made ready."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sharded_optim.config import Config, ConfigError
from sharded_optim.integrations import adoption, placement
from sharded_optim.integrations.calling import require_one_scheduler
from sharded_optim.integrations.dropin.engine import TrainingEngine
from sharded_optim.integrations.loading.sources import WeightSource
from sharded_optim.integrations.replicas import Replicas, groups_of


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
    process_groups = {} if mpu is None else groups_of(mpu)
    replicas = Replicas(process_groups.get("group"))
    sizes = config.batch_sizes(replicas.world)
    options = config.optimizer_options()
    if mpu is not None:
        if config.stage == 3:
            raise ValueError("stage 3 cannot shard a model that mpu splits: use stage 1 or 2")
        options["sharding"] = replace(options["sharding"], **process_groups)
    groups = _as_groups(model.parameters() if params is None else params)
    if callable(optimizer):
        is_grouped = len(groups) != 1 or len(groups[0]) > 1
        optimizer = optimizer(groups if is_grouped else groups[0]["params"])
    if optimizer is not None:
        adoption.require_adoptable(optimizer, has_mpu=mpu is not None)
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

    divides_experts = process_groups.get("expert_group") is not None
    successors = placement.place(model, config, device, replicas, weights, divides_experts)
    moved = placement.moved(groups, successors)
    if optimizer is not None:
        adoption.adopt(optimizer, moved, successors, config, options)
    elif config.rule is not None:
        optimizer = config.build_optimizer(model, None if params is None else moved, **options)
    if scheduler is None:
        scheduler = None if optimizer is None else config.build_scheduler(optimizer)
    elif callable(scheduler):
        scheduler = scheduler(optimizer)
    return TrainingEngine(model, optimizer, scheduler, config, sizes, device, options["sharding"])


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
