"""Dynamic loss scaling on the optimizer's global non-finite flag."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState

from sharded_optim._torch.optimizers import ChoosyScaler, scale_of, scaler_record, start_scaler
from sharded_optim._torch.tensors import local_of, version_of
from sharded_optim.gradients.agreement import EDIT_REMEDY
from sharded_optim.gradients.grad_view import AveragedGradient
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer


class GradScaler(ChoosyScaler):
    """`torch.amp.GradScaler` for sharded optimizers. Every rank keeps the same scale.

    Unscaling happens inside the update, in fp32, so fp16 weights work. The default `device` is
    the GPU if there is one. Other optimizers are treated as torch's scaler treats them.
    """

    def __init__(
        self,
        device: str | torch.device | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        kind = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")).type
        super().__init__(kind, init_scale, growth_factor, backoff_factor, growth_interval, enabled)

    def unscale_(self, optimizer: torch.optim.Optimizer) -> None:
        """Unscale `.grad` if it is already averaged and held wider than fp16.

        Otherwise the update unscales, and changing `.grad` before it is an error.
        """
        if not self.is_enabled() or not isinstance(optimizer, ShardedOptimizer):
            return super().unscale_(optimizer)
        _start(self, optimizer)
        grads = _grads(optimizer)
        if not _is_beyond_unscale(optimizer) and not any(map(_would_underflow, grads)):
            return super().unscale_(optimizer)
        scale_of(self, "unscale_")
        state = scaler_record(self, optimizer)
        if state["stage"] is not OptState.READY:
            raise RuntimeError("unscale_() or step() was already called since the last update()")
        state["stage"], state["still_scaled"] = OptState.UNSCALED, _fingerprint(grads)

    def unscales_fp16(self, optimizer: torch.optim.Optimizer) -> bool:
        return isinstance(optimizer, ShardedOptimizer)  # `unscale_` has looked at its gradients.

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        if not self.is_enabled() or not isinstance(optimizer, ShardedOptimizer):
            return super().step(optimizer, *args, **kwargs)
        if any(closure is not None for closure in (*args, kwargs.get("closure"))):
            raise RuntimeError("a closure cannot be used while loss scaling is enabled")
        with loss_scaled_by(self, optimizer):
            return optimizer.step(**kwargs)


@contextmanager
def loss_scaled_by(scaler: torch.amp.GradScaler, optimizer: ShardedOptimizer) -> Iterator[None]:
    """A step in this block unscales, and reports to the scaler whether any rank overflowed."""
    _start(scaler, optimizer)
    scale, state = scale_of(scaler, "step"), scaler_record(scaler, optimizer)
    if state["stage"] is OptState.STEPPED:
        raise RuntimeError("step() has already been called since the last update()")
    if "still_scaled" in state:
        if state["still_scaled"] != _fingerprint(_grads(optimizer)):
            raise RuntimeError(f"gradients were changed while still scaled. {EDIT_REMEDY}")
    elif state["stage"] is OptState.UNSCALED:
        if _is_beyond_unscale(optimizer):
            raise RuntimeError(
                "torch's unscale_() reaches only this rank's .grad, which is not what this "
                "optimizer steps with: use sharded_optim.GradScaler"
            )
        # Clipping by value may have hidden an overflow since. NaN reaches all ranks in the norm.
        scale = torch.ones_like(scale)
        for found in state["found_inf_per_device"].values():
            scale = scale.masked_fill(found.to(scale.device) > 0, torch.nan)

    access = Access(optimizer)
    with access.unscaling(scale):
        yield
    state["stage"] = OptState.STEPPED
    state["found_inf_per_device"] = {scale.device: access.was_skipped.float()}


def _start(scaler: torch.amp.GradScaler, optimizer: ShardedOptimizer) -> None:
    """A scaler gets its state from its first loss, and only a pipeline's last stage has one."""
    topology = optimizer._engine.partition.topology
    if topology.stages > 1:
        start_scaler(scaler, optimizer._engine.device)


def _is_beyond_unscale(optimizer: ShardedOptimizer) -> bool:
    return not optimizer._engine.gradients.shows_averages() or optimizer._grad_attribute != "grad"


def _would_underflow(grad: Tensor) -> bool:
    """An averaged gradient is held in fp32, whatever dtype it shows."""
    return grad.dtype == torch.float16 and not isinstance(local_of(grad), AveragedGradient)


def _grads(optimizer: ShardedOptimizer) -> list[Tensor]:
    return [grad for slot in optimizer._engine.slots if (grad := slot.grad) is not None]


def _fingerprint(grads: list[Tensor]) -> list[tuple[int, int]]:
    return [(id(local_of(grad)), version_of(grad)) for grad in grads]
