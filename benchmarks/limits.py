"""CPU steps beside a loop that moves their bytes and computes nothing, and how steps scale."""

from __future__ import annotations

import argparse
import ctypes
import gc
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

import sharded_optim as so
from benchmarks.common import (
    LLAMAS,
    describe_machine,
    memory_mib,
    print_table,
    print_times,
    reset_peak_memory,
    time_in_turn,
)
from sharded_optim.devices import return_freed_memory

CPU = torch.device("cpu")
Step = Callable[[], object]
# One integer operation a word keeps the compiler from leaving anything out.
SOURCE = """
template <int kRead, int kWritten> int touch(int* const* arrays, long count) {
  int *a = arrays[0], *b = arrays[1], *c = arrays[2], *d = arrays[3], *e = arrays[4], seen = 0;
#pragma omp parallel for simd reduction(^ : seen) firstprivate(a, b, c, d, e)
  for (long i = 0; i < count; ++i) {
    seen ^= kRead == 4 ? a[i] ^ b[i] ^ c[i] ^ d[i] : a[i];
    if (kWritten >= 1) b[i] ^= 1;
    if (kWritten >= 2) c[i] ^= 1;
    if (kWritten >= 3) d[i] ^= 1;
    if (kWritten == 4) e[i] ^= 1;
  }
  return seen;
}
#define LOOP(r, w) extern "C" int touch_##r##_##w(int** a, long n) { return touch<r, w>(a, n); }
LOOP(1, 0) LOOP(4, 0) LOOP(1, 1) LOOP(1, 2) LOOP(1, 3) LOOP(1, 4)
"""


def compiled_loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "touch.so")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", "-xc++", "-"]
        subprocess.run(["c++", *flags, "-o", library], input=SOURCE, text=True, check=True)
        return ctypes.CDLL(str(library))


def passes(loops: ctypes.CDLL, count: int, kinds: Sequence[tuple[int, int]]) -> Step:
    """Each pass reads so many fp32 arrays, and reads and writes so many more."""
    # Arrays at the same place in their pages would compete for the same lines of the cache.
    arrays = [torch.ones(count + 1024)[192 * number :] for number in range(5)]

    def run() -> None:
        addresses = (ctypes.c_void_p * 5)(*(array.data_ptr() for array in arrays))
        for read, written in kinds:
            getattr(loops, f"touch_{read}_{written}")(addresses, ctypes.c_long(count))

    return run


def against_the_limit(rounds: int) -> None:
    llama, loops = LLAMAS["55M"], compiled_loops()
    rules: dict[str, tuple[Callable[..., torch.optim.Optimizer], list[tuple[int, int]]]] = {
        "AdamW, no guard": (partial(so.AdamW, skip_nonfinite=False), [(1, 3)]),
        "AdamW": (partial(so.AdamW), [(1, 0), (1, 3)]),
        "AdamW with an average": (partial(so.AdamW, ema_decay=0.999), [(1, 0), (1, 4)]),
        "LAMB": (partial(so.Lamb), [(1, 0), (4, 0), (1, 3)]),
        "Adam-mini": (partial(so.AdamMini, dim=llama.dim, n_heads=llama.heads), [(1, 0), (1, 2)]),
        "Lion": (partial(so.Lion), [(1, 0), (1, 2)]),
        "SGD": (partial(so.SGD), [(1, 0), (1, 1)]),
        "SGD with momentum": (partial(so.SGD, momentum=0.9), [(1, 0), (1, 2)]),
    }
    for name, (make, kinds) in rules.items():
        named = llama.parameters(torch.float32, CPU)
        limit = passes(loops, sum(param.numel() for param in named.values()), kinds)
        steps: dict[str, Step] = {"the limit": limit, name: make(list(named.items())).step}
        print_times(f"{name}, fp32", time_in_turn(steps, rounds, CPU))


def many_small_tensors(rounds: int) -> None:
    def params() -> list[nn.Parameter]:
        every = [nn.Parameter(torch.randn(64)) for _ in range(5000)]
        for param in every:
            param.grad = torch.randn_like(param)
        return every

    steps: dict[str, Step] = {"ours": so.AdamW(params()).step}
    steps["torch fused"] = torch.optim.AdamW(params(), fused=True).step
    print_times("5,000 tensors of 64 elements", time_in_turn(steps, rounds, CPU))


def growth(rounds: int) -> None:
    steps, sizes = {}, {}
    for name in ("55M", "550M"):
        params = list(LLAMAS[name].parameters(torch.float32, CPU).values())
        gc.collect()
        return_freed_memory()
        before, steps[name] = reset_peak_memory(), so.AdamW(params).step
        steps[name]()
        sizes[name] = sum(p.numel() for p in params), (memory_mib("VmHWM") - before) * 2**20
    times = map(statistics.median, time_in_turn(steps, rounds, CPU).values())
    rows = [
        [f"{count:,}", f"{ms * 1e6 / count:.2f}", f"{nbytes / count:.2f}"]
        for (count, nbytes), ms in zip(sizes.values(), times, strict=True)
    ]
    print_table("AdamW, fp32", ["parameters", "ns a parameter", "peak bytes a parameter"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    rounds = parser.parse_args().rounds
    print(describe_machine(CPU))
    for measure in (against_the_limit, many_small_tensors, growth):
        measure(rounds)


if __name__ == "__main__":
    main()
