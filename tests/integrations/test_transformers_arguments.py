"""ShardedTrainer reads its arguments and prepares its inputs as the stock Trainer does."""

import pytest
import torch
from torch import nn

from sharded_optim.integrations.transformers import ShardedTrainer
from tests.integrations.frameworks import as_if_launched, language_model
from tests.integrations.test_transformers import AUTO, arguments, build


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
