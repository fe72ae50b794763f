"""The command `sharded-optim train`, on ranks that a launcher has started."""

import json
import math
import runpy
import shutil
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import transformers

from tests.front_ends.llama import LENGTH, SEQUENCES, without_deepspeed
from tests.front_ends.scenarios import (
    BATCH,
    EPOCHS,
    EPS,
    STEPS_IN_AN_EPOCH,
    WEIGHT_DECAY,
    Result,
    Step,
)
from tests.front_ends.scripts import CONFIG_BLOCKS, zero_block


def command(*words):
    """The ranks are to outlive it, with their group and their one thread."""
    with (
        mock.patch.object(sys, "argv", ["sharded-optim", *map(str, words)]),
        mock.patch.object(dist, "destroy_process_group"),
        mock.patch.object(torch, "set_num_threads"),
        without_deepspeed(),
        pytest.raises(SystemExit, match=r"^0$"),
    ):
        runpy.run_module("sharded_optim", run_name="__main__")


def train(job, output, *more):
    """There is no flag for the meta device: the command reads the model's folder as it sees fit."""
    scenario, text, config = job.scenario, job.output / "text.txt", job.output / "config.json"
    if dist.get_rank() == 0:
        text.write_text(" ".join(map(str, SEQUENCES.flatten()[:-1].tolist())))
        zero = zero_block(job) | {"stage": "auto"}
        left_open = {"gradient_clipping": "auto", "zero_optimization": zero}
        config.write_text(json.dumps(left_open | CONFIG_BLOCKS[scenario.dtype]))
    dist.barrier()

    flags = ["--model", job.model_folder, "--output", output, "--stage", job.stage]
    flags += ["--data", text, "--eval-data", text, "--eval-sequences", 3, "--seq-len", LENGTH]
    flags += ["--batch-size", BATCH, "--grad-accum", scenario.micro_batches]
    flags += ["--optimizer", "adamw", "--eps", EPS, "--weight-decay", WEIGHT_DECAY]
    flags += ["--schedule", "linear" if scenario.has_schedule else "constant", "--warmup-steps", 0]
    flags += ["--max-grad-norm", scenario.clip or 0]
    if scenario.dtype == torch.float16 or job.scratch:  # No flag sets these.
        flags += ["--config", config]
    else:
        flags += ["--dtype", "bf16" if scenario.dtype == torch.bfloat16 else "fp32"]
    if scenario.adapter_rank:
        flags += ["--lora-rank", scenario.adapter_rank]
    command("train", *flags, *more)
    dist.barrier()  # Rank 0 writes the model.


def saved_weights(job, output):
    if job.scenario.adapter_rank:
        import peft  # It is slow to import.

        base = transformers.AutoModelForCausalLM.from_pretrained(job.model_folder)
        model = peft.PeftModel.from_pretrained(base, output)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(output, dtype="auto")
    return {name: param.detach().clone() for name, param in model.named_parameters()}


def drawn_adapter(job):
    """A run at a rate of 0 saves the adapter that it began with. Its passes are not the job's."""
    forward = transformers.LlamaForCausalLM.forward.__wrapped__
    with mock.patch.object(transformers.LlamaForCausalLM, "forward", forward):
        train(job, job.output / "untrained", "--lr", 0, "--steps", 1)
    return saved_weights(job, job.output / "untrained")


def run(job):
    scenario, output = job.scenario, job.output / "run"
    if job.resumes and dist.get_rank() == 0:  # As if the run had died before its last save.
        shutil.rmtree(max(output.glob("checkpoints/step-*")))
    drawn = drawn_adapter(job) if scenario.adapter_rank and not job.resumes else None
    train(job, output, "--lr", scenario.rate, "--epochs", EPOCHS, "--save-every", STEPS_IN_AN_EPOCH)

    rows = list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))
    steps = [Step(row["loss"], row["grad_norm"] or math.nan, row["lr"]) for row in rows]
    weights, masters = saved_weights(job, output), None
    if scenario.dtype != torch.float32:
        file = job.output / f"masters-{dist.get_rank()}.safetensors"
        command("export", output, file)
        exported = safetensors.torch.load_file(file)
        masters = {name: exported[name] for name in weights}
    return Result(steps[job.first_step :], weights, masters, drawn)
