"""The order in which a model, an optimizer and a scheduler are made ready."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from sharded_optim.config import Config, ConfigError
from sharded_optim.integrations import adoption, placement
from sharded_optim.integrations.calling import require_one_scheduler
from sharded_optim.integrations.dropin.engine import TrainingEngine
from sharded_optim.integrations.loading.sources import Source
from sharded_optim.integrations.replicas import Replicas


def assemble(
    config: Config,
    model: nn.Module,
    device: torch.device,
    mpu: Any,
    optimizer: Any,
    params: Any,
    scheduler: Any,
    weights: Source | None = None,
) -> TrainingEngine:
    # Mistakes are looked for first, while the model is still as it came.
    replicas = Replicas(None if mpu is None else mpu.get_data_parallel_group())
    sizes = config.batch_sizes(replicas.world)
    options = config.optimizer_options()
    if mpu is not None:
        if config.stage == 3:
            raise ValueError("stage 3 cannot shard a model that mpu splits: use stage 1 or 2")
        model_group = mpu.get_model_parallel_group()
        options["sharding"] = replace(
            options["sharding"], group=replicas.group, model_group=model_group
        )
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

    successors = placement.place(model, config, device, replicas, weights)
    moved = [
        {**group, "params": [_successor(entry, successors) for entry in group["params"]]}
        for group in groups
    ]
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


def _successor(entry: Any, successors: Mapping[Tensor, Tensor]) -> Any:
    param = successors.get(_tensor_of(entry), _tensor_of(entry))
    return (entry[0], param) if isinstance(entry, tuple) else param
