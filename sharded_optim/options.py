"""The option objects that every optimizer takes."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

MOMENT_FORMATS = ("fp32", "bf16", "fp16", "fp8", "int8")
MASTER_FORMATS = ("auto", "fp32", "fp16", "remainder", "remainder8", "none")
GROUP_OPTIONS = ("group", "model_group", "expert_group", "pipeline_group")
# Each with its type and its lowest value.
STAGE_3_OPTIONS = {
    "weight_ranks": (int, 1),
    "prefetch_mb": (float, 0),
    "whole_below": (int, 0),
    "whole_at_most": (int, 0),
}
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def require_choice(option: str, value: object, choices: Sequence[object]) -> None:
    # The type matters too: True == 1, and 1 == True.
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        listed = ", ".join(repr(choice) for choice in choices)
        raise ValueError(f"{option}={value!r} is not supported: use one of {listed}")


def require_option_object(kind: type, value: object) -> None:
    if value is not None and not isinstance(value, kind):
        name = kind.__name__
        raise TypeError(f"{name.lower()} must be a sharded_optim.{name}, not {value!r}")


def _require_size(option: str, value: object) -> None:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ValueError(f"{option} must be a positive number, not {value!r}")


@dataclass(frozen=True)
class Sharding:
    """How optimizer state and gradients are divided among ranks.

    Args:
        stage: 0 keeps all state on every rank, 1 shards it, and 2 also frees each gradient
            once it is reduced. 3 divides the weights too.
        group: the data-parallel replicas. The default is every rank that holds the same part of
            the model.
        model_group: the ranks that together hold one replica. Needed only for plain tensors that
            are split across them, which set `tensor_model_parallel` and `partition_dim`.
        reduce_grads: False if the script averages the gradients itself. A DDP wrapper is
            recognised without it.
        bucket_mb: size of the buckets in which gradients and weights travel, in MiB. By default
            it is 25, and on NCCL it grows with the model and the number of ranks.
        reduce_dtype: send and sum gradients in this type. By default they are summed in fp32.
        overlap: reduce gradients while backward is still running. From stage 2 on they cannot be
            kept until the step, so they are always sent during backward.
        overlap_gather: let `step` return while the new weights are still arriving. Each
            parameter then waits when it is first used, but an alias of it from before does not.
        expert_group: the ranks among which experts are divided. They see different batches,
            unless `group` or `model_group` says otherwise.
        pipeline_group: the ranks that hold the stages of one replica, in their order.
        tied: weights of which other stages hold a copy, each under the same key on all of them.
        weight_ranks: at stage 3, divide the weights among each so many neighbouring replicas, such
            as those of a node. State and gradients are still divided among all.
        prefetch_mb: at stage 3, how much of the weights is fetched ahead of its use, in MiB.
            Models on the same ranks share that room, and the last one's size counts.
        whole_below: at stage 3, weights with fewer elements stay whole on every rank. By default
            those with less than 256 elements for each rank do, and vectors with less than 2**17.
        whole_at_most: the most elements that stay whole for being small.
    """

    stage: int = 2
    group: dist.ProcessGroup | None = None
    model_group: dist.ProcessGroup | None = None
    reduce_grads: bool = True
    _: KW_ONLY
    bucket_mb: float | None = None
    reduce_dtype: torch.dtype | None = None
    overlap: bool = True
    overlap_gather: bool = False
    expert_group: dist.ProcessGroup | None = None
    pipeline_group: dist.ProcessGroup | None = None
    tied: Mapping[str, torch.Tensor] | None = field(default=None, repr=False, compare=False)
    weight_ranks: int | None = None
    prefetch_mb: float | None = None
    whole_below: int | None = None
    whole_at_most: int | None = None

    def __post_init__(self) -> None:
        require_choice("stage", self.stage, (0, 1, 2, 3))
        require_choice("reduce_grads", self.reduce_grads, (True, False))
        require_choice("overlap", self.overlap, (True, False))
        require_choice("overlap_gather", self.overlap_gather, (True, False))
        require_choice("reduce_dtype", self.reduce_dtype, (None, *FLOAT_DTYPES))
        if self.bucket_mb is not None:
            _require_size("bucket_mb", self.bucket_mb)
        for option, (kind, lowest) in STAGE_3_OPTIONS.items():
            if (value := getattr(self, option)) is None:
                continue
            if type(value) not in (int, kind) or not lowest <= value < math.inf:
                what = "an integer" if kind is int else "a number"
                raise ValueError(f"{option} must be {what} of at least {lowest}, not {value!r}")
            if self.stage < 3:
                raise ValueError(f"{option} has no effect at stage {self.stage}: use stage=3")
        if self.reduce_dtype is not None and not self.reduce_grads:
            raise ValueError(
                "reduce_dtype has no effect with reduce_grads=False: leave out one of the two"
            )
        for option in GROUP_OPTIONS:
            if not isinstance(group := getattr(self, option), dist.ProcessGroup | None):
                raise TypeError(
                    f"{option} must be a process group that this rank belongs to, not {group!r}"
                )
        tied = {} if self.tied is None else self.tied
        if not isinstance(tied, Mapping) or not all(
            isinstance(key, str) and isinstance(weight, torch.Tensor)
            for key, weight in tied.items()
        ):
            raise TypeError('tied must map names to parameters, as in {"embedding": weight}')
        if len(set(map(id, tied.values()))) < len(tied):
            raise ValueError("tied lists one weight under two keys")
        if tied and self.pipeline_group is None:
            raise ValueError("tied joins copies on the stages of a pipeline: pass pipeline_group")


@dataclass(frozen=True)
class Precision:
    """How optimizer state is stored. The update itself is always computed in fp32 or wider.

    The formats "fp16", "fp8" and "int8" have an fp32 scale for each 256 elements, and saturate at
    about 2**126. fp64 weights keep fp64 moments. A remainder's bf16 weight rounds ties away from
    zero, where torch's cast rounds them to even.

    Args:
        exp_avg: format of the first moment: "fp32", "bf16", "fp16", "fp8" or "int8".
        exp_avg_sq: format of the second moment, and of its maximum under amsgrad.
        master: what a 16-bit weight keeps beside it: "fp32", "fp16", "remainder", "remainder8"
            or "none". "auto" is "remainder" for bf16 and "fp32" for fp16. Wider weights are
            their own masters.
        rounding: "stochastic", or "nearest" for parity with other libraries.
        seed: key of the rounding noise.
    """

    exp_avg: str = "fp32"
    exp_avg_sq: str = "fp32"
    master: str = "auto"
    _: KW_ONLY
    rounding: str = "stochastic"
    seed: int = 0

    def __post_init__(self) -> None:
        require_choice("exp_avg", self.exp_avg, MOMENT_FORMATS)
        require_choice("exp_avg_sq", self.exp_avg_sq, MOMENT_FORMATS)
        require_choice("master", self.master, MASTER_FORMATS)
        require_choice("rounding", self.rounding, ("stochastic", "nearest"))
        if type(self.seed) is not int or not 0 <= self.seed < 2**64:
            raise ValueError(f"seed must be an integer from 0 to 2**64 - 1, not {self.seed!r}")


@dataclass(frozen=True)
class Offload:
    """Where moments, masters and scales live if not on the device. It changes no value.

    State is created where it will live, when the optimizer is built, and pinned at its exact size.
    Too little memory is then a `MemoryError`, and a full directory an `OSError`, on every rank.

    Args:
        compute: "device" streams the state past the GPU's kernel. "cpu" updates on the host, and
            moves only gradients and weights. On several ranks a gradient goes there as the fp32
            sum, since narrowing it would change the update. LAMB reads its state, or with "cpu"
            its weights, once more.
        select: a predicate on (name, parameter), or the fraction of all elements to offload,
            rounded up to whole tensors. The default is everything. Without names, `name` is the
            parameter's number. The rest is updated on the device meanwhile, and a gradient stays
            off it only if its whole bucket is offloaded.
        directory: keep the state in scratch files there, instead of in host memory.
        staging_mb: the most that is in transit on the device, or on the host, in MiB. A piece is
            never under 2**18 elements.
        params: at stage 3, weights and gradients live with the state too. The update then runs on
            the host, whatever `compute` says, and beside the next forward pass. `so.save` and
            `so.load` then go a piece at a time, unless the save is in the background.
    """

    compute: str = "device"
    select: Callable[[str, torch.Tensor], bool] | float | None = None
    directory: str | os.PathLike[str] | None = None
    _: KW_ONLY
    staging_mb: float = 256.0
    params: bool = False

    def __post_init__(self) -> None:
        require_choice("compute", self.compute, ("device", "cpu"))
        _require_size("staging_mb", self.staging_mb)
        select = self.select
        is_fraction = (
            isinstance(select, int | float) and type(select) is not bool and 0 <= select <= 1
        )
        if not (select is None or callable(select) or is_fraction):
            raise ValueError(
                f"select must be a predicate on (name, parameter) or a fraction from 0 to 1, "
                f"not {select!r}"
            )
        if not isinstance(self.directory, str | os.PathLike | None) or self.directory == "":
            raise ValueError(f"directory must be a path, not {self.directory!r}")
        require_choice("params", self.params, (True, False))
        if self.params and select is not None:
            raise ValueError("params=True offloads all of the weights and state: leave out select")

    @property
    def path(self) -> Path | None:
        """The `directory`, as an absolute path."""
        return None if self.directory is None else Path(self.directory).expanduser().absolute()

    @property
    def updates_on_host(self) -> bool:
        return self.compute == "cpu" or self.params
