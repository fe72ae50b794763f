"""What torch's optimizers accept, ours accept with the same result, or refuse."""

import copy

import pytest
import torch
from torch import nn

import sharded_optim as so
from tests.training import RULES, Net, Twins, batch, flat, ours, plain_loss, under_rule


def torchs_own_inputs(name):
    from torch.testing._internal.common_optimizers import (
        _get_optim_inputs_including_global_cliquey_kwargs,
        optim_db,
    )

    (info,) = (info for info in optim_db if info.optim_cls is getattr(torch.optim, name))
    inputs = _get_optim_inputs_including_global_cliquey_kwargs
    return [case for kind in ("cpu", "cuda") for case in inputs(kind, torch.float32, info)]


def compare_on_torchs_inputs(name):
    cases = [case.kwargs for case in torchs_own_inputs(name)]
    for options in cases:
        model = Net()
        twin, start = copy.deepcopy(model), flat(model.parameters())
        if options.get("differentiable"):
            with pytest.raises(ValueError, match="differentiable=True is not supported"):
                getattr(so, name)(model.parameters(), **options)
            continue
        plain = {k: v for k, v in options.items() if k not in ("foreach", "fused", "capturable")}
        pair = getattr(so, name)(model.parameters(), **options)
        pair = pair, getattr(torch.optim, name)(twin.parameters(), **plain)
        for step in range(4):
            plain_loss(twin, batch(step, 0), 0).backward()
            for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
                mine.grad = theirs.grad.clone()
            for opt in pair:
                opt.step()
                opt.zero_grad()
        assert not torch.equal(flat(twin.parameters()), start)
        torch.testing.assert_close(
            list(model.parameters()), list(twin.parameters()), rtol=0, atol=5e-7
        )
    return len(cases)


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
def test_torchs_own_inputs_give_torchs_result(ranks, name):
    # Importing torch's test helpers changes its global settings, so it is done in another process.
    (count,) = ranks(1, compare_on_torchs_inputs, name)
    assert count > 20


def ascend_and_descend():
    ends = []
    for sign in (1, -1):
        model = Net()
        opt = ours(model, lr=0.01, maximize=sign < 0, max_grad_norm=0.1)
        for step in range(3):
            (sign * plain_loss(model, batch(step, 0), 0)).backward()
            opt.step()
            opt.zero_grad()
        ends.append(flat(model.parameters()))
    assert torch.equal(*ends)


@pytest.mark.parametrize("rule", RULES)
def test_maximize_ascends_under_every_rule(ranks, rule):
    ranks(2, under_rule, rule, ascend_and_descend)


@pytest.mark.parametrize(
    "edit",
    [
        lambda groups, new: groups[0]["params"].append(new),
        lambda groups, new: groups[0]["params"].pop(),
        lambda groups, new: groups[0]["params"].reverse(),
        lambda groups, new: groups[0]["params"].__setitem__(0, new),
        lambda groups, new: groups.append({**groups[0], "params": [new]}),
    ],
    ids=["append", "remove", "reorder", "replace", "new group"],
)
def test_editing_a_groups_parameters_is_refused(edit):
    twins = Twins(1).train(1)
    edit(twins.opt.param_groups, nn.Parameter(torch.ones(3)))
    twins.backward()
    for call in (twins.opt.step, twins.opt.state_dict):
        with pytest.raises(RuntimeError, match="parameters in param_groups were changed"):
            call()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("lr", -0.1),
        ("lr", float("nan")),
        ("betas", (1.0, 0.9)),
        ("eps", -1.0),
        ("weight_decay", -1),
    ],
)
def test_an_option_set_in_mid_run_is_checked_and_loses_nothing(key, value):
    twins = Twins(1).train(1)
    group = twins.opt.param_groups[0]
    group[key], before = value, group[key]
    twins.backward()
    with pytest.raises(ValueError, match=f"in group 0, {key}"):
        twins.opt.step()
    group[key] = before
    twins.step()
    twins.check()


def test_a_schedule_that_ends_just_below_zero_can_be_saved_and_loaded():
    twins = Twins(1).train(1)
    twins.opt.param_groups[0]["lr"] = -1e-12
    twins.opt.load_state_dict(twins.opt.state_dict())
    assert twins.opt.param_groups[0]["lr"] == -1e-12


def test_state_dicts_carry_what_other_code_keeps_in_the_state():
    twins = Twins(1).train(1)
    weight = twins.model.last.weight
    twins.opt.state[weight]["slow"], twins.opt.state["count"] = weight.detach() + 1, 3
    model = Net()
    opt = ours(model)
    opt.load_state_dict(copy.deepcopy(twins.opt.state_dict()))
    assert torch.equal(opt.state[model.last.weight]["slow"], weight + 1)
    assert opt.state["count"] == 3
