"""What low-precision moments cost on a real run: a byte-level Llama on Python's manual.

Each optimizer trains its own model. Beside it, torch's fp32 AdamW is fed the same gradients, and
the two updates are compared: held-out loss alone hides a bad format.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor

import sharded_optim as so
from benchmarks.common import describe_machine, print_table
from benchmarks.step import eight_bit_peers
from sharded_optim.cli import models
from sharded_optim.cli.data.corpus import default_text
from sharded_optim.cli.data.sequences import batches, model_inputs

SETTINGS: dict[str, Any] = {"lr": 3e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
BATCH, SEQ_LEN = 8, 64


class Run(NamedTuple):
    held_out_loss: float
    errors: list[float]  # |u - u_fp32| / |u_fp32| at each step
    peak: float  # The run's largest element of u over that of u_fp32


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def run(make: Callable[..., Any], seed: int, steps: int) -> Run:
    torch.manual_seed(seed)
    model, tokenizer = models.load(models.TINY, torch.float32)
    train, held_out = default_text(tokenizer, SEQ_LEN, held_out=0.1)
    params = list(model.parameters())
    optimizer = make(params, **SETTINGS)
    shadow = torch.zeros_like(flat(params))
    exact = torch.optim.AdamW([shadow], fused=True, **SETTINGS)
    errors, largest, largest_exact = [], 0.0, 0.0
    for _, rows in zip(range(steps), batches(train, BATCH, seed), strict=False):
        model(**model_inputs(rows), use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        shadow.zero_().grad = flat(param.grad for param in params)
        exact.step()
        before = flat(params)
        optimizer.step()
        optimizer.zero_grad()
        update = flat(params) - before
        errors.append(float((update - shadow).norm() / shadow.norm()))
        largest = max(largest, float(update.abs().max()))
        largest_exact = max(largest_exact, float(shadow.abs().max()))
    with torch.no_grad():
        loss = model(**model_inputs(list(held_out)), use_cache=False).loss
    return Run(float(loss), errors, largest / largest_exact)


def plot(results: dict[str, list[Run]], path: Path) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    losses, errors, peaks = figure.subplots(1, 3)
    for row, (name, runs) in enumerate(results.items()):
        color = f"C{row}"
        losses.plot([r.held_out_loss for r in runs], [name] * len(runs), "o", color=color)
        peaks.plot([r.peak for r in runs], [row] * len(runs), "o", color=color)
        if row > 0:
            errors.plot(torch.tensor([r.errors for r in runs]).mean(dim=0), color=color, lw=0.8)
    losses.set(xlabel="held-out loss, a dot a seed")
    errors.set(xlabel="step", ylabel="update error against fp32", yscale="log", ylim=(1e-3, None))
    peaks.set(xlabel="largest step over fp32's", yticks=range(len(results)))
    peaks.set_yticklabels(list(results))
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("runs/quality.png"))
    flags = parser.parse_args()
    print(describe_machine(torch.device("cpu")))
    candidates = {
        f"ours, {name}": partial(so.AdamW, precision=so.Precision(name, name))
        for name in ("fp32", "bf16", "fp8", "int8")
    } | eight_bit_peers(torch.device("cpu"), None)
    results = {
        name: [run(make, seed, flags.steps) for seed in range(flags.seeds)]
        for name, make in candidates.items()
    }
    rows = []
    for name, runs in results.items():
        losses = [r.held_out_loss for r in runs]
        loss = f"{statistics.mean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f})"
        error, peak = max(r.errors[-1] for r in runs), max(r.peak for r in runs)
        rows.append([name, loss, f"{error:.3f}", f"{peak:.2f}"])
    header = ["moments", "held-out loss: mean (range)", "update error", "largest step"]
    print_table("Error at the last step, and the worst seed's error and step", header, rows)
    flags.plot.parent.mkdir(parents=True, exist_ok=True)
    plot(results, flags.plot)


if __name__ == "__main__":
    main()
