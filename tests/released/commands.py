"""Runs of `sharded-optim train` on two ranks, with a model of a thousand weights."""

import io
from contextlib import chdir, redirect_stdout
from unittest import mock

import torch

from sharded_optim.cli.main import main

_COMMON = "--model model --steps 6 --save-every 3 --eval-sequences 2"
_TEXT = "--data code.jsonl"
_SHORT = "--seq-len 16 --lr 0.01"
_CONFIGS = [
    *("adam-mini", "auto", "lamb", "zero1-fp32", "zero2-bf16", "zero2-fp16", "zero2-int8-state"),
    *("zero2-offload-cpu", "zero2-offload-nvme", "zero3-bf16", "zero3-offload-cpu"),
]
# For each run: the flags that a resume has to name again, and its other flags.
_FIRST_COMMANDS = {
    "a8w8": (_TEXT, f"{_SHORT} --quantize a8w8"),
    "lamb": (_TEXT, f"{_SHORT} --optimizer lamb --stage 1"),
}
_SECOND_COMMANDS = {
    "defaults": (_TEXT, ""),
    "chat": ("--data chat.jsonl", "--lr 0.01"),
    "a8w8": (_TEXT, f"{_SHORT} --quantize a8w8"),
    "w8": (_TEXT, f"{_SHORT} --quantize w8 --hadamard 2 --stage 3"),
    "groups": (_TEXT, f"{_SHORT} --quantize a8w4 --group-size 2 --master remainder8"),
    "qlora": (_TEXT, f"{_SHORT} --quantize w4 --lora-rank 2 --lora-moments factor"),
    "lion": (_TEXT, f"{_SHORT} --optimizer lion --stage 1 --dtype bf16 --exp-avg int8 --seed 5"),
    "muon": (_TEXT, f"{_SHORT} --optimizer muon --stage 0 --batch-size 3 --schedule linear"),
    "lora-pro": (f"{_TEXT} --seq-len 16 --config configs/peft/lora-pro.json", "--lora-rank 2"),
    **{name: (f"{_TEXT} --seq-len 16 --config configs/{name}.json", "") for name in _CONFIGS},
}
COMMANDS = {"67ad2f4": _FIRST_COMMANDS, "ae7b0e5": _SECOND_COMMANDS}


def train(folder, name, *flags):
    """The ranks exist already, and are to outlive the command. Returns its report."""
    with (
        chdir(folder),
        mock.patch.object(torch.distributed, "destroy_process_group"),
        mock.patch.object(torch, "set_num_threads"),
        redirect_stdout(io.StringIO()) as report,
    ):
        assert main(["train", *" ".join([_COMMON, *flags]).split(), "--output", name]) == 0
    torch.distributed.barrier()
    return report.getvalue()
