"""Loss scaling by the keys of the "fp16" block."""

from __future__ import annotations

from typing import Any

import torch

from sharded_optim.config.schema import Fp16
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer


class LossScaler:
    """Multiply the loss by `scale`, and let `step` take the optimizer's step."""

    def __init__(self, keys: Fp16) -> None:
        self._keys = keys
        self.scale = keys.loss_scale or 2.0**keys.initial_scale_power
        self._patience = keys.hysteresis
        self._clean_steps = 0

    def step(self, optimizer: ShardedOptimizer) -> bool:
        """Returns whether the step was taken, which all ranks agree on. It waits for the device."""
        scale = torch.full((), self.scale, device=optimizer.grad_norm.device)
        with Access(optimizer).unscaling(scale):
            optimizer.step()
        overflowed = bool(Access(optimizer).was_skipped)
        self.update(overflowed)
        return not overflowed

    def update(self, overflowed: bool) -> None:
        keys = self._keys
        if keys.loss_scale:
            return
        if not overflowed:
            grows = self._clean_steps > 0 and self._clean_steps % keys.loss_scale_window == 0
            if grows or keys.consecutive_hysteresis:
                self._patience = keys.hysteresis
            self.scale *= 2 if grows else 1
            self._clean_steps += 1
            return
        self._clean_steps = 0
        if self._patience > 1:
            self._patience -= 1
        elif self.scale > keys.min_loss_scale:
            self.scale = max(self.scale / 2, keys.min_loss_scale)
        else:
            raise FloatingPointError(
                f"gradients are not finite at fp16.min_loss_scale ({keys.min_loss_scale:g}): "
                "the run has diverged, or the model needs bf16"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "patience": self._patience, "clean_steps": self._clean_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scale = self._keys.loss_scale or state["scale"]
        self._patience, self._clean_steps = state["patience"], state["clean_steps"]
