"""A config as the code that trains sees it."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from sharded_optim.integrations.deepspeed.config import reading
from sharded_optim.integrations.deepspeed.config.interplay import BATCH_KEYS, reconsider
from sharded_optim.integrations.deepspeed.config.loss_scale import LossScaler
from sharded_optim.integrations.deepspeed.config.monitors import enabled_monitors
from sharded_optim.integrations.deepspeed.config.optimizers import OptimizerSpec
from sharded_optim.integrations.deepspeed.config.review import Review
from sharded_optim.integrations.deepspeed.config.schedules import Scheduler
from sharded_optim.integrations.deepspeed.config.schema import Bf16
from sharded_optim.integrations.deepspeed.config.strays import refuse_strays
from sharded_optim.integrations.deepspeed.config.verdicts import ConfigError, Status, Verdict
from sharded_optim.model.placement import Placement
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.options import DTYPES, STAGE_3_OPTIONS, Offload, Precision, Sharding
from sharded_optim.run.foreign_optimizer import without_defaults

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_log = logging.getLogger("sharded_optim")


class BatchSizes(NamedTuple):
    total: int
    micro: int
    accumulation: int


class Config:
    """Until `require_usable` has passed, a refused or unfilled key reads as its default."""

    def __init__(self, source: ConfigSource, auto: Mapping[str, Any] | None = None) -> None:
        if not isinstance(source, str | os.PathLike | Mapping):
            raise TypeError(f"a config is a path or a dict, not a {type(source).__name__}")
        self.name = "the config" if isinstance(source, Mapping) else os.fspath(source)
        try:
            parsed = source if isinstance(source, Mapping) else reading.read_file(source)
            self.raw: dict[str, Any] = reading.filled(parsed, auto or {})
        except ConfigError as error:
            raise ConfigError(f"{self.name}: {error}") from None
        review = Review(self.raw)
        reconsider(review)
        refuse_strays(review, self.raw)
        self.monitors = enabled_monitors(review, self.raw)
        self.values, self._optional = review.values, review.may_stay_auto
        self._bf16: Bf16 = getattr(self.values, self.values.bf16_key)
        self.verdicts: list[Verdict] = list(review.verdicts.values())

    def require_usable(
        self, *sections: str, ignoring: tuple[str, ...] = (), has_engine: bool = False
    ) -> None:
        """Raise for all that is refused or unfilled, or else log what has no effect.

        With `sections`, only those top-level keys count. Those in `ignoring` never do. The monitors
        have an effect only for a caller that `has_engine`.
        """
        verdicts = [
            verdict
            for verdict in self.verdicts
            if (top := reading.visible(verdict.key.split(".")[0])) not in ignoring
            and top in (sections or [top])
        ]
        faults = [
            f"{key}: {note}"
            if status is Status.REFUSED
            else f'{key}: is "auto", and was not filled'
            for key, status, note in verdicts
            if status is Status.REFUSED or (status is Status.TO_FILL and key not in self._optional)
        ]
        if faults:
            raise ConfigError(f"{self.name}: " + "; ".join(faults))
        idle: dict[str, list[str]] = {}
        for key, status, note in verdicts:
            if status is Status.NO_EFFECT or (key in self.monitors and not has_engine):
                idle.setdefault(note, []).append(key)
        if idle and not (dist.is_initialized() and dist.get_rank() > 0):
            lines = "".join(f"\n  {', '.join(keys)} ({note})" for note, keys in idle.items())
            _log.warning("%s: these keys have no effect here:%s", self.name, lines)

    @property
    def stage(self) -> int:
        return self.values.zero_optimization.stage

    @property
    def dtype(self) -> torch.dtype | None:
        """What the weights are cast to. None leaves them as they are."""
        if self.values.fp16.enabled:
            return torch.float16
        return torch.bfloat16 if self._bf16.enabled else None

    @property
    def reduce_dtype(self) -> torch.dtype | None:
        own = self.values.sharded_optim.sharding.reduce_dtype
        return DTYPES.get(own or self.values.communication_data_type or "")

    @property
    def max_grad_norm(self) -> float | None:
        return self.values.gradient_clipping or None

    @property
    def offload_device(self) -> str | None:
        """Where the optimizer's state is sent: "cpu", "nvme" or None."""
        offload = self._offload()
        return None if offload is None else "nvme" if "directory" in offload else "cpu"

    @property
    def offloads_parameters(self) -> bool:
        return self.values.offloads_parameters

    @property
    def rule(self) -> OptimizerSpec | None:
        choice = self.values.optimizer
        return None if choice.params is None else choice.params.rule(choice.type)

    @property
    def has_scheduler(self) -> bool:
        return self.values.scheduler.type is not None

    def batch_sizes(self, replicas: int, **chosen: Any) -> BatchSizes:
        """Completes the three sizes. Those that are `chosen`, by their keys, replace the file's."""
        given = [chosen.get(key, getattr(self.values, key)) for key in BATCH_KEYS]
        total, micro, accumulation = given
        if total is None and micro is None:
            raise ConfigError(f"{self.name}: {BATCH_KEYS[0]} or {BATCH_KEYS[1]} is needed")
        if accumulation is None:
            accumulation = total // (micro * replicas) if total and micro else 1
        micro = micro or total // (accumulation * replicas)
        total = total or micro * accumulation * replicas
        if total != micro * accumulation * replicas:
            factors = (
                f"{key} ({size or 'a whole number'})"
                for key, size in zip(BATCH_KEYS[1:], given[1:], strict=True)
            )
            raise ConfigError(
                f"{self.name}: {BATCH_KEYS[0]} ({total}) must equal {' * '.join(factors)} * "
                f"the data-parallel ranks ({replicas})"
            )
        return BatchSizes(total, micro, accumulation)

    def loss_scaler(self) -> LossScaler | None:
        return LossScaler(self.values.fp16) if self.values.fp16.enabled else None

    def placement(self, device: torch.device) -> Placement:
        """Returns what the config asks of the model's types and place."""
        types, kept = self.values.data_types, self.values.data_types.keep_in_fp32_modules
        return Placement(
            device,
            self._sharding(),
            self.dtype,
            buffer_dtype=DTYPES.get(types.buffer_dtype or ""),
            keep_in_fp32=kept if isinstance(kept, list) else None,
            sums_in_fp32=types.grad_accum_dtype == "fp32" and self.dtype is not None,
            offload=self.optimizer_options()["offload"],
        )

    def options_for(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Returns `optimizer_options`, less those that the script's optimizer may choose itself."""
        options, own = self.optimizer_options(), self.values.sharded_optim.given()
        clips = isinstance(optimizer, ShardedOptimizer) and Access(optimizer).setup.max_grad_norm
        if clips and "gradient_clipping" not in self.values.given():
            del options["max_grad_norm"]
        return without_defaults(options) | {key: options[key] for key in options.keys() & own}

    def optimizer_options(self) -> dict[str, Any]:
        """Returns the keywords that every optimizer of ours takes."""
        own, offload = self.values.sharded_optim, self._offload()
        checks_overflow = self._bf16.check_grad_overflow or not self._bf16.enabled
        return {
            "max_grad_norm": self.max_grad_norm,
            "skip_nonfinite": own.given().get("skip_nonfinite", checks_overflow),
            "sharding": self._sharding(),
            "precision": self._precision(),
            "offload": None if offload is None else Offload(**offload),
            "backend": own.backend,
        }

    def build_optimizer(
        self, model: nn.Module, params: Any = None, **overrides: Any
    ) -> ShardedOptimizer:
        """On all of the model's parameters, or on `params`: some of them, or groups."""
        if (rule := self.rule) is None:
            raise ConfigError(f"{self.name}: there is no optimizer block")
        return rule.build(model, params, **self.optimizer_options() | overrides)

    def build_scheduler(self, optimizer: torch.optim.Optimizer) -> Scheduler | None:
        schedule = self.values.scheduler.params
        return None if schedule is None else Scheduler(optimizer, schedule)

    def _sharding(self) -> Sharding:
        zero = self.values.zero_optimization
        options: dict[str, Any] = {"overlap": zero.overlap_comm}
        # One bucket carries gradients and weights, so both sizes cap it.
        if sizes := list(filter(None, (zero.reduce_bucket_size, zero.allgather_bucket_size))):
            options["bucket_mb"] = self._in_mib(min(sizes))
        ahead, largest_whole = zero.prefetched, zero.size("param_persistence_threshold")
        options |= {
            # A config outlives its cluster, and the result is the same without it.
            "weight_ranks": zero.weight_ranks if _divides_world(zero.weight_ranks) else None,
            "prefetch_mb": None if ahead is None else self._in_mib(ahead),
            "whole_below": None if largest_whole is None else largest_whole + 1,
            "whole_at_most": zero.size("model_persistence_threshold"),
        }
        options |= self.values.sharded_optim.sharding.given() | {"reduce_dtype": self.reduce_dtype}
        for option in STAGE_3_OPTIONS if self.stage < 3 else ["overlap_gather"]:
            options.pop(option, None)
        if self.offloads_parameters:
            del options["weight_ranks"]
        return Sharding(self.stage, **options)

    def _in_mib(self, elements: float) -> float:
        return elements * (self.dtype or torch.float32).itemsize / 2**20

    def _precision(self) -> Precision:
        fp16, bf16, options = self.values.fp16, self._bf16, dict[str, Any]()
        if fp16.enabled and fp16.fp16_master_weights_and_grads:
            options["master"] = "none"
        if bf16.enabled and bf16.bf16_master_weights_and_grads:
            options["master"] = "none"
        if bf16.enabled and bf16.bf16_optimizer_states:
            options |= {"exp_avg": "bf16", "exp_avg_sq": "bf16"}
        return Precision(**options | self.values.sharded_optim.precision.given())

    def _offload(self) -> dict[str, Any] | None:
        zero, own = self.values.zero_optimization, self.values.sharded_optim.offload.given()
        state, weights, takes_all = (
            zero.offload_optimizer,
            zero.offload_param,
            self.offloads_parameters,
        )
        own.pop("params", None)
        if state.device == "none" and not (zero.cpu_offload or takes_all):
            return own or None
        options: dict[str, Any] = {"compute": "cpu"}
        if state.ratio < 1:
            options["select"] = state.ratio
        blocks = (state, weights) if takes_all else (state,)
        if paths := [block.nvme_path for block in blocks if block.device == "nvme"]:
            options["directory"] = next(filter(None, paths), None)
        return options | own | ({"params": True, "select": None} if takes_all else {})


def _divides_world(ranks: int | None) -> bool:
    return ranks is not None and not (dist.is_initialized() and dist.get_world_size() % ranks)
