"""Loss scaling by the keys of the "fp16" block."""

from __future__ import annotations

from typing import Any

import torch

from sharded_optim.integrations.deepspeed.config.schema import Fp16
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer


class LossScaler:
    """DeepSpeed's loss scale, with the methods of `GradScaler`."""

    def __init__(self, keys: Fp16) -> None:
        self._keys = keys
        self._scale = keys.loss_scale or 2.0**keys.initial_scale_power
        self._patience = keys.hysteresis
        self._clean_steps = 0
        self._overflowed = False

    def is_enabled(self) -> bool:
        return True

    def get_scale(self) -> float:
        return self._scale

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss.float() * self._scale

    def step(self, optimizer: ShardedOptimizer, closure: None = None) -> None:
        """Steps, and waits for the device to learn whether any rank has overflowed."""
        scale = torch.full((), self._scale, device=optimizer.grad_norm.device)
        with Access(optimizer).unscaling(scale):
            optimizer.step(closure)
        self._overflowed = bool(Access(optimizer).was_skipped)

    def update(self) -> None:
        keys = self._keys
        if keys.loss_scale:
            return
        if not self._overflowed:
            grows = self._clean_steps > 0 and self._clean_steps % keys.loss_scale_window == 0
            if grows or keys.consecutive_hysteresis:
                self._patience = keys.hysteresis
            self._scale *= 2 if grows else 1
            self._clean_steps += 1
            return
        self._clean_steps = 0
        if self._patience > 1:
            self._patience -= 1
        elif self._scale > keys.min_loss_scale:
            self._scale = max(self._scale / 2, keys.min_loss_scale)
        else:
            raise FloatingPointError(
                f"gradients are not finite at fp16.min_loss_scale ({keys.min_loss_scale:g}): "
                "the run has diverged, or the model needs bf16"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self._scale, "patience": self._patience, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Also takes a `GradScaler`'s state, of which it keeps the scale."""
        state = self.state_dict() | state
        self._scale = self._keys.loss_scale or state["scale"]
        self._patience, self._clean_steps = state["patience"], state["clean_steps"]
