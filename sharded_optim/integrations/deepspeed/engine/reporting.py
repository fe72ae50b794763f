"""The engine's `tput_timer` and `monitor`, and what scripts read of the loss scale."""

from __future__ import annotations

import csv
import importlib.util
import logging
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

Writer = Callable[[str, Any, int], None]  # It gets an event's name, value and step.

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
    """Rank 0 writes events to the config's TensorBoard, W&B and CSV logs. Our logger gets all."""

    def __init__(self, blocks: Mapping[str, Any]) -> None:
        self.enabled = bool(blocks)
        for key in blocks.keys() & {"tensorboard", "wandb"}:
            if importlib.util.find_spec(key) is None:
                raise ImportError(f"the config enables {key}: pip install {key}, or turn it off")
        is_first = not dist.is_initialized() or dist.get_rank() == 0
        self._writers = [_WRITERS[key](block) for key, block in blocks.items() if is_first]

    def write_events(self, event_list: Iterable[tuple[str, Any, int]]) -> None:
        for name, value, step in event_list:
            _log.info("%s is %s at %s", name, value, step)
            for write in self._writers:
                write(name, value, step)


def _tensorboard(block: Any) -> Writer:
    from torch.utils.tensorboard import SummaryWriter

    board = SummaryWriter(Path(block.output_path, block.job_name))

    def write(name: str, value: Any, step: int) -> None:
        board.add_scalar(name, value, step)
        board.flush()

    return write


def _wandb(block: Any) -> Writer:
    wandb = importlib.import_module("wandb")
    wandb.init(project=block.project, group=block.group, entity=block.team)
    return lambda name, value, step: wandb.log({name: value}, step=step)


def _csv(block: Any) -> Writer:
    folder = Path(block.output_path, block.job_name).absolute()
    folder.mkdir(parents=True, exist_ok=True)

    def write(name: str, value: Any, step: int) -> None:
        with (folder / f"{re.sub('[/ ]', '_', name)}.csv").open("a", newline="") as file:
            heading = [] if file.tell() else [("step", name.rpartition("/")[2])]
            csv.writer(file).writerows([*heading, (step, float(value))])

    return write


_WRITERS = {"tensorboard": _tensorboard, "wandb": _wandb, "csv_monitor": _csv}


class ShownScale(NamedTuple):
    """It cannot be changed, since the engine would not follow."""

    cur_scale: float
    loss_scale: float
