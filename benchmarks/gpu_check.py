"""Runs the GPU tests and benchmarks, goes on past a failure, and writes all results to a file."""

from __future__ import annotations

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.common import default_device, describe_machine
from sharded_optim.cores import cores_per_rank

ROOT = Path(__file__).parent.parent
PYTEST = "pytest -q --tb=short -p no:cacheprovider --bare"
GRACE = 5  # The most seconds of a command's limit that are kept for it to stop in.


class Part(NamedTuple):
    """A module to run, with its arguments on a GPU and those of the rehearsal on a CPU."""

    command: str
    on_gpu: str
    rehearsal: str


def tests(markers: str, words: str = "", rehearsal: str = "") -> Part:
    """Selects by markers and by words in the tests' names, wherever their files are."""
    selection = ["-m", markers, *(["-k", words] if words else [])]
    return Part(f"{PYTEST} {shlex.join(selection)}", "", rehearsal)


# Parts run in order of priority, since the limit may cut off the last. The first checks that NCCL
# ranks can share a card, which the later NCCL tests need.
ONE_CARD = "share_one_card"
FIRST_TEST = tests("nccl", ONE_CARD)
# LoRA-Pro, offload, steps with no sync, torch.compile, changing settings under CUDA graphs, and
# grouped quantization. They get processes of their own, so as not to wait behind the rest.
FEATURES = (
    "lora or offload or real_streams or on_a_gpu or never_waits or compiled or replays or grouped"
)
PRIORITY_TESTS = [
    tests("nccl or (gpu and not slow)", f"({FEATURES}) and not {ONE_CARD}"),
    tests("nccl", f"not ({FEATURES} or {ONE_CARD})"),
]
PRIORITY_BENCHMARKS = [
    Part("benchmarks.gpu_goals", "", "--models tiny tiny --rounds 1"),
    Part("benchmarks.host", "--rounds 21", "--rounds 1 --no-launches"),
    Part(
        "benchmarks.step",
        "--cases graphs fp32 groups requantization",
        "--model tiny --rounds 1 --cases fp32",
    ),
    Part("benchmarks.grouped_product", "", "--tokens 8 --shapes 64x64 --rounds 1"),
    Part("benchmarks.lora_step", "--rounds 5", "--model tiny --rounds 1"),
    Part("benchmarks.muon_step", "--ranks", "--model tiny --rounds 1 --ranks --one-rank"),
    Part("benchmarks.offload", "--model 550M --no-files", "--model tiny --rounds 1"),
]
REMAINING_TESTS = [
    tests("triton and not gpu and not slow", rehearsal="--co -q"),
    tests("gpu and not nccl and not slow", f"not ({FEATURES})"),
]
LARGE_TESTS = tests("gpu and slow and not nccl")  # One at a time, for memory.
STEP_CASES = "fp32 bf16 int8 smallest lamb adam_mini"
REMAINING_BENCHMARKS = [
    Part("benchmarks.bandwidth", "--model 550M", "--model tiny --rounds 1"),
    Part(
        "benchmarks.step",
        f"--model 550M --rounds 5 --cases {STEP_CASES}",
        "--model tiny --rounds 1",
    ),
]


def schedule(shares: int, is_rehearsal: bool) -> list[list[str]]:
    """The groups of commands, in order. A benchmark has the machine to itself."""

    def command(part: Part) -> str:
        return f"{part.command} {part.rehearsal if is_rehearsal else part.on_gpu}"

    def side_by_side(parts: list[Part]) -> list[str]:
        # Most of a test's time goes into compiling and starting ranks.
        return [f"{command(p)} --share {i + 1}/{shares}" for p in parts for i in range(shares)]

    return [
        [command(FIRST_TEST)],
        side_by_side(PRIORITY_TESTS),
        *([command(part)] for part in PRIORITY_BENCHMARKS),
        [*side_by_side(REMAINING_TESTS), command(LARGE_TESTS)],
        *([command(part)] for part in REMAINING_BENCHMARKS),
    ]


class Result(NamedTuple):
    command: str
    verdict: str
    seconds: float
    output: str


def run(command: str, limit: float, is_alone: bool) -> Result:
    start, grace = time.monotonic(), min(GRACE, limit / 2)
    env = os.environ | ({} if is_alone else {"OMP_NUM_THREADS": "1"})
    with tempfile.TemporaryFile("w+") as log:
        arguments = [sys.executable, "-u", "-m", *shlex.split(command)]
        job = subprocess.Popen(
            arguments, cwd=ROOT, env=env, stdout=log, stderr=log, process_group=0
        )
        try:
            verdict = "passed" if job.wait(limit - grace) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
            job.send_signal(signal.SIGINT)  # pytest then prints the failures so far.
            with suppress(subprocess.TimeoutExpired):
                job.wait(grace)
        finally:
            with suppress(ProcessLookupError):  # Its ranks may outlive it.
                os.killpg(job.pid, signal.SIGKILL)
            job.wait()
        log.seek(0)
        return Result(command, verdict, time.monotonic() - start, log.read())


def check(groups: Sequence[Sequence[str]], output: Path, limit: float) -> bool:
    """A group's commands run at once, and leave time for the rest. Returns whether all passed."""
    output.parent.mkdir(parents=True, exist_ok=True)
    all_passed, deadline = True, time.monotonic() + limit
    with output.open("w") as file, ThreadPoolExecutor(max(map(len, groups))) as pool:
        print(f"# {describe_machine(default_device())}", file=file, flush=True)
        for number, group in enumerate(groups):
            left, share = deadline - time.monotonic(), 1 if number == len(groups) - 1 else 0.6
            for result in pool.map(
                partial(run, limit=left * share, is_alone=len(group) == 1), group
            ):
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

    # A shell's background job ignores SIGINT, and our commands would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    shares = min(max(cores_per_rank() // 4, 1), 4)
    all_passed = check(schedule(shares, flags.rehearse), flags.output, flags.limit)
    print(f"The results are in {flags.output}")
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
