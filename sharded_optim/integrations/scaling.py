"""A config's loss scaling, for loops that were written for `GradScaler`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sharded_optim.config import Config
from sharded_optim.config.loss_scale import LossScaler
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.scaler import GradScaler


class ConfiguredScaler:
    def __init__(self, scaler: LossScaler) -> None:
        self._scaler = scaler

    def scale(self, loss: Tensor) -> Tensor:
        return loss.float() * self._scaler.scale

    def get_scale(self) -> float:
        return self._scaler.scale

    def step(self, optimizer: ShardedOptimizer) -> None:
        self._scaler.step(optimizer)

    def update(self) -> None:
        """`step` has done it."""

    def state_dict(self) -> dict[str, Any]:
        return self._scaler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Also takes a `GradScaler`'s state, of which it keeps the scale."""
        self._scaler.load_state_dict(self.state_dict() | state)


Scaler = GradScaler | ConfiguredScaler


def make_scaler(config: Config | None, device: torch.device, enabled: bool) -> Scaler:
    """`enabled` decides where the config has no fp16."""
    scaler = config.loss_scaler() if config else None
    return GradScaler(device, enabled=enabled) if scaler is None else ConfiguredScaler(scaler)
