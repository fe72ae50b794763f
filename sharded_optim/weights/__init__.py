"""Stage 3: each rank keeps a piece of every weight, and fetches the whole when it is used.

`tensor.py` is what a script sees, and `fetcher.py` decides what travels when.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from sharded_optim._torch.tensors import local_of
from sharded_optim.options import Offload, Sharding
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.topology import Topology
from sharded_optim.weights.dividing import divide_slots
from sharded_optim.weights.division import Lease
from sharded_optim.weights.gathered import gathered
from sharded_optim.weights.tensor import DividedWeight

__all__ = ["DividedWeight", "divide", "gathered", "is_divided", "lease_of", "slots_of"]


def divide(
    params: Mapping[str, Tensor], sharding: Sharding, offload: Offload | None, device: torch.device
) -> None:
    """Collective. Divides parameters that are equal on all replicas, or on the meta device."""
    slots = slots_of(params)
    Topology(sharding, slots, device).locate(slots)
    divide_slots(slots, sharding, offload, device)


def slots_of(params: Mapping[str, Tensor]) -> list[Slot]:
    """For parameters that need be in no optimizer."""
    return [Slot.alone(param, name) for name, param in params.items()]


def is_divided(param: Tensor) -> bool:
    return lease_of([param]) is not None


def lease_of(params: Iterable[Tensor]) -> Lease | None:
    """That of the first divided one. It has the options under which that was divided."""
    for param in params:
        weight = local_of(param)
        memory = getattr(weight, "codes", weight)
        if isinstance(memory, DividedWeight) and memory.shard is not None:
            return memory.source.lease
    return None
