"""Version counters, storages, foreach operations, nests of tensors, and DTensor's local part."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch.utils import _pytree

tree_flatten, tree_unflatten = _pytree.tree_flatten, _pytree.tree_unflatten
tree_leaves, tree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
foreach_add_, foreach_copy_ = torch._foreach_add_, torch._foreach_copy_
foreach_mul_, foreach_div_ = torch._foreach_mul_, torch._foreach_div_
foreach_zero_ = torch._foreach_zero_


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return list(map(attrgetter("_version"), tensors))


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use it. Its Python object counts as a user too."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def can_swap_memory() -> bool:
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Every tensor on either storage then sees the other's memory."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


class LayoutGuard:
    """Tells in one call whether tensors have the types, shapes, strides and devices that these had.

    It may also say no because a mode such as autocast has changed.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        self._guards = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._count = len(tensors)

    def accepts(self, tensors: Sequence[torch.Tensor]) -> bool:
        return len(tensors) == self._count and self._guards.check(*tensors)


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """The very tensor that a DTensor wraps, and any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def locals_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def strided_split_factor(placement: object) -> int | None:
    """Of the placement that FSDP2 gives a dimension that tensor parallelism has split already."""
    return getattr(placement, "split_factor", None)


def as_dtensor_like(local: torch.Tensor, like: Any) -> Any:
    """Wraps this rank's part of a tensor that is split as the DTensor `like` is."""
    from torch.distributed.tensor import DTensor  # It is slow to import.

    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())
