"""A GPU's step times and bandwidths, each beside its goal."""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch

import sharded_optim as so
from benchmarks import bandwidth, step
from benchmarks.common import (
    LLAMAS,
    Llama,
    default_device,
    describe_machine,
    print_table,
    time_in_turn,
)

Row = tuple[str, float, str, float]  # What, the figure, "at least" or "at most", and the goal.


def _ratio(pair: Mapping[str, Callable[[], object]], rounds: int, device: torch.device) -> float:
    """The second one's time over the first's."""
    first, second = time_in_turn(pair, rounds, device, 5).values()
    return statistics.median(b / a for a, b in zip(first, second, strict=True))


def beside_torch(llama: Llama, rounds: int, device: torch.device) -> Iterator[Row]:
    for what, case, ours, goal in (
        ("fp32 with no guard", step.fp32, "ours, no guard", 1),
        ("bf16 with master and clip", step.bf16, "ours", 2),
    ):
        steps = case(step.Workload(llama, device))
        pair = {name: steps[name] for name in (ours, "torch fused")}
        yield (
            f"{what}: torch fused's time over ours",
            _ratio(pair, rounds, device),
            "at least",
            goal,
        )


def beside_a_copy(llama: Llama, rounds: int, device: torch.device) -> Iterator[Row]:
    # The fp32 values that a guarded step must read or write for each element.
    rules: dict[str, tuple[Callable[..., torch.optim.Optimizer], int]] = {
        "AdamW": (so.AdamW, 8),
        "LAMB": (so.Lamb, 12),
        "Adam-mini": (partial(so.AdamMini, dim=llama.dim, n_heads=llama.heads), 6),
        "Lion": (so.Lion, 6),
        "SGD": (partial(so.SGD, momentum=0.9), 6),
    }
    for name, (make, values) in rules.items():
        named = llama.parameters(torch.float32, device)
        count = sum(param.numel() for param in named.values())
        source, target = torch.zeros(2, values * count // 2, device=device)
        pair: dict[str, Callable[[], object]] = {"copy": partial(target.copy_, source)}
        pair[name] = make(list(named.items())).step
        yield (
            f"{name}: time over a copy of its bytes",
            _ratio(pair, rounds, device),
            "at most",
            1.15,
        )


def eight_bit_kernels(llama: Llama, rounds: int, device: torch.device) -> Iterator[Row]:
    for dtype, formats in (
        (torch.float32, ("int8", "int8")),
        (torch.bfloat16, ("int8", "int8", "remainder8")),
        (torch.bfloat16, ("fp8", "fp8")),
    ):
        params = llama.parameters(dtype, device).values()
        optimizer = so.AdamW(params, precision=so.Precision(*formats))
        nbytes, launch = bandwidth.launches_of(optimizer)["update"]
        source, target = torch.zeros(2, nbytes // 8, device=device)
        share = _ratio({"kernel": launch, "copy": partial(target.copy_, source)}, rounds, device)
        yield f"{dtype}, {', '.join(formats)}: share of a copy's bandwidth", share, "at least", 0.85


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs=2, choices=list(LLAMAS), default=["55M", "550M"])
    parser.add_argument("--rounds", type=int, default=7)
    flags, device = parser.parse_args(), default_device()
    small, large = flags.models
    # A table for each measurement, so that a run that is cut off keeps those that it has made.
    for measure, model in (
        (beside_torch, small),
        (beside_a_copy, large),
        (eight_bit_kernels, large),
    ):
        rows = []
        for what, figure, bound, goal in measure(LLAMAS[model], flags.rounds, device):
            is_met = figure >= goal if bound == "at least" else figure <= goal
            rows.append([what, f"{figure:.2f}", f"{bound} {goal}", "yes" if is_met else "no"])
        title = f"{describe_machine(device)}, {model} parameters"
        print_table(title, ["figure", "measured", "goal", "met"], rows)


if __name__ == "__main__":
    main()
