"""Whatever a script does between backward and step, on real ranks, against one process."""

import contextlib
import copy
import gc
import itertools
import logging.handlers
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import sharded_optim as so
from sharded_optim.gradients.grad_view import AveragedGradient
from tests.training import (
    RULES,
    STAGES,
    Net,
    Twins,
    assert_same_bits,
    assert_same_on_all_ranks,
    batch,
    device,
    flat,
    plain_loss,
    rank,
    sharding,
    under_rule,
    whole_state,
    world,
)


def ten_steps(stage):
    return Twins(stage, eps=1e-8).train(10).check()


def biting_clip_with_a_tied_weight(stage):
    Twins(stage, clip=0.01, amsgrad=True).train(5).check()


def norm_without_clip_or_guard(stage):
    Twins(stage, skip_nonfinite=False).train(3).check()


def without_overlap(stage):
    Twins(stage, shard={"overlap": False}).train(3).check()


def plain_reduce_scatter(stage):
    twins = Twins(stage, shard={"reduce_dtype": torch.float32})
    for _ in range(3):
        twins.backward()
        twins.train(1)
    twins.check()


def accumulation_of_varying_length(stage):
    twins = Twins(stage, clip=0.01)
    for pattern in ("nns", "s", "sss", "sn", "nn", "sns"):
        for mode in pattern:
            with twins.opt.no_sync() if mode == "n" else contextlib.nullcontext():
                twins.backward()
        twins.step()
        twins.zero_grad()
    twins.check()


def branches_that_some_ranks_take(stage):
    model = Net()
    model.one_rank, model.nobody, model.early = (nn.Linear(13, 40) for _ in range(3))
    twins = Twins(stage, model)

    def first_loss(model, x, source):
        extra = model.one_rank(x).square().mean() if source == world() - 1 else 0
        return plain_loss(model, x, source) + extra + model.early(x).square().mean()

    untouched = model.nobody.weight.detach().clone()
    for step in range(4):
        with twins.opt.no_sync() if step % 2 else contextlib.nullcontext():
            twins.backward(first_loss)
        twins.train(1)
    twins.check()
    assert torch.equal(model.nobody.weight, untouched)
    assert model.nobody.weight not in twins.opt.state


def a_rank_whose_backward_reaches_no_parameter(stage):
    def loss(model, x, source):
        return plain_loss(model, x, source) if source == 0 else x.requires_grad_().sum()

    Twins(stage).train(3, loss).check()


def reentrant_checkpoints_sharing_a_layer(stage):
    def loss(model, x, source):
        x = model.first(x)
        # Ranks differ in their number of segments, and the first hook fires inside one.
        for _ in range(2 + source):
            x = checkpoint(lambda x: model.middle(x).tanh(), x, use_reentrant=True)
        return checkpoint(model.last, x, use_reentrant=True).square().mean()

    twins = Twins(stage).train(3, loss)
    twins.backward(loss)
    if world() > 1:
        assert twins.opt._engine.gradients._rounds.since_step == 1
    twins.step()
    twins.check()


def two_forwards_and_one_backward(stage):
    def loss(model, x, source):
        return plain_loss(model, x, source) + plain_loss(model, x * 2, source)

    Twins(stage).train(3, loss).check()


def a_nonfinite_gradient_on_one_rank(stage):
    twins = Twins(stage, clip=0.01).train(2)
    records = logging.handlers.BufferingHandler(10)
    logging.getLogger("sharded_optim").addHandler(records)
    for count, poison in enumerate((float("inf"), float("nan")), start=1):
        before = copy.deepcopy((twins.model.state_dict(), twins.opt.state_dict()))
        loss = plain_loss(twins.model, batch(99, rank()), rank())
        (loss + twins.model.last.bias[2] * (poison if rank() == world() - 1 else 0)).backward()
        twins.opt.step()
        twins.opt.zero_grad()
        assert_same_bits(before, (twins.model.state_dict(), twins.opt.state_dict()))
        assert twins.opt.skipped_steps == len(records.buffer) == count
    logging.getLogger("sharded_optim").removeHandler(records)
    twins.train(2).check()


def every_way_of_clearing_gradients(stage):
    twins = Twins(stage)
    clear = [
        lambda: (twins.model.zero_grad(), twins.twin.zero_grad()),
        lambda: (twins.model.zero_grad(False), twins.twin.zero_grad(False)),
        lambda: twins.zero_grad(set_to_none=False),
        lambda: (twins.zero_grad(), twins.backward(), twins.zero_grad()),
        lambda: (twins.backward(), twins.zero_grad(set_to_none=False)),
    ]
    for way in [*clear, twins.zero_grad]:
        twins.backward()
        twins.step()
        way()
    twins.check()


def zeroed_gradients_still_count(stage):
    twins = Twins(stage)
    twins.backward()
    twins.step()
    twins.zero_grad(set_to_none=False)
    twins.train(2, lambda model, x, _: model.first(x).square().mean()).check()


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        return x * weight

    @staticmethod
    def backward(context, grad):
        return grad, None


def a_later_pass_that_gives_none(stage):
    def loss(model, x, source):
        return _NoGradient.apply(model.first(x), model.gain).square().mean()

    twins = Twins(stage)
    for _ in range(2):
        twins.backward()
        twins.train(1, loss)
    twins.check()


def gradients_assigned_by_hand(stage):
    twins = Twins(stage)
    for step in range(3):
        torch.manual_seed(step)
        for mine, theirs in zip(twins.model.parameters(), twins.twin.parameters(), strict=True):
            by_rank = torch.randn(world(), *mine.shape).to(device())
            mine.grad, theirs.grad = by_rank[rank()].clone(), by_rank.mean(dim=0)
        twins.step()
    twins.check()


def a_backward_that_raises(stage):
    def fail(_):
        raise MemoryError

    twins = Twins(stage).train(1)
    hidden = twins.model.first(batch(0, rank()))
    hidden.register_hook(fail)
    with pytest.raises(MemoryError):
        twins.model.last(hidden).sum().backward()
    twins.zero_grad()
    twins.train(2).check()


SCENARIOS = [
    ten_steps,
    biting_clip_with_a_tied_weight,
    norm_without_clip_or_guard,
    without_overlap,
    plain_reduce_scatter,
    accumulation_of_varying_length,
    branches_that_some_ranks_take,
    a_rank_whose_backward_reaches_no_parameter,
    reentrant_checkpoints_sharing_a_layer,
    two_forwards_and_one_backward,
    a_nonfinite_gradient_on_one_rank,
    every_way_of_clearing_gradients,
    zeroed_gradients_still_count,
    a_later_pass_that_gives_none,
    gradients_assigned_by_hand,
    a_backward_that_raises,
]


SETUPS = [("adamw", size, stage) for size in (1, 2, 3) for stage in STAGES]
SETUPS += [(rule, *ranks) for rule in RULES[1:] for ranks in ((1, 1), (2, 0), (2, 1), (3, 2))]


@pytest.mark.parametrize(("rule", "size", "stage"), SETUPS)
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_equals_one_process(ranks, rule, scenario, size, stage):
    ranks(size, under_rule, rule, scenario, stage)


@pytest.mark.parametrize("stage", STAGES)
def test_needs_no_process_group(stage):
    assert not dist.is_initialized()
    ten_steps(stage)


def edit_before_averaging(stage):
    twins = Twins(stage).train(1)
    model = twins.model

    def replace():
        model.gain.grad = torch.ones_like(model.gain)

    edits = [
        lambda: nn.utils.clip_grad_norm_(model.parameters(), 1e-3),
        lambda: model.last.bias.grad.add_(2) if rank() == 1 else None,
        lambda: (model.last.bias.grad.clamp_(-1e-3, 1e-3), twins.backward()),
        replace,
        lambda: model.last.bias.grad.data.mul_(2),
        lambda: model.last.bias.grad.numpy().fill(1) if device().type == "cpu" else replace(),
        lambda: dist.all_reduce(model.last.bias.grad),
    ]
    for edit in edits:
        # At stage 2, .grad is a rank's own only under no_sync.
        with twins.opt.no_sync() if stage == 2 else contextlib.nullcontext():
            twins.backward()
        edit()
        with pytest.raises(RuntimeError, match=r"stage=2.*max_grad_norm"):
            twins.opt.step()
        twins.zero_grad()
    twins.backward()
    if rank() == 1:
        model.last.bias.grad.mul_(2)
    with pytest.raises(RuntimeError, match="only some ranks"):
        twins.opt.step()
    twins.zero_grad()
    twins.train(2).check()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("rule", RULES)
def test_editing_local_gradients_is_refused_and_loses_nothing(ranks, rule, stage):
    ranks(2, under_rule, rule, edit_before_averaging, stage)


def drop_through_the_model(stage):
    twins = Twins(stage)
    for _ in range(2):
        twins.backward()
        twins.model.zero_grad(), twins.twin.zero_grad()
        twins.backward()
        twins.model.last.weight.grad = twins.twin.last.weight.grad = None
        twins.step()
    twins.check()


@pytest.mark.parametrize("stage", STAGES)
def test_gradients_set_to_none_are_dropped(ranks, stage):
    ranks(2, drop_through_the_model, stage)


def drop_on_one_rank():
    twins = Twins(2)
    for set_to_none, more_passes in itertools.product((True, False), (0, 1)):
        twins.backward()
        if rank() == 1:
            twins.opt.zero_grad(set_to_none)
        for _ in range(more_passes):
            twins.backward()
        with pytest.raises(RuntimeError, match="only some ranks dropped"):
            twins.opt.step()
        twins.zero_grad()
    twins.train(2).check()


def test_stage_2_refuses_a_batch_dropped_on_one_rank(ranks):
    ranks(2, drop_on_one_rank)


def under_ddp(stage, reduce_grads):
    twins = Twins(stage, shard={"reduce_grads": reduce_grads})
    wrapped = nn.parallel.DistributedDataParallel(twins.model)
    for _ in range(4):
        twins.backward(lambda m, x, r: plain_loss(wrapped if m is twins.model else m, x, r))
        for model in (twins.model, twins.twin):
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        twins.step()
        twins.zero_grad()
    twins.check()


@pytest.mark.parametrize("reduce_grads", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_a_ddp_wrapper_works(ranks, stage, reduce_grads):
    ranks(2, under_ddp, stage, reduce_grads)


def order_and_freeing():
    def groups(model):
        return [{"params": layer.parameters()} for layer in model]

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(13, 13) for _ in range(4)))
    twins = Twins(2, model, groups).train(1)
    alive = []
    hidden = model[0](batch(0, rank()))
    hidden.register_hook(
        lambda _: alive.extend(p for p in model.parameters() if type(p.grad) is torch.Tensor)
    )
    model[1:](hidden).sum().backward()
    assert alive == []
    assert all(isinstance(param.grad, AveragedGradient) for param in twins.model.parameters())


def test_buckets_leave_during_backward_in_the_order_it_finishes_them(ranks):
    ranks(2, order_and_freeing)


def sixteen_bit_sums(stage, dtype, values, reduce_dtype):
    param = nn.Parameter(torch.zeros(1000, dtype=dtype, device=device()))
    opt = so.AdamW([param], betas=(0.0, 0.0), sharding=sharding(stage, reduce_dtype=reduce_dtype))
    (param * values[rank()]).float().sum().backward()
    opt.step()
    mean = torch.full((1000,), sum(values) / len(values))
    exp_avg = whole_state(opt)["state"][0]["exp_avg"].cpu()
    torch.testing.assert_close(exp_avg, mean, rtol=2e-7, atol=0)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "case",
    [
        (torch.bfloat16, (1.0, 2**-9, 2**-10), None),
        (torch.float16, (60000.0, 60000.0, 0.125), None),
        (torch.float16, (49152.0, 49152.0, 49152.0), torch.float16),
    ],
)
def test_16_bit_gradients_neither_round_nor_overflow_in_the_sum(ranks, stage, case):
    ranks(3, sixteen_bit_sums, stage, *case)


def bad_steps(stage):
    embedding = nn.Embedding(9, 4, sparse=True)
    opt = so.AdamW(embedding.named_parameters(), sharding=sharding(stage))
    embedding(torch.tensor([rank()])).sum().backward()
    with pytest.raises(RuntimeError, match="'weight' has a sparse gradient"):
        opt.step()
    if world() > 1:
        opt.zero_grad()
        opt.param_groups[0]["lr"] = 0.1 * rank()
        with pytest.raises(RuntimeError, match="step the scheduler on every rank"):
            opt.step()


@pytest.mark.parametrize(("size", "stage"), [(1, 1), (2, 1), (2, 2)])
def test_sparse_gradients_and_differing_rates_are_refused(ranks, size, stage):
    ranks(size, bad_steps, stage)


def in_a_subgroup():
    pair = dist.new_group([1, 2])
    dist.new_group([0, 1])  # So that the pair's members belong to different numbers of groups.
    if rank() == 0:
        return None
    param = nn.Parameter(torch.full((700,), float(rank())))
    opt = so.AdamW([param], lr=0.5, weight_decay=0, sharding=so.Sharding(stage=2, group=pair))
    (param * rank()).sum().backward()
    opt.step()
    return param.detach(), opt.grad_norm, opt.local_state_dict()["state"][0]["exp_avg"].numel()


def then_a_group_of_everyone(function):
    """torch names a group after counters that ours must leave alone."""
    result = function()
    dist.barrier(dist.new_group(timeout=timedelta(seconds=20)))
    return result


def test_a_subgroup_of_the_world(ranks):
    _, first, second = ranks(3, then_a_group_of_everyone, in_a_subgroup)
    for weights, norm, _ in (first, second):
        torch.testing.assert_close(weights, torch.full((700,), 0.5))
        assert norm.item() == pytest.approx(1.5 * 700**0.5)
    assert (first[2], second[2]) == (512, 188)


def two_optimizers(overlap):
    first = Twins(2 if overlap else 0, shard={"overlap": overlap})
    second = Twins(1, Net(seed=1), shard={"overlap": overlap})
    for step in range(3):
        for source in range(world()):
            for twins in (first, second):
                (plain_loss(twins.twin, batch(step, source), source) / world()).backward()
        # Without overlap, ranks may even reach the two models in different orders.
        order = (first, second) if rank() or overlap else (second, first)
        sum(plain_loss(twins.model, batch(step, rank()), rank()) for twins in order).backward()
        for twins in (first, second):
            twins.step()
            twins.zero_grad()
    first.check(), second.check()
    assert_same_on_all_ranks(flat(second.model.parameters()))


@pytest.mark.parametrize("overlap", [True, False])
def test_two_optimizers_in_one_backward(ranks, overlap):
    ranks(2, two_optimizers, overlap)


def start_over_with_transfers_under_way():
    def fail(_):
        raise MemoryError

    twins = Twins(2).train(1)
    hook = twins.model.first.weight.register_hook(fail)
    with contextlib.suppress(MemoryError):
        twins.backward()
    engine = twins.opt._engine
    assert engine.gradients._sums.exchange._in_flight
    group = engine.everyone.data
    del twins, hook, engine
    gc.collect()
    assert Twins(2).train(2).check() < 1e-5
    assert Twins(2).opt._engine.everyone.data is not group


def test_what_a_dropped_optimizer_left_in_flight_does_not_reach_the_next(ranks):
    ranks(2, start_over_with_transfers_under_way)
