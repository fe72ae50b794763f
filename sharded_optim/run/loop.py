"""What a DDP wrapper does for a script, beyond the averaging that our optimizers take over."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import compress

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sharded_optim.integrations.replicas import Replicas
from sharded_optim.integrations.whole_weights import is_split
from sharded_optim.optimizers.access import held_by
from sharded_optim.optimizers.base import ShardedOptimizer

_log = logging.getLogger("sharded_optim")


class DdpDuties:
    """Keeps the ranks' copies of some models equal, and decides when their gradients are sent.

    A *stray* is a trainable parameter of those models that none of the `optimizers` holds. DDP
    would average its gradient, which the script may clip with the rest or use in an update.
    """

    def __init__(self, device: torch.device, broadcasts_buffers: bool) -> None:
        self.optimizers: list[ShardedOptimizer] = []
        self._device, self._broadcasts_buffers = device, broadcasts_buffers
        self._replicas = Replicas(None)
        self._models: dict[nn.Module, set[Tensor]] = {}
        self._names: dict[Tensor, str] = {}
        self._unsynced: set[Tensor] = set()  # Their gradients only accumulate for now.
        self._no_sync = ExitStack()
        self._hooks: list[RemovableHandle] = []
        self._held: set[Tensor] = set()
        self._is_in_backward = self._has_warned = False

    def add_model(self, model: nn.Module) -> None:
        """Collective. Its weights and buffers become rank 0's."""
        if is_split(model):
            raise ValueError(
                "the model is split, as by FSDP2: pass a whole one, or keep the framework's own "
                "class and build an optimizer such as sharded_optim.AdamW on this one"
            )
        if self._replicas.world == 1 or model in self._models:
            return
        if ignored := list(getattr(model, "_ddp_params_and_buffers_to_ignore", ())):
            raise ValueError(
                f"the model tells DDP to ignore {ignored[0]!r}, but here all ranks have the same "
                "weights and buffers: remove its _ddp_params_and_buffers_to_ignore"
            )
        self._replicas.equalize_model(model, self._device)
        self._models[model] = set(model.parameters())
        self._names |= {param: name for name, param in model.named_parameters()}
        self._watch_strays()

    def set_optimizers(self, optimizers: Iterable[ShardedOptimizer]) -> None:
        self.optimizers = list(optimizers)
        self._watch_strays()
        self.set_unsynced(self._unsynced)

    @property
    def unsynced(self) -> set[Tensor]:
        return self._unsynced

    def set_unsynced(self, params: set[Tensor]) -> None:
        """An optimizer sends all of its gradients or none, so it sends if any model wants it to."""
        self._no_sync.close()
        self._unsynced = params
        for optimizer in self.optimizers if params else ():
            trained = {p for p in held_by(optimizer) if p.requires_grad and p in self._names}
            if trained <= params and not held_by(optimizer).isdisjoint(params):
                self._no_sync.enter_context(optimizer.no_sync())

    @contextmanager
    def syncing_all_but(self, params: set[Tensor]) -> Iterator[None]:
        before = self._unsynced
        self.set_unsynced(params)
        try:
            yield
        finally:
            self.set_unsynced(before)

    @contextmanager
    def backward(self) -> Iterator[None]:
        """The block runs a backward pass, after which the strays' gradients are averaged."""
        self._is_in_backward = True
        try:
            yield
        finally:
            self._is_in_backward = False
        if strays := [param for param in self._strays() if param not in self._unsynced]:
            self._average(strays)

    def after_step(self, optimizer: ShardedOptimizer) -> None:
        """Collective. The buffers of the models that it trains become rank 0's.

        Other models are left alone, since a backward pass may still need their buffers.
        """
        held = held_by(optimizer)
        for model, params in self._models.items() if self._broadcasts_buffers else ():
            if not params.isdisjoint(held):
                self._replicas.equalize_buffers(model, self._device)

    def forget_models(self) -> None:
        self._models, self._names = {}, {}
        self._watch_strays()

    def _strays(self) -> list[Tensor]:
        self._held = set[Tensor]().union(*map(held_by, self.optimizers))
        return [param for param in self._names if param.requires_grad and param not in self._held]

    def _watch_strays(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        check = self._require_backward_block
        self._hooks = [param.register_post_accumulate_grad_hook(check) for param in self._strays()]

    def _require_backward_block(self, param: Tensor) -> None:
        if self._is_in_backward or param in self._unsynced or param in self._held:
            return
        if param in set(self._strays()):  # It may have joined an optimizer since we last looked.
            raise RuntimeError(
                f"nothing would average the gradient of {self._names[param]!r}, which is in no "
                "prepared optimizer: use the framework's backward in place of the loss's, prepare "
                "its optimizer, or freeze it"
            )

    @torch.no_grad()
    def _average(self, strays: list[Tensor]) -> None:
        counts = torch.tensor([param.grad is not None for param in strays], dtype=torch.int32)
        dist.all_reduce(counts := counts.to(self._device))
        for param in compress(strays, counts.tolist()):
            if not self._has_warned and self._replicas.rank == 0:
                _log.warning(
                    "%r gets a gradient but is in none of the framework's optimizers, so it is "
                    "not sharded: give its optimizer to the framework, or freeze it",
                    self._names[param],
                )
            self._has_warned = True
            if param.grad is None:
                param.grad = torch.zeros_like(param)
            dist.all_reduce(param.grad.div_(self._replicas.world))
