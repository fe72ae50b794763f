"""Uneven inputs under DDP's `Join`.

A rank that has run out of inputs still owns a part of the state, so it must take every step of the
others. DDP does not give it their gradients, so one of them sends it those and the options.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from sharded_optim._torch.ddp import around_join, before_ddp_forward
from sharded_optim._torch.tensors import tree_map_only
from sharded_optim.engine.engine import Engine
from sharded_optim.gradients import ddp
from sharded_optim.kernels.work import Conditioning
from sharded_optim.optimizers.saved_forms import options_of
from sharded_optim.sharding.waiting import Waiting


class Follower(Protocol):
    param_groups: list[dict[str, Any]]
    _engine: Engine

    def _step_with(self, conditioning: Conditioning) -> None: ...


class _Turn(NamedTuple):
    """What the ranks that still have inputs do next."""

    optimizer: int  # The number of the one that steps. With -1, they go on to the next iteration.
    source: int  # One of them.
    has_followers: int


class _Session:
    def __init__(self, wrapper: Any, optimizers: Sequence[Follower]) -> None:
        self.wrapper, self.optimizers = wrapper, optimizers
        self._everyone = optimizers[0]._engine.everyone

    def vote(self, own: _Turn) -> _Turn:
        words = torch.tensor(own, dtype=torch.int64, device="cpu")
        remedy = "Inside it, every rank with inputs must take the same steps"
        with Waiting("a Join", remedy, [self._everyone]):
            dist.all_reduce(words, dist.ReduceOp.MAX, self._everyone.host)
        return _Turn(*words.tolist())

    def lead(self, optimizer: Follower, conditioning: Conditioning) -> None:
        number = next(at for at, each in enumerate(self.optimizers) if each is optimizer)
        turn = self.vote(_Turn(number, self._everyone.rank, False))
        if turn.has_followers:
            _share(optimizer, turn.source, conditioning)

    def follow(self) -> None:
        while (turn := self.vote(_Turn(-1, -1, True))).optimizer >= 0:
            optimizer = self.optimizers[turn.optimizer]
            ddp.note_pass(self.wrapper)
            optimizer._step_with(_share(optimizer, turn.source, None))
            optimizer._engine.discard_gradients(set_to_none=True)


_optimizers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_sessions: list[_Session] = []


def enrol(optimizer: Follower) -> None:
    """Ranks build their optimizers in the same order, which therefore numbers them."""
    _watch_joins()
    _optimizers[max(_optimizers, default=0) + 1] = optimizer


def group_of(optimizer: Follower) -> Any:
    sharding = optimizer._engine.setup.sharding
    return (sharding and sharding.group) or dist.group.WORLD


def before_step(optimizer: Follower, conditioning: Conditioning) -> None:
    for session in _sessions:
        if any(each is optimizer for each in session.optimizers):
            session.lead(optimizer, conditioning)


@cache
def _watch_joins() -> None:
    around_join(_begin, lambda: _sessions.__delitem__(-1))
    before_ddp_forward(_before_forward)


def _before_forward(wrapper: Any) -> None:
    for session in _sessions:
        if session.wrapper is wrapper:
            session.vote(_Turn(-1, -1, False))


def _begin(members: Sequence[Any]) -> Callable[[], None] | None:
    wrappers = [member for member in members if isinstance(member, DistributedDataParallel)]
    averaged = set().union(*map(ddp.averaged_by, wrappers))
    engines = {id(each._engine): each for _, each in sorted(_optimizers.items())}
    optimizers = [
        each
        for each in engines.values()
        if each._engine.is_in_use
        and (
            any(id(s.param) in averaged for s in each._engine.slots)
            or any(each is m for m in members)
        )
    ]
    if not optimizers:
        return None
    for slot in (slot for each in optimizers for slot in each._engine.slots):
        is_split = slot.split.box.parts > 1
        if (
            wrappers != members[:1]
            or is_split
            or (slot.param.requires_grad and id(slot.param) not in averaged)
        ):
            raise ValueError(
                "a sharded optimizer can follow a Join only if that begins with one DDP wrapper, "
                f"which holds all of its parameters whole. It fails for {slot.label}"
            )
    _sessions.append(_Session(wrappers[0], optimizers))
    return _sessions[-1].follow


def _share(optimizer: Follower, source: int, own: Conditioning | None) -> Conditioning:
    """Collective. A follower, which has no conditioning of its `own`, gets the source's step."""
    engine, offer = optimizer._engine, None
    if own is not None and engine.everyone.rank == source:
        groups = list(map(options_of, optimizer.param_groups))
        dtypes = {slot.index: slot.grad.dtype for slot in engine.slots if slot.grad is not None}
        offer = tree_map_only(Tensor, Tensor.cpu, (groups, dtypes, own))
    groups, dtypes, conditioning = engine.everyone.gather_objects(offer)[source]  # type: ignore[misc]
    for slot in engine.slots:
        flat = None
        if slot.index in dtypes:
            flat = torch.empty(slot.numel, dtype=dtypes[slot.index], device=slot.device)
            if engine.everyone.rank == source:
                flat.copy_(slot.flatten(slot.grad.detach()))  # type: ignore[union-attr]
            engine.everyone.broadcast(flat, source)
        if own is None:
            slot.grad = None if flat is None else slot.unflatten(flat)
    if own is None:
        for group, options in zip(optimizer.param_groups, groups, strict=True):
            for key, value in options.items():
                is_tensor = isinstance(group.get(key), Tensor) and isinstance(value, Tensor)
                group[key] = group[key].copy_(value) if is_tensor else value
    return conditioning
