"""Training with the weights, gradients and state in files, on one CPU process.

`overlap` times a step beside its computing, the disk's own time and DeepSpeed's ZeRO-Infinity.
`capped` runs `train` under a cap on its memory, kills it after a checkpoint, and resumes it.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

import sharded_optim as so
from benchmarks.common import LLAMAS, Llama, describe_machine, is_installed, print_table
from benchmarks.offload import MIB, sequential_pass
from benchmarks.streamed import be_the_only_rank
from sharded_optim.cli import models, resuming
from sharded_optim.offload.memory import whole_pages

_STEPS_A_TURN = 3
_CLIP = 0.1
# As in large models, the embeddings are a small part. The tied one of "55M" is 30% of it.
_DEEP = Llama(512, 1376, 16, 8, 8, vocabulary=4096)
Turn = Callable[[], float]  # Returns the seconds of a step.


def _turn(step: Callable[[], None], settle: Callable[[], object] = int) -> float:
    """Each timed step begins with the update of the one before it under way."""
    step()
    start = time.perf_counter()
    for _ in range(_STEPS_A_TURN):
        step()
    seconds = time.perf_counter() - start
    settle()
    return seconds / _STEPS_A_TURN


def _ours(model: Any, batch: dict[str, Any], folder: Path | None) -> Turn:
    offload = folder and so.Offload(params=True, directory=folder)
    optimizer = so.AdamW(model.parameters(), 1e-4, max_grad_norm=_CLIP, offload=offload)

    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    updated_last = [param for param in model.parameters() if param.ndim > 1][-1]
    return partial(_turn, step, updated_last.sum)


def _zero_infinity(model: Any, batch: dict[str, Any], folder: Path) -> Turn:
    import deepspeed

    be_the_only_rank()
    in_files = {"device": "nvme", "nvme_path": str(folder)}
    largest = max(param.numel() for param in model.parameters())
    pipelined = {"pipeline_read": True, "pipeline_write": True, "buffer_count": 16}
    zero = {
        "stage": 3,
        "offload_optimizer": in_files | pipelined,
        "offload_param": in_files | {"buffer_size": largest, "buffer_count": 32, "max_in_cpu": 0},
        "sub_group_size": max(largest, 1 << 23),
        "stage3_max_reuse_distance": 0,
    }
    config = {
        "train_batch_size": 1,
        "bf16": {"enabled": model.dtype == torch.bfloat16},
        "gradient_clipping": _CLIP,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "zero_optimization": zero,
        # It keeps tensors that are smaller than a block in memory.
        "aio": {"block_size": MIB, "queue_depth": 32},
    }
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )

    def step() -> None:
        engine.backward(engine(**batch).loss)
        engine.step()

    return partial(_turn, step)


def _traffic_of(name: str, turn: Turn) -> tuple[int, int]:
    """Prints and returns the bytes that one of its steps reads from the disk, and writes."""
    turn()
    before = psutil.Process().io_counters()
    turn()
    after, steps = psutil.Process().io_counters(), _STEPS_A_TURN + 1
    read = (after.read_bytes - before.read_bytes) // steps
    written = (after.write_bytes - before.write_bytes) // steps
    print(f"A step of {name} reads {read / 1e9:.2f} GB and writes {written / 1e9:.2f} GB.")
    return read, written


def _disk_alone(folder: Path, read: int, written: int) -> Turn:
    handle = os.open(folder / "plain", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    buffer = whole_pages(64 * MIB).random_()
    sequential_pass(handle, buffer, max(read, written), writes=True)

    def step() -> None:
        sequential_pass(handle, buffer, written, writes=True)
        sequential_pass(handle, buffer, read, writes=False)

    return partial(_turn, step)


def overlap(llama: Llama, folder: Path, tokens: int, rounds: int, with_peer: bool) -> None:
    """In fp32, since most CPUs multiply bf16 slowly. Choose `tokens` to suit the disk."""
    ids = torch.randint(llama.vocabulary, (1, tokens))
    batch = {"input_ids": ids, "labels": ids, "use_cache": False}
    turns = {"ours, in files": (on_disk := _ours(llama.model(), batch, folder))}
    turns["computing alone, in memory"] = _ours(llama.model(), batch, None)
    turns["the disk alone"] = _disk_alone(folder, *_traffic_of("ours", on_disk))
    if with_peer and is_installed("deepspeed"):
        name = "DeepSpeed ZeRO-Infinity"
        turns[name] = _zero_infinity(llama.model(), batch, folder)
        _traffic_of(name, turns[name])
    by_round = [[turn() for turn in turns.values()] for _ in range(rounds)]
    rows = []
    for at, name in enumerate(turns):
        seconds = statistics.median(times[at] for times in by_round)
        ratio = statistics.median(times[at] / max(times[1:3]) for times in by_round)
        rows.append([name, f"{seconds:.2f}", f"{ratio:.2f}"])
    header = ["", "median s", "over the larger of computing and the disk"]
    print_table(f"A step of {tokens} tokens. The goal is 1.25", header, rows)


def _run_under_cap(command: list[str], cap: int, is_due: Callable[[], object] = bool) -> list[str]:
    """Kills the command once `is_due`, or if it takes more than `cap` bytes.

    Pages of mapped files do not count, since the system takes those back when memory is short.
    An rlimit would count even the pages that Transformers maps and never reads.
    """
    start, peak, with_files = time.perf_counter(), 0, 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            sizes = Counter({k: 1024 * int(n) for k, n in re.findall(r"(\w+):\s*(\d+) kB", status)})
            peak = max(peak, sizes["RssAnon"] + sizes["RssShmem"])
            with_files = max(with_files, sizes["VmHWM"])
            if peak > cap or is_due():
                process.kill()
            time.sleep(0.01)
    if peak > cap or (process.returncode and not is_due()):
        sys.exit(f"it ended with status {process.returncode} and a peak of {peak:,} bytes")
    return [f"{time.perf_counter() - start:.0f}", f"{peak / 1e9:.2f}", f"{with_files / 1e9:.2f}"]


def capped(llama: Llama, folder: Path, tokens: int, cap: int) -> None:
    import transformers

    source, output = folder / "model", folder / "run"
    model = transformers.AutoModelForCausalLM.from_config(llama.config(), dtype=torch.bfloat16)
    model.save_pretrained(source)
    models.load_tokenizer(models.TINY).save_pretrained(source)
    del model
    flags = f"--dtype bf16 --offload-params --steps 2 --batch-size 1 --seq-len {tokens}"
    flags += f" --eval-sequences 1 --max-grad-norm {_CLIP} --warmup-steps 0"
    command = [sys.executable, "-m", "sharded_optim", "train", *flags.split()]
    command += ["--model", str(source), "--output", str(output), "--offload-dir", str(folder)]
    has_saved = partial(resuming.complete_checkpoints, output / resuming.FOLDER)
    rows = [
        ["killed after step 1", *_run_under_cap([*command, "--save-every", "1"], cap, has_saved)],
        ["resumed", *_run_under_cap([*command, "--save-every", "0"], cap)],
    ]
    header = ["run", "s", "peak GB", "with mapped files"]
    print_table(f"Under a cap of {cap / 1e9:g} GB", header, rows)
    steps = map(json.loads, (output / "metrics.jsonl").read_text().splitlines())
    rows = [[step["step"], f"{step['loss']:.3f}", f"{step['grad_norm']:.1f}"] for step in steps]
    print_table(f"The clip is at {_CLIP}", ["step", "loss", "norm"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("overlap", "capped"))
    parser.add_argument("--directory", type=Path, default=Path("runs"), help="1.1B needs 35 GB")
    parser.add_argument(
        "--model", choices=list(LLAMAS), help="default: 1.1B for capped, or a deep 55M"
    )
    parser.add_argument("--tokens", type=int, help="a step. Default: 8 for capped, or 512")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cap", type=float, default=2, help="GB")
    parser.add_argument("--no-peer", action="store_true", help="DeepSpeed's needs libaio")
    flags = parser.parse_args()
    print(describe_machine(torch.device("cpu")))
    flags.directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=flags.directory) as folder:
        if flags.part == "overlap":
            llama = LLAMAS[flags.model] if flags.model else _DEEP
            overlap(llama, Path(folder), flags.tokens or 512, flags.rounds, not flags.no_peer)
        else:
            llama = LLAMAS[flags.model or "1.1B"]
            capped(llama, Path(folder), flags.tokens or 8, int(flags.cap * 1e9))


if __name__ == "__main__":
    main()
