"""Ranks that do different things get an error on all of them, or a line in the log."""

import logging.handlers
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded_optim as so
from sharded_optim.sharding import waiting
from tests.gradients.test_gradients import ten_steps
from tests.simulated_nccl import on_simulated_nccl
from tests.training import STAGES, Twins, batch, plain_loss, rank


def option_on_one_rank(stage):
    twins = Twins(stage).train(1)
    group = twins.opt.param_groups[0]
    changes = {"weight_decay": 0.5, "betas": (0.5, 0.999), "eps": 1.0, "maximize": True}
    twins.backward()
    for key, value in changes.items():
        edit = mock.patch.dict(group, {key: value} if rank() == 0 else {})
        with edit, pytest.raises(RuntimeError, match=f"group 0 has {key[:4]}.* on one rank"):
            twins.opt.step()
    twins.step()
    twins.check()


@pytest.mark.parametrize("stage", STAGES)
def test_an_option_edited_on_one_rank_is_refused_and_loses_nothing(ranks, stage):
    ranks(2, option_on_one_rank, stage)


def parameters_in_another_order():
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(8)) for _ in range(3)]
    with pytest.raises(ValueError, match="in different orders"):
        so.AdamW(params[::-1] if rank() else params)


def test_unnamed_parameters_in_another_order_are_refused(ranks):
    ranks(2, parameters_in_another_order)


def one_more_step_than_the_saver(stage, folder):
    twins = Twins(stage).train(3)
    with pytest.raises(RuntimeError, match=r"one rank is in step\(\) and another in so.save\(\)"):
        twins.train(1) if rank() else so.save(folder, twins.model, twins.opt)


@pytest.mark.parametrize("stage", STAGES)
def test_ranks_in_different_calls_name_both(ranks, stage, tmp_path):
    ranks(2, one_more_step_than_the_saver, stage, tmp_path)


def lone_edit_of_the_average():
    twins = Twins(2).train(1)
    twins.backward()
    with pytest.raises(RuntimeError, match=r"in step\(\) and another in a use of .grad"):
        twins.opt.step() if rank() else twins.model.last.weight.grad.clamp_(-1, 1)
    twins.model.last.weight.grad.mul_(2 + rank())
    with pytest.raises(RuntimeError, match="did so differently"):
        twins.opt.step()
    twins.zero_grad()
    twins.train(1).check()


def test_stage_2_gradients_edited_by_one_rank_or_differently_are_refused(ranks):
    ranks(2, lone_edit_of_the_average)


def slow_backward():
    twins, records = Twins(2).train(2), logging.handlers.BufferingHandler(10)
    logging.getLogger("sharded_optim").addHandler(records)
    with mock.patch.multiple(waiting, _LOG_SECONDS=0.2, _POLL_SECONDS=0.05):
        time.sleep(1.5 * rank())
        plain_loss(twins.model, batch(0, rank()), rank()).backward()
    logging.getLogger("sharded_optim").removeHandler(records)
    dist.barrier()
    return [record.getMessage() for record in records.buffer]


def test_a_rank_that_waits_says_where_and_why(ranks):
    (line,), _ = ranks(2, slow_backward)
    assert "for the others in backward" in line and "no_sync()" in line


def backward_on_one_rank(stage, is_simulated):
    twins = Twins(stage).train(1)
    if rank() == 0:
        message = r"in backward, and rank 1 waits in another collective.*no_sync\(\)"
        with (
            mock.patch.object(waiting, "_POLL_SECONDS", 0.05),
            pytest.raises(RuntimeError, match=message),
        ):
            plain_loss(twins.model, batch(0, 0), 0).backward()
        for queue in twins.opt._engine.everyone.link.queues if is_simulated else ():
            queue.pending.clear()  # Those collectives will never end.
            queue.done = queue.queued
    dist.barrier()


@pytest.mark.parametrize("is_simulated", [False, True])
@pytest.mark.parametrize("stage", STAGES)
def test_a_backward_pass_on_one_rank_raises_while_the_others_wait(ranks, stage, is_simulated):
    ranks(3, *[on_simulated_nccl] * is_simulated, backward_on_one_rank, stage, is_simulated)
    ranks(3, *[on_simulated_nccl] * is_simulated, ten_steps, stage)  # The next optimizer works.
