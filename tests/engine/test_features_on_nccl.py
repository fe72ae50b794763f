"""Split models, pipelines, experts and the rules that move whole tensors, on NCCL."""

import pytest
import torch
from torch import nn

import sharded_optim as so
from tests.checkpoint.test_checkpoint import interrupted_and_resumed
from tests.gradients.test_nccl import PATHS, run_on
from tests.optimizers import test_average
from tests.optimizers.test_muon import OPTIONS, noise
from tests.oracles import FormulaMuon
from tests.sharding import test_experts, test_pipelines, test_splits
from tests.training import (
    PAIRLESS_RULES,
    RULES,
    STAGES,
    Net,
    Twins,
    assert_same_on_all_ranks,
    device,
    flat,
    rank,
    sharding,
    under_rule,
    world,
)

on_nccl_and_its_simulation = pytest.mark.parametrize("path", PATHS[1:])


@pytest.mark.gpu
@pytest.mark.parametrize(("number", "layout"), list(enumerate(test_splits.LAYOUTS)), ids=str)
def test_split_models(ranks, number, layout):
    rule, scenario = RULES[number % len(RULES)], test_splits.clipping_and_accumulation
    ranks(layout[0], under_rule, rule, scenario, *layout[1:], backend="nccl")


@pytest.mark.gpu
@pytest.mark.parametrize(("rule", "size"), list(zip(RULES, (2, 1, 2, 1, 2, 2, 1, 2), strict=True)))
def test_checkpoints(ranks, rule, size, tmp_path):
    ranks(size, under_rule, rule, interrupted_and_resumed, 2, tmp_path, backend="nccl")


def compiled_model_trains(stage):
    twins = Twins(stage)
    twins.model.compile()
    twins.train(3).check()


@pytest.mark.gpu
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
def test_a_compiled_model_trains(ranks, rule):
    ranks(2, under_rule, rule, compiled_model_trains, 2, backend="nccl")


def muon_in_bf16(stage):
    """Gradients are given and of full rank, so that five steps do not magnify their rounding."""
    shapes = (96, 64), (64, 160), (80, 80), (80, 80)
    start = [noise(shape, number).to(device()) for number, shape in enumerate(shapes)]

    def movement(kind, dtype=torch.float32, **options):
        params = [nn.Parameter(values.to(dtype, copy=True)) for values in start]
        hidden = {"adamw_for": []} if kind is so.Muon else {}
        opt = kind(params, **OPTIONS, **hidden, **options)
        for step in range(4):
            for number, param in enumerate(params):
                grads = torch.stack([noise(param.shape, step, number, r) for r in range(world())])
                param.grad = (grads[rank()] if kind is so.Muon else grads.mean(0)).to(param)
            opt.step(), opt.zero_grad()
        return flat(params) - flat(start)

    in_bf16 = movement(so.Muon, ns_dtype=torch.bfloat16, sharding=sharding(stage))
    in_fp32 = movement(so.Muon, ns_dtype=torch.float32, sharding=sharding(stage))
    by_default = movement(so.Muon, sharding=sharding(stage))
    assert torch.equal(by_default, in_bf16 if device().type == "cuda" else in_fp32)
    assert_same_on_all_ranks(in_bf16)

    exact = movement(FormulaMuon, torch.float64)
    wide, narrow, torchs = (
        ((each - exact).norm() / exact.norm()).item()
        for each in (in_fp32, in_bf16, movement(torch.optim.Muon))
    )
    # torch's Muon also multiplies in bf16, so its error is the measure of ours.
    assert 100 * wide < narrow < 1.5 * torchs < 0.05, (wide, narrow, torchs)


@on_nccl_and_its_simulation
@pytest.mark.parametrize(("size", "stage"), [(1, 1), (2, 0), (2, 2)])
def test_muon_multiplies_in_bf16_on_a_gpu_as_accurately_as_torch(ranks, size, stage, path):
    run_on(path, ranks, size, muon_in_bf16, stage)


def trains_and_resumes(stage, folder):
    twins = Twins(stage, clip=0.01).train(2)
    so.save(folder, twins.model, twins.opt)
    resumed = Twins(stage, Net(seed=1), clip=0.01)
    so.load(folder, resumed.model, resumed.opt)
    twins.model, twins.opt = resumed.model, resumed.opt
    twins.train(2).check()


@on_nccl_and_its_simulation
@pytest.mark.parametrize("stage", STAGES)
def test_another_librarys_optimizer_trains_and_resumes(ranks, stage, path, tmp_path):
    run_on(path, ranks, 2, under_rule, "shard", trains_and_resumes, stage, tmp_path)


@on_nccl_and_its_simulation
@pytest.mark.parametrize("layout", [(2, "fsdp", 1, 1), (4, "tp", 2, 2)], ids=str)
@pytest.mark.sampled(1, at_most=1)
def test_another_librarys_optimizer_on_a_split_model(ranks, layout, path):
    scenario = test_splits.clipping_and_accumulation
    run_on(path, ranks, layout[0], under_rule, "shard", scenario, *layout[1:])


@on_nccl_and_its_simulation
def test_the_average_of_the_weights(ranks, path):
    run_on(path, ranks, 2, test_average.follows_torch, 2)


@on_nccl_and_its_simulation
@pytest.mark.parametrize(
    ("size", "rule", "stage", "schedule", "layout", "scales"),
    [
        (2, "adamw", 2, "1f1b", "", False),
        (4, "adamw", 2, "interleaved", "", True),
        (4, "muon", 1, "1f1b", "", False),
        (4, "shard", 0, "interleaved", "", False),
        (4, "lamb", 1, "1f1b", "tp", False),
        (4, "adam-mini", 1, "1f1b", "fsdp", False),
    ],
)
@pytest.mark.sampled(1, at_most=2)
def test_a_pipeline_equals_one_process(ranks, size, rule, stage, schedule, layout, scales, path):
    scenario = test_pipelines.with_a_clip_and_an_overflow
    run_on(path, ranks, size, under_rule, rule, scenario, stage, schedule, layout, scales)


@on_nccl_and_its_simulation
@pytest.mark.parametrize(
    ("rule", "kind", "stage", "ep", "layout"),
    [
        ("adamw", "named", 2, 2, ""),
        ("muon", "dtensor", 1, 2, ""),
        ("shard", "renumbered", 0, 2, ""),
        ("lamb", "renumbered", 2, 4, ""),
        ("adam-mini", "dtensor", 2, 2, "tp"),
        ("adamw", "renumbered", 2, 2, "fsdp"),
    ],
)
@pytest.mark.sampled(1, at_most=2)
def test_experts_equal_one_process(ranks, rule, kind, stage, ep, layout, path):
    scenario = test_experts.with_a_clip_and_an_overflow
    run_on(path, ranks, 4, under_rule, rule, scenario, kind, stage, ep, layout)
