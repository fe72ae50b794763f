"""The host's share of a step, on 110 tensors so tiny that the kernels take little time.

Ours clips, skips non-finite steps and follows a changing rate. torch's fused AdamW does none of it.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sharded_optim as so
from benchmarks.common import Llama, default_device, describe_machine, print_table, time_in_turn

TINY = Llama(8, 16, 12, 2, 2, vocabulary=16, is_tied=True)
RULES: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "AdamW": so.AdamW,
    "LAMB": so.Lamb,
    "Adam-mini": lambda named, **options: so.AdamMini(named, dim=8, n_heads=2, **options),
    "Lion": so.Lion,
    "SGD": lambda named, **options: so.SGD(named, momentum=0.9, **options),
}


def scheduled_step(
    rule: str, device: torch.device, backend: str, llama: Llama = TINY
) -> Callable[[], None]:
    named = list(llama.parameters(torch.float32, device).items())
    optimizer, calls = RULES[rule](named, max_grad_norm=1e-3, backend=backend), itertools.count(1)

    def step() -> None:
        optimizer.param_groups[0]["lr"] = 1e-3 / next(calls)
        optimizer.step()

    return step


class _Operations(TorchDispatchMode):
    """Counts those that compute or copy, and leaves out views and the profiler's marks."""

    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.namespace == "aten" and not func.is_view
        return func(*args, **(kwargs or {}))


def count_operations(step: Callable[[], None]) -> int:
    with _Operations() as operations:
        step()  # The mode itself makes this one plan anew.
        before = operations.count
        step()
    return operations.count - before


def count_launches(step: Callable[[], None]) -> int:
    from sharded_optim.kernels.triton import launcher

    step()
    with mock.patch.object(launcher, "launch", wraps=launcher.launch) as launch:
        step()
    return launch.call_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=101)
    parser.add_argument("--no-launches", action="store_true", help="leave out Triton")
    flags, device, rows = parser.parse_args(), default_device(), []
    if device.type == "cpu" and not flags.no_launches and "TRITON_INTERPRET" not in os.environ:
        # Triton reads this as it is imported, which importing torch's compiler has already done.
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "TRITON_INTERPRET": "1"})
    peer = torch.optim.AdamW(TINY.parameters(torch.float32, device).values(), fused=True)
    for rule in RULES:
        step = scheduled_step(rule, device, "auto")
        ours, theirs = time_in_turn({rule: step, "": peer.step}, flags.rounds, device, 10).values()
        ratio = statistics.median(b / a for a, b in zip(ours, theirs, strict=True))
        launches = (
            "" if flags.no_launches else count_launches(scheduled_step(rule, device, "triton"))
        )
        times = (f"{1000 * statistics.median(values):.0f}" for values in (ours, theirs))
        rows.append([rule, *times, f"{ratio:.2f}", count_operations(step), launches])
    header = ["rule", "µs", "torch fused, µs", "over ours", "torch operations", "Triton launches"]
    print_table(f"{describe_machine(device)}, {len(TINY.shapes())} tensors", header, rows)


if __name__ == "__main__":
    main()
