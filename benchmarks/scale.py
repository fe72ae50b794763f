"""Counts and simulates a step for large Llamas: on many ranks, and streamed to one GPU."""

from __future__ import annotations

import argparse
from itertools import product

import torch

from benchmarks.common import Llama, print_table
from benchmarks.simulation import Case, Counts, Rates, simulate
from sharded_optim.options import Sharding

MODELS = {
    "8B": Llama(4096, 14336, 32, 32, 8, vocabulary=128256),
    "70B": Llama(8192, 28672, 80, 64, 8, vocabulary=128256),
}
ONE_CARD = Rates(flops=150e12, gpu_memory=900e9)
_STEP_TOKENS = 32768  # On the one card.


def _gb(*sizes: int) -> list[str]:
    return [f"{size / 1e9:.1f}" for size in sizes]


def _times(counts: Counts) -> list[str]:
    return [f"{counts.seconds:.2f}", f"{counts.seconds - counts.busy:.2f}", f"{counts.idle:.1%}"]


def _of_ranks(counts: Counts) -> list[object]:
    sizes = counts.sent["node"], counts.sent["card"], counts.lasting_bytes, counts.passing_bytes
    return [counts.collectives, *_gb(*sizes), *_times(counts)]


_TIMES = ["step s", "waiting s", "idle"]
_OF_RANKS = ["collectives", "GB within the node", "GB a card", "lasting GB", "passing GB", *_TIMES]


def stage_2(flags: argparse.Namespace) -> None:
    sharding = Sharding(2, reduce_dtype=torch.bfloat16 if flags.reduce_bf16 else None)
    rows = []
    for name, world in product(flags.models, flags.ranks):
        case = Case(MODELS[name], world, sharding, flags.tokens, flags.micro_batches)
        counts, ring = (simulate(case._replace(swaps=swaps), Rates()) for swaps in (True, False))
        rows.append([name, world, *_of_ranks(counts), *_gb(ring.sent["node"], ring.sent["card"])])
    header = ["model", "ranks", *_OF_RANKS, "ring alone: within the node", "a card"]
    print_table(f"Stage 2, assuming {Rates()}", header, rows)


def stage_3(flags: argparse.Namespace) -> None:
    name, rows = flags.models[-1], []
    reduce_dtype = torch.bfloat16 if flags.reduce_bf16 else None
    for world, weight_ranks in product((n for n in flags.ranks if n > 8), (None, 8)):
        options = {"weight_ranks": weight_ranks, "prefetch_mb": flags.prefetch_mb}
        sharding = Sharding(3, reduce_dtype=reduce_dtype, **options)
        case = Case(MODELS[name], world, sharding, flags.tokens, flags.micro_batches, True)
        counts = simulate(case, Rates())
        rows.append([world, weight_ranks or "all", *_of_ranks(counts), counts.meetings])
    title = f"Stage 3 for {name} with activation checkpointing, assuming {Rates()}"
    print_table(title, ["ranks", "weight_ranks", *_OF_RANKS, "meetings"], rows)


def offload(flags: argparse.Namespace) -> None:
    name, rows = flags.models[0], []
    sharding = Sharding(3, prefetch_mb=flags.prefetch_mb)
    for checkpointing, pieces in product((False, True), (1, 2, 4)):
        case = Case(MODELS[name], 1, sharding, _STEP_TOKENS // pieces, pieces, checkpointing, True)
        counts = simulate(case, ONE_CARD)
        on_bus = f"{counts.sent.total() / counts.parameters / pieces:.2f}"
        way = pieces, "yes" if checkpointing else "no"
        rows.append([*way, on_bus, *_gb(counts.passing_bytes), *_times(counts)])
    title = (
        f"Offload(params=True) for {name} at {_STEP_TOKENS:,} tokens a step, assuming {ONE_CARD}. "
        "The goals are at most 6 bytes, and under 15% idle"
    )
    header = ["micro-batches", "checkpointing", "bytes a parameter in each", "passing GB", *_TIMES]
    print_table(title, header, rows)


def main() -> None:
    tables = {"stage-2": stage_2, "stage-3": stage_3, "offload": offload}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--tables", nargs="+", choices=tables, default=list(tables))
    use = "stage 3 takes the last, and offload the first"
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), help=use)
    add("--ranks", type=int, nargs="+", default=[8, 64, 512], help="multiples of 8")
    add("--tokens", type=int, default=8192, help="in a rank's micro-batch")
    add("--micro-batches", type=int, default=1)
    add("--prefetch-mb", type=float)
    add("--reduce-bf16", action="store_true", help="and not in fp32")
    flags = parser.parse_args()
    for table in flags.tables:
        tables[table](flags)


if __name__ == "__main__":
    main()
