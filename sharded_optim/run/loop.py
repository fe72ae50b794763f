"""The training loop behind every front end."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim import checkpoint
from sharded_optim.model import equalizing
from sharded_optim.optimizers.access import Access, held_by
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.sharding.communicator import Communicator


class Loop:
    """Accumulates, scales, steps, saves and loads, for placed models and our optimizers.

    A front end counts the batches and owns the schedule, since each library has its own rules for
    those. It runs each backward pass in `micro_batch`, and then calls `step`.

    Args:
        scaler: anything with `GradScaler`'s methods, or None.
        group: the replicas, if they are not all ranks.
        shares_buffers: whether persistent buffers become the first replica's after each step.
        sends_each_batch: whether accumulated batches send their gradients. By default they do
            from stage 2 on, since that stage is there to keep no whole gradients.
    """

    def __init__(
        self,
        device: torch.device,
        models: Iterable[nn.Module] = (),
        optimizers: Iterable[ShardedOptimizer] = (),
        scaler: Any = None,
        *,
        group: dist.ProcessGroup | None = None,
        shares_buffers: bool = True,
        sends_each_batch: bool | None = None,
    ) -> None:
        self.device, self.optimizers, self.scaler = device, list(optimizers), scaler
        self.models = {model: set(model.parameters()) for model in models}
        self.held_back: set[Tensor] = set()  # Their gradients only accumulate for now.
        self._group, self._sends_each_batch = group, sends_each_batch
        self._has_replicas = dist.is_initialized() and dist.get_world_size(group) > 1
        self._shares_buffers = shares_buffers and self._has_replicas
        self._no_sync = ExitStack()

    @cached_property
    def replicas(self) -> Communicator:
        """Collective at first. Most runs have nothing to send beside what their optimizers do."""
        return equalizing.communicator_of(self._group, self.device)

    @property
    def is_scaling(self) -> bool:
        return self.scaler is not None and self.scaler.is_enabled()

    def hold_back(self, params: set[Tensor]) -> None:
        """From now on, backward passes send all gradients but those of `params`.

        An optimizer sends all of its gradients or none, so it sends if any model wants it to.
        """
        self._no_sync.close()
        self.held_back = params
        if not params:
            return
        wanted = set[Tensor]().union(*self.models.values()) - params
        for optimizer in self.optimizers:
            held = held_by(optimizer)
            if not (held.isdisjoint(params) or any(p.requires_grad for p in held & wanted)):
                self._no_sync.enter_context(optimizer.no_sync())

    @contextmanager
    def holding_back(self, params: set[Tensor]) -> Iterator[None]:
        before = self.held_back
        self.hold_back(params)
        try:
            yield
        finally:
            self.hold_back(before)

    def micro_batch(self, is_last: bool) -> AbstractContextManager[None]:
        """Returns the block for one of a step's batches. The last one always sends."""
        keeping = [] if is_last else [o for o in self.optimizers if not self._sends_early(o)]
        if not keeping:
            return nullcontext()
        return self.holding_back(self.held_back.union(*map(held_by, keeping)))

    def backward(self, loss: Tensor, **keywords: Any) -> None:
        (self.scaler.scale(loss) if self.is_scaling else loss).backward(**keywords)

    def step(self, optimizer: ShardedOptimizer, closure: Callable[[], Any] | None = None) -> None:
        """Collective. Updates the weights, the loss scale and the buffers."""
        if self.is_scaling:
            self.scaler.step(optimizer, closure)
            self.scaler.update()
        else:
            optimizer.step(closure)
        self.share_buffers(optimizer)

    def share_buffers(self, optimizer: ShardedOptimizer) -> None:
        """Collective. The buffers of the models that it trains become the first replica's.

        Other models are left alone, since a backward pass may still need their buffers.
        """
        if not self._shares_buffers:
            return
        for model, params in self.models.items():
            buffers = equalizing.shared_buffers(model)
            if buffers and not params.isdisjoint(held_by(optimizer)):
                equalizing.broadcast(buffers, self.replicas, self.device)

    @torch.inference_mode(False)  # Validation saves in that mode, and steps reuse our buffers.
    def save(self, folder: Path, extra: Any = None, **keywords: Any) -> Future[None] | None:
        """Collective. Each rank writes its part. The keywords are those of `so.save`."""
        return checkpoint.save(folder, self._saved_model(), self.optimizers, extra, **keywords)

    def load(self, folder: Path, **keywords: Any) -> Any:
        """Collective. Returns `save`'s `extra`. The keywords are those of `so.load`."""
        return checkpoint.load(folder, self._saved_model(), self.optimizers or None, **keywords)

    def _saved_model(self) -> nn.Module:
        (model,) = self.models
        return model

    def _sends_early(self, optimizer: ShardedOptimizer) -> bool:
        if self._sends_each_batch is not None:
            return self._sends_each_batch
        sharding = Access(optimizer).setup.sharding
        return sharding is not None and sharding.stage >= 2
