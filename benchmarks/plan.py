"""`plan`'s peak beside the measured peak of the command, or the Python, that it prints.

The ranks run on the CPU, so the measure is the most that a rank's resident memory grows by, from
before the model is loaded until the run has ended.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import multiprocessing
import os
import shlex
import socket
import tempfile
from pathlib import Path

import torch

from benchmarks.common import describe_machine, memory_mib, print_table, reset_peak_memory
from sharded_optim.cli.flags import build_parser
from sharded_optim.cli.main import main as sharded_optim
from sharded_optim.cli.plan import recipes
from sharded_optim.cli.plan.choices import Job, Strategy
from sharded_optim.cli.plan.search import GB, Row, Sizer

_FP32, _LORA = "--dtype fp32 --batch-size 2 --seq-len 256", "--lora-rank 16 --optimizer adamw"
# Flags of `plan`, and the stage, precision and offload of the row that is run.
CASES = {
    "full": (f"--gpus 1 {_FP32}", (1, "fp32", "none")),
    "long": ("--gpus 1 --dtype fp32 --batch-size 1 --seq-len 1024", (1, "fp32", "none")),
    "checkpointing": (
        "--gpus 1 --dtype fp32 --batch-size 1 --seq-len 1024 --activation-checkpointing",
        (1, "fp32", "none"),
    ),
    "bf16": ("--gpus 1 --batch-size 1 --seq-len 64", (1, "int8+remainder8", "none")),
    "disk": (f"--gpus 1 {_FP32}", (1, "fp32", "disk")),
    "streamed": (f"--gpus 1 {_FP32}", (3, "fp32", "param+disk")),
    "stage-2": (f"--gpus 2 {_FP32}", (2, "fp32", "none")),
    "stage-3": (f"--gpus 2 {_FP32}", (3, "fp32", "none")),
    "lora": (f"--gpus 1 {_FP32} {_LORA}", (1, "fp32", "none")),
    "lora-pro": (f"--gpus 1 {_FP32} --lora-rank 16 --optimizer lora-pro", (1, "fp32", "none")),
    "lora-a8w8": (f"--gpus 1 {_FP32} {_LORA} --quantize a8w8", (1, "fp32", "none")),
    "lora-w4": (f"--gpus 1 {_FP32} {_LORA} --quantize w4", (1, "fp32", "none")),
}
_STEPS = 2  # State appears in the first.


def planned(model: str, case: str) -> Row:
    flags, setup = CASES[case]
    words = ["plan", "--model", model, "--gpu-memory", "1000", *flags.split()]
    sizer = Sizer(build_parser().parse_args(words))
    return next(row for row in sizer.rows(sizer.job) if row.setup[:3] == setup)


def train(job: Job, setup: Strategy, way: str) -> None:
    if way == "python":
        shape = _STEPS * setup.grad_accum, job.sequences_a_piece(setup.grad_accum), job.seq_len
        exec(recipes.python(job, setup), {"batches": torch.randint(256, shape)})
        return
    _, *words = shlex.split(recipes.command(job, setup))
    words += ["--nproc=1", f"--steps={_STEPS}", "--eval-sequences=1", "--output=run"]
    if sharded_optim(words):
        raise RuntimeError(f"{shlex.join(words)} failed")


def run_rank(rank: int, job: Job, setup: Strategy, way: str, folder: Path, port: int) -> None:
    torch.set_num_threads(1)
    with contextlib.redirect_stdout(io.StringIO()):
        # So that the code that it imports is not counted.
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            train(job._replace(model="tiny", gpus=1, seq_len=16), setup, way)
        if job.gpus > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(job.gpus))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        os.chdir(folder)
        before = reset_peak_memory()
        train(job, setup, way)
    (folder / f"peak-{rank}").write_text(str((memory_mib("VmHWM") - before) * 2**20))


def measured(row: Row, way: str) -> float:
    with tempfile.TemporaryDirectory() as name, socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        arguments = row.job, row.setup, way, Path(name), holder.getsockname()[1]
        torch.multiprocessing.start_processes(
            run_rank, arguments, row.job.gpus, start_method="forkserver"
        )
        return max(float(file.read_text()) for file in Path(name).glob("peak-*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--run", choices=("command", "python"), default="command")
    flags = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", TQDM_DISABLE="1")
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # Or glibc keeps freed tensors resident.
    multiprocessing.set_forkserver_preload(["peft", "sharded_optim.cli.train"])
    model = str(Path(flags.model).resolve()) if Path(flags.model).is_dir() else flags.model
    rows = []
    for case in flags.cases:
        row = planned(model, case)
        peak = measured(row, flags.run)
        # Here the device is the host, and one staging buffer serves where a GPU has two.
        expected = row.peak + (row.memory.host if row.setup.updates_on_host else 0)
        sizes = (f"{size / GB:.2f}" for size in (row.activations or 0, expected, peak))
        rows.append([case, *sizes, f"{expected / peak - 1:+.0%}"])
    print_table(
        f"GB on the fullest rank, for {flags.model}; {describe_machine(torch.device('cpu'))}",
        ["case", "planned activations", "planned peak", f"peak of the {flags.run}", "error"],
        rows,
    )


if __name__ == "__main__":
    main()
