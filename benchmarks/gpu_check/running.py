"""Runs the parts that have not passed yet, one after another, until the time is up."""

from __future__ import annotations

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu_check.groups import Part, Tests
from benchmarks.gpu_check.record import COMMAND, Record, Verdict
from benchmarks.gpu_check.report import report

ROOT = Path(__file__).parents[2]
LARGEST_SHARE = 0.6  # Of a call's time, for one part while others wait.
OUTPUT = 20_000  # Characters kept from the end of a command's output.
NO_TESTS_LEFT = 5  # pytest's exit status.
PYTEST = (
    "pytest -q -rN --tb=short --no-summary --continue-on-collection-errors -p no:cacheprovider "
    "-p xdist.plugin --maxschedchunk=1 -p benchmarks.gpu_check.plugin "
    # A signal would not reach a test that waits for the GPU.
    "-p pytest_timeout --timeout=200 --timeout-method=thread"
)
PYTEST_ENV = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    # The workers and their ranks already fill the cores.
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def run_parts(parts: Sequence[Part], path: Path, seconds: float, cores: int) -> bool:
    """Adds to the record at `path`, and writes its report beside it. Returns whether all passed."""
    deadline, record = time.monotonic() + seconds, Record.read(path)
    unfinished = [part for part in parts if not record.has_passed(part.name)]
    waiting = deque(sorted(unfinished, key=lambda p: record.entries_of(p.name)[COMMAND].tries))
    record.write()
    try:
        while waiting and (left := deadline - time.monotonic()) > 0:
            part = waiting.popleft()
            limit = min(left, LARGEST_SHARE * seconds) if waiting else left
            # A benchmark would begin again, with less time than it has just had.
            if run_part(part, path, limit, cores) == Verdict.CUT_OFF and isinstance(part, Tests):
                waiting.append(part)
    finally:
        record = Record.read(path)
        path.with_suffix(".md").write_text(report(record))
    return all(record.has_passed(part.name) for part in parts)


def run_part(part: Part, path: Path, limit: float, cores: int) -> Verdict:
    """Runs and records one part's command, and returns the verdict on that command."""
    print(f"{part.name}: starting, with {limit:.0f} s", flush=True)
    start = time.monotonic()
    Record.read(path).start(part.name, COMMAND)
    if isinstance(part, Tests):
        status, output = _run_tests(part, path, limit, cores)
    else:
        status, output = _run_module(shlex.split(part.name), limit, {})
    record = Record.read(path)
    if status is None:
        verdict = Verdict.CUT_OFF
    elif isinstance(part, Tests):
        has_tests = len(record.entries_of(part.name)) > 1
        verdict = Verdict.PASSED if has_tests and status in (0, NO_TESTS_LEFT) else Verdict.FAILED
    else:
        verdict = Verdict.PASSED if status == 0 else Verdict.FAILED
    record.finish(part.name, COMMAND, verdict, time.monotonic() - start, output[-OUTPUT:])
    return verdict


def _run_tests(part: Tests, path: Path, limit: float, cores: int) -> tuple[int | None, str]:
    if missing := [file for file in part.files if not (ROOT / file).exists()]:
        return 1, f"{', '.join(missing)} not found: correct benchmarks/gpu_check/groups.py"
    workers = max(1, part.workers * min(cores, 16) // 16)
    with tempfile.TemporaryDirectory() as folder:
        earlier = shutil.copy(path, folder)
        options = [f"--part={part.name}", f"--record={path.absolute()}", f"--earlier={earlier}"]
        arguments = [*PYTEST.split(), f"-n{workers}", *options, *part.selection, *part.files]
        return _run_module(arguments, limit, PYTEST_ENV)


def _run_module(
    arguments: Sequence[str], limit: float, env: Mapping[str, str]
) -> tuple[int | None, str]:
    """Returns the exit status, which is None if the time ran out, and the output."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        job = subprocess.Popen(
            [sys.executable, "-u", "-m", *arguments],
            cwd=ROOT,
            env={**os.environ, **env},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )
        status: int | None = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = job.wait(limit)
        finally:
            with suppress(ProcessLookupError):  # Its ranks may outlive it.
                os.killpg(job.pid, signal.SIGKILL)
            job.wait()
        log.seek(0)
        return status, log.read()
