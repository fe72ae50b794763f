"""Each kernel's bytes a second, as a share of what a plain copy reaches on the same device."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

import sharded_optim as so
from benchmarks.common import (
    LLAMAS,
    Llama,
    default_device,
    describe_machine,
    print_table,
    quantized,
    time_in_turn,
)
from sharded_optim.kernels.work import Batch
from sharded_optim.optimizers.access import Access

F32, BF16 = torch.float32, torch.bfloat16
KERNELS = ("measure", "trial", "update", "requantize")


class Case(NamedTuple):
    rule: str
    weights: torch.dtype
    formats: tuple[str, ...] = ("fp32", "fp32")
    guard: bool = True  # Without it, the update measures the gradients on its way.
    scheme: tuple[str, int | None] | None = None

    def __str__(self) -> str:
        weights = "fp32" if self.weights == F32 else "bf16"
        if self.scheme is not None:
            weights = " rotated ".join(str(part) for part in self.scheme if part)
        guard = "" if self.guard else ", no guard"
        return f"{self.rule}, {weights} weights, {'/'.join(self.formats)}{guard}"

    def build(self, llama: Llama, device: torch.device, backend: str) -> Any:
        blocks = {"dim": llama.dim, "n_heads": llama.heads} if self.rule == "AdamMini" else {}
        named = llama.parameters(self.weights, device)
        if self.scheme is not None:
            named = {name: quantized(p, *self.scheme) for name, p in named.items() if p.ndim == 2}
        return getattr(so, self.rule)(
            list(named.items()),
            precision=so.Precision(*self.formats),  # type: ignore[arg-type]
            skip_nonfinite=self.guard,
            backend=backend,
            **blocks,
        )


CASES = [
    Case("AdamW", F32, guard=False),
    Case("AdamW", F32),
    Case("AdamW", BF16),
    Case("AdamW", BF16, ("bf16", "bf16")),
    Case("AdamW", BF16, ("fp16", "fp16")),
    Case("AdamW", F32, ("int8", "int8")),
    Case("AdamW", BF16, ("int8", "int8", "remainder8")),
    Case("AdamW", BF16, ("fp8", "fp8")),
    Case("Lamb", F32),
    Case("Lamb", BF16),
    Case("AdamMini", F32),
    Case("AdamMini", BF16, ("int8", "fp32", "remainder8")),
    Case("AdamW", BF16, scheme=("a8w8", None)),
    Case("AdamW", BF16, scheme=("a8w4", 16)),
    Case("AdamW", BF16, scheme=("fp8", None)),
]


def bytes_moved(kernel: str, batch: Batch) -> int:
    """The least that it must read and write."""
    weights = sum(part.weight.nbytes for part in batch.operands if part.weight is not None)
    stored = (kept for part in batch.operands for kept in part.state.values())
    state = sum(tensor.nbytes for kept in stored for tensor in kept.tensors())
    passes = 2 if kernel == "update" else 1
    return sum(grad.nbytes for grad in batch.grads) + passes * (weights + state)


def launches_of(optimizer: Any) -> dict[str, tuple[int, Callable[[], None]]]:
    """Takes a step, and returns the largest launch of each kernel with its bytes, to repeat."""
    backend = Access(optimizer).state.offloader.backend
    found: dict[str, tuple[int, Callable[[], None]]] = {}

    def record(kernel: str, batch: Batch, *arguments: Any, **options: Any) -> None:
        grads = batch.grads

        def launch() -> None:
            batch.grads = grads  # A step lets go of them.
            getattr(type(backend), kernel)(backend, batch, *arguments, **options)

        if (nbytes := bytes_moved(kernel, batch)) > found.get(kernel, (0,))[0]:
            found[kernel] = nbytes, launch
        launch()

    vars(backend).update({kernel: partial(record, kernel) for kernel in KERNELS})
    optimizer.step()
    largest = found["update"][0]
    return {kernel: entry for kernel, entry in found.items() if entry[0] > largest / 100}


def measure(case: Case, optimizer: Any, rounds: int) -> Iterator[list[object]]:
    device = optimizer.grad_norm.device
    for kernel, (nbytes, launch) in launches_of(optimizer).items():
        source, target = torch.rand(2, nbytes // 8, device=device)
        candidates: dict[str, Callable[[], object]] = {
            "copy": partial(target.copy_, source),
            "kernel": launch,
        }
        times = time_in_turn(candidates, rounds, device, 10 if device.type == "cuda" else 1)
        copy, ours = (statistics.median(values) for values in times.values())
        rates = (f"{nbytes / milliseconds / 1e6:.0f}" for milliseconds in (ours, copy))
        yield [case, kernel, f"{ours:.2f}", *rates, f"{copy / ours:.0%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(LLAMAS), default="55M")
    parser.add_argument("--rounds", type=int, default=7)
    flags = parser.parse_args()
    device, rows = default_device(), list[list[object]]()
    for case in CASES:
        rows += measure(case, case.build(LLAMAS[flags.model], device, "auto"), flags.rounds)
    header = ["optimizer", "kernel", "ms", "GB/s", "copy, GB/s", "share"]
    print_table(f"{describe_machine(device)}, {flags.model} parameters", header, rows)


if __name__ == "__main__":
    main()
