"""Entry point: parses flags, starts ranks if asked to, and reports mistakes in one line."""

from __future__ import annotations

import argparse
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from sharded_optim import signals
from sharded_optim.bootstrap import detect_launcher
from sharded_optim.cli import check, run
from sharded_optim.cli.errors import USAGE_STATUS, UsageError, require_packages
from sharded_optim.cli.flags import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    try:
        with signals.interruptible():
            return _run(list(sys.argv[1:] if argv is None else argv))
    except UsageError as error:
        if os.environ.get("LOCAL_RANK", "0") != "0":
            # Local rank 0 usually has the same to say, and its exit ends this process first.
            time.sleep(5)
        print(f"sharded-optim: error: {error}", file=sys.stderr)
        return USAGE_STATUS
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _run(argv: list[str]) -> int:
    flags = build_parser().parse_args(argv)
    if flags.command == "check":
        return check.run(flags)
    if flags.command == "run":
        return run.run(flags.words)
    if flags.command == "train":
        return _train(flags, argv)
    if flags.command == "plan":
        require_packages("transformers")
        from sharded_optim.cli import plan

        plan.run(flags)
    else:
        from sharded_optim.cli import checkpoints

        checkpoints.run(flags)
    return 0


def _train(flags: argparse.Namespace, argv: list[str]) -> int:
    require_packages("transformers", "matplotlib", "tqdm")
    if flags.data or flags.eval_data:
        require_packages("datasets")
    if flags.lora_rank is not None:
        require_packages("peft")
    if flags.tensorboard:
        flags.report_to = [*flags.report_to, "tensorboard"]
    for tracker in flags.report_to:
        require_packages(tracker, extra=tracker)
    if flags.output is None and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0")):
        raise UsageError("--output is needed, so that a restarted job finds its checkpoints")
    flags.output = flags.output or Path("runs", time.strftime("%Y%m%d-%H%M%S"))

    from sharded_optim.cli import train

    if flags.show_data is not None:
        train.show_data(flags)
        return 0
    ranks = _ranks_to_start(flags.nproc)
    if ranks == 1 and (flags.max_restarts == 0 or detect_launcher(os.environ) is not None):
        return train.run(flags)
    # Mistakes are found here, once, where the launcher does not bury them in its own report.
    train.rehearse(flags, ranks)
    sys.stdout.flush()
    launcher = [sys.executable, "-m", "sharded_optim.cli.launcher", f"--nproc-per-node={ranks}"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    launcher += [f"--max-restarts={flags.max_restarts}"]
    worker = ["-m", "--", "sharded_optim", *argv, "--nproc=1", f"--output={flags.output}"]
    # torchrun would kill the ranks 30 seconds after a signal, when they may still be saving.
    defaults = {"OMP_NUM_THREADS": "1", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3600"}
    os.execve(sys.executable, launcher + worker, defaults | dict(os.environ))


def _ranks_to_start(nproc: int | str | None) -> int:
    gpus = torch.cuda.device_count()
    if detect_launcher(os.environ) is not None:
        if nproc not in (None, 1, "auto"):
            raise UsageError("--nproc starts ranks itself: leave it out under a launcher")
        return 1
    ranks = (gpus or 2) if nproc == "auto" else int(nproc or 1)
    if 0 < gpus < ranks:
        raise UsageError(f"--nproc {ranks} needs {ranks} GPUs, and this machine has {gpus}")
    return ranks
