"""Runs the GPU tests and benchmarks that have not passed yet, by the output folder's record."""

from __future__ import annotations

import argparse
import hashlib
import signal
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_check.groups import GROUPS, Part, packages_for, rehearsal_of
from benchmarks.gpu_check.record import Record
from benchmarks.gpu_check.report import summary
from benchmarks.gpu_check.running import ROOT, run_parts


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--groups", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    add("--output", type=Path, default=Path("runs/gpu-check"), help="the folder for the report")
    add("--limit", type=float, default=540, help="seconds for this call")
    add("--keep-passes", action="store_true", help="count what passed before the source changed")
    add("--packages", action="store_true", help="only list the packages that the groups need")
    add("--rehearse", action="store_true", help="try the check itself on a CPU, always afresh")
    return parser


def list_packages(parts: Sequence[Part]) -> list[str]:
    """Prints the packages that these parts need, and returns those that are missing."""
    needed = packages_for(parts)
    missing = [name for name in needed if find_spec(name) is None]
    print(f"Packages needed: {', '.join(needed)}")
    print(f"Packages missing: {', '.join(missing) or 'none'}", flush=True)
    return missing


def require_cpu_kernels() -> None:
    """Without them, offload to the host would be tested and timed on plain torch."""
    try:
        import_module("sharded_optim.kernels.cpu._native")
    except ImportError as error:
        sys.exit(
            f"the package or its C++ extension did not load ({error}): install what is missing, "
            "and build the extension with `pip install --no-build-isolation --no-deps -e .`"
        )


def digest_of_source() -> str:
    digest = hashlib.sha256()
    for folder in ("sharded_optim", "tests", "benchmarks"):
        for file in sorted((ROOT / folder).rglob("*")):
            if file.suffix in (".py", ".h", ".cpp"):
                digest.update(file.read_bytes())
    return digest.hexdigest()[:12]


def main(arguments: Sequence[str] | None = None) -> int:
    start, flags = time.monotonic(), build_parser().parse_args(arguments)
    parts = [part for group in dict.fromkeys(flags.groups) for part in GROUPS[group]]
    missing = list_packages(parts)
    if flags.packages:
        return int(bool(missing))
    require_cpu_kernels()

    # These need packages that may be missing, so they come after the list.
    from benchmarks.common import default_device, describe_machine
    from sharded_optim.cores import cores_per_rank

    path = flags.output / "gpu-check.json"
    if flags.rehearse:
        parts, path = rehearsal_of(parts), flags.output / "rehearsal.json"
        path.unlink(missing_ok=True)
    elif default_device().type != "cuda":
        sys.exit("torch sees no GPU: use --rehearse to try the check itself")
    flags.output.mkdir(parents=True, exist_ok=True)
    machine = describe_machine(default_device())
    Record.read(path).begin_call(digest_of_source(), machine, flags.keep_passes)

    seconds = flags.limit - (time.monotonic() - start)
    all_passed = run_parts(parts, path, seconds, cores_per_rank())
    print(f"\n{summary(Record.read(path), [part.name for part in parts])}\n")
    print(f"The report is {path.with_suffix('.md')}")
    if not all_passed:
        print(f"Not everything has passed. A call that finds {path.name} in its folder goes on.")
    return int(not all_passed)


if __name__ == "__main__":
    # Unwinding stops the command that is running, which is in a process group of its own.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
