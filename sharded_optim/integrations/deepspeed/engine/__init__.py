"""`initialize`: a DeepSpeed script and config on our optimizers, without DeepSpeed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import nn

from sharded_optim.bootstrap import detect_launcher, init_distributed
from sharded_optim.model import require_module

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
        optimizer: an Adam or AdamW of torch's or DeepSpeed's, one of ours, or a function from
            parameters to one. It overrides the config's, and becomes ours in place.
        model_parameters: parameters or groups. The default is all of the model's.
        training_data: a dataset, of which the dataloader gives this rank's micro-batches.
        lr_scheduler: a scheduler, or a function from the optimizer to one.
        distributed_port: where ranks meet if the launcher has set no MASTER_PORT.
        mpu: gives Megatron's data-parallel and model-parallel groups. Not at stage 3.
        dist_init_required: False if the script sets up torch.distributed itself.
        config: a path or a dict. `config_params` is its old name.
        mesh_param: refused, as sequences are not split.
        auto: the value for each "auto", by the key's dotted path.
        weights: a safetensors file, a folder that `save_pretrained` wrote, or a checkpoint. Each
            rank reads only its part of them, so the model may be on the meta device.

    Raises:
        ValueError: the config is refused. The message has the key's path or the line.
    """
    from sharded_optim.integrations.deepspeed import arguments
    from sharded_optim.integrations.deepspeed.engine import assembly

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
    engine = assembly.assemble(
        settings, model, init_distributed(), mpu, optimizer, model_parameters, lr_scheduler, weights
    )
    if hasattr(args, "local_rank"):  # torchrun passes no such flag, and scripts rely on it.
        args.local_rank = engine.local_rank
    engine.collate_fn = collate_fn
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler
