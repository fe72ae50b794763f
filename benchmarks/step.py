"""One optimizer step on Llama-shaped parameters, on the GPU if there is one.

Each side has its defaults unless its name says otherwise. Ours then has a guard: it reads the
gradients once more, to skip a step in which one is not finite. No other library checks them.
"""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import sharded_optim as so
from benchmarks.common import (
    LLAMAS,
    Llama,
    default_device,
    describe_machine,
    is_installed,
    print_times,
    quantized,
    time_in_turn,
    timm_lamb,
)
from sharded_optim.formats.weights import LARGEST_CODE, CodeKind, encode
from sharded_optim.quant.schemes import rotate_quickly

Step = Callable[[], object]
Factory = Callable[[list[nn.Parameter]], Any]


class Workload:
    def __init__(self, llama: Llama, device: torch.device) -> None:
        self.llama, self.device = llama, device
        self.group_size = min(32, llama.dim // 2)  # 32 does not divide the tiny model's widths.

    def params(self, dtype: torch.dtype) -> list[nn.Parameter]:
        return list(self.llama.parameters(dtype, self.device).values())

    def named(self) -> list[tuple[str, nn.Parameter]]:
        return list(self.llama.parameters(torch.float32, self.device).items())

    def ours(self, dtype: torch.dtype, **options: Any) -> Step:
        return so.AdamW(self.params(dtype), **options).step

    def with_and_without_guard(self, dtype: torch.dtype, **options: Any) -> dict[str, Step]:
        ours = partial(self.ours, dtype, **options)
        return {"ours": ours(), "ours, no guard": ours(skip_nonfinite=False)}

    def fp32_peers(self) -> dict[str, Factory]:
        peers: dict[str, Factory] = {"torch fused": partial(torch.optim.AdamW, fused=True)}
        is_rehearsal = self.llama is LLAMAS["tiny"]  # DeepSpeed would compile for minutes.
        if self.device.type == "cpu" and not is_rehearsal and is_installed("deepspeed"):
            from deepspeed.ops.adam import DeepSpeedCPUAdam

            peers["DeepSpeedCPUAdam"] = partial(DeepSpeedCPUAdam, weight_decay=0.01)
        return peers

    def with_master_and_clip(self, factory: Factory) -> Step:
        weights, masters = self.params(torch.bfloat16), self.params(torch.float32)
        optimizer = factory(masters)
        narrow, wide = _grads(weights), _grads(masters)

        @torch.no_grad()
        def step() -> None:
            torch._foreach_copy_(wide, narrow)
            nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
            optimizer.step()
            torch._foreach_copy_(list(weights), list(masters))

        return step


def _grads(params: Sequence[nn.Parameter]) -> list[torch.Tensor]:
    return [param.grad for param in params if param.grad is not None]


def fp32(work: Workload) -> dict[str, Step]:
    """fp32 weights, no clip; only ours has a guard by default"""
    peers = {
        name: make(work.params(torch.float32)).step for name, make in work.fp32_peers().items()
    }
    return {
        **work.with_and_without_guard(torch.float32),
        **peers,
        "torch fused, with a guard": _guarded(work.params(torch.float32)),
    }


def _guarded(params: list[nn.Parameter]) -> Step:
    optimizer, grads = torch.optim.AdamW(params, fused=True), _grads(params)

    def step() -> None:
        if nn.utils.get_total_norm(grads, foreach=True).isfinite():
            optimizer.step()

    return step


def graphs(work: Workload) -> dict[str, Step]:
    """fp32 weights, no clip, replayed from CUDA graphs; only ours has a guard"""
    peer = torch.optim.AdamW(work.params(torch.float32), fused=True, capturable=True)
    steps = {"ours": work.ours(torch.float32), "torch fused": peer.step}
    return {name: partial(_replay, _captured(step), step) for name, step in steps.items()}


def _captured(step: Step) -> torch.cuda.CUDAGraph:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph


def _replay(graph: torch.cuda.CUDAGraph, kept_alive: Step) -> None:
    graph.replay()


def bf16(work: Workload) -> dict[str, Step]:
    """bf16 weights, exact master, clip; only ours has a guard"""
    peers = {name: work.with_master_and_clip(make) for name, make in work.fp32_peers().items()}
    ours = partial(work.ours, torch.bfloat16, max_grad_norm=1.0)
    return {"ours": ours(), 'ours, Offload("cpu")': ours(offload=so.Offload("cpu")), **peers}


def moments(work: Workload) -> dict[str, Step]:
    """Ours on bf16 weights with each format of the moments, no clip"""
    formats: tuple[Any, ...] = "fp32", "bf16", "fp16", "fp8", "int8"
    return {name: work.ours(torch.bfloat16, precision=so.Precision(name, name)) for name in formats}


def int8(work: Workload) -> dict[str, Step]:
    """8-bit moments, fp32 weights, no clip; only ours has a guard"""
    steps = work.with_and_without_guard(torch.float32, precision=so.Precision("int8", "int8"))
    peers = eight_bit_peers(work.device, master_weight_bits=None).items()
    return steps | {name: make(work.params(torch.float32)).step for name, make in peers}


def smallest(work: Workload) -> dict[str, Step]:
    """8-bit moments, bf16 weights; only ours has a guard, and with FlashOptim a 24-bit master"""
    precision = so.Precision("int8", "int8", "remainder8")
    steps = work.with_and_without_guard(torch.bfloat16, precision=precision)
    peers = eight_bit_peers(work.device, master_weight_bits=24).items()
    return steps | {name: make(work.params(torch.bfloat16)).step for name, make in peers}


def lamb(work: Workload) -> dict[str, Step]:
    """LAMB, fp32, with a clip unless stated; bitsandbytes has none, and only ours has a guard"""
    peers: dict[str, Factory] = {}
    if is_installed("pytorch_optimizer"):
        from pytorch_optimizer import Lamb

        peers["pytorch_optimizer"] = partial(Lamb, weight_decay=0.01, pre_norm=True)
        peers["pytorch_optimizer, no clip"] = partial(Lamb, weight_decay=0.01)
    if is_installed("timm"):
        peers["timm"] = timm_lamb()
    if is_installed("bitsandbytes"):
        from bitsandbytes.optim import LAMB

        peers["bitsandbytes"] = partial(LAMB, weight_decay=0.01)
    steps = {name: make(work.params(torch.float32)).step for name, make in peers.items()}
    return {"ours": so.Lamb(work.params(torch.float32)).step, **steps}


def adam_mini(work: Workload) -> dict[str, Step]:
    """Adam-mini, fp32, no clip; only ours has a guard"""
    llama = work.llama
    options: dict[str, Any] = {"weight_decay": 0.01, "dim": llama.dim, "n_heads": llama.heads}
    options["n_kv_heads"] = llama.kv_heads
    steps: dict[str, Step] = {"ours": so.AdamMini(work.named(), **options).step}
    if is_installed("adam_mini"):
        from adam_mini import Adam_mini

        steps["adam-mini"] = Adam_mini(work.named(), verbose=False, **options).step
    return steps


def groups(work: Workload) -> dict[str, Step]:
    """AdamW on fp32 matrices, and on quantized ones with groups of 32 and each master"""

    def step(scheme: str | None, master: Any = "auto") -> Step:
        weights = [param for param in work.params(torch.float32) if param.ndim == 2]
        if scheme:
            weights = [quantized(weight, scheme, None, work.group_size) for weight in weights]
        return so.AdamW(weights, precision=so.Precision(master=master)).step

    steps = {scheme or "not quantized": step(scheme) for scheme in (None, "a8w8", "a8w4", "fp8")}
    return steps | {f"a8w8, {master}": step("a8w8", master) for master in ("remainder8", "fp16")}


def requantization(work: Workload) -> dict[str, Step]:
    """AdamW on fp32 matrices, the same on quantized ones, and requantization in plain torch"""

    def matrices() -> list[nn.Parameter]:
        return [param for param in work.params(torch.float32) if param.ndim == 2]

    steps: dict[str, Step] = {"not quantized": so.AdamW(matrices()).step}
    for scheme, hadamard in itertools.product(("a8w8", "a8w4", "fp8"), (None, work.group_size)):
        weights = [quantized(param, scheme, hadamard) for param in matrices()]
        opt, name = so.AdamW(weights), scheme + ", rotated" * bool(hadamard)
        opt.preinitialize()
        copies = [weight.detach().clone() for weight in weights]
        masters = [opt.state[weight]["master_param"] for weight in weights]
        steps[name] = opt.step
        steps[f"{name}: plain torch, no step"] = partial(requantize_plainly, copies, masters)
    return steps


def requantize_plainly(weights: Sequence[Any], masters: Sequence[torch.Tensor]) -> None:
    """As fast as we could make it: one rotation, by a matrix product, and work in place."""
    for weight, master in zip(weights, masters, strict=True):
        kind, size = weight.quantizer.kind, weight.quantizer.rotation
        rotated, largest = rotate_quickly(master, size), LARGEST_CODE[kind]
        dims = (1,) if weight.quantizer.per_row else (0, 1)
        maxima = torch.maximum(rotated.amax(dims, True), -rotated.amin(dims, True))
        scales = maxima / largest + 1e-8
        levels = rotated / scales if size == 1 else rotated.div_(scales)
        if kind == CodeKind.INT4:
            weight.codes.copy_(encode(levels, kind))
        else:
            levels = levels if kind == CodeKind.FP8 else levels.round_()
            weight.codes.copy_(levels.clamp_(-largest, largest))
        weight.scales.copy_(scales.flatten() / size)


def eight_bit_peers(device: torch.device, master_weight_bits: int | None) -> dict[str, Factory]:
    peers: dict[str, Factory] = {}
    if device.type == "cuda" and is_installed("flashoptim"):
        from flashoptim import FlashAdamW

        peers["FlashOptim"] = partial(FlashAdamW, master_weight_bits=master_weight_bits)
    if is_installed("bitsandbytes"):
        from bitsandbytes.optim import AdamW8bit

        peers["bitsandbytes AdamW8bit"] = AdamW8bit
    if is_installed("torchao"):
        from torchao.optim import AdamW8bit

        peers["torchao AdamW8bit"] = AdamW8bit
    return peers


def main() -> None:
    cases = {
        case.__name__: case
        for case in (fp32, bf16, moments, int8, smallest, lamb, adam_mini, groups, requantization)
    }
    if torch.cuda.is_available():
        cases["graphs"] = graphs
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(cases), default=list(cases))
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--model", choices=list(LLAMAS), default="55M")
    parser.add_argument("--chart", type=Path, help="an image to draw the times in")
    flags = parser.parse_args()
    work = Workload(LLAMAS[flags.model], default_device())
    calls = 5 if work.device.type == "cuda" else 1
    machine, results = f"{describe_machine(work.device)}, {flags.model} parameters", {}
    print(machine)
    for name in flags.cases:
        title = str(cases[name].__doc__)
        results[title] = time_in_turn(cases[name](work), flags.rounds, work.device, calls)
        print_times(title, results[title])
    if flags.chart:
        from benchmarks.chart import draw  # The GPU check does without matplotlib.

        draw(results, machine, flags.chart)


if __name__ == "__main__":
    main()
