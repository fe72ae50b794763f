"""The model, the timing method and the tables that the benchmarks share."""

from __future__ import annotations

import importlib.util
import math
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import sharded_optim as so


def llama_55m() -> Any:
    return LLAMAS["55M"].model()


class Llama(NamedTuple):
    """The sizes of a Llama."""

    dim: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int = 32000
    is_tied: bool = False

    def config(self) -> Any:
        import transformers

        return transformers.LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.dim,
            intermediate_size=self.hidden,
            num_hidden_layers=self.layers,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            tie_word_embeddings=self.is_tied,
        )

    def model(self) -> Any:
        import transformers

        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(self.config())

    def shapes(self) -> dict[str, tuple[int, ...]]:
        dim, kv = self.dim, self.dim // self.heads * self.kv_heads
        layer = {
            "self_attn.q_proj": (dim, dim),
            "self_attn.k_proj": (kv, dim),
            "self_attn.v_proj": (kv, dim),
            "self_attn.o_proj": (dim, dim),
            "mlp.gate_proj": (self.hidden, dim),
            "mlp.up_proj": (self.hidden, dim),
            "mlp.down_proj": (dim, self.hidden),
            "input_layernorm": (dim,),
            "post_attention_layernorm": (dim,),
        }
        modules = {
            "embed_tokens": (self.vocabulary, dim),
            **{f"layers.{n}.{k}": v for n in range(self.layers) for k, v in layer.items()},
            "norm": (dim,),
            **({} if self.is_tied else {"lm_head": (self.vocabulary, dim)}),
        }
        return {f"{name}.weight": shape for name, shape in modules.items()}

    def parameters(self, dtype: torch.dtype, device: torch.device) -> dict[str, nn.Parameter]:
        """With random values and gradients."""
        named = {}
        for name, shape in self.shapes().items():
            param = named[name] = nn.Parameter(_random(shape, 0.02, dtype, device))
            param.grad = _random(shape, 1e-3, dtype, device)
        return named


LLAMAS = {
    "tiny": Llama(32, 48, 1, 2, 2, vocabulary=64),
    "55M": Llama(512, 1376, 12, 8, 8, is_tied=True),
    "550M": Llama(1536, 4096, 16, 12, 12),
    "1.1B": Llama(2048, 5632, 22, 32, 4),
}


def _random(shape: Sequence[int], size: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU a million numbers repeat, since a billion would take minutes."""
    count = math.prod(shape)
    values = torch.randn(count if device.type == "cuda" else min(count, 2**20), device=device)
    values = (values * size).to(dtype)
    return values.repeat(-(-count // len(values)))[:count].view(*shape).clone()


def quantized(
    param: nn.Parameter, scheme: str, hadamard: int | None, group_size: int | None = None
) -> nn.Parameter:
    """With the same gradient."""
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = param
    so.quantize_linears(layer, scheme, hadamard, group_size=group_size)
    layer.weight.grad = param.grad
    return layer.weight


def default_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def is_installed(package: str) -> bool:
    found = importlib.util.find_spec(package) is not None
    if not found:
        print(f"{package} is not installed, so it is left out")
    return found


def timm_lamb() -> Any:
    """Its module alone: importing timm would need torchvision, which no optimizer uses."""
    spec = importlib.util.find_spec("timm")
    assert spec is not None and spec.origin is not None
    package = sys.modules.setdefault("timm_optim", ModuleType("timm_optim"))
    package.__path__ = [str(Path(spec.origin).with_name("optim"))]
    return importlib.import_module("timm_optim.lamb").Lamb


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        match = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        name = f"{match[1] if match else platform.machine()}, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"


def memory_mib(key: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key)) / 1024


def reset_peak_memory() -> float:
    """Returns the MiB that are resident now."""
    Path("/proc/self/clear_refs").write_text("5")
    return memory_mib("VmRSS")


def time_in_turn(
    candidates: Mapping[str, Callable[[], object]],
    rounds: int,
    device: torch.device,
    calls: int = 1,
) -> dict[str, list[float]]:
    """Milliseconds a call. Taking turns spreads a busy machine's slow spells over all alike.

    With several `calls` a turn, the host runs ahead of a GPU, as it does in training.
    """
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for round_ in range(-2, rounds):
        for name, run in candidates.items():
            start = time.perf_counter()
            for _ in range(calls):
                run()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            if round_ >= 0:
                times[name].append((time.perf_counter() - start) * 1e3 / calls)
    return times


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def print_times(title: str, times: Mapping[str, Sequence[float]]) -> None:
    """The first entry is the one that the others are divided by, round for round."""
    base = next(iter(times.values()))
    rows = []
    for name, values in times.items():
        ratio = statistics.median(value / ours for value, ours in zip(values, base, strict=True))
        rows.append(
            [name, f"{statistics.median(values):.2f}", f"{min(values):.2f}", f"{ratio:.2f}"]
        )
    print_table(title, ["optimizer", "median ms", "best ms", "times the first"], rows)
