"""Applies a schedule to an optimizer."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sharded_optim.integrations.deepspeed.config.schedules import Schedule
from sharded_optim.integrations.deepspeed.config.verdicts import ConfigError


class Scheduler(LRScheduler):
    """It has the methods and the state dict of DeepSpeed's schedulers."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule) -> None:
        # torch's constructor would take a step, and these schedules start before one.
        groups = optimizer.param_groups
        for key, value in schedule:
            if isinstance(value, list) and len(value) != len(groups):
                raise ConfigError(
                    f"scheduler.params.{key}: {len(value)} values for {len(groups)} groups of "
                    "parameters: give one number, or one for each"
                )
        self.optimizer, self._schedule = optimizer, schedule
        self.base_lrs = [float(group["lr"]) for group in groups]
        self._last_lr = list(self.base_lrs)
        self.last_batch_iteration = schedule.last_batch_iteration
        if self.last_batch_iteration == -1:
            self.step(-1)

    def get_lr(self) -> list[Any]:
        return [options["lr"] for options in self._options()]

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration = last_batch_iteration
        self.last_epoch = last_batch_iteration + 1  # The steps taken, as torch counts them.
        # As in DeepSpeed, a group that was added later keeps its rate.
        for group, options in zip(self.optimizer.param_groups, self._options(), strict=False):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(options.pop("lr"))
            group.update({key: value for key, value in options.items() if key in group})
        self._last_lr = self.get_lr()

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if "last_batch_iteration" not in state_dict:
            raise ValueError("this state was saved by a scheduler that no config described")
        self.step(state_dict["last_batch_iteration"])

    def _options(self) -> list[dict[str, Any]]:
        return [
            self._schedule.options(self.last_batch_iteration, group, float(rate))
            for group, rate in enumerate(self.base_lrs)
        ]
