"""Every key that is known, outside the parameters of optimizers and schedulers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from sharded_optim.integrations.deepspeed.config.fields import (
    Amount,
    AnyCase,
    Count,
    DtypeName,
    Elements,
    Fraction,
    Natural,
    Patterns,
    Positive,
    Section,
    Size,
    Text,
    Unsupported,
    Whole,
    because,
)
from sharded_optim.kernels import BACKENDS
from sharded_optim.options import MASTER_FORMATS, MOMENT_FORMATS

_TUNING = "it tunes DeepSpeed's own buffers and transfers"
_MODELS_OWN = "the engine leaves the model's layers as they are"
_RESHARDS = "checkpoints go to one shared folder, and load at any world size"
_PREFETCHED = 50_000_000  # DeepSpeed's default.
_QUANTIZED = Unsupported("nothing is quantized for sending: remove it, or use bf16")

Device = Annotated[Literal["none", "cpu", "nvme"], AnyCase]


def _one_of(choices: tuple[str, ...]) -> Any:
    return Annotated[Literal[choices], AnyCase]


def _splits(block: Any) -> bool:
    if not isinstance(block, Mapping):
        return bool(block)
    sizes = (size for key, size in block.items() if key in ("autotp_size", "tp_size"))
    return any(size not in (None, 0, 1) for size in sizes) or _splits(block.get("tp"))


class Fp16(Section):
    enabled: bool = False
    auto_cast: bool = False
    loss_scale: Amount = 0.0
    initial_scale_power: Annotated[Natural, Field(le=127)] = 16
    loss_scale_window: Count = 1000
    hysteresis: Natural = 2
    consecutive_hysteresis: bool = False
    min_loss_scale: Amount = 1.0
    fp16_master_weights_and_grads: bool = False


class Bf16(Section):
    enabled: bool = False
    check_grad_overflow: bool = True
    bf16_master_weights_and_grads: bool = False
    bf16_optimizer_states: bool = False

    no_effect = because(_TUNING, "immediate_grad_update") | because(
        "it is for fp16 alone",
        "auto_cast loss_scale initial_scale_power loss_scale_window hysteresis "
        "consecutive_hysteresis min_loss_scale",
    )


class DataTypes(Section):
    param_dtype: DtypeName | None = None
    grad_accum_dtype: DtypeName | None = None
    buffer_dtype: DtypeName | None = None
    keep_in_fp32_modules: Patterns = "auto"


class OptimizerOffload(Section):
    device: Device = "none"
    nvme_path: Text | None = None
    ratio: Fraction = 1.0

    no_effect = because("what a GPU reads is always pinned", "pin_memory") | because(
        _TUNING,
        "buffer_count pipeline pipeline_read pipeline_write fast_init super_offload "
        "cpuadam_cores_perc",
    )


class ParameterOffload(Section):
    device: Device = "none"
    nvme_path: Text | None = None

    lenient = ("nvme_path",)
    no_effect = because("what a GPU reads is always pinned", "pin_memory") | because(
        _TUNING, "buffer_count buffer_size max_in_cpu"
    )


# DeepSpeed takes each with and without "stage3_" before it.
_FETCH_SIZES = (
    "prefetch_bucket_size",
    "max_live_parameters",
    "param_persistence_threshold",
    "model_persistence_threshold",
)
RANK_COUNTS = "zero_hpz_partition_size", "mics_shard_size"
SPELLINGS = {key: f"stage3_{key}" for key in _FETCH_SIZES}
STAGE_3_KEYS = *RANK_COUNTS, *SPELLINGS, *SPELLINGS.values()


class Zero(Section):
    stage: Annotated[Whole, Field(ge=0, le=3)] = 0
    reduce_bucket_size: Size | None = None
    allgather_bucket_size: Size | None = None
    overlap_comm: bool = True
    offload_optimizer: OptimizerOffload = OptimizerOffload()
    offload_param: ParameterOffload = ParameterOffload()
    cpu_offload: bool = False
    cpu_offload_param: bool = False
    cpu_offload_params: bool = False
    zero_hpz_partition_size: Natural = 1
    mics_shard_size: Whole = -1
    prefetch_bucket_size: Elements | None = None
    stage3_prefetch_bucket_size: Elements | None = None
    max_live_parameters: Elements | None = None
    stage3_max_live_parameters: Elements | None = None
    param_persistence_threshold: Elements | None = None
    stage3_param_persistence_threshold: Elements | None = None
    model_persistence_threshold: Elements | None = None
    stage3_model_persistence_threshold: Elements | None = None

    lenient = STAGE_3_KEYS
    no_effect = {  # noqa: RUF012
        **because(
            "weights are fetched as they are used, whichever module uses them",
            "max_reuse_distance stage3_max_reuse_distance module_granularity_threshold "
            "stage3_module_granularity_threshold leaf_module",
        ),
        **because(
            _TUNING,
            "use_all_reduce_for_fetch_params stage3_use_all_reduce_for_fetch_params "
            "allgather_sequential stage3_allgather_sequential mics_hierarchical_params_gather",
        ),
        **because(
            _TUNING,
            "contiguous_gradients reduce_scatter allgather_partitions sub_group_size reflow "
            "use_multi_rank_bucket_allreduce round_robin_gradients parameter_alignment "
            "retain_gpu_grad_partition_until_step legacy_stage1 memory_efficient_linear "
            "override_module_apply cpu_offload_use_pin_memory log_trace_cache_warnings "
            "enable_sanity_checks save_muon_momentum_buffer_in_memory",
        ),
        **because(
            "save_16bit_model always gathers the weights",
            "gather_16bit_weights_on_model_save stage3_gather_16bit_weights_on_model_save "
            "stage3_gather_fp16_weights_on_model_save",
        ),
        **because(
            _RESHARDS, "elastic_checkpoint load_from_fp32_weights pipeline_loading_checkpoint"
        ),
        "ignore_unused_parameters": "unused parameters are always allowed",
        "compute_grad_norm": "the norm is always computed",
    }
    unsupported: ClassVar = {
        "zero_quantized_weights": _QUANTIZED,
        "zero_quantized_nontrainable_weights": _QUANTIZED,
        "zero_quantized_gradients": _QUANTIZED,
        "zeropp_loco_param": _QUANTIZED,
        "zenflow": Unsupported(
            "ZenFlow delays a part of each update: use offload_optimizer alone",
            lambda block: block is not None,
        ),
    }

    def size(self, key: str) -> int | None:
        """Under either spelling. As in DeepSpeed, the longer one wins."""
        longer = getattr(self, SPELLINGS[key])
        return getattr(self, key) if longer is None else longer

    @property
    def weight_ranks(self) -> int | None:
        return min((n for key in RANK_COUNTS if (n := getattr(self, key)) > 1), default=None)

    @property
    def prefetched(self) -> int | None:
        """The elements that are fetched ahead, or None for our default."""
        ahead, live = self.size("prefetch_bucket_size"), self.size("max_live_parameters")
        is_capped = live is not None and live < (_PREFETCHED if ahead is None else ahead)
        return live if is_capped else ahead


class OwnPrecision(Section):
    exp_avg: _one_of(MOMENT_FORMATS) = "fp32"  # type: ignore[valid-type]
    exp_avg_sq: _one_of(MOMENT_FORMATS) = "fp32"  # type: ignore[valid-type]
    master: _one_of(MASTER_FORMATS) = "auto"  # type: ignore[valid-type]
    rounding: Annotated[Literal["stochastic", "nearest"], AnyCase] = "stochastic"
    seed: Annotated[Whole, Field(ge=0, lt=2**64)] = 0


class OwnSharding(Section):
    bucket_mb: Positive | None = None
    reduce_dtype: DtypeName | None = None
    overlap: bool = True
    overlap_gather: bool = False
    weight_ranks: Count | None = None
    prefetch_mb: Annotated[Amount, Field(lt=2**63)] | None = None
    whole_below: Natural | None = None
    whole_at_most: Natural | None = None


class OwnOffload(Section):
    compute: Annotated[Literal["device", "cpu"], AnyCase] = "device"
    select: Fraction | None = None
    directory: Text | None = None
    staging_mb: Positive | None = None
    params: bool = False


class Own(Section):
    """The keywords of our optimizers. What is given here wins over DeepSpeed's keys."""

    precision: OwnPrecision = OwnPrecision()
    sharding: OwnSharding = OwnSharding()
    offload: OwnOffload = OwnOffload()
    backend: _one_of(tuple(BACKENDS)) = "auto"  # type: ignore[valid-type]
    skip_nonfinite: bool = True
    clip_muon_gradients: bool = False  # Accepts our meaning of gradient_clipping for Muon.


class Choice(Section):
    """An optimizer or a scheduler. Its type decides which kind of section its parameters are."""

    type: str | None = None
    params: Any = None

    no_effect = because(_TUNING, "legacy_fusion")


class Root(Section):
    train_batch_size: Count | None = None
    train_micro_batch_size_per_gpu: Count | None = None
    gradient_accumulation_steps: Count | None = None
    gradient_clipping: Amount = 1.0
    communication_data_type: DtypeName | None = None
    dataloader_drop_last: bool = False
    optimizer: Choice = Choice()
    scheduler: Choice = Choice()
    zero_optimization: Zero = Zero()
    fp16: Fp16 = Fp16()
    bf16: Bf16 = Bf16()
    bfloat16: Bf16 = Bf16()
    data_types: DataTypes = DataTypes()
    sharded_optim: Own = Own()

    no_effect = {  # noqa: RUF012
        **because(
            "the engine keeps no such logs or profiles",
            "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers "
            "comet monitor_config comms_logger comms_config flops_profiler autotuning "
            "vocabulary_size",
        ),
        **because("the feature is off", "tensorboard wandb csv_monitor"),  # See monitors.py.
        **because(
            _TUNING,
            "aio disable_allgather disable_python_gc graph_harvesting sparse_gradients "
            "seq_parallel_communication_data_type use_data_before_expert_parallelism",
        ),
        **because(
            "gradients are always averaged, which differs only in rounding",
            "prescale_gradients gradient_predivide_factor",
        ),
        **because(
            "it lifts a check that is not made here",
            "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
        ),
        **because(_RESHARDS, "checkpoint nebula datastates"),
        "activation_checkpointing": f"{_MODELS_OWN}: use torch.utils.checkpoint in them",
        "sparse_attention": f"{_MODELS_OWN}, as DeepSpeed's does: a script must read this itself",
        "fp8": f"{_MODELS_OWN}, as DeepSpeed's does: nothing is computed in fp8",
        "compile": "the engine does not compile: apply torch.compile to the model",
        "pipeline": "it is for DeepSpeed's PipelineModule",
        "data_parallel_size": "the launcher decides the number of ranks",
        "deterministic_mode": "call torch.use_deterministic_algorithms in the script",
    }
    unsupported: ClassVar = {
        "amp": Unsupported("Apex AMP is not supported: use fp16 or bf16"),
        "torch_autocast": Unsupported(
            "the engine does not autocast: use bf16, or call it under torch.autocast"
        ),
        "tensor_parallel": Unsupported(
            "the engine does not split layers, and without that each rank would need batches of "
            "its own: use stage 3, or `sharded-optim train --tensor-parallel`",
            _splits,
        ),
        "sequence_parallel_size": Unsupported(
            "sequences are not split among ranks: remove it, and use stage 3 to save memory",
            lambda size: size not in (0, 1),
        ),
        "expert_parallel": Unsupported("experts are not split among ranks: use stage 3"),
        "gradient_allreduce_op": Unsupported(
            "gradients are averaged: to sum them, multiply the loss by the number of ranks",
            lambda op: str(op).lower() != "mean",
        ),
        "managed_gradient_accumulation": Unsupported(
            "the engine counts micro-batches: use set_gradient_accumulation_boundary",
            lambda managed: managed is not True,
        ),
        "elasticity": Unsupported("batch sizes are not chosen for you: set train_batch_size"),
        "hybrid_engine": Unsupported("there is no inference engine: generate with engine.module"),
        **dict.fromkeys(
            ("curriculum_learning", "data_efficiency"),
            Unsupported("the engine does not reorder or shorten data: do it in your data loader"),
        ),
        **dict.fromkeys(
            ("compression_training", "quantize_training", "weight_quantization", "eigenvalue"),
            Unsupported("the engine does not quantize or prune: do it in the model"),
        ),
        "quantization": Unsupported(
            "the engine does not quantize layers: call sharded_optim.quantize_linears on the model"
        ),
        "progressive_layer_drop": Unsupported("the engine drops no layers: do it in the model"),
    }

    @property
    def bf16_key(self) -> str:
        """Returns the spelling of the bf16 block that counts."""
        return "bf16" if "bf16" in self.model_fields_set else "bfloat16"

    @property
    def offloads_parameters(self) -> bool:
        zero = self.zero_optimization
        is_asked = zero.offload_param.device != "none" or zero.cpu_offload_param
        own = self.sharded_optim.offload.given()
        return zero.stage == 3 and own.get("params", is_asked or zero.cpu_offload_params)
