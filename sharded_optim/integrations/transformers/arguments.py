"""What `TrainingArguments` mean for the optimizer and for a DeepSpeed config."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch.distributed as dist

from sharded_optim.config import Config, ConfigError, Status
from sharded_optim.config.optimizers import Rule
from sharded_optim.config.settings import Source
from sharded_optim.optimizers.adam.optimizer import AdamW
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.lamb.optimizer import Lamb
from sharded_optim.optimizers.lion.optimizer import Lion
from sharded_optim.optimizers.sgd.optimizer import SGD

STAGE_3 = 'config={"zero_optimization": {"stage": 3}}'


def require_supported(args: Any) -> None:
    launched = dist.get_world_size() if dist.is_initialized() else os.environ.get("WORLD_SIZE", 1)
    refusals = {
        "deepspeed= starts DeepSpeed's engine: give that file to ShardedTrainer as config=": (
            args.deepspeed_plugin is not None
        ),
        f"fsdp= and parallelism_config= are not supported: to shard the weights, pass {STAGE_3}": (
            args.fsdp
            or args.parallelism_config is not None
            or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        ),
        "save_on_each_node is not supported: the ranks write one checkpoint to a shared folder": (
            args.save_on_each_node and not args.save_only_model
        ),
        f"{launched} ranks were started, but Transformers sees {args.world_size}: on CPUs, set "
        "use_cpu=True": int(launched) != args.world_size,
    }
    for reason, applies in refusals.items():
        if applies:
            raise ValueError(reason)


def rule_from(args: Any, kind: type[ShardedOptimizer] | None, options: Mapping[str, Any]) -> Rule:
    if kind is None and (args.optim not in ("adamw_torch", "adamw_torch_fused") or args.optim_args):
        raise ValueError(
            f"optim={args.optim.value!r} and optim_args choose another library's optimizer: leave "
            'them out, and pass rule= or options=, such as {"precision": Precision("int8", "int8")}'
        )
    kind = kind or AdamW
    if not (isinstance(kind, type) and issubclass(kind, ShardedOptimizer)):
        raise TypeError(f"rule must be one of sharded_optim's optimizer classes, not {kind!r}")
    keywords = {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": options.get("weight_decay", args.weight_decay),
    }
    if issubclass(kind, Lion | SGD):
        taken = inspect.signature(Lion if issubclass(kind, Lion) else SGD).parameters
        keywords = {key: value for key, value in keywords.items() if key in taken}
    if issubclass(kind, Lamb) and not keywords["weight_decay"]:
        keywords["always_adapt"] = True  # Or the default decay of 0 would turn it into Adam.
    takes_model = next(iter(inspect.signature(kind).parameters)) == "model"
    return Rule(kind.__name__, kind, keywords, takes_model)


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


def read_config(source: Source, args: Any, steps: int | None = None) -> Config:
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
