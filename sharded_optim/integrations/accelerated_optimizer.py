"""The wrapper in which Accelerate and Transformers' `Trainer` see one of our optimizers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.run.loop import Loop


class LoopOptimizer(AcceleratedOptimizer):
    """Steps through our loop. Accelerate's own wrapper would move offloaded state to the device,
    and would not notice a step that the optimizer skips by itself."""

    _is_accelerate_prepared = True

    def __init__(self, optimizer: ShardedOptimizer, loop: Loop) -> None:
        super().__init__(optimizer, device_placement=False)
        self.loop, self.scaler = loop, loop.scaler
        # Trainer asks for the norm before the step, and reads it after.
        self.grad_norm = torch.zeros_like(optimizer.grad_norm)

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if self.gradient_state.sync_gradients:
            self.loop.step(self.optimizer, closure)
            self._is_overflow = self.loop.is_scaling and bool(Access(self.optimizer).was_skipped)
            self.grad_norm.copy_(self.optimizer.grad_norm)

    @torch.inference_mode(False)  # It may allocate buffers that later steps write.
    def consolidate_state_dict(self, to: int = 0) -> None:
        self.optimizer.consolidate_state_dict(to)
