"""`initialize`: a DeepSpeed script and config on our optimizers, without DeepSpeed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim.bootstrap import detect_launcher, init_distributed
from sharded_optim.model import place, require_module
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.options import GROUP_OPTIONS
from sharded_optim.run.foreign_optimizer import adopt, require_adoptable

if TYPE_CHECKING:
    from sharded_optim.integrations.deepspeed.engine.training_engine import TrainingEngine


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    mesh_param: Any = None,
    config_params: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    auto: Mapping[str, Any] | None = None,
    weights: str | os.PathLike[str] | None = None,
) -> tuple[TrainingEngine, Any, Any, Any]:
    """Stands in for `deepspeed.initialize`: returns (engine, optimizer, dataloader, scheduler).

    >>> import torch, sharded_optim as so
    >>> config = {"train_batch_size": 2, "optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}
    >>> model = torch.nn.Linear(4, 2)
    >>> engine, *_ = so.initialize(model=model, config=config, auto={"optimizer.params.lr": 0.01})
    >>> loss = engine.backward(engine(torch.ones(2, 4, device=engine.device)).sum())
    >>> engine.step(); engine.get_lr()
    [0.01]

    Call it on every rank. The model is cast, moved and sharded in place.

    Args:
        args: holds the config's path as `deepspeed_config`, if `config` is not given. Its
            `local_rank` is set.
        optimizer: any of torch's, an Adam, Lion or FusedLamb of DeepSpeed's, one of ours, or a
            function from parameters to one. It overrides the config's, and becomes ours in place.
        model_parameters: parameters or groups. The default is all of the model's.
        training_data: a dataset, of which the dataloader gives this rank's micro-batches.
        lr_scheduler: a scheduler, or a function from the optimizer to one.
        distributed_port: where ranks meet if the launcher has set no MASTER_PORT.
        mpu: gives the groups by its functions `get_<kind>_parallel_group`. The kinds are `data`,
            `model` (in a pipeline, `tensor_model` or `slice`), `pipeline_model` or `pipe`, and
            `expert_model` or `expert`.
        dist_init_required: False if the script sets up torch.distributed itself.
        config: a path or a dict. `config_params` is its old name.
        mesh_param: refused, as sequences are not split.
        auto: the value for each "auto", by the key's dotted path.
        weights: a safetensors file, a folder that `save_pretrained` wrote, or a checkpoint. Each
            rank reads only its part of them, so the model may be on the meta device.

    Raises:
        ValueError: the config is refused. The message has the key's path or the line.
    """
    from sharded_optim.integrations.deepspeed import arguments, batches
    from sharded_optim.integrations.deepspeed.config import ConfigError
    from sharded_optim.integrations.deepspeed.engine.reporting import Monitor
    from sharded_optim.integrations.deepspeed.engine.training_engine import TrainingEngine

    model = require_module(model)
    if mesh_param:
        raise ValueError("mesh_param splits sequences, which is not supported: leave it out")
    if weights is not None and mpu is not None:
        raise ValueError("weights= cannot tell how mpu splits the model: use load_checkpoint")
    settings = arguments.usable_config(args, (config, config_params), auto, optimizer)

    if not dist.is_initialized() and (launcher := detect_launcher(os.environ)):
        if dist_init_required is False:
            raise ValueError("dist_init_required is False, but torch.distributed is not set up")
        if launcher == "torchrun":
            os.environ.setdefault("MASTER_PORT", str(distributed_port))
    device = init_distributed()

    # Mistakes are looked for first, while the model is still as it came.
    placement = settings.placement(device)
    if mpu is not None:
        placement = placement._replace(sharding=replace(placement.sharding, **groups_of(mpu)))
    sharding = placement.sharding
    replicas = dist.get_world_size(sharding.group) if dist.is_initialized() else 1
    sizes = settings.batch_sizes(replicas)
    batches.take_over(model, placement)
    groups = _as_groups(model.parameters() if model_parameters is None else model_parameters)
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
    elif settings.rule is not None and not groups:
        raise ValueError("model_parameters is empty, or an iterator that was used up")
    arguments.require_one_scheduler(settings, optimizer, lr_scheduler)
    if optimizer is None and settings.rule is None and (settings.has_scheduler or lr_scheduler):
        raise ConfigError(
            f"{settings.name}: optimizer: a scheduler needs one: add the block, or pass optimizer="
        )

    monitor = Monitor(settings.monitors)

    place(model, placement, weights)
    if optimizer is not None:
        adopt(optimizer, settings.options_for(optimizer) | {"sharding": sharding})
    elif settings.rule is not None:
        chosen = None if model_parameters is None else groups
        optimizer = settings.build_optimizer(model, chosen, sharding=sharding)
    if lr_scheduler is None:
        lr_scheduler = None if optimizer is None else settings.build_scheduler(optimizer)
    elif callable(lr_scheduler):
        lr_scheduler = lr_scheduler(optimizer)

    engine = TrainingEngine(model, optimizer, lr_scheduler, settings, sizes, device, sharding)
    if hasattr(args, "local_rank"):  # torchrun passes no such flag, and scripts rely on it.
        args.local_rank = engine.local_rank
    engine.collate_fn, engine.mpu, engine.monitor = collate_fn, mpu, monitor
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, optimizer, engine.training_dataloader, engine.lr_scheduler


def groups_of(mpu: Any) -> dict[str, Any]:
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
