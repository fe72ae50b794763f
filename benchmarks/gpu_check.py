"""Runs the GPU tests and benchmarks, goes on past a failure, and writes all results to a file."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.common import default_device, describe_machine

ROOT = Path(__file__).parent.parent
PYTEST = "pytest -q --tb=short -p no:cacheprovider --bare"


class Part(NamedTuple):
    """A module to run, with its arguments on a GPU and those of the rehearsal on a CPU."""

    command: str
    on_gpu: str
    rehearsal: str


# These run side by side: most of their time goes into compiling and starting ranks.
TESTS = [
    Part(f"{PYTEST} -k triton tests/test_kernels.py tests/test_requantization.py", "", "--co -q"),
    Part(f"{PYTEST} -m gpu tests/test_gpu.py", "", ""),
    Part(f"{PYTEST} -m gpu tests --ignore tests/test_gpu.py", "", ""),
]
BENCHMARKS = [
    Part("benchmarks.bandwidth", "--model 550M", "--model tiny --rounds 1"),
    Part("benchmarks.step", "--model 550M --rounds 7", "--model tiny --rounds 1"),
    Part("benchmarks.lora_step", "--rounds 5", "--model tiny --rounds 1"),
    Part("benchmarks.offload", "--model 550M --no-files", "--model tiny --rounds 1"),
]


class Result(NamedTuple):
    command: str
    verdict: str
    seconds: float
    output: str


def run(command: str, limit: float) -> Result:
    start = time.monotonic()
    with tempfile.TemporaryFile("w+") as log:
        arguments = [sys.executable, "-u", "-m", *command.split()]
        job = subprocess.Popen(arguments, cwd=ROOT, stdout=log, stderr=log, process_group=0)
        try:
            verdict = "passed" if job.wait(limit) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            if job.returncode is None:
                os.killpg(job.pid, signal.SIGKILL)
                job.wait()
        log.seek(0)
        return Result(command, verdict, time.monotonic() - start, log.read())


def check(groups: Sequence[Sequence[str]], output: Path, limit: float) -> bool:
    """A group's commands run at once, and leave time for the rest. Returns whether all passed."""
    output.parent.mkdir(parents=True, exist_ok=True)
    all_passed, deadline = True, time.monotonic() + limit
    with output.open("w") as file, ThreadPoolExecutor() as pool:
        print(f"# {describe_machine(default_device())}", file=file, flush=True)
        for number, group in enumerate(groups):
            left, share = deadline - time.monotonic(), 1 if number == len(groups) - 1 else 0.6
            for result in pool.map(run, group, [left * share] * len(group)):
                title = f"{result.command}: {result.verdict} in {result.seconds:.0f} s"
                print(title, flush=True)
                print(f"\n## {title}\n\n{result.output}", file=file, flush=True)
                all_passed &= result.verdict == "passed"
    return all_passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("runs/gpu-check.md"))
    parser.add_argument("--limit", type=float, default=470, help="seconds for the whole check")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, and no GPU needed")
    flags = parser.parse_args()
    if not (flags.rehearse or torch.cuda.is_available()):
        parser.error("torch sees no GPU: use --rehearse to try the check itself")

    def command(part: Part) -> str:
        return f"{part.command} {part.rehearsal if flags.rehearse else part.on_gpu}"

    groups = [list(map(command, TESTS)), *([command(part)] for part in BENCHMARKS)]
    all_passed = check(groups, flags.output, flags.limit)
    print(f"The results are in {flags.output}")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
