"""Each rank's peak host memory while `so.initialize` loads a model of 1 GB at stage 3."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

import sharded_optim as so
from benchmarks.common import describe_machine, memory_mib, print_table, reset_peak_memory

CONFIG = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
OPTIMIZER = {"optimizer": {"type": "AdamW"}}
# What each way reads, and the config that it adds.
WAYS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "meta device, safetensors": ("model", {}),
    "meta device, safetensors cast to bf16": ("model", {"bf16": {"enabled": True}}),
    "meta device, our checkpoint": ("checkpoint", {}),
    "whole model from `from_pretrained`": (None, {}),
}


def write_model(folder: Path, width: int, layers: int) -> None:
    shape = transformers.LlamaConfig(
        vocab_size=8 * width + 1,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=8,
    )
    model = transformers.LlamaForCausalLM(shape)
    model.save_pretrained(folder / "model", max_shard_size="400MB")
    so.save(folder / "checkpoint", model, so.AdamW(model.parameters()))


def load(folder: Path, source: str | None, keys: dict[str, Any]) -> Any:
    on_meta = {"device_map": "meta", "use_kernels": False} if source else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", **on_meta)
    weights = None if source is None else folder / source
    return so.initialize(model=model, config=CONFIG | OPTIMIZER | keys, weights=weights)[0]


def run_rank(rank: int, ranks: int, folder: Path, way: str) -> None:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    store = folder / f"store-{list(WAYS).index(way)}"
    dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    load(folder / "small", *WAYS[way])  # So that the code that it imports is not counted.
    before = reset_peak_memory()
    engine = load(folder / "large", *WAYS[way])
    peak = memory_mib("VmHWM") - before
    share = sum(param.to_local().nbytes for param in engine.parameters()) / 2**20
    largest = max(param.numel() for param in engine.parameters()) * 4 / 2**20  # As it is saved.
    figures: list[Any] = [None] * ranks
    dist.all_gather_object(figures, (peak, share, share + 2 * largest))
    if rank == 0:
        torch.save(max(figures), folder / "figures.pt")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=19)
    flags = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The shares are to stay in host memory.
    multiprocessing.set_forkserver_preload(["transformers.models.llama.modeling_llama"])
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "small", 64, 1)
        write_model(folder / "large", 1024, flags.layers)
        size = sum(file.stat().st_size for file in folder.glob("large/model/*.safetensors"))
        for way in WAYS:  # Each in new processes, which have no freed memory to reuse.
            arguments = flags.ranks, folder, way
            torch.multiprocessing.start_processes(
                run_rank, arguments, flags.ranks, start_method="forkserver"
            )
            rows.append([way, *(f"{mib:.0f}" for mib in torch.load(folder / "figures.pt"))])
    machine = describe_machine(torch.device("cpu"))
    print_table(
        f"MiB on the fullest of {flags.ranks} ranks, for {size / 2**20:.0f} MiB in fp32; {machine}",
        ["way", "peak", "its share", "share and two of the largest tensors"],
        rows,
    )


if __name__ == "__main__":
    main()
