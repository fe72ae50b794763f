"""What a script is told of the steps that were skipped."""

import pytest
import torch
from torch import nn

import sharded_optim as so


def build():
    model = nn.Linear(2, 2)
    return model, so.AdamW(model.parameters())


def train(model, opt, factors):
    for factor in factors:
        opt.zero_grad()
        (model(torch.ones(2)).sum() * factor).backward()
        opt.step()


def test_steps_are_numbered_from_the_start_of_a_resumed_run(tmp_path, caplog):
    saved, from_folder, from_dict = build(), build(), build()
    train(*saved, [1, torch.nan, 1])
    so.save(tmp_path, *saved)
    so.load(tmp_path, *from_folder)
    from_dict[1].load_state_dict(saved[1].state_dict())  # That has no count of skips.
    train(*from_folder, [torch.nan]), train(*from_dict, [1, 1, torch.nan])
    assert [record.args for record in caplog.records] == [(2, 1), (4, 2), (5, 1)]


def test_a_run_that_only_skips_is_stopped_and_can_be_saved(tmp_path):
    model, opt = build()
    train(model, opt, [*[torch.nan] * 199, 1, *[torch.nan] * 199])
    with pytest.raises(FloatingPointError, match="last 200 steps were all skipped"):
        train(model, opt, [torch.nan])
    so.save(tmp_path, model, opt)
    train(model, opt, [1])
    assert opt.state[model.weight]["step"] == 2
