"""`torch.distributed.checkpoint` keeps the whole state, or refuses to save it."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard

import sharded_optim as so
from tests.training import STAGES, Twins, batch, flat, plain_loss, rank


def train(model, opt, steps):
    for step in steps:
        plain_loss(model, batch(step, rank()), rank()).backward()
        opt.step()
        opt.zero_grad()


def through_torchs_checkpoint(stage, state, folder):
    twins = Twins(stage, precision=so.Precision(state, state)).train(2)
    if stage or state == "int8":
        with pytest.raises(RuntimeError, match=r"use sharded_optim\.save"):
            get_optimizer_state_dict(twins.model, twins.opt)
        if stage:
            with pytest.raises(dcp.CheckpointException, match=r"use sharded_optim\.save"):
                dcp.save({"opt": twins.opt.state_dict()}, checkpoint_id=folder)
        return
    dcp.save(get_optimizer_state_dict(twins.model, twins.opt), checkpoint_id=folder)
    twins.opt = so.AdamW(twins.model.parameters(), sharding=so.Sharding(stage=0))
    resume(twins.model, twins.opt, folder)
    twins.train(2).check()


def resume(model, opt, folder, planner=None):
    state = get_optimizer_state_dict(model, opt)
    dcp.load(state, checkpoint_id=folder, planner=planner)
    set_optimizer_state_dict(model, opt, state)


@pytest.mark.parametrize("state", ["fp32", "int8"])
@pytest.mark.parametrize("stage", STAGES)
def test_torchs_checkpoint_resumes_or_refuses_to_save(ranks, stage, state, tmp_path):
    ranks(2, through_torchs_checkpoint, stage, state, tmp_path)


def sharded_model(dtype=torch.float32):
    torch.manual_seed(0)
    return fully_shard(nn.Sequential(nn.Linear(13, 9), nn.Linear(9, 5)).to(dtype))


def as_first_released(state):
    """Its groups lacked torch's keywords, and always had our own."""
    for group in state["param_groups"]:
        for key in ("maximize", "foreach", "fused", "capturable", "differentiable"):
            del group[key]
        group.update(l2=0.0, bias_correction=True, eps_mode="corrected")
    return state


def hand_over(writer, reader, dtype, is_old, folder):
    ends = []
    for is_resumed in (False, True):
        model = sharded_model(dtype)
        opt = writer(model.parameters(), lr=0.01, eps=1e-4)
        train(model, opt, range(2))
        if is_resumed:
            state = get_optimizer_state_dict(model, opt)
            dcp.save(as_first_released(state) if is_old else state, checkpoint_id=folder)
            opt = reader(model.parameters())
            resume(model, opt, folder, dcp.DefaultLoadPlanner(allow_partial_load=is_old))
        train(model, opt, range(2, 4))
        ends.append(flat(param.full_tensor() for param in model.parameters()))
    torch.testing.assert_close(*ends, rtol=0, atol=0 if writer is reader else 2e-7)
    whole = get_optimizer_state_dict(model, opt, options=StateDictOptions(full_state_dict=True))
    assert whole["state"]["0.weight"]["exp_avg"].shape == (9, 13)


@pytest.mark.parametrize(
    "case",
    [
        (torch.optim.AdamW, so.AdamW, torch.float32, False),
        (so.AdamW, torch.optim.AdamW, torch.float32, False),
        (so.AdamW, so.AdamW, torch.bfloat16, False),
        (so.AdamW, so.AdamW, torch.bfloat16, True),
    ],
    ids=["from torch", "to torch", "bf16", "from the first release"],
)
def test_under_fsdp2_checkpoints_pass_both_ways(ranks, case, tmp_path):
    ranks(2, hand_over, *case, tmp_path)
