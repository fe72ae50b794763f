"""Every rule on models that FSDP2, tensor parallelism or the user has split."""

import copy
import io
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import sharded_optim as so
from tests.splitting import Block, SplitTwins, grid, part_of, split, whole
from tests.training import (
    BITWISE_RULES,
    PAIRLESS_RULES,
    RULES,
    assert_same_bits,
    device,
    flat,
    momentum_name,
    oracle,
    ours,
    rank,
    sharding,
    under_rule,
    whole_state,
    world,
)

# (ranks, how the model is split, ranks in the inner dimension, stage)
LAYOUTS = [
    (1, "fsdp", 1, 1),
    (2, "fsdp", 1, 1),
    (3, "fsdp group", 1, 2),
    (4, "fsdp", 1, 1),
    (3, "fsdp plain", 1, 2),
    (4, "hsdp", 2, 1),
    (2, "tp", 2, 1),
    (3, "tp", 3, 2),
    (4, "tp", 2, 0),
    (4, "tp", 2, 1),
    (4, "tp group", 2, 2),
    (4, "tp fsdp", 2, 1),
    (3, "megatron", 3, 1),
    (4, "megatron", 2, 2),
    (4, "megatron group", 2, 1),
]


def ten_steps(*layout):
    return SplitTwins(*layout).train(10).check()


def clipping_and_accumulation(*layout):
    SplitTwins(*layout, clip=0.01).train(3, pieces=2).check()


def a_nonfinite_gradient_in_one_part(*layout):
    twins = SplitTwins(*layout).train(1)
    before = copy.deepcopy((twins.weights(), whole_state(twins.opt)))
    factor = torch.nan if rank() == world() - 1 else 1.0
    handle = twins.model.gate.register_forward_hook(lambda _, __, output: output * factor)
    twins.backward()
    handle.remove()
    twins.opt.step()
    assert twins.opt.skipped_steps == 1
    assert_same_bits((twins.weights(), whole_state(twins.opt)), before)
    twins.opt.zero_grad(), twins.oracle.zero_grad()
    twins.train(2).check()


def resuming_from_own_and_whole_state(*layout):
    twins = SplitTwins(*layout).train(2)
    for save in (lambda opt: opt.state_dict(), whole_state):
        saved = copy.deepcopy(save(twins.opt))
        twins.opt = ours(twins.model, **twins.options)
        twins.opt.load_state_dict(saved)
        twins.train(2)
    twins.check()
    for key, entry in whole_state(twins.opt)["state"].items():
        theirs = twins.oracle.state_dict()["state"][key]
        expected = theirs.get(momentum_name(theirs))
        assert (momentum_name(entry) in entry) == (expected is not None)
        if expected is not None:
            assert (
                entry[momentum_name(entry)].to(device()) - expected
            ).norm() < 1e-4 * expected.norm()


SCENARIOS = [
    clipping_and_accumulation,
    a_nonfinite_gradient_in_one_part,
    resuming_from_own_and_whole_state,
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("rule", "scenario"),
    [*((rule, ten_steps) for rule in RULES), *zip(RULES, SCENARIOS * 2, strict=False)],
    ids=lambda x: getattr(x, "__name__", x),
)
def test_equals_one_process(ranks, rule, scenario, layout):
    ranks(layout[0], under_rule, rule, scenario, *layout[1:])


def on_given_gradients(layout, tp, stage, dtype, precision, saved=None):
    model = Block().to(device(), dtype)
    shapes = [param.shape for param in model.parameters()]
    *_, groups = split(model, layout, tp)
    opt = ours(
        model, lr=0.01, precision=precision, sharding=sharding(stage, reduce_grads=False, **groups)
    )
    if saved is not None:
        opt.load_state_dict(saved)
    torch.manual_seed(1)
    for _ in range(4):
        for param, shape in zip(model.parameters(), shapes, strict=True):
            param.grad = part_of(torch.randn(shape).to(device(), dtype), param)
        opt.step()
    weights = [whole(param, groups.get("model_group")) for param in model.parameters()]
    return weights, whole_state(opt), opt.state_bytes()


SPLITS = [(3, "fsdp", 1, 1), (4, "tp", 2, 1), (4, "tp fsdp", 2, 1), (4, "megatron", 2, 2)]


@pytest.mark.parametrize("layout", SPLITS, ids=str)
@pytest.mark.parametrize("master", ["remainder8", "none"])
@pytest.mark.parametrize("rule", BITWISE_RULES)
def test_stochastic_rounding_does_not_depend_on_the_split(ranks, rule, master, layout):
    formats = torch.bfloat16, so.Precision("bf16", "bf16", master)
    (alone,) = ranks(1, under_rule, rule, on_given_gradients, "", 1, 1, *formats)
    results = ranks(layout[0], under_rule, rule, on_given_gradients, *layout[1:], *formats)
    assert_same_bits(results[0][:2], alone[:2])
    assert max(result[2] for result in results) < 0.6 * alone[2]


@pytest.mark.parametrize("layout", SPLITS, ids=str)
@pytest.mark.parametrize("name", ["fp16", "fp8", "int8"])
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
def test_scaled_formats_are_as_good_split_as_whole(ranks, rule, name, layout):
    """Each part starts its own scale blocks, so the codes differ, and their error must not."""

    def weights(size, how, precision):
        results = ranks(size, under_rule, rule, on_given_gradients, *how, torch.float32, precision)
        return flat(results[0][0])

    exact, precision = weights(1, ("", 1, 1), None), so.Precision(name, name)
    error = (weights(layout[0], layout[1:], precision) - exact).norm()
    assert error <= 1.1 * (weights(1, ("", 1, 1), precision) - exact).norm()
    assert error > 0 or rule == "lion"  # Its steps are signs, which fine codes seldom change.


def partial_gradients(stage):
    """A replicated DTensor that sees a part of the sequence, as under sequence parallelism."""
    mesh = grid(2, 2)
    data = torch.randn(4, 2, 6, 300, generator=torch.Generator().manual_seed(0))
    param = nn.Parameter(distribute_tensor(torch.ones(300), mesh["tp"], [Replicate()]))
    twin = nn.Parameter(torch.ones(300))
    opt, exact = ours([param], lr=0.01, sharding=sharding(stage)), oracle([twin], lr=0.01)
    for step, by_replica in enumerate(data):
        x = distribute_tensor(by_replica[mesh["dp"].get_local_rank()], mesh["tp"], [Shard(0)])
        if step % 2:
            param.grad = (2 * x * x * param.detach()).sum(dim=0)
            assert param.grad.placements == (Partial(),)
        else:
            (x * param).square().sum().backward()
        ((by_replica * twin).square().sum() / 2).backward()
        opt.step(), exact.step()
        torch.testing.assert_close(opt.grad_norm, twin.grad.norm())
        opt.zero_grad(), exact.zero_grad()
    torch.testing.assert_close(param.to_local(), twin)


@pytest.mark.parametrize("stage", [0, 2])
def test_gradients_that_are_partial_sums(ranks, stage):
    ranks(4, partial_gradients, stage)


def clip_by_hand():
    twins = SplitTwins("fsdp", 1, 1)
    for _ in range(3):
        twins.backward()
        for model, opt in ((twins.model, twins.opt), (twins.twin, twins.oracle)):
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            opt.step(), opt.zero_grad()
    twins.check()
    twins = SplitTwins("tp", 2, 1, Block(hidden=1024))  # A plain sum of bits would wrap to 0.
    half = torch.tensor(0.5, device=device())  # Unlike a number, it may come from a norm.
    for edit in (lambda grad: grad.mul_(half), lambda grad: torch._foreach_mul_([grad], half)):
        twins.backward()
        edit(twins.model.up.weight.grad)
        with pytest.raises(RuntimeError, match="max_grad_norm"):
            twins.opt.step()
        twins.opt.zero_grad()


def test_editing_a_dtensor_gradient_is_right_or_refused(ranks):
    ranks(4, clip_by_hand)


def count_collectives(layers, layout, tp):
    torch.manual_seed(0)
    model = Block()
    model.more = nn.Sequential(*(nn.Linear(37, 37) for _ in range(layers)))
    *_, groups = split(model, layout, tp)
    opt = ours(model, max_grad_norm=1.0, sharding=so.Sharding(**groups))
    names = ["all_reduce", "all_gather_object", "broadcast", "isend"]
    for _ in range(3):
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in names}
        with mock.patch.multiple(dist, **spies):
            opt.step()
    sizes = [call.args[0].numel() for call in spies["all_reduce"].call_args_list]
    return {name: spy.call_count for name, spy in spies.items()}, sizes[2:]


@pytest.mark.parametrize("layout", [(2, "", 1), (3, "fsdp", 1), (4, "tp", 2)], ids=str)
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
def test_collectives_do_not_grow_with_the_number_of_tensors(ranks, rule, layout):
    few, many = (
        ranks(layout[0], under_rule, rule, count_collectives, n, *layout[1:])[0] for n in (4, 40)
    )
    assert few[0] == many[0]
    assert 2 <= few[0]["all_reduce"] <= 4 and few[0]["all_gather_object"] == 0
    if rule == "adam-mini" and layout[1] == "":
        assert sum(many[1]) <= 1, "after the vote and the norm: one cut crosses at most one block"


def through_torchs_checkpoints(folder, saving):
    twins = SplitTwins("fsdp", 1, 1)
    if saving:
        weights, state = get_state_dict(twins.model, twins.train(3).opt)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
    else:
        weights, state = get_state_dict(twins.model, twins.opt)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
        set_state_dict(twins.model, twins.opt, model_state_dict=weights, optim_state_dict=state)
    return twins.weights(), whole_state(twins.opt)["state"]


def test_fsdp_state_reshards_through_torchs_checkpoints(ranks, tmp_path):
    saved = ranks(2, through_torchs_checkpoints, tmp_path, True)[0]
    assert_same_bits(ranks(3, through_torchs_checkpoints, tmp_path, False)[0], saved)


def load_rank_zeros_shard(*layout):
    twins = SplitTwins(*layout).train(1)
    file = io.BytesIO()
    torch.save(twins.opt.local_state_dict(), file)
    box = [file.getvalue()]
    dist.broadcast_object_list(box)
    if rank() > 0:
        with pytest.raises(ValueError, match=r"is the shard of .*local_state_dict"):
            twins.opt.load_state_dict(torch.load(io.BytesIO(box[0]), weights_only=False))
    twins.train(1).check()


@pytest.mark.parametrize("layout", SPLITS, ids=str)
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
def test_another_ranks_shard_is_refused(ranks, rule, layout):
    ranks(layout[0], under_rule, rule, load_rank_zeros_shard, *layout[1:])


def what_cannot_work():
    mesh = grid(2, 2)
    dp, tp = mesh["dp"].get_group(), mesh["tp"].get_group()

    def refused(message, tensor, attributes=(), **groups):
        param = nn.Parameter(tensor)
        vars(param).update(attributes)
        with pytest.raises(ValueError, match=message):
            so.AdamW([("odd", param)], sharding=so.Sharding(**groups))

    def local(size, on, *placements, **more):
        return DTensor.from_local(torch.zeros(size), on, placements, **more)

    refused(r"'odd' has the placement Partial", local(4, mesh, Replicate(), Partial()))
    refused("'odd' is split along two inner", local((2, 2, 2), mesh, Shard(1), Shard(2)))
    uneven = local(3 + 2 * tp.rank(), mesh["tp"], Shard(0), shape=(8,), stride=(1,))
    refused(r"'odd' has a shard of shape \([35],\)", uneven)
    refused("not clear who averages", local(4, mesh, Replicate(), Shard(0)), group=dp)
    declared = {"tensor_model_parallel": True, "partition_dim": 0}
    refused("'odd' has tensor_model_parallel set: pass", torch.zeros(4), declared)
    refused("partition_dim=3", torch.zeros(4), declared | {"partition_dim": 3}, model_group=tp)
    refused("partition_stride", torch.zeros(4), declared | {"partition_stride": 2}, model_group=tp)
    refused("do not fit", torch.zeros(4, 2 + tp.rank()), declared, model_group=tp)
    forgotten = torch.full((4,), float(tp.rank()))
    refused("checksum of parameter 'odd'.*tensor_model_parallel", forgotten, model_group=tp)
    assert forgotten[0] == tp.rank()

    model = fully_shard(nn.Linear(4, 4), mesh=mesh["dp"])
    with pytest.raises(ValueError, match="FSDP2 shards parameter 'weight' over 2 of 4 ranks"):
        so.AdamW(model.named_parameters())
    assert so.AdamW(model.parameters(), sharding=so.Sharding(group=dp))._engine.everyone.world == 2


def test_unsupported_and_ambiguous_splits_are_named(ranks):
    ranks(4, what_cannot_work)


def a_copy_that_sees_a_part_of_the_input(stage, completion):
    """As a norm over each head does, when the heads are split."""
    mesh = grid(world() // 2, 2)
    group = mesh["tp"].get_group()
    gain, twin = nn.Parameter(torch.ones(300)), nn.Parameter(torch.ones(300))
    heads = nn.Parameter(distribute_tensor(torch.ones(4), mesh["tp"], [Shard(0)]))
    opt = so.AdamW([("heads", heads), ("gain", gain)], 0.1, eps=1.0, sharding=sharding(stage))
    exact = torch.optim.AdamW([twin], 0.1, eps=1.0)
    if completion == "hook":
        gain.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad, group=group))
    for _ in range(3):
        (gain.square().sum() * (1 + group.rank()) + heads.to_local().sum()).backward()
        (twin.square().sum() * 3).backward()
        if completion == "afterwards":
            dist.all_reduce(gain.grad, group=group)
        elif completion is None:
            with pytest.raises(RuntimeError, match="'gain' counts as the same tensor"):
                opt.step()
            return
        opt.step(), exact.step(), opt.zero_grad(), exact.zero_grad()
    torch.testing.assert_close(gain, twin)


@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize(
    ("size", "completion"), [(2, "hook"), (4, "hook"), (4, "afterwards"), (4, None)]
)
def test_a_partial_gradient_is_completed_by_the_script_or_refused(ranks, size, completion, stage):
    ranks(size, a_copy_that_sees_a_part_of_the_input, stage, completion)


def fsdp_over_a_split_that_it_hides():
    twins = SplitTwins("megatron fsdp", 2, 1, Block(hidden=48))
    with pytest.raises(RuntimeError, match=r"counts as the same tensor"):
        twins.train(1)


def test_fsdp_over_declared_splits_is_refused(ranks):
    ranks(4, fsdp_over_a_split_that_it_hides)


def a_part_without_a_gradient(stage, **options):
    group = grid(world() // 2, 2)["tp"].get_group()
    part, twin = nn.Parameter(torch.ones(300)), nn.Parameter(torch.ones(600))
    part.tensor_model_parallel, part.partition_dim = True, 0
    opt = ours([part], lr=0.1, sharding=sharding(stage, model_group=group), **options)
    exact = oracle([twin], lr=0.1)
    for used in (0, 1, 1):
        if group.rank() == used:
            part.square().sum().backward()
        twin.chunk(2)[used].square().sum().backward()
        opt.step(), exact.step(), opt.zero_grad(), exact.zero_grad()
    torch.testing.assert_close(part, twin.chunk(2)[group.rank()])


@pytest.mark.parametrize(("size", "stage"), [(2, 1), (4, 1), (4, 2)])
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
def test_a_part_without_a_gradient_counts_as_zeros(ranks, rule, size, stage):
    ranks(size, under_rule, rule, a_part_without_a_gradient, stage)


def an_offloaded_part_without_a_gradient(folder):
    a_part_without_a_gradient(3, offload=so.Offload(params=True, directory=folder))


def test_an_offloaded_part_without_a_gradient_does_not_use_an_earlier_one(ranks, tmp_path):
    ranks(2, an_offloaded_part_without_a_gradient, tmp_path)
