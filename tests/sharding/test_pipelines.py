"""The stages of a pipeline train as the whole model does."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import sharded_optim as so
from tests.simulated_nccl import on_simulated_nccl
from tests.splitting import whole
from tests.staging import MICRO, Model, Pipelined, grid, loss_of, tokens
from tests.training import (
    RULES,
    STAGES,
    assert_same_on_all_ranks,
    flat,
    rank,
    sharding,
    under_rule,
)

CUTS = {"1f1b": (0, 2, 4), "interleaved": (0, 1, 2, 3, 4)}
INT8 = so.Precision(exp_avg="int8", exp_avg_sq="int8")


def overflow_on_one_rank(run):
    before, scale = run.weights_of(*run.parts, copied=True), run.scaler.get_scale()
    layer = next(iter(run.parts[0].layers.values()))
    poison = torch.inf if rank() == 1 else 1

    def spoil(_, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda grad: grad * poison)

    with layer.mix.register_forward_hook(spoil):
        run.backward(), run.step()
    assert torch.equal(flat(run.weights_of(*run.parts).values()), flat(before.values()))
    assert run.opt.skipped_steps == 1
    assert run.scaler.get_scale() == (scale / 2 if run.scaler.is_enabled() else 1)


def with_a_clip_and_an_overflow(stage, schedule, layout="", scales=False):
    # In fp16 a weight that differs in its last fp32 bit can round the other way.
    tolerance = 2e-2 if scales else 1e-5
    run = Pipelined(stage, CUTS[schedule], layout, scales=scales).train(1)
    run.check(1e-5)
    overflow_on_one_rank(run)
    run.train(3, tolerance).check(tolerance)
    assert_same_on_all_ranks(whole(run.tied))
    norm = run.opt.grad_norm
    assert_same_on_all_ranks(norm.new_tensor([norm.item(), run.scaler.get_scale()]))


@pytest.mark.parametrize("scales", [False, True], ids=["fp32", "fp16"])
@pytest.mark.parametrize("schedule", CUTS)
@pytest.mark.parametrize("stage", [*STAGES, 3])
def test_torchs_schedules_equal_one_process(ranks, stage, schedule, scales):
    ranks(4, with_a_clip_and_an_overflow, stage, schedule, "", scales)


@pytest.mark.parametrize(("stage", "layout"), [(0, ""), (1, ""), (2, ""), (1, "tp"), (1, "fsdp")])
@pytest.mark.parametrize("rule", [*RULES, "shard"])
@pytest.mark.sampled(1, at_most=5)
def test_every_rule_and_split(ranks, rule, stage, layout):
    ranks(4, under_rule, rule, with_a_clip_and_an_overflow, stage, "1f1b", layout)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "layout"), [(2, "tp"), (1, "tp+fsdp")])
def test_stages_by_replicas_by_parts(ranks, stage, layout):
    ranks(8, with_a_clip_and_an_overflow, stage, "1f1b", layout)


def test_on_nccls_path(ranks):
    ranks(4, on_simulated_nccl, with_a_clip_and_an_overflow, 2, "1f1b")


def without_a_guard():
    Pipelined(1, clip=None, skip_nonfinite=False).train(2).check()


def test_the_norm_is_the_models_when_nothing_waits_for_it(ranks):
    ranks(4, without_a_guard)


def tied_in_narrow_formats(stage, dtype, folder):
    offload = so.Offload(directory=folder, select=0.5) if stage == 1 else None
    model = Model().to(dtype)
    run = Pipelined(
        stage, model=model, scales=dtype == torch.float16, precision=INT8, offload=offload
    )
    for _ in range(4):
        run.backward(), run.step()
        assert_same_on_all_ranks(run.tied.detach().float())
    assert run.opt.skipped_steps == 0 and not torch.equal(run.tied, model.embed.weight)
    assert (run.tied in run.opt.state) == (run.position == 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("stage", STAGES)
def test_tied_copies_keep_the_same_bits_with_int8_moments(ranks, stage, dtype, tmp_path):
    ranks(4, tied_in_narrow_formats, stage, dtype, tmp_path)


def tied_and_quantized():
    torch.manual_seed(rank())
    layer = so.quantize_linears(nn.Sequential(nn.Linear(64, 48)), group_size=None)
    weight, pp = layer[0].weight, grid(2, 1)["pp"].get_group()
    opt = so.AdamW(
        layer.parameters(), 0.05, sharding=sharding(2, pipeline_group=pp, tied={"w": weight})
    )
    before = weight.codes.clone()
    for _ in range(2):
        layer(torch.randn(5, 64)).square().mean().backward()
        opt.step(), opt.zero_grad()
    assert not torch.equal(weight.codes, before)
    for tensor in weight.contents:
        assert_same_on_all_ranks(tensor)


def test_tied_codes_and_scales_stay_equal(ranks):
    ranks(4, tied_and_quantized)


def tied_by_the_script(stage):
    """As Megatron does it."""
    twin, mesh = Model(), grid(2, 1)
    pp, position = mesh["pp"].get_group(), mesh["pp"].get_local_rank()
    part = twin.stage(*CUTS["1f1b"][position : position + 2])
    weight = (part.head if position else part.embed).weight
    weight.shared = position == 1
    with pytest.raises(ValueError, match="stochastic rounding would part it"):
        so.AdamW(part.parameters(), precision=INT8, sharding=sharding(stage, pipeline_group=pp))
    opt = so.SGD(part.parameters(), lr=0.1, sharding=sharding(stage, pipeline_group=pp))
    schedule = Schedule1F1B(
        PipelineStage(part, position, 2, torch.device("cpu"), group=pp), MICRO, loss_of
    )
    inputs, targets = tokens(1, mesh["dp"].get_local_rank())
    schedule.step(target=targets) if position else schedule.step(inputs)
    dist.all_reduce(weight.grad, group=pp)
    opt.step()
    sum(loss_of(twin(x), y) / 2 for x, y in (tokens(1, 0), tokens(1, 1))).backward()
    torch.testing.assert_close(
        opt.grad_norm, flat(p.grad for p in twin.parameters()).norm().float()
    )
    torch.testing.assert_close(weight, twin.embed.weight - 0.1 * twin.embed.weight.grad)
    assert_same_on_all_ranks(weight.detach())


@pytest.mark.parametrize("stage", [1, 2])
def test_a_marked_copy_counts_once(ranks, stage):
    ranks(4, tied_by_the_script, stage)


def small_all_reduces(stage):
    def count(train):
        train(), train(), train()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            train()
        return sum(call.args[0].dtype != torch.float32 for call in all_reduce.mock_calls)

    def steps_of(**groups):
        layer = nn.Linear(8, 8)
        opt = so.AdamW(layer.parameters(), max_grad_norm=1.0, sharding=sharding(stage, **groups))
        return lambda: (layer(torch.ones(8)).sum().backward(), opt.step(), opt.zero_grad())

    return count(steps_of()), count(steps_of(pipeline_group=grid(2, 1)["pp"].get_group()))


@pytest.mark.parametrize(("stage", "counts"), [(1, (2, 3)), (2, (2, 4))])
def test_a_pipeline_adds_no_more_all_reduces_than_a_step_has(ranks, stage, counts):
    assert set(ranks(4, small_all_reduces, stage)) == {counts}


def what_cannot_work(folder):
    mesh, layer = grid(2, 1), nn.Linear(4, 4)
    pp, position = mesh["pp"].get_group(), mesh["pp"].get_local_rank()

    def build(tied=None, clip=None, **more):
        shard = so.Sharding(pipeline_group=pp, tied=tied, **more)
        return so.AdamW(layer.parameters(), max_grad_norm=clip, sharding=shard)

    for match, options in {
        "only one stage lists": {"tied": {f"key {position}": layer.weight}},
        "copies must be alike": {"tied": {"key": layer.bias if position else layer.weight}},
        "not among the optimizer's": {"tied": {"key": nn.Parameter(torch.ones(1))}},
        "every stage the same options": {"clip": 1.0 + position},
        "ranks of several pipeline stages": {"group": dist.group.WORLD},
    }.items():
        with pytest.raises(ValueError, match=match):
            build(**options)
    with pytest.raises(ValueError, match="pass pipeline_group"):
        so.Sharding(tied={"key": layer.weight})

    opt = build(stage=2)
    with pytest.raises(RuntimeError, match=r"in step\(\) and another in so.save\(\)"):
        so.save(folder, layer, opt) if position else opt.step()
    opt.param_groups[0]["lr"] = -1.0 if position else 0.1
    with pytest.raises(
        (ValueError, RuntimeError), match="lr must" if position else "another stage"
    ):
        opt.step()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(layer(torch.ones(4)).sum()).backward()
    with pytest.raises(RuntimeError, match=r"use sharded_optim\.GradScaler$"):
        scaler.step(opt)


def test_mistakes_raise_on_every_stage(ranks, tmp_path):
    ranks(4, what_cannot_work, tmp_path)
