"""DeepSpeed's schedules, and their scheduler. Iteration -1 is the time before the first step."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal

from pydantic import Field
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from sharded_optim.integrations.deepspeed.config.fields import (
    Amount,
    AnyCase,
    Beta,
    Count,
    Natural,
    Positive,
    Section,
    Whole,
)
from sharded_optim.integrations.deepspeed.config.verdicts import ConfigError

Rates = Amount | list[Amount]  # For all groups, or for each.
Momenta = Beta | list[Beta]


def _of_group(value: float | list[float], group: int) -> float:
    return value[group] if isinstance(value, list) else value


class Schedule(Section):
    last_batch_iteration: Annotated[Whole, Field(ge=-1)] = -1

    @property
    def sets_rate(self) -> bool:
        """Whether the optimizer's own rate plays no part."""
        return False

    def options(self, iteration: int, group: int, base_rate: float) -> dict[str, Any]:
        """What to set in a group whose rate was `base_rate` when the scheduler was built."""
        raise NotImplementedError


class _Warming(Schedule):
    # Transformers fills in 0 by default. DeepSpeed counts any length below 2 as 2.
    warmup_num_steps: Natural = 1000
    warmup_type: Annotated[Literal["log", "linear"], AnyCase] = "log"

    @property
    def warmup(self) -> int:
        return max(2, self.warmup_num_steps)

    def height(self, iteration: int) -> float:
        """Returns where the rate is between its lowest and its highest, from 0 to 1."""
        if iteration <= 0 or iteration >= self.warmup:
            return float(iteration > 0)
        if self.warmup_type == "log":
            return math.log(iteration + 1, self.warmup)
        return iteration / self.warmup


class WarmupLR(_Warming):
    warmup_min_lr: Rates = 0.0
    warmup_max_lr: Rates | None = None

    @property
    def sets_rate(self) -> bool:
        return self.warmup_max_lr is not None

    def options(self, iteration: int, group: int, base_rate: float) -> dict[str, Any]:
        low = _of_group(self.warmup_min_lr, group)
        high = base_rate if self.warmup_max_lr is None else _of_group(self.warmup_max_lr, group)
        return {"lr": low + (high - low) * self.height(iteration)}


class WarmupDecayLR(WarmupLR):
    total_num_steps: Count = 1
    warmup_max_lr: Rates | None = 1e-3

    required = ("total_num_steps",)

    def height(self, iteration: int) -> float:
        if iteration < self.warmup:
            return super().height(iteration)
        return max(0, self.total_num_steps - iteration) / max(1, self.total_num_steps - self.warmup)


class WarmupCosineLR(_Warming):
    total_num_steps: Count = 1
    warmup_min_ratio: Amount = 0.0
    cos_min_ratio: Amount = 1e-4

    required = ("total_num_steps",)

    def options(self, iteration: int, group: int, base_rate: float) -> dict[str, Any]:
        if iteration < 0:
            return {"lr": 0.0}
        if iteration < self.warmup:
            floor, height = self.warmup_min_ratio, self.height(iteration)
        else:
            done = (iteration + 1 - self.warmup) / max(1, self.total_num_steps - self.warmup)
            floor, height = self.cos_min_ratio, (1 + math.cos(math.pi * min(1, done))) / 2
        return {"lr": base_rate * (floor + (1 - floor) * height)}


class OneCycle(Schedule):
    cycle_min_lr: Rates = 0.0
    cycle_max_lr: Rates = 0.0
    decay_lr_rate: Amount = 0.0
    cycle_first_step_size: Positive = 2000
    cycle_second_step_size: Amount | None = None
    cycle_first_stair_count: Natural = 0
    cycle_second_stair_count: Natural | None = None
    decay_step_size: Amount = 0
    cycle_momentum: bool = True
    cycle_min_mom: Momenta = 0.8
    cycle_max_mom: Momenta = 0.9
    decay_mom_rate: Amount = 0.0

    required = ("cycle_min_lr", "cycle_max_lr")

    @property
    def sets_rate(self) -> bool:
        return True

    def options(self, iteration: int, group: int, base_rate: float) -> dict[str, Any]:
        low, high = _of_group(self.cycle_min_lr, group), _of_group(self.cycle_max_lr, group)
        light, heavy = _of_group(self.cycle_min_mom, group), _of_group(self.cycle_max_mom, group)
        rise = self.cycle_first_step_size
        fall = rise if self.cycle_second_step_size is None else self.cycle_second_step_size
        if iteration < 0:
            rate, momentum = low, light
        elif iteration < rise + fall:
            height = self._height((iteration + 1) % (rise + fall), rise, fall)
            rate, momentum = low + (high - low) * height, heavy - (heavy - light) * height
        else:
            past = iteration + 1 - (rise + fall)
            periods = past / self.decay_step_size if self.decay_step_size else 0
            rate = low / (1 + self.decay_lr_rate * periods)
            momentum = heavy * (1 + self.decay_mom_rate * periods)
        # DeepSpeed replaces the second beta too.
        return {"lr": rate, "betas": (momentum, 0.99)} if self.cycle_momentum else {"lr": rate}

    def _height(self, position: float, rise: float, fall: float) -> float:
        stairs, climbed, length = self.cycle_first_stair_count, position, rise
        if position > rise:
            climbed, length = rise + fall - position, fall
            if self.cycle_second_stair_count is not None:
                stairs = self.cycle_second_stair_count
        return math.floor(climbed * stairs / length) / stairs if stairs else climbed / length


SCHEDULES: dict[str, type[Schedule]] = {
    kind.__name__.lower(): kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR, OneCycle)
}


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
