"""ShardedTrainer on models that are not whole: on meta, or split by Transformers or DeepSpeed."""

import json
import os
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import transformers
from accelerate.utils import DistributedType
from transformers.distributed import DistributedConfig

from sharded_optim.integrations.transformers import ShardedTrainer
from sharded_optim.model import whole_weights
from tests.integrations.frameworks import as_if_launched, language_model, sequences
from tests.integrations.inside_deepspeed import with_deepspeed
from tests.integrations.test_meta_loading import ON_META
from tests.integrations.test_transformers import (
    SAVING,
    STAGE_3,
    arguments,
    assert_alike,
    build,
    outcome,
    run,
)

load = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    language_model().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return run(transformers.Trainer, tmp_path_factory.mktemp("stock"))


def test_a_model_on_meta_trains_and_resumes(ranks, stock, saved, tmp_path):
    start = run, ShardedTrainer, tmp_path, partial(load, saved, **ON_META)
    straight = ranks(2, *start, SAVING, None, {"config": STAGE_3, "weights": saved})[0]
    assert_alike(straight, stock)
    checkpoint = tmp_path / "checkpoint-4"
    resumed = ranks(2, *start, None, checkpoint, {"config": STAGE_3})[0]
    assert torch.equal(resumed.weights, straight.weights)
    assert_alike(run(*start[1:], None, checkpoint, {"weights": saved}), stock)
    with pytest.raises(ValueError, match="pass weights="):
        run(*start[1:])


def adapted_on_meta(folder):
    lora = peft.LoraConfig(r=3, target_modules=["q_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(load(folder, **ON_META), lora)


@pytest.mark.slow
def test_adapters_on_a_meta_base_resume(ranks, saved, tmp_path):
    start = 2, run, ShardedTrainer, tmp_path, partial(adapted_on_meta, saved)
    keywords = {"config": STAGE_3, "weights": saved}
    straight = ranks(*start, SAVING, None, keywords)[0]
    resumed = ranks(*start, None, tmp_path / "checkpoint-4", keywords)[0]
    assert torch.equal(resumed.weights, straight.weights) and resumed.logs == straight.logs


@as_if_launched()
def evaluating_first(folder, saved):
    model = load(saved, **ON_META)
    trainer = build(ShardedTrainer, folder, model, config=STAGE_3, weights=saved)
    expected = build(transformers.Trainer, folder).evaluate()["eval_loss"]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-6)
    return outcome(trainer)


@pytest.mark.slow
def test_a_model_on_meta_is_evaluated_before_training(ranks, stock, saved, tmp_path):
    assert_alike(ranks(2, evaluating_first, tmp_path, saved)[0], stock)


@as_if_launched()
def split_by_transformers(folder, saved, sizes, args, resume):
    model = load(saved, distributed_config=DistributedConfig(**sizes))
    assert whole_weights.is_split(model)
    batch = {"per_device_train_batch_size": 4 // sizes.get("fsdp_size", 1)}
    # Accelerate would refuse tensor parallelism on CPUs.
    with mock.patch("accelerate.ParallelismConfig._validate_accelerator"):
        return outcome(build(ShardedTrainer, folder, model, args | batch), resume)


@pytest.mark.parametrize(
    "sizes", [{"fsdp_size": 2}, pytest.param({"tp_size": 2}, marks=pytest.mark.slow)]
)
def test_a_model_that_transformers_has_split(ranks, stock, saved, sizes, tmp_path):
    start, checkpoint = (
        (2, split_by_transformers, tmp_path, saved, sizes),
        tmp_path / "checkpoint-4",
    )
    assert_alike(ranks(*start, SAVING, None)[0], stock)
    assert_alike(ranks(*start, {}, checkpoint)[0], stock)
    assert_alike(run(ShardedTrainer, tmp_path, resume=checkpoint), stock)


@as_if_launched()
def with_deepspeeds_arguments(folder, saved, how):
    import deepspeed

    deepspeed.init_distributed("gloo")  # On GPUs, the arguments do.
    path = str(folder / "ds_config.json")
    launched = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}
    with mock.patch.dict(os.environ, launched if how == "accelerate launch" else {}):
        args = arguments(folder, deepspeed=None if how == "accelerate launch" else path)
        model = load(saved)
        assert hasattr(model.lm_head.weight, "ds_id")
        if how == "as on a GPU":
            args.distributed_state.distributed_type = DistributedType.DEEPSPEED
        if how == "argument":
            with pytest.raises(ValueError, match="keep one"):
                ShardedTrainer(model, args, config=STAGE_3)
        trainer = ShardedTrainer(model, args, train_dataset=sequences(20))
        result = outcome(trainer)
    assert whole_weights.has_divided_weights(model) and not trainer.is_deepspeed_enabled
    assert not hasattr(load(saved).lm_head.weight, "ds_id")
    return result


@pytest.mark.slow
@pytest.mark.parametrize("how", ["argument", "as on a GPU", "accelerate launch"])
def test_deepspeed_in_the_arguments(ranks, stock, saved, how, tmp_path):
    sizes = dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto")
    settings = STAGE_3 | sizes | {"gradient_accumulation_steps": "auto"}
    (tmp_path / "ds_config.json").write_text(json.dumps(settings))
    result = ranks(2, with_deepspeed, with_deepspeeds_arguments, tmp_path, saved, how)[0]
    assert_alike(result, stock)
