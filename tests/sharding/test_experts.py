"""Experts that are divided among ranks train as they do in one process."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import sharded_optim as so
from sharded_optim.weights import DividedWeight
from tests.mixtures import Divided, Mixture, divide, grid
from tests.simulated_nccl import on_simulated_nccl
from tests.training import (
    RULES,
    STAGES,
    assert_same_on_all_ranks,
    flat,
    rank,
    sharding,
    under_rule,
)

KINDS = "named", "renumbered", "dtensor"


def with_a_clip_and_an_overflow(kind, stage, ep=2, layout=""):
    run = Divided(kind, stage, ep, layout).train(4)
    before, poison = flat(run.weights().values()), torch.inf if rank() == 2 else 1

    def spoil(_, inputs, output):
        output.register_hook(lambda grad: grad * poison)

    with run.model.experts.register_forward_hook(spoil):
        run.loss(run.model, run.replica).backward()
    run.opt.step(), run.opt.zero_grad()
    assert run.opt.skipped_steps == 1 and torch.equal(flat(run.weights().values()), before)
    run.train(2, pieces=2).check()
    assert_same_on_all_ranks(run.weights()["first.weight"])


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rule", [*RULES, "shard"])
def test_two_by_two_ranks_equal_one_process(ranks, rule, kind, stage):
    ranks(4, under_rule, rule, with_a_clip_and_an_overflow, kind, stage)


@pytest.mark.parametrize(
    ("stage", "ep", "layout"),
    [(1, 4, ""), (2, 4, ""), (2, 2, "tp"), (1, 2, "fsdp"), (2, 2, "fsdp"), (1, 2, "fsdp-experts")],
)
@pytest.mark.parametrize("kind", ["renumbered", "dtensor"])
@pytest.mark.parametrize("rule", [*RULES, "shard"])
@pytest.mark.sampled(1, at_most=4)
def test_with_other_splits(ranks, rule, kind, stage, ep, layout):
    ranks(4, under_rule, rule, with_a_clip_and_an_overflow, kind, stage, ep, layout)


def with_divided_weights(kind, ep, layout):
    with_a_clip_and_an_overflow(kind, 3, ep, layout)
    run = Divided(kind, 3, ep, layout)
    assert isinstance(run.model.first.weight, DividedWeight)
    has_replicas = (ep, layout) == (2, "")
    for param in run.model.experts.parameters() if kind != "dtensor" else ():
        assert isinstance(param, DividedWeight) == has_replicas


@pytest.mark.parametrize(("ep", "layout"), [(2, ""), (4, ""), (2, "tp")])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rule", ["adamw", "lamb", "muon"])
@pytest.mark.sampled(1, at_most=3)
def test_at_stage_3(ranks, rule, kind, ep, layout):
    ranks(4, under_rule, rule, with_divided_weights, kind, ep, layout)


def accumulating_under_fsdp(stage):
    """In the first pass no expert of two ranks gets a token, and in the second none of one."""
    Divided("renumbered", stage, layout="fsdp").train(2, pieces=3).check()


@pytest.mark.parametrize("stage", [1, 2])
def test_a_rank_without_tokens_does_not_run_ahead_into_fsdps_next_gather(ranks, stage):
    ranks(4, accumulating_under_fsdp, stage)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_copies_by_experts_by_parts(ranks, kind):
    ranks(8, with_a_clip_and_an_overflow, kind, 2, 2, "tp")


def test_on_nccls_path(ranks):
    ranks(4, on_simulated_nccl, with_a_clip_and_an_overflow, "named", 2)
    ranks(4, on_simulated_nccl, with_divided_weights, "named", 2, "")


def quantized_and_offloaded(folder):
    """Each expert has scales of its own."""
    whole = so.quantize_linears(Mixture("named"), group_size=None)
    model, mesh = so.quantize_linears(Mixture("named"), group_size=None), grid(2, 1)[0]
    divide(model, "named", mesh["ep"])
    alone = [dist.new_group([each]) for each in range(4)][rank()]
    options = {"lr": 0.05, "precision": so.Precision(exp_avg="bf16", rounding="nearest")}
    shard, offload = sharding(1, expert_group=mesh["ep"].get_group()), so.Offload(directory=folder)
    opts = {
        model: so.AdamW(model.parameters(), sharding=shard, offload=offload, **options),
        whole: so.AdamW(whole.parameters(), sharding=so.Sharding(group=alone), **options),
    }
    for step in range(3):
        for each, opt in opts.items():
            for name, param in each.named_parameters():
                seed = sum(name.encode()) + step
                grad = torch.randn(param.shape, generator=torch.Generator().manual_seed(seed))
                if not (step == 1 and name.startswith("experts.3")):
                    param.grad = grad * (2 if each is model and "experts" in name else 1)
            opt.step(), opt.zero_grad()
    for name, expert in model.experts.items():
        for ours, theirs in zip(
            expert.weight.contents, whole.experts[name].weight.contents, strict=True
        ):
            assert torch.equal(ours, theirs)


def test_quantized_experts_get_the_codes_of_one_process(ranks, tmp_path):
    ranks(4, quantized_and_offloaded, tmp_path)


def what_grad_shows():
    run = Divided("named", 2, clip=None)
    run.backward()
    twins = dict(run.twin.named_parameters())
    for name, param in run.model.named_parameters():
        assert (param.grad is None) == (twins[name].grad is None)
        if param.grad is not None:
            torch.testing.assert_close(param.grad.norm(), twins[name].grad.norm())
    for model in (run.model, run.twin):
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
    run.opt.step(), run.oracle.step()
    run.check()
    run.opt.zero_grad()
    run.backward()
    nn.utils.clip_grad_norm_(run.model.parameters(), 0.01)
    with pytest.raises(RuntimeError, match="clip by passing max_grad_norm"):
        run.opt.step()


def test_grad_is_the_average_and_a_clip_by_own_experts_is_refused(ranks):
    ranks(4, what_grad_shows)


def count_all_reduces(stage):
    counts = []
    for groups in ({}, {"expert_group": grid(2, 1)[0]["ep"].get_group()}):
        layers = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        layers[1].weight.allreduce = not groups
        opt = so.Lamb(layers.parameters(), sharding=sharding(stage, **groups))
        for _ in range(4):
            with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
                layers(torch.ones(8)).sum().backward()
                opt.step(), opt.zero_grad()
        counts.append(all_reduce.call_count)
    return counts


@pytest.mark.parametrize(("stage", "counts"), [(1, [3, 3]), (2, [3, 4])])
def test_experts_add_at_most_one_all_reduce(ranks, stage, counts):
    assert ranks(4, count_all_reduces, stage) == [counts] * 4


def own_state_dicts(kind, stage):
    run = Divided(kind, stage).train(2)
    saved = copy.deepcopy(run.opt.local_state_dict())
    run.opt = so.AdamW(run.model.parameters(), max_grad_norm=run.clip, sharding=run.sharding)
    box = [saved]
    dist.broadcast_object_list(box, src=0)
    if rank() > 0:
        with pytest.raises(ValueError, match="shard of another rank"):
            run.opt.load_state_dict(box[0])
    run.opt.load_state_dict(saved)
    run.train(2).check()
    if kind != "dtensor":
        with pytest.raises(ValueError, match="one state dict cannot hold them all"):
            run.opt.consolidate_state_dict()
        with pytest.raises(ValueError, match="one state dict cannot hold them all"):
            pickle.dumps(run.opt.state_dict())
    run.opt.load_state_dict(copy.deepcopy(run.opt.state_dict()))
    run.train(1).check()


@pytest.mark.parametrize(("kind", "stage"), [("renumbered", 0), ("renumbered", 2), ("dtensor", 1)])
def test_each_rank_resumes_from_its_own_state_dict(ranks, kind, stage):
    ranks(4, own_state_dicts, kind, stage)


def without_the_group(folder):
    model = nn.ParameterDict({"dense": torch.ones(4), "expert": torch.full((4,), float(rank()))})
    model["expert"].allreduce = False
    for reduces in (True, False):
        with pytest.raises(ValueError, match="expert_group"):
            so.AdamW(model.parameters(), sharding=so.Sharding(reduce_grads=reduces))
    with pytest.raises(ValueError, match="expert_group"):
        so.save(folder, model, so.AdamW([model["dense"]]))
    assert model["expert"][0] == rank()
    mesh = grid(2, 1)[0]
    so.AdamW([model["expert"]], sharding=so.Sharding(group=mesh["edp"].get_group()))
    assert model["expert"][0] == rank() % 2

    experts = nn.Parameter(distribute_tensor(torch.ones(4, 2), mesh["ep"], [Shard(0)]))
    dense = nn.Parameter(torch.zeros(100_000))
    opt = so.AdamW([dense, experts])
    signs = (
        torch.randint(2, dense.shape, generator=torch.Generator().manual_seed(rank() % 2)) * 2 - 1
    )
    ((dense * signs).sum() + experts.to_local().sum()).backward()  # The norms are equal.
    with pytest.raises(RuntimeError, match=r"different gradients there.*expert_group"):
        opt.step()
    assert not dense.any()

    rowwise = nn.Parameter(distribute_tensor(torch.ones(4, 2), mesh["ep"], [Shard(1)]))
    with pytest.raises(ValueError, match="whether those share a batch"):
        so.AdamW([rowwise], sharding=so.Sharding(expert_group=mesh["ep"].get_group()))


def test_experts_without_their_group_are_refused_untouched(ranks, tmp_path):
    ranks(4, without_the_group, tmp_path)
