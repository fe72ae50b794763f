"""Weights move into buckets, and whatever else reads or writes their memory must not notice."""

import warnings

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim._torch_internals import can_swap_memory
from tests.training import STAGES, Net, Twins, flat, rank, sharding


def references_from_before(stage):
    model = Net()
    weight = model.last.weight
    frozen, row, data = nn.Parameter(weight.data, False), weight.detach()[2], model.state_dict()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        twins = Twins(stage, model).train(2)
        Twins(1, model).train(1)
    assert not torch.equal(flat(model.parameters()), twins.start)
    assert torch.equal(frozen, weight) and torch.equal(row, weight[2])
    assert all(torch.equal(data[name], param) for name, param in model.named_parameters())


@pytest.mark.skipif(not can_swap_memory(), reason="this torch cannot move a storage")
@pytest.mark.parametrize("stage", STAGES)
def test_references_from_before_construction_follow_the_weights(ranks, stage):
    ranks(2, references_from_before, stage)


def a_slice_of_a_larger_tensor():
    whole = torch.zeros(2, 600)
    with pytest.warns(RuntimeWarning, match="will not follow its updates"):
        so.AdamW([nn.Parameter(whole[0])])


def test_a_reference_that_cannot_follow_is_reported(ranks):
    ranks(2, a_slice_of_a_larger_tensor)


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


@pytest.mark.skipif(not can_swap_memory(), reason="this torch cannot move a storage")
@pytest.mark.parametrize("stage", STAGES)
def test_a_step_leaves_alone_the_data_that_was_swapped_out(ranks, stage):
    ranks(2, swap_across_a_step, stage)
