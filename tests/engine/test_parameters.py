"""Awkward parameters, and what scripts do to them after the optimizer is built."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn

import sharded_optim as so
from tests.training import (
    PAIRLESS_RULES,
    RULES,
    STAGES,
    Net,
    Twins,
    assert_same_bits,
    assert_same_on_all_ranks,
    batch,
    device,
    flat,
    momentum_name,
    oracle,
    ours,
    plain_loss,
    rank,
    rule,
    sharding,
    under_rule,
    whole_state,
    world,
)


def oracles_state(twins):
    """Numbered as ours is: Muon puts the parameters of each rule in a group of their own."""
    twin_of = dict(zip(twins.model.parameters(), twins.twin.parameters(), strict=True))
    order = (twin_of[param] for group in twins.opt.param_groups for param in group["params"])
    return {n: twins.oracle.state[p] for n, p in enumerate(order) if twins.oracle.state.get(p)}


def empty_frozen_and_tiny_parameters(stage):
    model = Net()
    model.nothing = nn.Parameter(torch.zeros(0, 8))
    model.pair = nn.Parameter(torch.ones(2))
    model.norm.requires_grad_(False)

    def groups(model):
        rest = [*model.first.parameters(), model.gain, model.nothing, model.pair]
        return [{"params": []}, {"params": model.norm.parameters()}, {"params": rest, "lr": 0.02}]

    def loss(model, x, source):
        return plain_loss(model, x, source) * model.pair.prod() + model.nothing.sum()

    twins = Twins(stage, model, groups).train(2, loss)
    first, second, *rest = (len(group["params"]) for group in twins.opt.param_groups)
    assert (first, second, sum(rest)) == (0, 2, len(groups(model)[2]["params"]))
    assert model.norm.weight not in twins.opt.state
    for net, opt in ((twins.model, twins.opt), (twins.twin, twins.oracle)):
        net.zero_grad()
        opt.add_param_group({"params": net.last.parameters(), "weight_decay": 0.0})
    twins.train(2, loss)
    for net in (twins.model, twins.twin):
        net.norm.requires_grad_(True)
        net.first.requires_grad_(False)
    twins.train(3, loss).check()
    steps = {key: entry["step"] for key, entry in whole_state(twins.opt)["state"].items()}
    theirs = oracles_state(twins)
    assert steps.keys() == theirs.keys()
    assert rule() == "sgd" or steps == {key: entry["step"] for key, entry in theirs.items()}


def an_optimizer_that_starts_with_no_parameters(stage):
    twins = Twins(stage, groups=lambda _: [{"params": []}])
    twins.opt.step()
    twins.opt.add_param_group({"params": twins.model.parameters()})
    twins.oracle.add_param_group({"params": twins.twin.parameters()})
    twins.train(3).check()


def mixed_dtypes_in_one_group(stage):
    """Each master follows torch in fp32, and each weight is its master rounded."""
    dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
    for master in ("auto", "fp32"):
        torch.manual_seed(0)
        params = [nn.Parameter(torch.randn(31, 23).to(device(), dtype)) for dtype in dtypes]
        twins = [nn.Parameter(param.detach().float().clone()) for param in params]
        start = flat(twins)
        precision = so.Precision(master=master)
        opt = ours(params, lr=0.02, sharding=sharding(stage), precision=precision)
        exact = oracle(twins, lr=0.02)
        for _ in range(10):
            for param, twin in zip(params, twins, strict=True):
                by_rank = torch.randn(world(), 31, 23).to(device(), param.dtype)
                (param * by_rank[rank()]).sum().backward()
                twin.grad = by_rank.double().mean(dim=0).float()
            opt.step(), exact.step(), opt.zero_grad()
        state = whole_state(opt)["state"]
        masters = [state[i].get("master_param", p).to(device()) for i, p in enumerate(params)]
        assert (flat(masters) - flat(twins)).norm() < 1e-5 * (flat(twins) - start).norm()
        assert tuple(param.dtype for param in params) == dtypes
        for param, wide in zip(params, masters, strict=True):
            assert torch.equal(param, wide.to(param.dtype))
        assert_same_on_all_ranks(flat(params))


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv2d(6, 20, 3).to(memory_format=torch.channels_last)
        self.transposed = nn.Parameter(torch.randn(37, 20).t() * 0.1)
        self.gapped = nn.Parameter(torch.zeros(37, 10)[:, ::2])

    def forward(self, x):
        image = x[:, :9].reshape(1, 6, 3, 3) + x[:, 4:].reshape(6, 1, 3, 3)
        return (self.conv(image).flatten(1) @ self.transposed).tanh() @ (self.gapped + 0.1)


def weights_and_gradients_with_other_strides(stage):
    twins = Twins(stage, Strided()).train(3)
    assert twins.model.conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert twins.model.transposed.stride() == (1, 20)
    for mine, theirs in zip(twins.model.parameters(), twins.twin.parameters(), strict=True):
        grad = torch.linspace(-1, 2, mine.numel(), device=device()).view(mine.shape)
        mine.grad, theirs.grad = grad.mT.contiguous().mT if grad.ndim > 1 else grad, grad.clone()
    twins.step()
    twins.check()
    for key, entry in whole_state(twins.opt)["state"].items():
        expected = oracles_state(twins)[key]["momentum_buffer" if rule() == "sgd" else "exp_avg"]
        torch.testing.assert_close(entry[momentum_name(entry)].to(device()), expected)


def weights_written_from_outside_stay(stage):
    cases = [(torch.float32, "auto"), (torch.float16, "auto"), (torch.float16, "fp16")]
    cases += [(torch.bfloat16, m) for m in ("remainder", "remainder8", "fp32", "fp16", "none")]
    for dtype, master in cases:
        model = Net().to(device(), dtype)
        precision = so.Precision(master=master)
        opt = ours(model, sharding=sharding(stage), precision=precision)
        for step in range(3):
            if step == 2:
                model.load_state_dict(Net(seed=1).state_dict())
                model.middle.weight.data[::2] = 0
                model.last.weight.data = torch.full_like(model.last.weight, 0.25)
                expected = copy.deepcopy(model.state_dict())
                for group in opt.param_groups:
                    group["lr"] = 0.0
            plain_loss(model, batch(step, rank()), rank()).backward()
            opt.step(), opt.zero_grad()
        assert_same_bits(model.state_dict(), expected)


def replaced_data_keeps_training(stage):
    twins = Twins(stage).train(1)
    for net in (twins.model, twins.twin):
        nn.utils.vector_to_parameters(flat(net.parameters()).float() * 0.99, net.parameters())
    twins.train(3).check()


def storages_that_move_keep_training(stage):
    twins = Twins(stage).train(1)
    twins.model.share_memory()
    for entry in twins.opt.state.values():
        entry.get(momentum_name(entry), entry["step"]).share_memory_()
    twins.train(3).check()


def a_model_cast_afterwards_is_refused(stage):
    twins = Twins(stage).train(1)
    twins.model.bfloat16()
    plain_loss(twins.model, batch(0, rank()), rank()).backward()
    with pytest.raises(RuntimeError, match="moved, cast or resized after the optimizer was built"):
        twins.opt.step()


def a_second_optimizer_replaces_the_first(stage):
    twins = Twins(stage).train(2)
    first = twins.opt
    twins.opt = ours(twins.model, sharding=sharding(stage))
    twins.opt.load_state_dict(first.state_dict())
    twins.train(2).check()
    with pytest.raises(RuntimeError, match="a second optimizer was built"):
        first.step()


def a_discarded_optimizer_leaves_nothing(stage):
    twins = Twins(stage).train(2)
    kept = [
        twins.opt,
        twins.opt._engine.gradients,
        twins.opt._engine.state.store,
        twins.opt._engine.everyone,
    ]
    references = [weakref.ref(thing) for thing in kept]
    del twins.opt, kept
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
    assert not any(param._post_accumulate_grad_hooks for param in twins.model.parameters())
    if rank() == 0:  # A hook that was left would wait here for the other ranks.
        plain_loss(twins.model, batch(0, 0), 0).backward()
        assert twins.model.gain.grad is not None


def a_step_invalidates_an_earlier_graph(stage):
    twins = Twins(stage)
    stale = twins.model.gain.square()
    twins.train(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


SCENARIOS = [
    empty_frozen_and_tiny_parameters,
    an_optimizer_that_starts_with_no_parameters,
    mixed_dtypes_in_one_group,
    weights_and_gradients_with_other_strides,
    weights_written_from_outside_stay,
    replaced_data_keeps_training,
    storages_that_move_keep_training,
    a_model_cast_afterwards_is_refused,
    a_second_optimizer_replaces_the_first,
    a_discarded_optimizer_leaves_nothing,
    a_step_invalidates_an_earlier_graph,
]


_WITHOUT_A_PAIR = [
    an_optimizer_that_starts_with_no_parameters,
    mixed_dtypes_in_one_group,
    weights_and_gradients_with_other_strides,
]
CASES = [(r, s) for s in SCENARIOS for r in (PAIRLESS_RULES if s in _WITHOUT_A_PAIR else RULES)]


@pytest.mark.parametrize(("size", "stage"), [(1, 1), (2, 0), (2, 2), (3, 1)])
@pytest.mark.parametrize(("name", "scenario"), CASES)
def test_scenario(ranks, name, scenario, size, stage):
    ranks(size, under_rule, name, scenario, stage)


def save_a_tied_model(folder):
    from sharded_optim.cli.models import load, transformers

    model, _ = load("tiny", torch.float32)
    opt = ours(model, sharding=so.Sharding(stage=2))
    tokens = torch.arange(16).view(1, -1) + rank()
    model(input_ids=tokens, labels=tokens).loss.backward()
    opt.step()
    model.save_pretrained(folder)
    torch.distributed.barrier()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_same_bits(dict(loaded.state_dict()), dict(model.state_dict()))
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
    file = io.BytesIO()
    torch.save(model.model.norm.weight, file)
    assert file.tell() < model.model.norm.weight.nbytes + 2048


@pytest.mark.parametrize("rule", PAIRLESS_RULES[:3])
def test_bucketed_weights_save_like_any_others(ranks, rule, tmp_path):
    ranks(2, under_rule, rule, save_a_tied_model, tmp_path)


def construct_from_differing_ranks(stage):
    model = Net(seed=rank())
    model.first.requires_grad_(False)
    so.AdamW(model.parameters(), sharding=sharding(stage))
    assert_same_bits(model.state_dict(), Net(seed=0).state_dict())
    with pytest.raises(ValueError, match=r"disagree on parameter 0 .*\(3, 4\).*\(4, 4\)"):
        so.AdamW(nn.Linear(4, 3 + rank()).parameters())
    with pytest.raises(ValueError, match="disagree on lr of group 0"):
        so.AdamW(model.parameters(), lr=0.1 + rank())
    with pytest.raises(ValueError, match="disagree on stage"):
        so.AdamW(model.parameters(), sharding=sharding(rank()))


@pytest.mark.parametrize("stage", STAGES)
def test_construction_broadcasts_weights_and_compares_ranks(ranks, stage):
    ranks(2, construct_from_differing_ranks, stage)


def state_bytes_of_50m_parameters(stage):
    shapes = [(16001, 509), *[(1531, 509), (509,), (509, 1021)] * 33]
    params = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    opt = so.AdamW(params, sharding=so.Sharding(stage=stage))
    opt.preinitialize()
    return opt.state_bytes(), sum(param.numel() for param in params)


@pytest.mark.parametrize(("size", "stage"), [(2, 1), (3, 2)])
def test_each_rank_holds_its_share_of_the_state(ranks, size, stage):
    sizes, counts = zip(*ranks(size, state_bytes_of_50m_parameters, stage), strict=True)
    assert counts[0] > 50e6
    assert sum(sizes) == 8 * counts[0]
    assert sizes == pytest.approx([8 * counts[0] / size] * size, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("rule", PAIRLESS_RULES[:3])
def test_a_tensor_of_more_than_2_to_the_31_elements(rule, where):
    param = nn.Parameter(torch.zeros(2**21 + 1, 1024, dtype=torch.bfloat16, device=where))
    param.grad = torch.zeros_like(param)
    param.grad[0, 0], param.grad[-1, -1] = 3, -4
    precision = so.Precision("int8", "int8", "remainder8")
    opt = under_rule(rule, lambda: ours([param], lr=0.5, precision=precision))
    opt.step()
    assert opt.grad_norm.item() == 5
    size = 16 if rule == "adam-mini" else 0.5  # The mean square of its row is 1024 times smaller.
    assert (param[0, 0].item(), param[-1, -1].item()) == (-size, size)
    assert sum(part.count_nonzero() for part in param.detach().split(2**16)) == 2
