"""`so.initialize` takes the groups of experts and of a pipeline from `mpu`."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests import mixtures, staging
from tests.integrations.test_dropin import PARAMS, config, start

SETTINGS = {"gradient_accumulation_steps": 1, "optimizer": {"type": "AdamW", "params": PARAMS}}


def mpu_of(**groups):
    getters = {f"get_{kind}_parallel_group": lambda g=group: g for kind, group in groups.items()}
    return SimpleNamespace(**getters)


def with_experts(stage):
    run = mixtures.Divided("renumbered", 2)
    run.opt._engine.gradients.close()
    alone, _ = dist.new_subgroups(1)
    groups = {"data": dist.group.WORLD, "model": alone}
    settings = config(stage, gradient_clipping=run.clip, **SETTINGS)
    with pytest.raises(ValueError, match="get_expert_model_parallel_group"):
        start(settings, run.model, mpu=mpu_of(**groups))
    mpu = mpu_of(**groups, expert_model=run.sharding.expert_group)
    engine, run.opt, *_ = start(settings, run.model, mpu=mpu)
    run.train(4).check()
    engine.destroy()


def with_a_pipeline(stage):
    run = staging.Pipelined(stage)
    stages, replicas = (run.mesh[name].get_group() for name in ("pp", "dp"))
    mpu = mpu_of(data=replicas, model=stages, pipeline_model=stages)
    settings = config(stage, None, gradient_clipping=run.clip, gradient_accumulation_steps=1)
    engine, *_ = start(settings, run.parts[0], optimizer=run.opt, mpu=mpu)
    run.train(3).check()
    engine.destroy()


@pytest.mark.parametrize(
    ("scenario", "stage"), [(with_experts, 2), (with_experts, 3), (with_a_pipeline, 1)]
)
def test_the_engines_optimizer_equals_one_process(ranks, scenario, stage):
    ranks(4, scenario, stage)


def with_experts_that_have_buffers(folder):
    alone, _ = dist.new_subgroups(1)
    mpu = mpu_of(data=dist.group.WORLD, model=alone, expert_model=dist.group.WORLD)

    def build(seed):
        torch.manual_seed(seed + dist.get_rank())
        model = nn.ModuleDict({"dense": nn.Linear(3, 3), "expert": nn.BatchNorm1d(3)})
        model.expert.running_mean.normal_()
        for param in model.expert.parameters():
            param.allreduce = False
        return start(config(1, **SETTINGS), model, mpu=mpu)[0]

    saved, engine = build(0), build(2)
    saved.save_checkpoint(folder)
    with pytest.raises(ValueError, match="leave load_module_strict=True"):
        engine.load_checkpoint(folder, load_module_strict=False)
    engine.load_checkpoint(folder)
    assert torch.equal(engine.module.expert.running_mean, saved.module.expert.running_mean)


def test_the_engines_checkpoint_has_each_experts_buffers(ranks, tmp_path):
    ranks(2, with_experts_that_have_buffers, tmp_path)
