"""`train --config`: the file decides, and flags fill what it leaves open."""

from __future__ import annotations

import json
from argparse import Namespace
from typing import Any

import torch

from sharded_optim.cli import resuming
from sharded_optim.cli.errors import UsageError
from sharded_optim.cli.hyperparameters import peak_rate, rule_options, warmup_steps
from sharded_optim.integrations.deepspeed.config import BatchSizes, Config, ConfigError, Status
from sharded_optim.integrations.deepspeed.config.interplay import BATCH_KEYS
from sharded_optim.options import DTYPES

_SCHEDULERS = {"cosine": "WarmupCosineLR", "linear": "WarmupDecayLR", "constant": "WarmupLR"}
# The keys that each flag fills.
_KEYS = {
    "optimizer": ("optimizer.type",),
    "lr": ("optimizer.params.lr", "scheduler.params.warmup_max_lr"),
    "lora_moments": ("optimizer.params.moments",),
    "betas": ("optimizer.params.betas",),
    "momentum": ("optimizer.params.momentum",),
    "eps": ("optimizer.params.eps",),
    "weight_decay": ("optimizer.params.weight_decay",),
    "schedule": ("scheduler.type",),
    "warmup_steps": ("scheduler.params.warmup_num_steps",),
    "max_grad_norm": ("gradient_clipping",),
    "stage": ("zero_optimization.stage",),
    "dtype": ("bf16.enabled", "bfloat16.enabled", "fp16.enabled"),
    "bucket_mb": ("sharded_optim.sharding.bucket_mb",),
    "backend": ("sharded_optim.backend",),
    "exp_avg": ("sharded_optim.precision.exp_avg",),
    "exp_avg_sq": ("sharded_optim.precision.exp_avg_sq",),
    "master": ("sharded_optim.precision.master",),
    "rounding": ("sharded_optim.precision.rounding",),
    "offload": ("sharded_optim.offload.compute",),
    "offload_fraction": ("sharded_optim.offload.select",),
    "offload_params": ("sharded_optim.offload.params",),
    "offload_dir": ("sharded_optim.offload.directory",),
}


def settle(flags: Namespace, replicas: int, dtype: torch.dtype) -> Config:
    """Returns the filled config, and makes `flags` agree with it. `dtype` is the flags' choice."""
    types = {"optimizer.type": flags.optimizer, "scheduler.type": _SCHEDULERS[flags.schedule]}
    try:
        unfilled = Config(flags.config, types)  # A block's params are read once it has a type.
        _require_flags_to_count(flags, unfilled)
        sizes = _batch_sizes(flags, unfilled, replicas)
        if unfilled.rule is not None:
            flags.optimizer = unfilled.rule.name
            params = unfilled.values.optimizer.params
            if params is not None and "moments" in params.model_fields_set:
                flags.lora_moments = params.moments  # The default rate depends on them.
        config = Config(flags.config, _fillings(flags, unfilled, sizes, dtype))
        # A run goes on with the optimizer that it began with, even if a new one would be refused.
        # `recipe` holds it to that block.
        is_resumed = resuming.complete_checkpoints(flags.output / resuming.FOLDER)
        config.require_usable(ignoring=("optimizer",) if is_resumed else ())
    except ConfigError as error:
        raise UsageError(str(error)) from error

    name = next(name for name, kind in DTYPES.items() if kind == (config.dtype or torch.float32))
    if flags.dtype not in ("auto", name):
        raise UsageError(f"--dtype is {flags.dtype}, and {config.name} trains in {name}")
    sums_otherwise = config.values.data_types.grad_accum_dtype == "fp32" and config.dtype
    if flags.tensor_parallel > 1 and sums_otherwise:
        raise UsageError(
            f"--tensor-parallel does not go with grad_accum_dtype: remove it from {config.name}"
        )
    flags.dtype, flags.stage = name, config.stage
    options = config.optimizer_options()
    flags.backend = options["backend"]
    flags.offload_dir = options["offload"] and options["offload"].directory
    flags.batch_size, flags.grad_accum = sizes.total, sizes.accumulation
    if config.rule is not None and not {"schedule", "warmup_steps"} & flags.given:
        flags.schedule, flags.warmup_steps = "constant", 0  # Without a scheduler, as in DeepSpeed.
    return config


def recipe(flags: Namespace) -> str:
    """The blocks that a resumed run must not change. What fills them is checked as flags are."""
    raw = Config(flags.config).raw
    blocks = {key: raw.get(key) for key in ("optimizer", "scheduler", "gradient_clipping")}
    return json.dumps(blocks, sort_keys=True)


def _require_flags_to_count(flags: Namespace, unfilled: Config) -> None:
    verdicts = [*Config(flags.config).verdicts, *unfilled.verdicts]  # The types may be open too.
    to_fill = {key for key, status, _ in verdicts if status is Status.TO_FILL}
    absent = {block for block in ("optimizer", "scheduler") if not unfilled.raw.get(block)}
    for name in sorted(flags.given & _KEYS.keys()):
        keys = _KEYS[name]
        if to_fill.isdisjoint(keys) and keys[0].split(".")[0] not in absent:
            raise UsageError(
                f'--{name.replace("_", "-")} has no "auto" to fill in {unfilled.name}: leave it '
                f"out, and set {keys[0]} there"
            )
    schedule = unfilled.values.scheduler.params
    if "lr" in flags.given and schedule and schedule.sets_rate and _KEYS["lr"][1] not in to_fill:
        raise UsageError(
            f"--lr has no effect, since the scheduler in {unfilled.name} sets the rate: change it "
            "there"
        )


def _batch_sizes(flags: Namespace, unfilled: Config, replicas: int) -> BatchSizes:
    total, micro, accumulation = BATCH_KEYS
    sizes = {key: getattr(unfilled.values, key) for key in BATCH_KEYS}
    for name, key in (("batch_size", total), ("grad_accum", accumulation)):
        if name in flags.given:
            value = getattr(flags, name)
            if sizes[key] not in (None, value):
                raise UsageError(
                    f"--{name.replace('_', '-')} is {value}, and {key} is {sizes[key]} in "
                    f"{unfilled.name}"
                )
            sizes[key] = value
    if sizes[total] is None and sizes[micro] is None:
        sizes[micro] = max(1, 4 // replicas)
    return unfilled.batch_sizes(replicas, **sizes)


def _fillings(
    flags: Namespace, unfilled: Config, sizes: BatchSizes, dtype: torch.dtype
) -> dict[str, Any]:
    dtype, params = unfilled.dtype or dtype, unfilled.values.optimizer.params
    has_rate = flags.lr is None and params is not None and "lr" in params.model_fields_set
    values = vars(flags) | rule_options(flags)
    values |= {
        "lr": params.lr if has_rate else peak_rate(flags),
        "schedule": _SCHEDULERS[flags.schedule],
        "warmup_steps": warmup_steps(flags),
        "dtype": dtype == torch.bfloat16,
        "offload_dir": flags.offload_dir and str(flags.offload_dir),
    }
    return {
        **{
            key: values[name]
            for name, keys in _KEYS.items()
            for key in keys
            if values[name] is not None
        },
        **dict(zip(BATCH_KEYS, sizes, strict=True)),
        "fp16.enabled": dtype == torch.float16,
        "scheduler.params.warmup_min_lr": 0.0,
        "scheduler.params.total_num_steps": flags.steps,
    }
