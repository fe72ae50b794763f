"""Refuses the parts of DeepSpeed under which our update would not be right."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sharded_optim.integrations.deepspeed.config import Config, ConfigError, Status
from sharded_optim.integrations.deepspeed.config.interplay import BATCH_KEYS
from sharded_optim.integrations.deepspeed.inside.zero import partition_groups

_OWN_ADAM = "it runs only with DeepSpeed's own Adam"
_SPLIT = "DeepSpeed does not tell an optimizer which ranks hold the rest of a tensor"
_OURS = "sharded_optim.initialize"
_FP32_MASTERS = "the update needs DeepSpeed's fp32 masters"
_FLAT_MOMENTS = "it expects two fp32 moments that are laid out like the weights"
_RESHARDING = f"{_FLAT_MOMENTS}. To change the number of ranks, train with {_OURS}"


def require_supported(config: Config, model: nn.Module) -> None:
    """Raises for what we cannot serve, before DeepSpeed has touched the model."""
    for key, status, _ in config.verdicts:
        # In its other blocks DeepSpeed reads "auto" as the default.
        is_needed = key.split(".")[0] in (*BATCH_KEYS, "gradient_clipping", "scheduler")
        if is_needed and status is Status.TO_FILL:
            raise ConfigError(f'{config.name}: {key}: is "auto", and was not filled')
    if refusals := [*_in_config(config.raw), *_in_model(model)]:
        listed = "".join(f"\n  {what}: {why}" for what, why in refusals)
        raise ValueError(f"sharded_optim cannot run inside DeepSpeed with{listed}")


def require_data_parallel_only(zero: Any) -> None:
    """However the groups came about: from an `mpu`, a mesh, or `zero.Init`."""
    for group in partition_groups(zero):
        if (size := dist.get_world_size(group)) != dist.get_world_size():
            raise ValueError(
                f"DeepSpeed partitions over {size} of {dist.get_world_size()} ranks, so the model "
                f"is split in another way too, and {_SPLIT}: use data parallelism alone"
            )


def _in_config(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    # DeepSpeed's own readers know its defaults and its older spellings.
    from deepspeed.runtime import config as readers

    config = copy.deepcopy(config)
    zero = readers.get_zero_config(config)
    fp16, bf16 = readers.get_float16_config(config), readers.get_bfloat16_config(config)
    yield from _in_zero_section(zero)
    checks = bf16.check_grad_overflow if bf16.enabled else fp16.enabled or zero.compute_grad_norm
    yield from _in_our_section(config.get("sharded_optim") or {}, checks)
    if fp16.enabled and fp16.fp16_master_weights_and_grads:
        yield "fp16.fp16_master_weights_and_grads", _FP32_MASTERS
    if bf16.enabled and bf16.bf16_master_weights_and_grads:
        yield "bf16.bf16_master_weights_and_grads", _FP32_MASTERS
    autocasts = readers.get_torch_autocast_enabled(config)
    if autocasts and readers.get_torch_autocast_dtype(config) == torch.float16:
        yield (
            "torch_autocast in float16",
            "each rank would decide alone whether to skip a step. Use fp16.enabled, or bfloat16",
        )
    if _look_up(config, "tensor_parallel", "autotp_size", 0) > 1:
        yield "tensor_parallel.autotp_size", _SPLIT
    if _look_up(config, "expert_parallel", "enabled", False):
        yield "expert_parallel", _SPLIT
    if _look_up(config, "checkpoint", "load_universal", False):
        yield "checkpoint.load_universal", _RESHARDING
    if _look_up(config, "compile", "offload_opt_states", False):
        yield "compile.offload_opt_states", f"{_FLAT_MOMENTS}. Use offload_optimizer"


def _in_zero_section(zero: Any) -> Iterator[tuple[str, str]]:
    section, offload = "zero_optimization", zero.offload_optimizer
    if zero.stage == 0:
        yield f"{section}.stage 0", f"it has no partitions. Choose 1, 2 or 3, or use {_OURS}"
    if offload is not None and offload.device == "nvme":
        yield (
            f"{section}.offload_optimizer on nvme",
            f'{_FLAT_MOMENTS}. Use "cpu", or {_OURS}, which can keep state on disk',
        )
    if offload is not None and offload.device == "cpu" and offload.ratio < 1 and zero.stage == 3:
        yield f"{section}.offload_optimizer.ratio", "torch's AdamW would update the rest"
    if offload is not None and offload.super_offload:
        yield f"{section}.offload_optimizer.super_offload", _OWN_ADAM
    if zero.offload_param is not None and zero.offload_param.device == "nvme" and zero.stage == 3:
        yield f"{section}.offload_param on nvme", 'it is not tested with our update. Use "cpu"'
    for key in ("zenflow", "reflow"):
        if getattr(zero, key) is not None:
            yield f"{section}.{key}", _OWN_ADAM
    if zero.elastic_checkpoint:
        yield f"{section}.elastic_checkpoint", _RESHARDING


def _in_our_section(ours: Mapping[str, Any], skips: bool) -> Iterator[tuple[str, str]]:
    """`skips` tells whether DeepSpeed will skip the steps with non-finite gradients."""
    if ours.get("sharding"):
        yield "sharded_optim.sharding", "DeepSpeed sends the gradients. Use its own keys"
    if ours.get("offload"):
        yield "sharded_optim.offload", "state follows DeepSpeed's masters. Use offload_optimizer"
    if _look_up(ours, "precision", "master", "auto").lower() not in ("auto", "fp32"):
        yield "sharded_optim.precision.master", "DeepSpeed keeps the masters, in fp32"
    if (wanted := ours.get("skip_nonfinite")) is not None and not (wanted is True and skips):
        yield "sharded_optim.skip_nonfinite", "DeepSpeed decides which steps to skip. Remove it"


def _in_model(model: nn.Module) -> Iterator[tuple[str, str]]:
    from deepspeed.moe.utils import is_moe_param
    from deepspeed.pipe import PipelineModule

    if isinstance(model, PipelineModule):
        yield "a PipelineModule", "its stages hold different parameters, and tied ones twice"
    if expert := next((name for name, p in model.named_parameters() if is_moe_param(p)), None):
        yield f"DeepSpeed's MoE layers ({expert!r})", "ranks hold different experts under one name"


def _look_up(config: Mapping[str, Any], section: str, key: str, default: Any) -> Any:
    return (config.get(section) or {}).get(key) or default
