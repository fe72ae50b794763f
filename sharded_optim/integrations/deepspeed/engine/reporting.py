"""The engine's `tput_timer` and `monitor`, and what scripts read of the loss scale."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

_log = logging.getLogger("sharded_optim")
_WARM_UP_STEPS = 2  # As in DeepSpeed, the first updates are not timed.


class ThroughputTimer:
    """It times from one update to the next, so that it never has to wait for a GPU."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.epoch_count = self.global_step_count = 0
        self.total_elapsed_time = 0.0
        self._samples, self._last_update = 0, 0.0

    def update_epoch_count(self) -> None:
        self.epoch_count += 1

    def count_update(self) -> None:
        now = time.perf_counter()
        if self.global_step_count >= _WARM_UP_STEPS:
            self._samples += self.batch_size
            self.total_elapsed_time += now - self._last_update
        self.global_step_count, self._last_update = self.global_step_count + 1, now

    def avg_samples_per_sec(self) -> float:
        """As in DeepSpeed, it is minus infinity until there is a figure."""
        return self._samples / self.total_elapsed_time if self._samples else -math.inf


class Monitor:
    """There is no TensorBoard or W&B behind it, so events go to the log."""

    enabled = False

    def write_events(self, event_list: Iterable[tuple[str, Any, int]]) -> None:
        for name, value, step in event_list:
            _log.info("%s is %s at %s", name, value, step)


class ShownScale(NamedTuple):
    """It cannot be changed, since the engine would not follow."""

    cur_scale: float
    loss_scale: float
