"""What stands in for DDP and for Accelerate's own step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from sharded_optim.integrations.replicas import Replicas
from sharded_optim.integrations.scaling import Scaler
from sharded_optim.integrations.stage3.lockstep import Lockstep
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer


class TrainerOptimizer(AcceleratedOptimizer):
    """Accelerate's own wrapper would move offloaded state to the device, and would not notice a
    step that the optimizer skips by itself."""

    _is_accelerate_prepared = True

    def __init__(
        self,
        optimizer: ShardedOptimizer,
        scaler: Scaler | None,
        synced: nn.Module | None,
        lockstep: Lockstep | None = None,
    ) -> None:
        """After each step, the buffers of `synced` become rank 0's, as under DDP."""
        super().__init__(optimizer, device_placement=False)
        self.scaler, self._synced, self._lockstep = scaler, synced, lockstep
        # Trainer asks for the norm before the step, and reads it after.
        self.grad_norm = torch.zeros_like(optimizer.grad_norm)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self._lockstep is not None:
            self._lockstep.check(Access(self.optimizer).ranks)
        if self.scaler is None:
            self.optimizer.step(closure)
        else:
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self._is_overflow = bool(Access(self.optimizer).was_skipped)
        self.grad_norm.copy_(self.optimizer.grad_norm)
        if self._synced is not None:
            Replicas(None).equalize_buffers(self._synced, self.grad_norm.device)
