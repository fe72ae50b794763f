"""A byte-level Llama trained from scratch on Python's manual, by AdamW, Muon and int8 Muon.

Each is tried at three rates. The best one, by held-out loss, is then run with further seeds.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

import sharded_optim as so
from benchmarks.common import describe_machine, print_table
from sharded_optim.cli import models
from sharded_optim.cli.data.corpus import default_text
from sharded_optim.cli.data.sequences import batches, model_inputs

BATCH, SEQ_LEN, POINTS = 16, 64, 10
SHARED: dict[str, Any] = {"weight_decay": 0.01, "max_grad_norm": 1.0}
BETAS = 0.9, 0.95


def adamw(model: Any, lr: float) -> Any:
    return so.AdamW(model.parameters(), lr, BETAS, **SHARED)


def muon(model: Any, lr: float, exp_avg: str = "fp32") -> Any:
    """With this scaling one rate serves both rules."""
    options = {"adjust_lr_fn": "match_rms_adamw", "adamw": {"betas": BETAS}, **SHARED}
    return so.Muon(model, lr, precision=so.Precision(exp_avg), **options)


CANDIDATES: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "AdamW": (adamw, (8e-4, 2e-3, 5e-3)),
    "Muon": (muon, (5e-3, 1.2e-2, 3e-2)),
    "Muon, int8": (partial(muon, exp_avg="int8"), (5e-3, 1.2e-2, 3e-2)),
}


def run(make: Callable[..., Any], lr: float, seed: int, steps: int) -> list[float]:
    """Returns the held-out loss at even intervals. The rate warms up, and then falls to 0."""
    torch.manual_seed(seed)
    model, tokenizer = models.load(models.TINY, torch.float32)
    train, held_out = default_text(tokenizer, SEQ_LEN, held_out=0.1)
    optimizer, scored, losses = make(model, lr), model_inputs(list(held_out[::4])), []
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))
    )
    for step, rows in zip(range(1, steps + 1), batches(train, BATCH, seed), strict=False):
        model(**model_inputs(rows), use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        if step % (steps // POINTS) == 0:
            with torch.no_grad():
                losses.append(float(model(**scored).loss))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--plot", type=Path, default=Path("runs/muon.png"))
    flags = parser.parse_args()
    print(describe_machine(torch.device("cpu")))
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes, rows = figure.subplots(), []
    for name, (make, rates) in CANDIDATES.items():
        tried = {lr: run(make, lr, 0, flags.steps) for lr in rates}
        best = min(rates, key=lambda lr: tried[lr][-1])
        curves = [
            tried[best],
            *(run(make, best, seed, flags.steps) for seed in range(1, flags.seeds)),
        ]
        means = list(map(statistics.mean, zip(*curves, strict=True)))
        steps = [flags.steps // POINTS * (point + 1) for point in range(len(means))]
        axes.plot(steps, means, label=f"{name}, rate {best:g}")
        by_rate = ", ".join(f"{lr:g}: {losses[-1]:.3f}" for lr, losses in tried.items())
        rows.append([name, by_rate, ", ".join(f"{curve[-1]:.3f}" for curve in curves)])
    print_table("Held-out loss at the end", ["optimizer", "by rate", "best rate, by seed"], rows)
    axes.set(xlabel="step", ylabel="held-out loss")
    axes.legend()
    flags.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(flags.plot, dpi=90)


if __name__ == "__main__":
    main()
