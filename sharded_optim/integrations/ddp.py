"""What scripts that were written for a DDP wrapper expect of the loop that takes its place."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from sharded_optim._torch.layers import hold_as_parameter
from sharded_optim.checkpoint.loader import load_state_alone
from sharded_optim.engine.setup import Setup
from sharded_optim.integrations.overriding import overriding
from sharded_optim.model import place
from sharded_optim.model.placement import Placement
from sharded_optim.model.whole_weights import is_split
from sharded_optim.optimizers import prepared
from sharded_optim.optimizers.access import Access, held_by
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.scaler import GradScaler
from sharded_optim.options import GROUP_OPTIONS, Precision, Sharding
from sharded_optim.run import foreign_optimizer
from sharded_optim.run.loop import Loop

NO_COMM_HOOK = (
    "there is no DDP to run the comm_hook: to send 16-bit gradients, pass "
    'options={"sharding": Sharding(reduce_dtype=torch.bfloat16)}'
)
_DEFAULTS = Setup(None, True, Sharding(), Precision(), None, "auto")
_log = logging.getLogger("sharded_optim")


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the keywords for every optimizer. As in a constructor, None is the default."""
    options = dict(options or {})
    if unknown := sorted(options.keys() - vars(_DEFAULTS).keys()):
        raise ValueError(
            f"options has {unknown[0]!r}, and takes only {', '.join(vars(_DEFAULTS))}: give the "
            "rule's own options to the optimizer"
        )
    options = {key: value for key, value in options.items() if value is not None}
    setup = replace(_DEFAULTS, **options)
    _as_under_ddp(prepared.options_for((), options.get("sharding"), setup.offload).sharding)
    return foreign_optimizer.without_defaults(options)


def adopt_optimizer(optimizer: Any, options: Mapping[str, Any]) -> None:
    """Collective. Converts it in place, with the state that scripts often load first."""
    foreign_optimizer.require_adoptable(optimizer, may_have_state=True)
    if isinstance(optimizer, ShardedOptimizer):
        own = _as_under_ddp(Access(optimizer).setup.sharding)
    else:
        own = _as_under_ddp(prepared.options_for(held_by(optimizer)).sharding)
    if "offload" in options and options["offload"].params:
        own = replace(own, stage=3)
    sharding = _as_under_ddp(options.get("sharding", own))
    foreign_optimizer.adopt(optimizer, {**options, "sharding": sharding})


def placement_of(model: nn.Module, device: torch.device, options: Mapping[str, Any]) -> Placement:
    """What the options, or else `so.prepare`, ask. Below stage 3 the framework moves it."""
    given = options.get("sharding"), options.get("offload")
    sharding, offload = prepared.options_for(model.parameters(), *given)
    sharding = _as_under_ddp(sharding)
    return Placement(device, sharding, offload=offload, moves=sharding.stage == 3)


def adopt_scaler(scaler: Any) -> Any:
    """Converts torch's scaler in place, since the script may hold it. A subclass stays as it is."""
    if type(scaler).__module__ in ("torch.amp.grad_scaler", "torch.cuda.amp.grad_scaler"):
        scaler.__class__ = GradScaler
    return scaler


def _as_under_ddp(sharding: Sharding | None) -> Sharding:
    sharding = sharding or Sharding()
    for option in GROUP_OPTIONS:
        if getattr(sharding, option) is not None:
            raise ValueError(f"every rank is a replica here: leave out Sharding's {option}")
    return replace(sharding, reduce_grads=True)


def _is_at_stage_3(optimizer: ShardedOptimizer) -> bool:
    sharding = Access(optimizer).setup.sharding
    return sharding is not None and sharding.stage == 3


class DdpLoop(Loop):
    """A loop whose models and optimizers come and go, and which averages stray gradients too.

    A *stray* is a trainable parameter of the models that none of the optimizers holds. DDP would
    average its gradient, which the script may clip with the rest or use in an update.
    """

    def __init__(self, device: torch.device, shares_buffers: bool, sends_each_batch: bool) -> None:
        super().__init__(device, shares_buffers=shares_buffers, sends_each_batch=sends_each_batch)
        self._names: dict[Tensor, str] = {}
        self._hooks: list[RemovableHandle] = []
        self._held: set[Tensor] = set()
        self._is_in_backward = self._has_warned = False

    def add_model(self, model: nn.Module, placement: Placement) -> None:
        """Collective. Its weights and buffers become rank 0's, and at stage 3 are divided."""
        if is_split(model):
            raise ValueError(
                "the model is split, as by FSDP2: pass a whole one, or keep the framework's own "
                "class and build an optimizer such as sharded_optim.AdamW on this one"
            )
        ignored = list(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))
        if ignored and self._has_replicas:
            raise ValueError(
                f"the model tells DDP to ignore {ignored[0]!r}, but here all ranks have the same "
                "weights and buffers: remove its _ddp_params_and_buffers_to_ignore"
            )
        if model not in self.models:
            place(model, placement)
            self.models[model] = set(model.parameters())
            if self._has_replicas:
                self._names |= {param: name for name, param in model.named_parameters()}
            self._watch_strays()

    def ignore_strays(self) -> None:
        """The models that it has now may then be used apart from the framework."""
        self._names = {}
        self._watch_strays()

    def set_optimizers(self, optimizers: Iterable[ShardedOptimizer]) -> None:
        self.optimizers = list(optimizers)
        self._watch_strays()
        self.hold_back(self.held_back)

    def at_stage_3(self) -> set[Tensor]:
        """These parameters' gradients leave with every batch, since the whole may fit no rank."""
        return set[Tensor]().union(*map(held_by, filter(_is_at_stage_3, self.optimizers)))

    @contextmanager
    def averaging_strays(self) -> Iterator[None]:
        """The block runs the framework's backward pass, after which strays have their averages."""
        with overriding(self, _is_in_backward=True):
            yield
        if strays := [param for param in self._strays() if param not in self.held_back]:
            self._average(strays)

    def begin_save(self) -> None:
        """Collective. If some ranks are in a step instead, all raise before a file is touched."""
        for optimizer in self.optimizers:
            Access(optimizer).meet("so.save()")

    def load_optimizers(self, folder: Path) -> None:
        """Collective. Loads what `save(only="optimizer")` wrote, but keeps the weights.

        Those come from the framework's own file, which the script or its hooks may have edited.
        """
        load_state_alone(folder, self._saved_model(), self.optimizers)

    def _saved_model(self) -> nn.Module:
        """Returns the one model, or else a list of all, with the optimizers' other tensors."""
        inside = set[Tensor]().union(*(model.parameters() for model in self.models))
        listed = (p for each in self.optimizers for g in each.param_groups for p in g["params"])
        outside = [param for param in listed if param not in inside]
        if len(self.models) == 1 and not outside:
            return super()._saved_model()
        holder = nn.ModuleList(self.models)
        for number, tensor in enumerate(outside):
            hold_as_parameter(holder, f"other{number}", tensor)
        return holder

    def _sends_early(self, optimizer: ShardedOptimizer) -> bool:
        return _is_at_stage_3(optimizer) or super()._sends_early(optimizer)

    def _strays(self) -> list[Tensor]:
        self._held = set[Tensor]().union(*map(held_by, self.optimizers))
        return [param for param in self._names if param.requires_grad and param not in self._held]

    def _watch_strays(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        check = self._require_backward_block
        self._hooks = [param.register_post_accumulate_grad_hook(check) for param in self._strays()]

    def _require_backward_block(self, param: Tensor) -> None:
        if self._is_in_backward or param in self.held_back or param in self._held:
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
        self.replicas.sum(counts := counts.to(self.device))
        for param in compress(strays, counts.tolist()):
            if not self._has_warned and self.replicas.rank == 0:
                _log.warning(
                    "%r gets a gradient but is in none of the framework's optimizers, so it is "
                    "not sharded: give its optimizer to the framework, or freeze it",
                    self._names[param],
                )
            self._has_warned = True
            if param.grad is None:
                param.grad = torch.zeros_like(param)
            self.replicas.sum(param.grad.div_(self.replicas.world))
