"""Other people's DeepSpeed projects, unchanged, under `sharded-optim run`: `make test-projects`.

Each case trains 4 steps on 2 ranks and saves after 2, resumes from there, and exports. Its
reference is the same command under DDP, or for OpenRLHF under real DeepSpeed.
"""

import json
import os
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch

from tests.launching import ROOT, finish, free_port, start

HERE = Path(__file__).parent
RUN = "python -m sharded_optim run"


class Project:
    tasks = ("sft",)
    # Of a loss, and of the exported model's logits as a part of how far training has moved them.
    loss_tolerance, logit_tolerance = 1e-5, 1e-3

    def __init__(self, folder):
        self.name, self.folder = type(self).__name__.lower(), folder
        self.shell(f"python {HERE}/inputs.py .")

    def shell(self, command, **env):
        """Returns the errors' stream. Both streams are also kept in the folder, as `log`."""
        env |= {
            "PATH": f"{os.environ['PROJECT_ENVS']}/{self.name}/bin:{self.torchrun()}:/usr/bin:/bin",
            "PYTHONPATH": f"{HERE}/no_gpu:{ROOT}",
            "PROJECT": self.name,
            "PYTHONDONTWRITEBYTECODE": "",  # Or each process would compile torch anew.
            **dict.fromkeys(("HF_HOME", "MODELSCOPE_CACHE"), str(self.folder / "cache")),
            **dict.fromkeys(("HF_HUB_OFFLINE", "OMP_NUM_THREADS", "USE_HF"), "1"),
            **{"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())},
        }
        streams = finish(start(["bash", "-c", command], self.folder, **env))
        with (self.folder / "log").open("a") as log:
            print(command, *streams, sep="\n", file=log)
        return streams[1]

    def torchrun(self):
        """Returns a folder with a torchrun. That of the shared torch would start another Python."""
        script = self.folder / "torchrun"
        script.write_text('#!/bin/sh\nexec python -m torch.distributed.run "$@"\n')
        script.chmod(0o755)
        return self.folder

    def train(self, output, task, tuning, stage, resumed=None):
        """Returns the losses by step. Without a stage, it is the reference."""
        command = self.command(output, task, tuning, stage, resumed)
        errors = self.shell(f"{RUN} {command}" if stage else command, NPROC_PER_NODE="2")
        announced = re.findall(r"engine is sharded_optim's.*AdamW?, stage (\d), 2 rank", errors)
        assert announced == ([str(stage)] if stage else [])
        return self.losses(self.folder / output)

    def losses(self, output):
        history = json.loads((output / "checkpoint-4/trainer_state.json").read_text())
        return {entry["step"]: entry["loss"] for entry in history["log_history"] if "loss" in entry}

    def checkpoint(self, output):
        return f"{output}/checkpoint-2"

    def export(self, output, tuning):
        """Returns the folder of a whole model."""
        return output if tuning == "full" else self.merge(output, f"{output}-merged")


TRAINER = (
    "--per_device_train_batch_size 2 --gradient_accumulation_steps 2 --max_steps 4 --save_steps 2 "
    "--logging_steps 1 --learning_rate 1e-2 --adam_epsilon 1e-5 --weight_decay 0.1 --lora_rank 4 "
    "--report_to none --dataloader_num_workers 0 --bf16 false --fp16 false"
)
DDP = "--use_cpu true --ddp_backend gloo"


class LlamaFactory(Project):
    tasks = ("sft", "dpo")

    def command(self, output, task, tuning, stage, resumed):
        config = {
            **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
            **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
            **{key: {"enabled": "auto"} for key in ("fp16", "bf16")},
            "zero_optimization": {
                "stage": stage,
                "reduce_bucket_size": "auto",
                "stage3_gather_16bit_weights_on_model_save": True,
            },
        }
        (self.folder / "ds.json").write_text(json.dumps(config))
        return (
            f"env FORCE_TORCHRUN=1 llamafactory-cli train --do_train --stage {task} "
            f"--model_name_or_path model --dataset {task} --dataset_dir . --template qwen "
            f"--finetuning_type {tuning} --output_dir {output} {TRAINER} "
            + ("--deepspeed ds.json" if stage else DDP)
            + (f" --resume_from_checkpoint {resumed}" if resumed else "")
        )

    def merge(self, adapter, target):
        self.shell(
            f"{RUN} llamafactory-cli export --model_name_or_path model --template qwen "
            f"--adapter_name_or_path {adapter} --export_dir {target} --infer_dtype float32"
        )
        return target


class Swift(Project):
    def command(self, output, task, tuning, stage, resumed):
        return (
            "swift sft --model model --model_type qwen2 --template qwen --dataset data.jsonl "
            f"--torch_dtype float32 --tuner_type {tuning} --lora_dropout 0 --add_version false "
            f"--check_model false --output_dir {output} {TRAINER} "
            + (f"--deepspeed zero{stage}" if stage else DDP)
            + (f" --resume_from_checkpoint {resumed}" if resumed else "")
        )

    def export(self, output, tuning):
        return super().export(f"{output}/checkpoint-4", tuning)

    def merge(self, adapter, target):
        self.shell(
            f"{RUN} swift export --adapters {adapter} --merge_lora true --output_dir {target}"
        )
        return target


class OpenRLHF(Project):
    tasks = ("sft", "dpo")
    loss_tolerance, logit_tolerance = 2e-3, 0.02  # It trains only in 16 bits.

    def command(self, output, task, tuning, stage, resumed):
        keys = {
            "sft": "--data.input_key query --data.output_key response",
            "dpo": "--data.prompt_key query --data.chosen_key response --data.rejected_key wrong",
        }
        if resumed:  # It goes on from the latest checkpoint in its own folder.
            shutil.copytree(self.folder / resumed, self.folder / output / "saved")
            (self.folder / output / "saved/latest").write_text("global_step2")
        # On CPUs, real DeepSpeed's launcher counts sockets.
        launcher = "deepspeed --num_gpus 2" if stage else "torchrun --nproc_per_node 2"
        return (
            f"{launcher} --master_port $MASTER_PORT --module openrlhf.cli.train_{task} "
            f"--model.model_name_or_path model --data.dataset data.jsonl {keys[task]} "
            "--train.micro_batch_size 2 --train.batch_size 8 --train.max_epochs 1 "
            f"--adam.lr 2e-3 --adam.eps 1e-5 --ds.attn_implementation eager "
            f"--ds.zero_stage {stage or 2} --ds.lora.rank {4 if tuning == 'lora' else 0} "
            f"--ckpt.output_dir {output} --ckpt.path {output}/saved --ckpt.save_steps 2 "
            f"--ckpt.load_enable --logger.tensorboard_dir {output}/board"
        )

    def losses(self, output):
        self.shell(f"python {HERE}/board.py {output}")
        return Accelerate.losses(self, output)

    def checkpoint(self, output):
        return f"{output}/saved"

    def merge(self, adapter, target):
        self.shell(
            f"{RUN} python -m openrlhf.cli.lora_combiner --model_path model "
            f"--lora_path {adapter} --output_path {target}"
        )
        return target


class Accelerate(Project):
    def command(self, output, task, tuning, stage, resumed):
        script = f"{HERE}/accelerate_script.py model {output} {tuning} {resumed or ''}"
        if not stage:
            launcher = "torchrun --nproc_per_node 2 --master_port $MASTER_PORT"
            return f"ACCELERATE_USE_CPU=1 {launcher} {script}"
        (self.folder / "ds.yaml").write_text(
            "compute_environment: LOCAL_MACHINE\ndistributed_type: DEEPSPEED\nnum_processes: 2\n"
            f"deepspeed_config:\n  zero_stage: {stage}\n  gradient_accumulation_steps: 2\n"
            "  gradient_clipping: 1.0\n  zero3_save_16bit_model: true\n"
            f"  zero3_init_flag: {json.dumps(stage == 3)}\n"
        )
        return f"accelerate launch --config_file ds.yaml --main_process_port $MASTER_PORT {script}"

    def losses(self, output):
        losses = json.loads((output / "losses.json").read_text())
        return {int(step): loss for step, loss in losses.items()}

    def merge(self, adapter, target):
        self.shell(
            'python -c "import peft; peft.AutoPeftModelForCausalLM'
            f".from_pretrained('{adapter}').merge_and_unload().save_pretrained('{target}')\""
        )
        return target


KINDS = {kind.__name__.lower(): kind for kind in Project.__subclasses__()}
CHOSEN = os.environ["PROJECTS"].split()


@pytest.fixture(scope="session")
def project_named(tmp_path_factory):
    return cache(lambda name: KINDS[name](tmp_path_factory.mktemp(name)))


@cache
def reference(project, task, tuning):
    output = f"{task}-{tuning}-reference"
    return project.train(output, task, tuning, None), project.export(output, tuning)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("stage", list(map(int, os.environ["STAGES"].split())))
@pytest.mark.parametrize("tuning", ["full", "lora"])
@pytest.mark.parametrize(("name", "task"), [(n, t) for n in CHOSEN for t in KINDS[n].tasks])
def test_trains_resumes_and_exports(project_named, name, task, tuning, stage):
    project, output = project_named(name), f"{task}-{tuning}-{stage}"
    losses = project.train(output, task, tuning, stage)
    expected, expected_model = reference(project, task, tuning)
    print("losses", losses, "and the reference's", expected)
    assert list(losses) == [1, 2, 3, 4]
    assert losses == pytest.approx(expected, rel=project.loss_tolerance)

    resumed = project.train(f"{output}-resumed", task, tuning, stage, project.checkpoint(output))
    assert [resumed[3], resumed[4]] == pytest.approx([losses[3], losses[4]], rel=1e-6)

    model = project.export(f"{output}-resumed", tuning)
    project.shell(f"python {HERE}/outputs.py logits.json model {expected_model} {model}")
    base, theirs, ours = torch.tensor(json.loads((project.folder / "logits.json").read_text()))
    error = (ours - theirs).norm() / (theirs - base).norm()
    print("error of the exported logits", error.item())
    assert error < project.logit_tolerance


@pytest.mark.parametrize("name", CHOSEN)
def test_every_name_is_served_or_refused(project_named, name):
    libraries = "transformers accelerate peft"
    project_named(name).shell(f"python -m tests.projects.scan {name} {libraries} >&2")
