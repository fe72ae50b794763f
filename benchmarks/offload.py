"""Offloaded steps beside what limits them: the disk, and on a GPU the bus and other libraries."""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import sharded_optim as so
from benchmarks import streamed
from benchmarks.common import (
    LLAMAS,
    Llama,
    default_device,
    describe_machine,
    is_installed,
    memory_mib,
    print_table,
    print_times,
    reset_peak_memory,
    time_in_turn,
)
from sharded_optim.devices import bytes_of
from sharded_optim.offload.memory import whole_pages

MIB = 2**20
Step = Callable[[], object]


def bf16_parameters(llama: Llama, device: torch.device) -> list[nn.Parameter]:
    return list(llama.parameters(torch.bfloat16, device).values())


def sequential_pass(handle: int, buffer: Tensor, nbytes: int, writes: bool) -> None:
    for offset in range(0, nbytes, buffer.nbytes):
        (os.pwritev if writes else os.preadv)(handle, [bytes_of(buffer)], offset)
    os.fdatasync(handle)


def files(llama: Llama, directory: Path, rounds: int) -> None:
    cpu = torch.device("cpu")
    params = bf16_parameters(llama, cpu)
    so.AdamW([nn.Parameter(torch.zeros(1))]).step()  # What this imports is not state.
    buffer = whole_pages(64 * MIB).random_()
    before = reset_peak_memory()
    opt = so.AdamW(params, max_grad_norm=1.0, offload=so.Offload("cpu", directory=directory))
    nbytes = opt.state_bytes()
    with tempfile.NamedTemporaryFile(dir=directory) as file:
        handle = os.open(file.name, os.O_RDWR | os.O_DIRECT)
        candidates: dict[str, Step] = {
            "the disk, writing": partial(sequential_pass, handle, buffer, nbytes, True),
            "the disk, reading": partial(sequential_pass, handle, buffer, nbytes, False),
            "a step, which does both": opt.step,
        }
        times = time_in_turn(candidates, rounds, cpu)
        os.close(handle)
    write, read, step = (statistics.median(values) / 1e3 for values in times.values())
    rates = nbytes / write, nbytes / read, 2 * nbytes / step
    rows = [
        [n, f"{s:.1f}", f"{r / 1e6:.0f}"]
        for n, s, r in zip(times, (write, read, step), rates, strict=True)
    ]
    size = sum(param.numel() for param in params)
    print_table(f"{size:,} bf16 parameters, {nbytes:,} bytes in files", ["work", "s", "MB/s"], rows)
    print(f"\nA step takes {step / (read + write):.2f} times as long as reading and then writing.")
    print(
        f"Peak resident memory beyond weights and gradients: {memory_mib('VmHWM') - before:.0f} MiB"
    )


class _Model(nn.Module):
    """Its backward pass is short, so that the optimizer decides the time."""

    def __init__(self, llama: Llama, device: torch.device) -> None:
        super().__init__()
        self.weights = nn.ParameterList(bf16_parameters(llama, device))
        self.zero_grad()

    def forward(self) -> Tensor:
        return torch.stack([(weight * weight).mean() for weight in self.weights]).sum()


def training_step(make: Callable[..., Any], model: _Model) -> Step:
    optimizer = make(list(model.parameters()))

    def step() -> None:
        model().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def zero_offload(model: _Model) -> Step:
    import deepspeed

    streamed.be_the_only_rank()
    config = {
        "train_batch_size": 1,
        "bf16": {"enabled": True},
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
        "zero_optimization": {
            "stage": 2,
            "overlap_comm": True,
            "offload_optimizer": {"device": "cpu", "pin_memory": True},
        },
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step() -> None:
        engine.backward(engine())
        engine.step()

    return step


def both_ways(nbytes: int, device: torch.device) -> Step:
    """Moves `nbytes` up and as many down, at once, through one GiB."""
    host = torch.empty(2, 1024 * MIB, dtype=torch.uint8, pin_memory=True)
    there, streams = host.to(device), [torch.cuda.Stream(device) for _ in range(2)]

    def move() -> None:
        for done in range(0, nbytes, host.shape[1]):
            count = min(host.shape[1], nbytes - done)
            for stream, target, source in zip(
                streams, (there[0], host[1]), (host[0], there[1]), strict=True
            ):
                with torch.cuda.stream(stream):
                    target[:count].copy_(source[:count], non_blocking=True)

    return move


def gpu(llama: Llama, device: torch.device, rounds: int) -> None:
    params = bf16_parameters(llama, device)
    opt = so.AdamW(params, offload=so.Offload("device"))
    bus = {
        'ours, compute="device"': opt.step,
        "the bus alone": both_ways(opt.state_bytes(), device),
    }
    print_times("Optimizer step. The target is 0.80", time_in_turn(bus, rounds, device))
    del bus, opt, params

    model = partial(_Model, llama, device)
    steps = {
        f'ours, compute="{compute}"': training_step(
            partial(so.AdamW, offload=so.Offload(compute)), model()
        )
        for compute in ("device", "cpu")
    }
    if is_installed("torchao"):
        from torchao.optim import CPUOffloadOptimizer

        peer = partial(CPUOffloadOptimizer, optimizer_class=torch.optim.AdamW, fused=True)
        steps["torchao CPUOffloadOptimizer (bf16 state, no master)"] = training_step(peer, model())
    if is_installed("deepspeed"):
        steps["DeepSpeed ZeRO-Offload"] = zero_offload(model())
    print_times("Backward and step. The targets are 1.2 and 2", time_in_turn(steps, rounds, device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default=Path("runs"), help="needs 23 GB free")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", choices=list(LLAMAS), default="1.1B")
    parser.add_argument("--tokens", type=int, default=8192, help="a step of streamed weights")
    parser.add_argument("--streamed", action="store_true", help="compare those without a GPU too")
    parser.add_argument("--no-files", action="store_true", help="measure only the GPU's part")
    flags = parser.parse_args()
    llama, device = LLAMAS[flags.model], default_device()
    print(describe_machine(device))
    if device.type == "cuda":
        gpu(llama, device, flags.rounds)
    if device.type == "cuda" or flags.streamed:
        streamed.compare(llama, flags.tokens, flags.rounds)
    if not flags.no_files:
        files(llama, flags.directory, flags.rounds)


if __name__ == "__main__":
    main()
