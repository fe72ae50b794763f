"""Uneven inputs under DDP's `Join`, against torch's optimizer under the same."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import sharded_optim as so
from tests.training import (
    STAGES,
    Net,
    assert_same_on_all_ranks,
    batch,
    flat,
    plain_loss,
    rank,
    sharding,
)

JOINS = {
    "method": lambda wrapped, opt: wrapped.join(),
    "class": lambda wrapped, opt: Join([wrapped]),
    "listed": lambda wrapped, opt: Join([wrapped, opt] if isinstance(opt, so.SGD) else [wrapped]),
}


def uneven_epochs(model, opt, join, counts):
    """As in any such script, only a rank that has inputs steps its schedule."""
    wrapped = DistributedDataParallel(model)
    for epoch in range(2):
        with JOINS[join](wrapped, opt):
            for step in range(counts[rank()]):
                opt.param_groups[0]["lr"] = 0.3 / (1 + step + epoch)
                plain_loss(wrapped, batch(10 * epoch + step, rank()), rank()).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
                opt.step()
                opt.zero_grad()
        if isinstance(opt, torch.optim.SGD):  # Its momentum is stale on the ranks that left early.
            box = [opt.state_dict()]
            torch.distributed.broadcast_object_list(box, counts.index(max(counts)))
            opt.load_state_dict(box[0])
    return flat(model.parameters())


def against_torch(stage, join, counts):
    model = Net()
    twin, start = copy.deepcopy(model), flat(model.parameters())
    opt = so.SGD(model.parameters(), lr=0.3, momentum=0.9, sharding=sharding(stage))
    mine = uneven_epochs(model, opt, join, counts)
    oracle = torch.optim.SGD(twin.parameters(), lr=0.3, momentum=0.9)
    theirs = uneven_epochs(twin, oracle, join, counts)
    assert (mine - theirs).norm() < 1e-5 * (theirs - start).norm()
    assert_same_on_all_ranks(mine)


@pytest.mark.parametrize("counts", [(2, 4), (3, 0), (4, 1, 3)], ids=str)
@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize("stage", STAGES)
def test_ranks_that_run_out_of_inputs_follow_the_others(ranks, stage, join, counts):
    ranks(len(counts), against_torch, stage, join, counts)


def a_parameter_outside_the_wrapper():
    wrapped = DistributedDataParallel(nn.Linear(4, 4))
    opt = so.AdamW([*wrapped.parameters(), nn.Parameter(torch.ones(3))])
    with pytest.raises(ValueError, match="follow a Join only if"), Join([wrapped, opt]):
        pass


def test_a_join_that_cannot_be_followed_is_refused(ranks):
    ranks(2, a_parameter_outside_the_wrapper)


def partly_wrapped(stage):
    model = Net()
    twin, start = copy.deepcopy(model), flat(model.parameters())
    opt = so.SGD(model.parameters(), lr=0.3, sharding=sharding(stage))
    oracle, inner = torch.optim.SGD(twin.parameters(), lr=0.3), model.last
    for step in range(4):
        model.last = DistributedDataParallel(inner) if step == 1 else inner
        plain_loss(model, batch(step, rank()), rank()).backward()
        (sum(plain_loss(twin, batch(step, source), source) for source in range(2)) / 2).backward()
        for each in (opt, oracle):
            each.step()
            each.zero_grad()
    mine, theirs = flat(model.parameters()), flat(twin.parameters())
    assert (mine - theirs).norm() < 1e-5 * (theirs - start).norm()


@pytest.mark.parametrize("stage", STAGES)
def test_a_wrapper_may_cover_a_part_of_the_model_and_of_the_run(ranks, stage):
    ranks(2, partly_wrapped, stage)
