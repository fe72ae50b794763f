"""TRL's trainers, imported from us, against the same script on TRL's own with DDP."""

import importlib
import math
import random
from contextlib import contextmanager
from unittest import mock

import peft
import pytest
import torch
import transformers

import sharded_optim as so
from sharded_optim.cli import models
from sharded_optim.model import whole_weights
from tests.examples import run_example
from tests.integrations.frameworks import as_if_launched, error_of, weights
from tests.integrations.test_meta_loading import ON_META
from tests.integrations.test_transformers import STAGE_3
from tests.training import rank, world

OURS = "sharded_optim.integrations.trl"
load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), models.load("tiny", torch.float32)[1]
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    shape = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=0.3,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id),
    )
    transformers.LlamaForCausalLM(shape).save_pretrained(folder)
    return folder


@contextmanager
def offline():
    """TRL would report each trainer to the hub."""
    with as_if_launched(), mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
        yield


def data_for(kind, folder):
    import datasets

    draw = random.Random(0)
    columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "GRPO": ["prompt"]}[kind]
    rows = [{key: "".join(draw.choices("abcd ", k=12)) for key in columns} for _ in range(24)]
    if rank() == 0:  # The ranks find what TRL computes ahead beside these files.
        datasets.Dataset.from_list(rows).save_to_disk(folder)
    if world() > 1:
        torch.distributed.barrier()
    return datasets.load_from_disk(folder)


def trainer_from(module, kind, saved, folder, args, keywords):
    trl = importlib.import_module(module)  # The one line that differs.
    settings = {
        "per_device_train_batch_size": 4 // world(),
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,  # Adam magnifies the rounding of small gradients by 1 / eps.
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    transformers.set_seed(0)
    return getattr(trl, f"{kind}Trainer")(
        model=str(saved),
        args=getattr(trl, f"{kind}Config")(str(folder), **settings | args),
        train_dataset=data_for(kind, folder / f"data for {module} on {world()}"),
        **keywords,
    )


def losses(trainer):
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


@offline()
def script(module, kind, saved, folder, args, keywords, resume=None):
    trainer = trainer_from(module, kind, saved, folder, args, keywords)
    start = weights(trainer.model)
    trainer.train(resume and str(resume))
    if world() > 1:
        torch.distributed.barrier()  # Rank 0 may still be writing.
    return weights(trainer.model), losses(trainer), start


def assert_alike(mine, theirs):
    error = error_of(mine[0], theirs[0], theirs[2])
    assert error < 1e-5, f"off by {error:.1e} of the distance moved"
    assert mine[1] == pytest.approx(theirs[1], rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    ("kind", "keywords"),
    [
        pytest.param("SFT", {}, marks=pytest.mark.slow),
        pytest.param("DPO", {}, marks=pytest.mark.slow),
        pytest.param("SFT", {"config": STAGE_3}, marks=pytest.mark.slow),
        ("DPO", {"config": STAGE_3}),
    ],
)
def test_a_script_equals_ddp_through_a_resume_on_other_ranks(
    ranks, saved, kind, keywords, tmp_path
):
    job, saving = (kind, saved, tmp_path), {"save_strategy": "steps", "save_steps": 2}
    expected = ranks(2, script, "trl", *job, {}, {})[0]
    assert_alike(ranks(2, script, OURS, *job, saving, keywords)[0], expected)
    assert_alike(script(OURS, *job, {}, keywords, tmp_path / "checkpoint-2"), expected)


@pytest.mark.slow
def test_the_reference_follows_the_model_at_stage_3(ranks, saved, tmp_path):
    job = "DPO", saved, tmp_path, {"sync_ref_model": True, "ref_model_sync_steps": 1}
    expected = ranks(2, script, "trl", *job, {})[0]
    assert_alike(ranks(2, script, OURS, *job, {"config": STAGE_3})[0], expected)


def length_of(completions, **_):
    return [float(len(completion)) for completion in completions]


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, peft.LoraConfig(r=4, task_type="CAUSAL_LM")])
def test_grpo_generates_to_uneven_lengths_at_stage_3(ranks, saved, lora, tmp_path):
    args = {"num_generations": 2, "max_completion_length": 16, "max_steps": 2, "beta": 0.1}
    args["generation_kwargs"] = {"eos_token_id": list(range(0, 257, 4))}
    job, keywords = (
        ("GRPO", saved, tmp_path, args),
        {"reward_funcs": length_of, "peft_config": lora},
    )
    expected = ranks(2, script, "trl", *job, keywords)[0]
    assert_alike(ranks(2, script, OURS, *job, keywords | {"config": STAGE_3})[0], expected)


@offline()
def at_rate_0(saved, folder, stage, on_meta):
    args = {"bf16": True, "learning_rate": 0.0, "max_steps": 1}
    keywords = {"config": {"zero_optimization": {"stage": stage}, "bf16": {"enabled": "auto"}}}
    if on_meta:
        args["model_init_kwargs"], keywords["weights"] = ON_META, saved
    trainer = trainer_from(OURS, "DPO", saved, folder, args, keywords)
    trainer.train()
    assert losses(trainer) == pytest.approx([math.log(2)], abs=1e-6)
    assert trainer.ref_model.dtype == torch.bfloat16
    assert whole_weights.has_divided_weights(trainer.ref_model) == (stage == 3)


@pytest.mark.parametrize(
    ("stage", "on_meta"),
    [(3, True), *(pytest.param(stage, False, marks=pytest.mark.slow) for stage in (2, 3))],
)
def test_the_reference_is_cast_and_sharded_as_the_model_is(ranks, saved, stage, on_meta, tmp_path):
    ranks(2, at_rate_0, saved, tmp_path, stage, on_meta)


@pytest.mark.slow
def test_reference_values_are_computed_ahead_at_stage_3(ranks, saved, tmp_path):
    job = "DPO", saved, tmp_path, {"precompute_ref_log_probs": True}
    expected = ranks(2, script, "trl", *job, {})[0]
    assert_alike(ranks(2, script, OURS, *job, {"config": STAGE_3})[0], expected)


@offline()
def merging(saved, folder):
    keywords = {"peft_config": peft.LoraConfig(r=3, task_type="CAUSAL_LM"), "config": STAGE_3}
    trainer = trainer_from(OURS, "SFT", saved, folder, {"max_steps": 2}, keywords)
    trainer.train()
    trainer.save_model(folder / "adapter")
    merged = trainer.model.merge_and_unload()
    merged.save_pretrained(folder / "merged")
    torch.distributed.barrier()
    expected = peft.PeftModel.from_pretrained(load(saved), folder / "adapter").merge_and_unload()
    assert (
        error_of(weights(load(folder / "merged")), weights(expected), weights(load(saved))) < 1e-5
    )
    tokens = torch.arange(12)[None] + rank()
    torch.testing.assert_close(merged.eval()(tokens).logits, expected(tokens).logits)


def test_an_adapter_is_merged_and_saved_at_stage_3(ranks, saved, tmp_path):
    ranks(2, merging, saved, tmp_path)


@offline()
def test_the_example_in_the_docs(saved, tmp_path):
    settings = {"output_dir": str(tmp_path), "max_steps": 1, "use_cpu": True, "bf16": False}
    given = {"name": str(saved), "settings": settings, "pairs": data_for("DPO", tmp_path / "data")}
    trainer = run_example("transformers", "TRL", **given)["trainer"]
    assert isinstance(trainer.optimizer.optimizer, so.AdamW) and trainer.state.global_step == 1
