"""What `TrainingArguments` mean for the set-up and for a DeepSpeed config."""

from __future__ import annotations

import os
from functools import reduce
from typing import Any

import torch.distributed as dist

from sharded_optim.integrations.deepspeed.config import Config, ConfigError, Status
from sharded_optim.integrations.deepspeed.config.settings import ConfigSource
from sharded_optim.model.placement import Placement

STAGE_3 = 'options={"sharding": Sharding(stage=3)}'


def require_supported(args: Any) -> None:
    launched = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", 1)
    launches_fsdp = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
    if args.fsdp or args.parallelism_config is not None or launches_fsdp:
        raise ValueError(
            f"fsdp= and parallelism_config= are not supported: to shard the weights, pass {STAGE_3}"
        )
    if args.save_on_each_node and not args.save_only_model:
        raise ValueError(
            "save_on_each_node is not supported: the ranks write one checkpoint to a shared folder"
        )
    if int(launched) != args.world_size:
        raise ValueError(
            f"{launched} ranks were started, but Transformers sees {args.world_size}: on CPUs, set "
            "use_cpu=True"
        )


def require_supported_split(model: Any, placement: Placement) -> None:
    """For a model that `from_pretrained(distributed_config=...)` has split."""
    if model.config.distributed_config.pp_size > 1:
        raise ValueError("a pipeline of Transformers' is not supported: leave pp_size at 1")
    if placement.sharding.stage == 3 or placement.dtype not in (None, model.dtype):
        raise ValueError(
            "Transformers has split the model, so we can neither shard nor cast it: use a stage "
            "up to 2, and give from_pretrained the dtype"
        )


def clip_of(args: Any) -> float | None:
    return args.max_grad_norm if args.max_grad_norm and args.max_grad_norm > 0 else None


def shared_with_config(args: Any) -> dict[str, tuple[str, Any]]:
    """By a config's key, the name and value of the argument that says the same."""
    micro, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    return {
        "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", micro),
        "gradient_accumulation_steps": ("gradient_accumulation_steps", accumulation),
        "train_batch_size": ("the batch over all ranks", micro * accumulation * args.world_size),
        "gradient_clipping": ("max_grad_norm", clip_of(args) or 0.0),
        "optimizer.params.lr": ("learning_rate", args.learning_rate),
        "optimizer.params.betas": ("adam_beta1, adam_beta2", (args.adam_beta1, args.adam_beta2)),
        "optimizer.params.eps": ("adam_epsilon", args.adam_epsilon),
        "optimizer.params.weight_decay": ("weight_decay", args.weight_decay),
        "scheduler.params.warmup_max_lr": ("learning_rate", args.learning_rate),
        "fp16.enabled": ("fp16", args.fp16),
        "bf16.enabled": ("bf16", args.bf16),
        "bfloat16.enabled": ("bf16", args.bf16),
    }


def read_config(source: ConfigSource, args: Any, steps: int | None = None) -> Config:
    """Its scheduler can be filled and checked only once the number of `steps` is known."""
    shared = shared_with_config(args)
    if steps is not None:
        shared["scheduler.params.total_num_steps"] = "the number of steps", steps
        shared["scheduler.params.warmup_num_steps"] = "warmup_steps", args.get_warmup_steps(steps)
    auto = {key: value for key, (_, value) in shared.items()}
    config = Config(source, {**auto, "scheduler.params.warmup_min_lr": 0.0})
    if steps is None:
        config.require_usable(ignoring=("scheduler",))
    else:
        config.require_usable("scheduler")

    mismatches = []
    for key, status, _ in config.verdicts:
        if key in shared and status is Status.APPLIED:
            name, value = shared[key]
            if (own := reduce(getattr, key.split("."), config.values)) != value:
                mismatches.append(f"{key} is {own}, and {name} is {value}")
    if mismatches:
        raise ConfigError(
            f"{config.name} and the TrainingArguments disagree: {'; '.join(mismatches)}. Make "
            'them equal, or write "auto" in the config'
        )
    return config
