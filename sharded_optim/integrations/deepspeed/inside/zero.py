"""Reads from DeepSpeed's ZeRO optimizers where each parameter lies. All of that is private API."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class PartitionRun(NamedTuple):
    """Elements `start:stop` of `param`, at `offset` in a flat partition. It may be empty."""

    param: Tensor
    start: int
    stop: int
    offset: int

    def of(self, flat: Tensor) -> Tensor:
        return flat.detach()[self.offset : self.offset + self.stop - self.start]


class Layout(NamedTuple):
    """This rank's fp32 partition of a group or sub-group, with a piece for each of its members."""

    flat: Tensor
    pieces: list[PartitionRun]


def full_shape(param: Tensor) -> torch.Size:
    """At stage 3 a parameter is empty between its uses."""
    return getattr(param, "ds_shape", param.shape)


def recover_layouts(zero: Any) -> list[Layout]:
    """In the order in which DeepSpeed steps them, which is the same on every rank."""
    rank, kind = dist.get_rank(zero.dp_process_group), type(zero).__name__
    if kind == "DeepSpeedZeroOptimizer_Stage3":
        sub_groups = zero.fp32_partitioned_groups_flat, zero.fp16_groups
        return [
            Layout(flat, [_stage3_piece(zero, param, rank) for param in params])
            for flat, params in zip(*sub_groups, strict=True)
        ]
    if kind == "DeepSpeedZeroOptimizer":
        groups = zero.single_partition_of_fp32_groups, zero.bit16_groups, zero.bit16_groups_flat
    elif kind == "BF16_Optimizer":
        groups = zero.fp32_groups_flat_partition, zero.bf16_groups, zero.bf16_groups_flat
    else:
        raise ValueError(f"DeepSpeed chose its {kind}, whose partitions sharded_optim cannot read")
    return [
        Layout(flat, [_viewed_piece(param, whole, rank, len(flat)) for param in params])
        for flat, params, whole in zip(*groups, strict=True)
    ]


def _viewed_piece(param: Tensor, whole: Tensor, rank: int, size: int) -> PartitionRun:
    """By its address in the group's buffer: `_hp_mapping` ignores `round_robin_gradients`."""
    begin = (param.data_ptr() - whole.data_ptr()) // whole.element_size() - rank * size
    start, stop = max(0, -begin), min(param.numel(), size - begin)
    if start >= stop:
        return PartitionRun(param, 0, 0, 0)
    return PartitionRun(param, start, stop, begin + start)


def _stage3_piece(zero: Any, param: Tensor, rank: int) -> PartitionRun:
    """Each parameter is padded and cut into equal parts."""
    _, offset, size = zero.grad_position[zero.get_param_id(param)]
    start, stop = rank * size, min((rank + 1) * size, full_shape(param).numel())
    if start >= stop:
        return PartitionRun(param, 0, 0, 0)
    return PartitionRun(param, start, stop, offset)


def partition_groups(zero: Any) -> list[dist.ProcessGroup]:
    """Every set of ranks over which some parameter is cut."""
    return [
        zero.dp_process_group,
        *getattr(zero, "real_dp_process_group", ()),
        *getattr(zero, "sub_group_process_groups", ()),
    ]
