"""What ShardedTrainer could not honour is an error."""

from unittest import mock

import pytest
import pytorch_optimizer
import transformers

import sharded_optim as so
from sharded_optim.integrations.transformers import ShardedTrainer
from tests.integrations.frameworks import as_if_launched, language_model
from tests.integrations.test_transformers import AUTO, SAVING, build, run


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ({"optim": "galore_adamw"}, {}, "pass rule="),
        ({"optim_args": "rank=4"}, {}, "takes none"),
        ({"optim": "sgd", "optim_args": "momentum"}, {}, "takes momentum="),
        ({"save_on_each_node": True}, {}, "shared folder"),
        ({}, {"rule": "adamw"}, "optimizer's class"),
        ({}, {"rule": pytorch_optimizer.Prodigy}, "Prodigy"),
        ({"optim": "adamw_8bit"}, {"rule": so.Lamb}, "rule and optim='adamw_8bit' both choose"),
        ({}, {"rule": so.Lamb, "config": AUTO}, "both choose"),
        ({}, {"config": {"gradient_clipping": 1.0}}, "is 1.0, and max_grad_norm is 0.1"),
        ({}, {"config": {"bf16": {"enabled": True}}}, "bf16.enabled is True"),
        ({}, {"config": {"optimizer": {"type": "OneBitAdam"}}}, "use Adam"),
        (
            {},
            {"config": {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 5}}}},
            "warmup_steps is 2",
        ),
        (
            {},
            {"config": AUTO, "optimizers": (None, mock.sentinel.scheduler)},
            "both have a scheduler",
        ),
    ],
)
@as_if_launched()
def test_what_would_be_ignored_is_refused(args, keywords, message, tmp_path):
    with pytest.raises((ValueError, TypeError), match=message):
        build(ShardedTrainer, tmp_path, args=args, **keywords).train()


@as_if_launched()
def unfit_on_several_ranks(folder):
    for make, message in (
        (pytorch_optimizer.Prodigy, "Prodigy"),
        (so.AdamW, "max_grad_norm is None in the optimizer"),
        (lambda params: so.AdamW(params, sharding=so.Sharding(reduce_grads=False)), "no DDP"),
    ):
        model = language_model()
        with pytest.raises((ValueError, TypeError), match=message):
            build(
                ShardedTrainer, folder, model, optimizers=(make(model.parameters()), None)
            ).train()
    with (
        mock.patch.object(transformers.TrainingArguments, "world_size", 1),
        pytest.raises(ValueError, match="use_cpu=True"),
    ):
        build(ShardedTrainer, folder)


def test_an_optimizer_that_would_not_clip_or_average_is_refused(ranks, tmp_path):
    ranks(2, unfit_on_several_ranks, tmp_path)


@as_if_launched()
def test_a_model_that_is_split_into_plain_tensors_is_refused(tmp_path):
    trainer = build(ShardedTrainer, tmp_path)
    with (
        mock.patch.object(type(trainer.model), "tp_size", 2, create=True),
        pytest.raises(ValueError, match="split already"),
    ):
        trainer.create_optimizer()


def test_a_resume_that_would_lose_its_place_in_the_data_is_refused(tmp_path):
    run(ShardedTrainer, tmp_path, args={**SAVING, "max_steps": 4})
    args, checkpoint = {"gradient_accumulation_steps": 1, "max_steps": 5}, tmp_path / "checkpoint-4"
    with pytest.raises(ValueError, match="was 8 and is now 4"):
        run(ShardedTrainer, tmp_path, args=args, resume=checkpoint)
    assert (
        5
        in run(
            ShardedTrainer, tmp_path, args=args | {"ignore_data_skip": True}, resume=checkpoint
        ).logs
    )


def test_a_checkpoint_without_state_is_refused(tmp_path):
    run(ShardedTrainer, tmp_path, args={**SAVING, "save_only_model": True})
    with pytest.raises(FileNotFoundError, match="would start again"):
        run(ShardedTrainer, tmp_path, resume=tmp_path / "checkpoint-4")
