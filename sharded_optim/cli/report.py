"""What a training run prints and leaves behind."""

from __future__ import annotations

import json
import math
import re
import resource
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, get_args

import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from sharded_optim.cli.errors import trying_to
from sharded_optim.cli.trackers import TRACKERS
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.waits import Cause


class PhaseClock:
    def __init__(self, device: torch.device) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._device = device

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.seconds[phase] += time.perf_counter() - start


class StepLog:
    """The progress bar, metrics.jsonl, the trackers and the plot of the loss."""

    def __init__(self, flags: Namespace, done: int, held_out_before: float) -> None:
        """Lines of the steps that will be repeated are dropped, and any that a crash cut short."""
        self._path = flags.output / "metrics.jsonl"
        lines = self._path.read_bytes().split(b"\n") if done and self._path.exists() else []
        self._losses: dict[int, float] = {}
        self._held_out = {0: held_out_before}
        size = 0
        with suppress(ValueError, LookupError, TypeError):
            for line in lines[:-1]:
                if (record := json.loads(line))["step"] > done:
                    break
                self._losses[record["step"]], size = record["loss"], size + len(line) + 1
                if "held_out_loss" in record:
                    self._held_out[record["step"]] = record["held_out_loss"]
        with trying_to(f"write {self._path}"), self._path.open("a") as file:
            file.truncate(size)
        self._trackers = []
        for name in dict.fromkeys(flags.report_to):
            with trying_to(f"report to {name}"):
                self._trackers.append(TRACKERS[name](flags, done))
        if not done:
            self.add_held_out(0, held_out_before)
        self._bar = tqdm(total=flags.steps, initial=done, desc="training", unit="step")

    def add(self, metrics: Mapping[str, float]) -> None:
        # JSON has no inf or NaN, and a skipped step's norm is one of them.
        record = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
        with trying_to(f"write {self._path}"), self._path.open("a") as file:
            print(json.dumps(record), file=file)
        figures = dict(metrics)
        step = int(figures.pop("step"))
        if "held_out_loss" in figures:
            self.add_held_out(step, figures.pop("held_out_loss"))
        self._losses[step] = metrics["loss"]
        self._bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
        self._bar.update()
        for tracker in self._trackers:
            tracker.add(step, {f"train/{key}": value for key, value in figures.items()})

    def add_held_out(self, step: int, loss: float) -> None:
        self._held_out[step] = loss
        for tracker in self._trackers:
            tracker.add(step, {"held_out/loss": loss})

    def close(self) -> None:
        self._bar.close()
        for tracker in self._trackers:
            tracker.close()

    def plot(self, path: Path) -> None:
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(list(self._losses), list(self._losses.values()), ".-", label="training batch")
        style = "D-" if len(self._held_out) > 2 else "D"  # Two points say nothing of the way.
        axes.plot(list(self._held_out), list(self._held_out.values()), style, label="held out")
        axes.set(xlabel="step", ylabel="loss (nats a token)")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(path, dpi=120)


class Memory(NamedTuple):
    """One rank's, in bytes."""

    state: int
    device: int  # The peak, or 0 on a CPU.
    host: int  # The peak.
    disk: int

    @classmethod
    def measure(cls, optimizer: ShardedOptimizer, device: torch.device) -> Memory:
        on_device = torch.cuda.max_memory_allocated(device) if device.type == "cuda" else 0
        on_host = _peak_resident_bytes()
        return cls(optimizer.state_bytes(), on_device, on_host, Access(optimizer).bytes_on_disk)


def _peak_resident_bytes() -> int:
    """`getrusage` also counts the process that started this one, but some sandboxes lack VmHWM."""
    own = re.search(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())
    return 1024 * (int(own[1]) if own else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def plain_state_bytes(model: torch.nn.Module) -> int:
    """Unsharded AdamW's: two fp32 moments, and an fp32 master under a 16-bit weight."""
    trained = (param for param in model.parameters() if param.requires_grad)
    return sum(param.numel() * (8 if param.dtype == torch.float32 else 12) for param in trained)


def _gigabytes(sizes: Iterable[int]) -> str:
    largest = max(sizes)
    return f"{largest / 1e9:,.3f} GB" if largest else "none"


def _times(seconds: Iterable[tuple[str, float]]) -> str:
    return ", ".join(f"{name} {spent:.1f} s" for name, spent in seconds)


class Summary(NamedTuple):
    held_out: tuple[float, float]
    seconds: Mapping[str, float]
    waited: Mapping[Cause, float]  # The part of those seconds in which this rank could not go on.
    backend: str
    memory: Sequence[Memory]  # By rank.
    plain_state_bytes: int
    skipped_steps: int
    output: Path

    def __str__(self) -> str:
        state, *peaks = zip(*self.memory, strict=True)
        by_rank = ", ".join(f"{size:,}" for size in state)
        plain = f"plain AdamW on the same parameters: {self.plain_state_bytes:,} on each"
        device, host, disk = map(_gigabytes, peaks)
        rows = {
            "held-out loss": "{:.4f} before, {:.4f} after".format(*self.held_out),
            "time": _times(self.seconds.items()),
            "waited for": _times((cause, self.waited.get(cause, 0)) for cause in get_args(Cause)),
            "backend": self.backend,
            "state per rank": f"{by_rank} bytes ({plain})",
            "peak per rank": f"device {device}, host {host}, disk {disk}",
            "skipped steps": self.skipped_steps,
            "written to": f"{self.output} (model, metrics.jsonl, loss.png)",
        }
        return "\n".join(f"{name:<16}{value}" for name, value in rows.items())
