"""Counts micro-batches, and keeps their gradients for as long as DeepSpeed would."""

from __future__ import annotations

from torch import Tensor

from sharded_optim.optimizers.base import ShardedOptimizer


class Accumulation:
    """From stage 2 on, DeepSpeed sums gradients outside `.grad`. A script that calls `zero_grad`
    for every micro-batch loses nothing there, so it must lose nothing here. The exception, there
    and here, is the optimizer's own `zero_grad` at stage 3.
    """

    def __init__(self, optimizer: ShardedOptimizer, stage: int, length: int) -> None:
        self._optimizer, self._stage, self._length = optimizer, stage, length
        self.micro_steps = 0
        self._origin = 0  # Boundaries are counted from this micro-batch.
        self.is_held_back = False  # Whether the script is in `no_sync`.
        self.forced_boundary: bool | None = None
        self.has_gradients = False
        self._set_aside: dict[Tensor, Tensor] | None = None
        if stage >= 2:
            vars(optimizer)["zero_grad"] = self.zero_grad if stage == 2 else self._drop

    def is_boundary(self) -> bool:
        if self.forced_boundary is not None:
            return self.forced_boundary
        return (self.micro_steps - self._origin + 1) % self._length == 0

    def begin_pass(self) -> bool:
        """Call it before gradients arrive. Returns whether they must be sent now."""
        self.bring_back()
        self.has_gradients = True
        return self.is_boundary() and not self.is_held_back

    def resize(self, length: int) -> None:
        if self.has_gradients and length != self._length:
            raise RuntimeError(
                "this step's gradients were scaled for the old batch size: change it right after "
                "an update"
            )
        if not self.has_gradients:
            self._origin, self._length = self.micro_steps, length

    def resume_after(self, updates: int) -> None:
        self.restart()
        self.micro_steps = self._origin = updates * self._length

    def set_aside(self) -> None:
        """Until the next backward pass or update."""
        if self._stage >= 2 and self._set_aside is None:
            params = (p for group in self._optimizer.param_groups for p in group["params"])
            self._set_aside = {p: p.grad for p in params if p.grad is not None}
            for param in self._set_aside:
                param.grad = None

    def bring_back(self) -> None:
        for param, grad in (self._set_aside or {}).items():
            param.grad = grad if param.grad is None else grad.add_(param.grad)
        self._set_aside = None

    def zero_grad(self, set_to_none: bool = True) -> None:
        if self._set_aside is None:
            self._drop(set_to_none)

    def restart(self) -> None:
        self.has_gradients = False
        self._drop()

    def _drop(self, set_to_none: bool = True) -> None:
        self._set_aside = None
        type(self._optimizer).zero_grad(self._optimizer, set_to_none)
