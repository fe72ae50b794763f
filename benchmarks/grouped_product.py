"""The forward product of a layer with groups, beside a plain layer's in bf16.

On a GPU, a8w8 and a8w4 round the inputs and run the Triton product of int8 values. The others
dequantize the weight and multiply in bf16.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

import sharded_optim as so
from benchmarks.common import default_device, describe_machine, print_times, time_in_turn

SCHEMES = [("a8w8", 32), ("a8w8", 128), ("a8w4", 32), ("fp8", 32), ("w8", 32), ("w4", 32)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    shapes = ["4096x4096", "4096x14336", "14336x4096"]  # Llama-8B's.
    parser.add_argument("--shapes", nargs="+", default=shapes, metavar="INPUTSxOUTPUTS")
    parser.add_argument("--rounds", type=int, default=7)
    flags, device = parser.parse_args(), default_device()
    print(describe_machine(device))
    for shape in flags.shapes:
        width, outputs = map(int, shape.split("x"))
        plain = nn.Linear(width, outputs, False, device, torch.bfloat16)
        inputs = torch.randn(flags.tokens, width, device=device, dtype=torch.bfloat16)
        calls: dict[str, Callable[[], object]] = {"bf16": partial(plain, inputs)}
        for scheme, size in SCHEMES:
            if width % size == 0:
                layer = so.quantize_linears(copy.deepcopy(plain), scheme, group_size=size)
                calls[f"{scheme}, groups of {size}"] = partial(layer, inputs)
        times = time_in_turn(calls, flags.rounds, device, 10 if device.type == "cuda" else 1)
        print_times(f"{flags.tokens} tokens, {width} inputs, {outputs} outputs", times)


if __name__ == "__main__":
    main()
