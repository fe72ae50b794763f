"""Reads how someone else has split a parameter: as a DTensor, or by Megatron's attributes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from sharded_optim._torch.tensors import strided_split_factor
from sharded_optim.layout.box import Box
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.sharding.slot import Slot


def dtensor_box(slot: Slot) -> Box:
    param: Any = slot.param
    mesh, coordinate = param.device_mesh, param.device_mesh.get_coordinate()
    if coordinate is None:
        raise ValueError(f"{slot.label} is a DTensor on a mesh that leaves out this rank")
    if getattr(param, "tensor_model_parallel", False):
        raise _unsupported(slot, "is a DTensor and declares a further split of its own")
    shape, offsets, parts = list(param.shape), [0] * param.ndim, 1
    cuts = _cuts_in_order(slot, param.placements, mesh.shape)
    for mesh_dim, dim in cuts:
        size = ceil_div(shape[dim], mesh.size(mesh_dim))
        start = min(size * coordinate[mesh_dim], shape[dim])
        shape[dim], offsets[dim] = min(size, shape[dim] - start), offsets[dim] + start
        parts *= mesh.size(mesh_dim)
    if len({dim for _, dim in cuts} - {slot.order[0] if cuts else 0}) > 1:
        raise _unsupported(slot, "is split along two inner dimensions")
    if torch.Size(shape) != slot.shape and (slot.numel or math.prod(shape)):
        raise _unsupported(slot, f"has a shard of shape {tuple(slot.shape)}, not {tuple(shape)}")
    return Box(param.shape, slot.shape, tuple(offsets), parts)


def _cuts_in_order(
    slot: Slot, placements: Sequence[Any], sizes: Sequence[int]
) -> list[tuple[int, int]]:
    """Pairs of mesh and tensor dimension. FSDP2 cuts what tensor parallelism has already cut."""
    first, last = [], []
    for mesh_dim, placement in enumerate(placements):
        if placement.is_replicate() or sizes[mesh_dim] == 1:
            continue
        factor = strided_split_factor(placement)
        if factor is None and not placement.is_shard():
            raise _unsupported(slot, f"has the placement {placement!r}")
        later = zip(placements[mesh_dim + 1 :], sizes[mesh_dim + 1 :], strict=True)
        if factor in (None, 1):
            first.append((mesh_dim, placement.dim))
        elif factor == math.prod(size for other, size in later if other.is_shard(placement.dim)):
            last.append((mesh_dim, placement.dim))
        else:
            raise _unsupported(slot, f"has the interleaved placement {placement!r}")
    return first + last


def declared_dim(slot: Slot) -> int:
    dim = getattr(slot.param, "partition_dim", None)
    if type(dim) is not int or not -len(slot.shape) <= dim < len(slot.shape):
        raise ValueError(f"{slot.label} has tensor_model_parallel set, and partition_dim={dim!r}")
    if getattr(slot.param, "partition_stride", 1) != 1:
        raise _unsupported(slot, "has a partition_stride other than 1")
    return dim % len(slot.shape)


def declared_box(slot: Slot, shapes: Sequence[Sequence[int]], position: int) -> Box:
    """`shapes` holds those of the model group's local tensors, of which ours is at `position`."""
    dim = declared_dim(slot)
    if len({(*shape[:dim], *shape[dim + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"the parts of {slot.label} do not fit along dimension {dim}: {shapes}")
    whole, offsets = list(slot.shape), [0] * len(slot.shape)
    whole[dim] = sum(shape[dim] for shape in shapes)
    offsets[dim] = sum(shape[dim] for shape in shapes[:position])
    return Box(torch.Size(whole), slot.shape, tuple(offsets), len(shapes))


def _unsupported(slot: Slot, finding: str) -> ValueError:
    return ValueError(
        f"{slot.label} {finding}, which is not supported: each rank must hold one box of it, as "
        "Shard and Replicate placements give"
    )
