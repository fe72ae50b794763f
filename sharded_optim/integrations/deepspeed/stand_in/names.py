"""Every name of the stand-in `deepspeed`. Paths are those below the package."""

from __future__ import annotations

import logging
from enum import StrEnum
from typing import Any

import torch.distributed as dist

from sharded_optim.integrations.deepspeed import parameters, zero_to_fp32
from sharded_optim.integrations.deepspeed.engine.training_engine import TrainingEngine
from sharded_optim.integrations.deepspeed.stand_in import (
    VERSION,
    launcher,
    optimizers,
    runtime,
    zero,
)
from sharded_optim.optimizers import full_values


def _taken(source: Any, names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names.split()}


_ENGINE = {"DeepSpeedEngine": TrainingEngine}
_ACCELERATOR = _taken(runtime, "get_accelerator")
_ZERO = _taken(zero, "Init GatheredParameters register_external_parameter")
_ZERO |= _taken(parameters, "ZeroParamStatus")
_LOGGER = {"logger": logging.getLogger("sharded_optim.deepspeed")}
_FULL_VALUES = _taken(
    full_values, "safe_get_full_fp32_param safe_get_full_grad safe_get_full_optimizer_state"
)

SERVED: dict[str, dict[str, Any]] = {
    "": {
        **_taken(runtime, "initialize init_distributed add_config_arguments"),
        **_ENGINE,
        **_ACCELERATOR,
        "__version__": VERSION,
        "version": VERSION,
    },
    "accelerator": _ACCELERATOR,
    "checkpoint.utils": _taken(runtime, "clone_tensors_for_torch_save"),
    "comm": {
        **_taken(runtime, "init_distributed is_initialized get_local_rank"),
        **_taken(
            dist,
            "ReduceOp all_gather all_gather_object all_reduce barrier broadcast "
            "broadcast_object_list destroy_process_group get_rank get_world_size new_group",
        ),
    },
    "git_version_info": {"version": VERSION},
    "launcher.runner": {"DEEPSPEED_ENVIRONMENT_NAME": launcher.ENV_FILE, "main": launcher.main},
    "ops.adagrad": _taken(optimizers, "DeepSpeedCPUAdagrad"),
    "ops.adam": _taken(optimizers, "FusedAdam DeepSpeedCPUAdam"),
    "ops.lion": _taken(optimizers, "FusedLion DeepSpeedCPULion"),
    "runtime.checkpoint_engine.torch_checkpoint_engine": _taken(runtime, "TorchCheckpointEngine"),
    "runtime.engine": _ENGINE,
    "runtime.lr_schedules": {
        "VALID_LR_SCHEDULES": ["OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]
    },
    "runtime.zero": _ZERO,
    "runtime.zero.offload_config": {
        "OffloadDeviceEnum": StrEnum("OffloadDeviceEnum", "none cpu nvme"),
        "OffloadStateTypeEnum": StrEnum(
            "OffloadStateTypeEnum",
            "optim_states hp_params lp_params lp_grads contiguous_grad_buffer",
        ),
    },
    "runtime.zero.partition_parameters": _ZERO | _ACCELERATOR | zero.CONSTRUCTOR_WRAPPERS,
    "compression.helper": _taken(runtime, "recursive_getattr recursive_setattr"),
    "utils": _LOGGER | _FULL_VALUES | _taken(zero, "set_z3_leaf_modules"),
    "utils.logging": _LOGGER,
    "utils.zero_to_fp32": _taken(
        zero_to_fp32,
        "get_fp32_state_dict_from_zero_checkpoint load_state_dict_from_zero_checkpoint "
        "convert_zero_checkpoint_to_fp32_state_dict",
    ),
    "zero": _ZERO,
}

# These can be imported, and raise when they are used. The key says what to do.
REFUSED = {
    "layers are not split among ranks, so leave autotp_size at 1 and use stage 3": (
        "tp_model_init module_inject.layers.GatherReplacedLayerParams"
    ),
    "sequences are not split among ranks, so leave sequence parallelism off and use stage 3": (
        "runtime.sequence_parallel.ulysses_sp.UlyssesSPAttentionHF "
        "runtime.sequence_parallel.ulysses_sp.UlyssesSPDataLoaderAdapter "
        "utils.groups._get_sequence_parallel_group utils.groups._get_sequence_parallel_rank "
        "utils.groups._get_sequence_parallel_world_size"
    ),
    "turn tiling off, and use activation checkpointing": (
        "runtime.sequence_parallel.ulysses_sp.TiledMLP"
    ),
    "set train_batch_size, and resume on any number of ranks": "elasticity.compute_elastic_config",
    "generate with the model itself": "init_inference runtime.hybrid_engine.DeepSpeedHybridEngine",
    "name it in the config's optimizer or scheduler block": (
        "ops.lamb.FusedLamb runtime.lr_schedules.OneCycle runtime.lr_schedules.WarmupLR "
        "runtime.lr_schedules.WarmupDecayLR runtime.lr_schedules.WarmupCosineLR"
    ),
    "use torch.distributed.pipelining, with Sharding(pipeline_group=...)": (
        "PipelineModule pipe.PipelineModule"
    ),
    "use torch.utils.checkpoint": "checkpointing.checkpoint checkpointing.configure",
    "use the tensor's own `to`": "runtime.utils.move_to_device",
    "use deepspeed.comm.is_initialized": "utils.is_initialized",
}
