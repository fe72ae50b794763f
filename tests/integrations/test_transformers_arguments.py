"""ShardedTrainer reads its arguments and prepares its inputs as the stock Trainer does."""

import pytest
import torch
import transformers
from torch import nn
from transformers.training_args import OptimizerNames

import sharded_optim as so
from sharded_optim.integrations.transformers import ShardedTrainer, optim
from sharded_optim.optimizers.access import Access
from tests.integrations.frameworks import as_if_launched, language_model
from tests.integrations.test_transformers import AUTO, STAGE_3, arguments, assert_alike, build, run


@pytest.mark.parametrize("keywords", [{}, {"config": {"optimizer": AUTO["optimizer"]}}])
@as_if_launched()
def test_arguments_may_change_until_training_starts(keywords, tmp_path):
    """A hyper-parameter search sets them for each trial."""
    trainer = build(ShardedTrainer, tmp_path, language_model(), **keywords)
    trainer.args.learning_rate, trainer.args.weight_decay = 0.5, 0.25
    group = trainer.create_optimizer().param_groups[0]
    assert (group["lr"], group["weight_decay"]) == (0.5, 0.25)


class OnFeatures(nn.Sequential):
    def forward(self, features):
        self.seen = features.dtype
        return {"loss": super().forward(features).float().square().mean()}


@as_if_launched()
def test_inputs_get_the_type_that_a_config_casts_the_weights_to(tmp_path):
    model = OnFeatures(nn.LayerNorm(4), nn.Linear(4, 2))
    data = [{"features": row} for row in torch.randn(8, 4)]
    args, config = arguments(tmp_path, bf16=True, max_steps=1), {"bf16": {"enabled": "auto"}}
    ShardedTrainer(model, args, train_dataset=data, config=config).train()
    assert model.seen == torch.bfloat16


@pytest.mark.parametrize(
    "args",
    [{"optim": "sgd", "optim_args": "momentum=0.9, nesterov=true"}, {"optim": "paged_adamw_32bit"}],
)
def test_optim_names_match_the_stock_trainer(args, tmp_path):
    args = args | {"learning_rate": 0.5 if args["optim"] == "sgd" else 0.01}
    stock = args if args["optim"] == "sgd" else {}  # Paging needs bitsandbytes and a GPU.
    assert_alike(
        run(ShardedTrainer, tmp_path, args=args), run(transformers.Trainer, tmp_path, args=stock)
    )


@pytest.mark.parametrize(
    ("name", "keywords", "kind", "moments"),
    [
        ("paged_adamw_8bit", {}, so.AdamW, ("int8", "int8")),
        ("adamw_8bit", {"config": STAGE_3}, so.AdamW, ("int8", "int8")),
        ("adamw_8bit", {"options": {"precision": so.Precision("fp8")}}, so.AdamW, ("fp8", "fp32")),
        ("adamw_8bit", {"optimizer_cls_and_kwargs": (so.Lamb, {})}, so.Lamb, ("fp32", "fp32")),
        ("lion_8bit", {}, so.Lion, ("int8", "fp32")),
        ("paged_lion_32bit", {}, so.Lion, ("fp32", "fp32")),
    ],
)
@as_if_launched()
def test_optim_chooses_the_rule_and_its_formats(name, keywords, kind, moments, tmp_path, caplog):
    args = {"optim": name, "adam_beta2": 0.95}
    optimizer = build(ShardedTrainer, tmp_path, args=args, **keywords).create_optimizer()
    precision = Access(optimizer).setup.precision
    assert (type(optimizer), (precision.exp_avg, precision.exp_avg_sq)) == (kind, moments)
    assert optimizer.defaults["betas"] == (0.9, 0.95)
    assert ("optim has no effect" in caplog.text) == (kind is so.Lamb)


@pytest.mark.parametrize(("keywords", "stage"), [({}, 2), ({"config": {}}, 0)])
@as_if_launched()
def test_the_stage_is_2_unless_a_deepspeed_config_decides(keywords, stage, tmp_path):
    optimizer = build(ShardedTrainer, tmp_path, **keywords).create_optimizer()
    assert Access(optimizer).setup.sharding.stage == stage


def test_the_served_names_are_transformers_own():
    assert optim.SERVED.keys() <= {name.value for name in OptimizerNames}
