"""AdamW, LAMB and Adam-mini on one real run: SmolLM2-135M fine-tuned on Python's manual."""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.common import describe_machine, print_table
from sharded_optim.cli import parallel, train
from sharded_optim.cli.flags import build_parser
from sharded_optim.cli.report import PhaseClock
from sharded_optim.cli.trainer import Trainer

RULES = ("adamw", "lamb", "adam-mini")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `train`.")
    parser.add_argument("--plot", type=Path, default=Path("runs/rules.png"))
    own, rest = parser.parse_known_args()
    common = ["train", "--model=HuggingFaceTB/SmolLM2-135M", "--steps=30", "--batch-size=2"]
    common += ["--eval-sequences=12"]
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(describe_machine(device))
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes, rows = figure.subplots(), []
    for rule in RULES:
        flags = build_parser().parse_args([*common, "--output=.", *rest, f"--optimizer={rule}"])
        job = train.prepare(flags, 1, device)
        trainer = Trainer(job, flags, device, PhaseClock(device), parallel.Grid(0, 1, 1))
        losses = {0: trainer.held_out_loss()}
        for step in range(1, flags.steps + 1):
            trainer.step()
            if step % max(1, flags.steps // 5) == 0 or step == flags.steps:
                losses[step] = trainer.held_out_loss()
        axes.plot(list(losses), list(losses.values()), marker="o", label=rule)
        size = trainer.optimizer.state_bytes() / job.model.num_parameters()
        rows.append([rule, f"{losses[0]:.3f}", f"{losses[flags.steps]:.3f}", f"{size:.2f}"])
    print_table("Held-out loss", ["rule", "before", "after", "state bytes a parameter"], rows)
    axes.set(xlabel="step", ylabel="held-out loss (nats a token)")
    axes.grid(alpha=0.3)
    axes.legend()
    own.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(own.plot, dpi=90)


if __name__ == "__main__":
    main()
