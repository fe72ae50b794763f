"""The stock Trainer saves on the real DeepSpeed and trains on. ShardedTrainer resumes it."""

import copy
import os
from unittest import mock

import pytest
import transformers
from accelerate import DistributedType, PartialState

from sharded_optim.integrations.transformers import ShardedTrainer
from tests.integrations.frameworks import as_if_launched, language_model, with_adapters
from tests.integrations.inside_deepspeed import with_deepspeed
from tests.integrations.test_transformers import AUTO, SAVING, build, run

PLAIN = {key: value for key, value in AUTO.items() if key not in ("optimizer", "scheduler")}
OPTIMIZER = {"type": "AdamW", "params": AUTO["optimizer"]["params"] | {"torch_adam": True}}


@as_if_launched()
def run_on_deepspeed(folder, make_model, config):
    from transformers.integrations.deepspeed import unset_hf_deepspeed_config

    # Accelerate leaves DeepSpeed out if it is told to use the CPU.
    on_gloo = "gloo", DistributedType.MULTI_CPU
    args = SAVING | {"deepspeed": copy.deepcopy(config), "use_cpu": False, "optim": "adamw_torch"}
    with (
        mock.patch.dict(os.environ, ACCELERATE_USE_CPU="False"),
        mock.patch.object(PartialState, "_prepare_backend", lambda *_: on_gloo),
        mock.patch("torch.accelerator.is_available", return_value=False),
    ):
        try:
            (trainer := build(transformers.Trainer, folder, make_model(), args)).train()
        finally:
            unset_hf_deepspeed_config()
    assert trainer.is_deepspeed_enabled
    trainer.deepspeed.destroy()
    return {row["step"]: row for row in trainer.state.log_history if "loss" in row}


@pytest.mark.parametrize(
    ("stage", "make_model", "config"),
    [
        (3, language_model, AUTO | {"optimizer": OPTIMIZER}),
        pytest.param(2, language_model, PLAIN, marks=pytest.mark.slow),
        (2, with_adapters, PLAIN),  # DeepSpeed drops the empty group that has no decay.
    ],
    ids=["its optimizer and schedule", "Trainer's", "adapters"],
)
def test_a_resume_follows_deepspeed(ranks, stage, make_model, config, tmp_path):
    config = config | {"zero_optimization": {"stage": stage}}
    theirs = ranks(2, with_deepspeed, run_on_deepspeed, tmp_path, make_model, config)[0]
    start = run, ShardedTrainer, tmp_path / "ours", make_model, None, tmp_path / "checkpoint-4"
    for world in (1, 2):
        logs = ranks(world, *start, {"config": config})[0].logs
        for step in (5, 6, 7):
            assert logs[step][0] == pytest.approx(theirs[step]["loss"], rel=1e-5)
