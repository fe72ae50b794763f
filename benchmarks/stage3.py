"""Stage 3 on 2 ranks, beside FSDP2 and DeepSpeed's ZeRO-3: a whole step with clipping.

For time, all candidates live in one pair of processes and take turns. For peak memory, each gets a
fresh pair. "32 layers" is a model so narrow that a step is nearly all the host's work.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import sharded_optim as so
from benchmarks.common import LLAMAS, Llama, is_installed
from benchmarks.training_step import WORLD, Job, Step, compare, deepspeed_loop, groups, loop

MODELS = {
    "32 layers": Llama(64, 128, 32, 2, 2, vocabulary=256),
    "55M": LLAMAS["55M"],
    "400M": Llama(1280, 3456, 18, 10, 10, is_tied=True),
    "tiny": LLAMAS["tiny"],
}


def ours(model: Any, tokens: Tensor, stage: int = 3, by_layer: bool = False) -> Step:
    """A narrow model fits in the default prefetch. `by_layer` fetches it as a wide one is."""
    layer_mb = sum(param.nbytes for param in model.model.layers[0].parameters()) / 2**20
    sharding = so.Sharding(stage, prefetch_mb=2 * layer_mb if by_layer else None)
    optimizer = so.AdamW(groups(model), 1e-4, max_grad_norm=1.0, sharding=sharding)
    return loop(model, optimizer, tokens, clip=False)


def fsdp2(model: Any, tokens: Tensor) -> Step:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh(tokens.device.type, (WORLD,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return loop(model, torch.optim.AdamW(groups(model), lr=1e-4, fused=True), tokens, clip=True)


def deepspeed_zero3(model: Any, tokens: Tensor) -> Step:
    # Its defaults would keep all of a model of this size gathered. These sizes are about ours.
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_max_reuse_distance")
    zero = dict.fromkeys(sizes, 12_500_000) | {"stage": 3, "sub_group_size": 25_000_000}
    zero |= {"stage3_max_live_parameters": 25_000_000, "stage3_param_persistence_threshold": 2048}
    return deepspeed_loop(model, tokens, zero)


CANDIDATES: dict[str, Callable[[Any, Tensor], Step]] = {
    "ours, stage 3": ours,
    "FSDP2": fsdp2,
    "DeepSpeed ZeRO-3": deepspeed_zero3,
    "ours, stage 2": partial(ours, stage=2),
}


def build(shapes: Llama, autocasts: bool) -> Any:
    model = shapes.model()
    if autocasts:
        kind = "cuda" if os.environ.get("CUDA_VISIBLE_DEVICES") != "" else "cpu"
        model.forward = torch.autocast(kind, torch.bfloat16)(model.forward)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(MODELS), default="55M")
    parser.add_argument("--autocast", action="store_true")
    parser.add_argument("--by-layer", action="store_true", help="ours fetches a layer at a time")
    parser.add_argument("--tokens", type=int, default=32, help="on each rank")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=3, help="a turn")
    parser.add_argument("--only", choices=("time", "memory"))
    parser.add_argument("--candidates", nargs="+", choices=list(CANDIDATES), default=CANDIDATES)
    flags = parser.parse_args()
    chosen = {
        name: CANDIDATES[name]
        for name in flags.candidates
        if "DeepSpeed" not in name or is_installed("deepspeed")
    }
    if flags.by_layer:
        chosen["ours, stage 3"] = partial(ours, by_layer=True)
    model = partial(build, MODELS[flags.model], flags.autocast)
    compare(Job(chosen, model, flags.tokens, flags.rounds, flags.steps), flags.only)


if __name__ == "__main__":
    main()
