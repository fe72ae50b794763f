"""Checks the arguments of a save or a load, and brings all ranks into it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from sharded_optim.checkpoint import background
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.options import Sharding, require_choice
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.topology import Topology

Model = nn.Module | Sequence[nn.Module]
Optimizers = ShardedOptimizer | Sequence[ShardedOptimizer] | None
Only = Literal["model", "optimizer"] | Callable[[str, Any], bool] | None


class Call(NamedTuple):
    """What one save or load is about."""

    modules: Sequence[nn.Module]
    accesses: list[Access]
    only: Only
    topology: Topology

    @property
    def comm(self) -> Communicator:
        return self.topology.job

    @property
    def stateful(self) -> list[Access]:
        """The optimizers whose state it covers. Any others only tell how the model is split."""
        return [] if self.only == "model" else self.accesses

    def trained(self) -> dict[int, Slot]:
        """The slots of those optimizers, by the `id` of their parameters."""
        return {id(slot.param): slot for access in self.stateful for slot in access.state.slots}


def begin_call(
    name: str,
    model: Model,
    optimizer: Optimizers,
    only: Only,
    sharding: Sharding | None,
    **same: bool,
) -> Call:
    """Collective. Waits for a background save. `same` are options that all ranks must agree on."""
    modules, accesses = [model] if isinstance(model, nn.Module) else model, _accesses(optimizer)
    if not callable(only):
        require_choice("only", only, (None, "model", "optimizer"))
    if only == "optimizer" and not accesses:
        raise ValueError('only="optimizer" needs an optimizer: pass one')
    failure = background.finish()
    for access in accesses:
        access.meet(name)
    call = Call(modules, accesses, only, topology_of(optimizer, sharding))
    with call.comm.failing_together(Exception):
        if failure is not None:
            raise failure
    part = "a function" if callable(only) else only
    call.comm.require_equal({"the call": name, "only": part, **same}, "Pass the same on each")
    return call


def topology_of(optimizer: Optimizers, sharding: Sharding | None) -> Topology:
    """The ranks that hold the model. Collective if there is no optimizer to tell."""
    if accesses := _accesses(optimizer):
        return accesses[0].state.partition.topology
    return Topology(sharding or Sharding(), [], torch.device("cpu"))


def _accesses(given: object) -> list[Access]:
    if given is None:
        return []
    optimizers: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers:
        raise ValueError("the list of optimizers is empty: pass at least one")
    for number, optimizer in enumerate(optimizers):
        label = "the optimizer" if optimizer is given else f"optimizer {number} of the list"
        if not isinstance(optimizer, ShardedOptimizer):
            raise TypeError(
                f"{label} is a {type(optimizer).__name__}, not one of sharded_optim's. If it "
                "wraps one, pass its .optimizer"
            )
        if optimizer in optimizers[:number]:
            raise ValueError(f"{label} is listed twice: pass each optimizer once")
        ranks, firsts = Access(optimizer).ranks.ranks, Access(optimizers[0]).ranks.ranks
        if ranks != firsts:
            raise ValueError(
                f"{label} spans ranks {ranks}, and optimizer 0 ranks {firsts}: build them over "
                "the same ranks, or give each a folder of its own"
            )
    return list(map(Access, optimizers))
