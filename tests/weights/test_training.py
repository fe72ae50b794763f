"""Stage 3 trains as one process does, whatever the script's model and loss look like."""

import copy
import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sharded_optim as so
from sharded_optim.weights import is_divided
from tests.quant.quantizing import quantized_and_split
from tests.simulated_nccl import on_simulated_nccl, simulated_nccl
from tests.splitting import SplitTwins
from tests.training import (
    RULES,
    Net,
    assert_same_bits,
    batch,
    flat,
    ours,
    plain_loss,
    rank,
    sharding,
    under_rule,
    whole_state,
    world,
)
from tests.weights.dividing import FEW, Deep, counting, divided_twins, without_lone_reads


def clipped_and_accumulated(shard):
    twins = divided_twins(Net(), shard, clip=0.01)
    for _ in range(3):
        twins.backward(), twins.backward()
        twins.step(), twins.zero_grad()
    twins.check()


@pytest.mark.parametrize(("size", "weight_ranks"), [(2, None), (3, None), (4, 2)])
@pytest.mark.parametrize("rule", [*RULES, "shard"])
def test_every_rule_gives_its_oracles_update(ranks, rule, size, weight_ranks):
    shard = {"weight_ranks": weight_ranks, "whole_below": 100}
    ranks(size, under_rule, rule, clipped_and_accumulated, shard)


def in_place_logits(model, x, source):
    return model(x).div_(2).square().mean()


def distribution(model, x, source):
    return -torch.distributions.Normal(model(x), 1.0).log_prob(x).mean()


def hooked_feature(model, x, source):
    features = []
    with model.layers[2].register_forward_hook(lambda *call: features.append(call[2])):
        model(x)
    return features[0].square().mean()


def weights_in_the_loss(model, x, source):
    outside = (model(x) @ model.first.weight.T).square().mean()
    return outside + 0.01 * sum(param.square().sum() for param in model.parameters())


def gradient_penalty(model, x, source):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).tanh().sum(), x, create_graph=True)
    return slope.square().mean()


def checkpointed(model, x, source, reentrant=False):
    return model(x, run=partial(checkpoint, use_reentrant=reentrant)).square().mean()


def reentrant(model, x, source):
    return checkpointed(model, x, source, reentrant=True)


def evaluated_first(model, x, source):
    with torch.inference_mode():
        model(x)
    return plain_loss(model, x, source)


def other_layers_on_each_rank(model, x, source):
    """Layer 1 runs nowhere, and must not decay."""
    return model(x, skipped={1, 2 + source, int(x[0, 0] * 100) % 5}).square().mean()


def one_rank_skips_the_start(model, x, source):
    """Its backward pass ends while the others' still need weights."""
    if source != 1:
        return plain_loss(model, x, source)
    return model.last(model.layers[4](x.repeat(1, 5)[:, :61])).square().mean()


LOSSES = [
    in_place_logits,
    distribution,
    hooked_feature,
    weights_in_the_loss,
    gradient_penalty,
    checkpointed,
    reentrant,
    evaluated_first,
    other_layers_on_each_rank,
    one_rank_skips_the_start,
]


def trains_with_every_loss():
    for loss in LOSSES:
        with without_lone_reads():
            twins = divided_twins(Deep(partial(nn.ReLU, inplace=True))).train(3, loss)
        twins.check()


@pytest.mark.parametrize(("size", "is_nccl"), [(2, False), (3, True)])
def test_any_loss_trains_and_ranks_gather_together(ranks, size, is_nccl):
    ranks(size, *[on_simulated_nccl] * is_nccl, trains_with_every_loss)


class Stock(nn.Module):
    """torch's own layers that use their weights in unusual ways."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.lstm = nn.Embedding(50, 32), nn.LSTM(32, 32, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(32, 2, 48, dropout=0, batch_first=True)
        self.conv = nn.Conv2d(8, 16, 3).to(memory_format=torch.channels_last)

    def forward(self, x):
        x = self.attention(self.lstm(self.table((x.abs() * 10).long() % 50))[0])
        return self.conv(x.view(6, 8, 13, 4)).flatten(1)


def stock_layers():
    divided_twins(Stock(), eps=1e-3).train(2).check()


def test_torchs_own_layers(ranks):
    ranks(2, stock_layers)


def a_pass_fails(failing_ranks):
    twins = divided_twins().train(1)

    def fail(_):
        raise ZeroDivisionError

    def run(layer, x):
        if layer is twins.model.layers[1] and rank() in failing_ranks:
            x.register_hook(fail)
        return layer(x)

    with pytest.raises(ZeroDivisionError) if rank() in failing_ranks else nullcontext():
        twins.model(batch(9, rank()), run=run).sum().backward()
    twins.opt.zero_grad()
    twins.train(2).check()


@pytest.mark.parametrize("failing_ranks", [(0, 1), (1,)])
@pytest.mark.sampled(1, at_most=2)
def test_a_backward_pass_that_fails_is_dropped(ranks, failing_ranks):
    ranks(2, a_pass_fails, failing_ranks)


def unused_head(loss):
    model, whole = Deep(), []
    model.unused = nn.Linear(61, 61)
    twins = divided_twins(model)

    def count(_):
        whole.append(sum(type(p.grad) is torch.Tensor for p in model.parameters() if is_divided(p)))

    model.first.weight.register_hook(count)
    with without_lone_reads():
        twins.train(2, loss).check()
    assert max(whole) <= 3


@pytest.mark.parametrize("loss", [plain_loss, reentrant])
def test_an_unused_weight_holds_back_few_gradients(ranks, loss):
    ranks(2, unused_head, loss)


def one_rank_has_no_batch():
    twins = divided_twins()
    for step in range(2):
        if rank() == 0:
            plain_loss(twins.model, batch(step, 0), 0).backward()
        (plain_loss(twins.twin, batch(step, 0), 0) / world()).backward()
        twins.step(), twins.zero_grad()
    twins.check()


def test_a_rank_may_go_straight_to_the_step(ranks):
    ranks(2, on_simulated_nccl, one_rank_has_no_batch)


def holds_little(casts, compiles):
    """Returns the weights, so that the ways can be compared."""
    torch.compiler.reset()
    model, alive = Deep(), weakref.WeakSet()
    opt = so.SGD(model.parameters(), 0.1, sharding=sharding(3, **FEW))
    run = torch.compile(_call, backend="aot_eager", fullgraph=True) if compiles else _call
    with without_lone_reads(), counting("_empty") as empty, counting("start") as start:
        allocate = empty.side_effect
        empty.side_effect = lambda *args, **kwargs: _noted(allocate(*args, **kwargs), alive)
        for step in range(2):
            start.reset_mock()
            saved = []
            with (
                torch.autograd.graph.saved_tensors_hooks(partial(_kept, saved), _same),
                torch.autocast("cpu", enabled=casts),
            ):
                loss = model(batch(step, rank()), run=run).float().square().mean()
            assert max(t.numel() for t in saved if type(t) is torch.Tensor) < 61 * 13
            assert sum(storage.nbytes() for storage in alive) < 4 * 61 * 41 * 6
            saved.clear()  # A cast that outlives the step is fetched again, to keep its values.
            loss.backward(), opt.step(), opt.zero_grad()
    fetched = [want for call in start.call_args_list for want in call.args[1]]
    assert len(fetched) <= 2 * 12, [shard.number for shard, _ in fetched]
    assert {dtype for _, dtype in fetched} == {torch.bfloat16 if casts else torch.float32}
    return flat(model.parameters())


def _call(layer, x):
    return layer(x)


def _noted(tensor, alive):
    alive.add(tensor.untyped_storage())
    return tensor


@torch.compiler.disable
def _kept(saved, tensor):
    saved.append(tensor)
    return tensor


@torch.compiler.disable
def _same(tensor):
    return tensor


def equals_stage_2(casts, compiles):
    model = Deep()
    opt = so.SGD(model.parameters(), 0.1, sharding=sharding(2))
    for step in range(2):
        with torch.autocast("cpu", enabled=casts):
            loss = model(batch(step, rank())).float().square().mean()
        loss.backward(), opt.step(), opt.zero_grad()
    torch.testing.assert_close(
        holds_little(casts, compiles), flat(model.parameters()), rtol=0, atol=1e-7
    )


@pytest.mark.parametrize(("casts", "compiles"), [(False, False), (True, False), (True, True)])
def test_backward_keeps_no_weights_and_each_is_fetched_once_a_pass(ranks, casts, compiles):
    ranks(2, equals_stage_2, casts, compiles)


def tensor_parallel(layout):
    twins = SplitTwins(layout, 2, 3, clip=0.01).train(3, pieces=2)
    assert is_divided(twins.model.up.weight)
    twins.check()


@pytest.mark.parametrize("layout", ["tp", "megatron"])
def test_with_tensor_parallelism(ranks, layout):
    ranks(4, on_simulated_nccl, tensor_parallel, layout)


def trained_in_format(stage, scheme, dtype, precision, layout="", offload=None):
    model, replica, _, groups = quantized_and_split(layout, 2, scheme, None, dtype)
    model.last.weight.requires_grad_(False)
    shard = sharding(stage, **groups, **({"whole_below": 100} if stage == 3 else {}))
    opt = ours(model, lr=0.02, precision=precision, ema_decay=0.5, sharding=shard, offload=offload)
    assert is_divided(model.up.weight) == is_divided(model.last.weight) == (stage == 3)
    for step in range(3):
        plain_loss(model, batch(step, replica), replica).backward()
        opt.step(), opt.zero_grad()
    with opt.averaged_weights(), torch.no_grad():
        averaged = model(batch(7, 0).to(dtype))
    return whole_state(opt)["state"], averaged, model(batch(8, 0).to(dtype)).detach()


def quantized_as_at_stage_2(*setup):
    assert_same_bits(trained_in_format(3, *setup), trained_in_format(2, *setup))


@pytest.mark.parametrize(
    ("size", "setup"),
    [
        (2, ("a8w8", torch.float32, so.Precision())),
        (2, ("w4+group8", torch.bfloat16, so.Precision("int8", "int8", "remainder8"))),
        (2, ("fp8", torch.bfloat16, so.Precision("fp8", "bf16"))),
        (4, ("a8w4+group4", torch.float32, so.Precision(), "tp")),
    ],
    ids=str,
)
def test_quantized_and_frozen_weights_have_stage_2s_bits(ranks, size, setup):
    ranks(size, quantized_as_at_stage_2, *setup)


def weights_after_two_steps(ignored_wait=None):
    with simulated_nccl(0, ignored_wait, late_gathers=True) as link, without_lone_reads():
        model = Deep()
        shard = sharding(3, weight_ranks=2, whole_below=0, bucket_mb=0.05, prefetch_mb=0.05)
        opt = ours(model, lr=0.01, skip_nonfinite=False, sharding=shard)
        for step in range(2):
            plain_loss(model, batch(step, rank()), rank()).backward()
            opt.step(), opt.zero_grad()
        return flat([model.layers[0][0].weight.shard.rows, *model.parameters()]), link.waits


def every_wait_is_needed():
    expected, waits = weights_after_two_steps()
    waits = sorted(wait for wait in waits if wait[0] in ("transport.py", "division.py"))
    assert expected.isfinite().all() and len(waits) == 4, waits
    needless = [wait for wait in waits if torch.equal(weights_after_two_steps(wait)[0], expected)]
    assert not needless, needless


def test_leaving_out_any_one_wait_of_the_gathers_changes_the_result(ranks):
    ranks(4, every_wait_is_needed)


def gathers_run_ahead():
    with simulated_nccl() as link, without_lone_reads():
        twins, gathers = divided_twins().train(1, in_place_logits), []

        def note(*_):
            gathers.append(sum(name == "all_gather" for name, *_ in link.launched))

        def run(layer, x):
            note(), x.register_hook(note)
            return layer(x)

        with counting("start") as start:
            twins.model(batch(0, rank()), run=run).sum().backward()
        order = [[shard.number for shard, _ in call.args[1]] for call in start.call_args_list]
        first = min(map(min, order))
        # The first use fetches more than it needs, and gathers go on through both passes.
        assert len(order[0]) > 1 and order[0][0] == first and len(order) > 6
        assert gathers[0] < gathers[4] < gathers[-1]


def test_gathers_run_ahead_in_both_passes(ranks):
    ranks(2, gathers_run_ahead)


def many_small_tensors():
    model = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(300)))
    opt = so.AdamW(model.parameters(), sharding=so.Sharding(3, whole_below=0))
    for _ in range(2):
        with without_lone_reads(), counting("start") as start:
            model(torch.ones(32)).sum().backward()
        opt.step(), opt.zero_grad()
    assert is_divided(model[0].weight) and 2 <= start.call_count <= 6


def test_small_tensors_are_fetched_many_at_a_time(ranks):
    ranks(2, many_small_tensors)


def refusals():
    model = Deep()
    stale = model.first.weight.sum()
    so.prepare(model, sharding=sharding(3))
    with pytest.raises(RuntimeError, match="computed before stage 3 divided"):
        stale.backward()

    wrapped = DistributedDataParallel(Deep())
    opt = so.AdamW(wrapped.parameters(), sharding=sharding(3))
    with pytest.raises(RuntimeError, match="without DDP"):
        plain_loss(wrapped, batch(0, 0), 0).backward(), opt.step()

    with pytest.raises(ValueError, match="weight_ranks=2 does not divide the 3"):
        so.AdamW(Deep().parameters(), sharding=sharding(3, weight_ranks=2))

    model = Deep()
    alias = model.last.weight.detach() if rank() == 1 else None
    twins = divided_twins(model).train(1)
    assert not is_divided(model.last.weight) and is_divided(model.first.weight)
    assert alias is None or torch.equal(alias, model.last.weight)
    twins.check()


def test_what_cannot_follow_a_divided_weight_is_refused_or_keeps_it_whole(ranks):
    ranks(3, refusals)


def shards_are_freed():
    twins = divided_twins().train(1)
    shard = weakref.ref(twins.model.first.weight.shard)
    kept = copy.deepcopy(twins.model.state_dict())
    model = twins.model if rank() == 0 else None
    del twins
    gc.collect(), dist.barrier()
    with torch.no_grad() if model else nullcontext():
        assert shard() and (model is None or torch.equal(model.first.weight, kept["first.weight"]))
    del model
    gc.collect(), dist.barrier()
    divided_twins(Net()).train(1)
    assert shard() is None


def test_a_shard_lasts_until_no_rank_has_its_weight(ranks):
    ranks(2, shards_are_freed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage": 3, "weight_ranks": 0}, "weight_ranks must be an integer of at least 1"),
        ({"stage": 3, "whole_below": 1.5}, "whole_below must be an integer"),
        ({"stage": 3, "prefetch_mb": -1}, "prefetch_mb must be a number"),
        ({"weight_ranks": 8}, "no effect at stage 2"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        so.Sharding(**options)
