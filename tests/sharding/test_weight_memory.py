"""Weights move into buckets, and whatever else reads or writes their memory must not notice."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.sharding import homes
from tests.training import STAGES, Net, Twins, flat, rank, sharding


def on_torch(can_swap, scenario, *arguments):
    """Before 2.13, torch cannot give a storage other memory."""
    with nullcontext() if can_swap else mock.patch.object(homes, "can_swap_memory", bool):
        scenario(*arguments)


def outside(opt):
    return sum(slot.part.is_outside for slot in opt._engine.slots)


def references_from_before(stage):
    model = Net()
    weight = model.last.weight
    frozen, row, data = nn.Parameter(weight.data, False), weight.detach()[2], model.state_dict()
    array = model.first.weight.detach().numpy()
    twins = Twins(stage, model).train(2)
    twins.check()
    Twins(1, model).train(1)
    assert not torch.equal(flat(model.parameters()), twins.start)
    assert torch.equal(frozen, weight) and torch.equal(row, weight[2])
    assert torch.equal(torch.from_numpy(array), model.first.weight)
    assert all(torch.equal(data[name], param) for name, param in model.named_parameters())


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("stage", STAGES)
def test_references_from_before_construction_follow_the_weights(ranks, stage, can_swap):
    ranks(2, on_torch, can_swap, references_from_before, stage)


def references_that_go_away():
    model = Net()
    data = model.state_dict()
    twins = Twins(2, model)
    assert (outside(twins.opt) == 0) == homes.can_swap_memory()
    del data
    twins.train(1).check()
    assert outside(twins.opt) == outside(Twins(2, model).train(1).opt) == 0


def quantized_references():
    torch.manual_seed(0)
    model = so.quantize_linears(nn.Linear(64, 16), "w8", group_size=8)
    scales, codes = model.weight.scales.detach(), model.weight.codes.detach()
    before, opt = scales.clone(), so.AdamW(model.parameters(), lr=0.1)
    model(torch.ones(64)).sum().backward()
    opt.step()
    assert torch.equal(codes, model.weight.codes) and torch.equal(scales, model.weight.scales)
    assert (scales != before).all()


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("scenario", [references_that_go_away, quantized_references])
def test_weights_move_in_once_they_can_and_scales_are_followed_too(ranks, scenario, can_swap):
    ranks(2, on_torch, can_swap, scenario)


def slices_of_a_larger_tensor():
    whole = torch.zeros(3, 600)
    params = [nn.Parameter(whole[0]), nn.Parameter(whole[2])]
    opt = so.SGD(params, lr=1.0)
    for _ in range(2):
        whole += 10
        ((rank() + 1) * (params[0] - params[1])).sum().backward()
        opt.step(), opt.zero_grad()
    assert torch.equal(whole, torch.tensor([[17.0], [20], [23]]).expand(3, 600))
    with pytest.raises(ValueError, match="strided view of another tensor"):
        so.SGD([nn.Parameter(whole[:, :2])])
    so.SGD([nn.Parameter(torch.zeros(3, 600)[:, :2])])


def test_a_larger_tensor_and_its_slices_stay_one_or_are_refused(ranks):
    ranks(2, slices_of_a_larger_tensor)


def renormalising_embedding(stage):
    torch.manual_seed(0)
    table = nn.Embedding(64, 16, max_norm=1.0)
    opt = so.AdamW(table.named_parameters(), sharding=sharding(stage))
    table(torch.tensor([rank()])).sum().backward()
    with pytest.raises(RuntimeError, match="'weight' was written outside the optimizer"):
        opt.step()


@pytest.mark.parametrize("stage", STAGES)
def test_a_forward_pass_that_writes_weights_on_one_rank_is_refused(ranks, stage):
    ranks(2, renormalising_embedding, stage)


def swap_across_a_step(stage):
    twins = Twins(stage).train(1)
    kept = twins.model.last.weight.data
    before = kept.clone()
    for model in (twins.model, twins.twin):
        model.last.weight.data = model.last.weight.data * 0.5
    twins.train(1).check()
    assert torch.equal(kept, before)
    twins.model.last.weight.data, twins.twin.last.weight.data = kept, before
    twins.train(1).check()
    assert torch.equal(kept, twins.model.last.weight) and outside(twins.opt) == 0


@pytest.mark.parametrize("can_swap", [True, False])
@pytest.mark.parametrize("stage", STAGES)
def test_a_step_leaves_alone_the_data_that_was_swapped_out(ranks, stage, can_swap):
    ranks(2, on_torch, can_swap, swap_across_a_step, stage)
