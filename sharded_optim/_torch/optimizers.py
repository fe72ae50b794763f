"""The hooks of torch's optimizers, and the state of its loss scaler."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from sharded_optim._torch.autograd import is_profiling


def is_step_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step hook or a profiler is there to see it."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    hooks = own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return bool(hooks) or is_profiling()


def state_dict_hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """`kind` is "state_dict_pre", "load_state_dict_post" and so on."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def scaler_record(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What the scaler notes about an optimizer between two updates."""
    return scaler._per_optimizer_states[id(optimizer)]


def scale_of(scaler: torch.amp.GradScaler, call: str) -> torch.Tensor:
    """Raises if no loss has been scaled before that `call`."""
    return scaler._check_scale_growth_tracker(call)[0]


def start_scaler(scaler: torch.amp.GradScaler, device: torch.device) -> None:
    """Gives it the state that it would get from its first loss."""
    if scaler._scale is None:
        scaler._lazy_init_scale_growth_tracker(device)


class ChoosyScaler(torch.amp.GradScaler):
    """A scaler that lets a subclass say whose fp16 gradients it may unscale."""

    def unscales_fp16(self, optimizer: torch.optim.Optimizer) -> bool:
        return False

    def _unscale_grads_(
        self, optimizer: Any, inv_scale: torch.Tensor, found_inf: torch.Tensor, allow_fp16: bool
    ) -> Any:
        allow_fp16 = allow_fp16 or self.unscales_fp16(optimizer)
        return super()._unscale_grads_(optimizer, inv_scale, found_inf, allow_fp16)
