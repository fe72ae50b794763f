"""What cannot be right inside DeepSpeed stops at start-up."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded_optim as so
from sharded_optim.integrations.deepspeed import initialize
from sharded_optim.integrations.deepspeed.inside import optimizer as _optimizer
from sharded_optim.integrations.deepspeed.inside.zero import PartitionRun
from tests.integrations.inside_deepspeed import (
    OFFLOAD,
    ROUND_ROBIN,
    config,
    engine_for,
    train,
    with_deepspeed,
)
from tests.training import Net, rank, world


def by_hp_mapping(pieces):
    """DeepSpeed's own record, which is wrong under round_robin_gradients."""

    def recorded(param):
        if (mapping := param._hp_mapping) is None:
            return PartitionRun(param, 0, 0, 0)
        part, place = mapping.lp_fragment_address, mapping.hp_fragment_address
        return PartitionRun(param, part.start, part.start + part.numel, place.start)

    return [recorded(piece.param) for piece in pieces]


def shifted_on_one_rank(pieces):
    return [piece._replace(offset=piece.offset + rank()) for piece in pieces]


def from_the_first_element(pieces):
    return [piece._replace(start=0, stop=piece.stop - piece.start) for piece in pieces]


def one_short(pieces):
    return [p._replace(stop=p.stop - 1) if p.stop - p.start > 1 else p for p in pieces]


def on_an_equal_tensor(pieces):
    return [piece._replace(offset=0) for piece in pieces]


def wrong_boundaries(stage, zero, spoil, message):
    model, recover = Net(), _optimizer.recover_layouts
    for param in model.parameters() if spoil is on_an_equal_tensor else ():
        nn.init.ones_(param)

    def spoiled(optimizer):
        return [layout._replace(pieces=spoil(layout.pieces)) for layout in recover(optimizer)]

    with (
        mock.patch.object(_optimizer, "recover_layouts", spoiled),
        pytest.raises(RuntimeError, match=f"boundaries .* are wrong: .*{message}"),
    ):
        initialize(model=model, config=config("Lamb", stage, zero))


@pytest.mark.parametrize(
    ("stage", "zero", "spoil", "message"),
    [
        (2, ROUND_ROBIN, by_hp_mapping, "does not hold the values"),
        (3, OFFLOAD, shifted_on_one_rank, "on rank 1"),
        (3, {}, from_the_first_element, "on rank 1"),
        (1, {}, one_short, "each element"),
        (1, {}, on_an_equal_tensor, "overlap"),
    ],
)
def test_wrong_boundaries_are_refused_on_every_rank(ranks, stage, zero, spoil, message):
    ranks(2, with_deepspeed, wrong_boundaries, stage, zero, spoil, message)


def offloading(**keys):
    return {"offload_optimizer": {"device": "cpu", **keys}}


def ours(**keys):
    return config("AdamW", 2, sharded_optim=keys)


UNCHECKED = {"bf16": {"enabled": True, "check_grad_overflow": False}}
REFUSED = {
    "stage 0": config("AdamW", 0),
    "offload_optimizer on nvme": config("AdamW", 3, offloading(device="nvme", nvme_path="x")),
    "offload_param on nvme": config("AdamW", 3, {"offload_param": {"device": "nvme"}}),
    "ratio": config("AdamW", 3, offloading(ratio=0.5)),
    "super_offload": config("AdamW", 3, offloading(super_offload=True)),
    "zenflow": config("AdamW", 2, OFFLOAD | {"zenflow": {}}),
    "reflow": config("AdamW", 3, OFFLOAD | {"reflow": {}}),
    "elastic_checkpoint": config("AdamW", 2, {"elastic_checkpoint": True}),
    "load_universal": config("AdamW", 2, checkpoint={"load_universal": True}),
    "autotp_size": config("AdamW", 2, tensor_parallel={"autotp_size": 2}),
    "expert_parallel": config("AdamW", 2, expert_parallel={"enabled": True}),
    "offload_opt_states": config("AdamW", 3, compile={"offload_opt_states": True}),
    "float16": config("AdamW", 2, torch_autocast={"enabled": True, "dtype": "float16"}),
    "fp16_master": config("AdamW", 2, fp16={"enabled": True, "fp16_master_weights_and_grads": 1}),
    "bf16_master": config("AdamW", 2, bf16={"enabled": True, "bf16_master_weights_and_grads": 1}),
    "precision.master": ours(precision={"master": "none"}),
    "precision.exp_avg": ours(precision={"exp_avg": "int4"}),
    "sharded_optim.offload": ours(offload={"compute": "cpu"}),
    "sharded_optim.sharding": ours(sharding={"reduce_dtype": "bf16"}),
    "skip_nonfinite": ours(skip_nonfinite=False),
    "which steps to skip": ours(skip_nonfinite=True) | UNCHECKED,
    "optimizer.type": config("OneBitAdam", 2),
    "optimizer.params.lr": config("AdamW", 2, params={"lr": "auto"}),
    'gradient_clipping: is "auto"': config("AdamW", 2, gradient_clipping="auto"),
    "section is needed": {"train_batch_size": 2, "zero_optimization": {"stage": 2}},
}


def refused_before_the_model_is_touched():
    model = Net()
    plain, weight = config("AdamW", 2), model.first.weight
    address, stock = weight.data_ptr(), torch.optim.AdamW(model.parameters())
    cases = {message: {"config": settings} for message, settings in REFUSED.items()}
    cases |= {
        "RMSprop is run on whole tensors": {"optimizer": torch.optim.RMSprop},
        "name its rule": {"optimizer": so.Lamb(Net().parameters())},
        "not passed as optimizer=": {"lr_scheduler": torch.optim.lr_scheduler.StepLR(stock, 1)},
        "give one config": {"args": SimpleNamespace(deepspeed_config="other.json")},
        "so they conflict": {
            "config": plain | {"scheduler": {"type": "WarmupLR"}},
            "lr_scheduler": torch.optim.lr_scheduler.ConstantLR,
        },
        "no parameter of the model": {"model_parameters": [nn.Parameter(torch.ones(2))]},
        "listed twice": {"model_parameters": [weight, weight]},
        "lr must be": {"model_parameters": [{"params": [weight], "lr": -1}]},
    }
    for message, arguments in cases.items():
        with pytest.raises((ValueError, TypeError), match=message):
            initialize(model=model, **{"config": plain, **arguments})
    assert weight.data_ptr() == address
    with engine_for(ours(skip_nonfinite=True, precision={"master": "fp32"}), model) as engine:
        train(engine, range(1))
        with pytest.raises(RuntimeError, match="all the groups"):
            engine.basic_optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})


def test_what_cannot_work_is_refused_with_its_key(ranks):
    ranks(2, with_deepspeed, refused_before_the_model_is_touched)


def split_models():
    import deepspeed
    from deepspeed.moe.layer import MoE
    from deepspeed.pipe import PipelineModule
    from deepspeed.utils import groups

    deepspeed.init_distributed(auto_mpi_discovery=False)
    plain = config("Lamb", 1)
    with pytest.raises(ValueError, match="MoE layers"):
        initialize(model=MoE(4, nn.Linear(4, 4), num_experts=2, ep_size=2), config=plain)
    with pytest.raises(ValueError, match="PipelineModule"):
        initialize(model=PipelineModule([nn.Linear(4, 4), nn.Linear(4, 4)], 2), config=plain)

    alone, _ = dist.new_subgroups(1)
    mpu = SimpleNamespace(
        get_data_parallel_group=lambda: alone,
        get_data_parallel_world_size=lambda: 1,
        get_data_parallel_rank=lambda: 0,
        get_model_parallel_group=lambda: dist.group.WORLD,
        get_model_parallel_world_size=world,
        get_model_parallel_rank=rank,
    )
    with mock.patch.object(groups, "mpu", None), pytest.raises(ValueError, match="1 of 2 ranks"):
        initialize(model=Net(), config=plain, mpu=mpu)


def test_models_that_are_split_in_other_ways_are_refused(ranks):
    ranks(2, with_deepspeed, split_models)


def different_rules():
    with pytest.raises(ValueError, match="ranks disagree on the optimizer"):
        initialize(model=Net(), config=config(("Lamb", "AdamW")[rank()], 2))


def test_ranks_must_have_the_same_rule(ranks):
    ranks(2, with_deepspeed, different_rules)


def test_says_how_to_install_deepspeed(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(ImportError, match="'deepspeed' extra"):
        initialize(model=Net(), config=config("AdamW", 2))
