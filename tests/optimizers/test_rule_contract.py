"""What every rule must do, whatever its formula."""

import itertools
import os
import signal
import time
from unittest import mock

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim import kernels
from sharded_optim._torch.fsdp import fsdp_units
from sharded_optim.engine import stepper
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.options import MOMENT_FORMATS
from sharded_optim.sharding.slot import Slot
from tests.training import (
    PAIRLESS_RULES,
    RULES,
    SPECS,
    Net,
    Twins,
    assert_same_bits,
    batch,
    flat,
    ours,
    plain_loss,
    sharding,
    under_rule,
)


def test_every_public_rule_has_an_oracle():
    public = (getattr(so, name) for name in so.__all__)
    rules = {
        kind for kind in public if isinstance(kind, type) and issubclass(kind, ShardedOptimizer)
    }
    assert rules - {so.Adam} == {SPECS[rule].kind for rule in RULES}  # AdamW is a kind of Adam.


def longest_move(precision, spike, **options):
    """Over a few steps, of which the second has one huge element in every gradient."""
    model = Net()
    start = flat(model.parameters())
    opt = ours(model, lr=1e-3, precision=precision, **options)
    for step in range(6):
        for param in model.parameters():
            param.grad = torch.ones_like(param)
            param.grad.view(-1)[0] = spike if step == 1 else 1
        opt.step()
    return (flat(model.parameters()) - start).abs().max()


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("formats", list(itertools.product(MOMENT_FORMATS, repeat=2)), ids=str)
@pytest.mark.parametrize("rule", [rule for rule in RULES if rule != "sgd"] + ["deepspeed-lamb"])
@pytest.mark.sampled(1)
def test_a_huge_finite_gradient_gives_a_step_of_the_usual_size(rule, formats, backend, guard):
    """SGD's step is the gradient, so it has no usual size."""
    options = {"backend": backend, "skip_nonfinite": guard}
    if rule == "deepspeed-lamb":
        rule, options["variant"] = "lamb", "deepspeed"

    def move(spike):
        return under_rule(rule, lambda: longest_move(so.Precision(*formats), spike, **options))

    usual = move(1.0)
    for spike in (1e18, 1e22, 1e25, -1e30, 3e38):
        assert move(spike) < 10 * usual, spike


def interrupted(number):
    twins = Twins(2).train(1)
    update, ran = stepper._update, []

    def handler(*_):
        ran.append(flat(twins.model.parameters()))
        raise KeyboardInterrupt

    def signalled(*args, **kwargs):
        os.kill(os.getpid(), number)
        time.sleep(0.001)
        return update(*args, **kwargs)

    twins.backward()
    previous = signal.signal(number, handler)
    try:
        with mock.patch.object(stepper, "_update", signalled), pytest.raises(KeyboardInterrupt):
            twins.opt.step()
        assert signal.getsignal(number) is handler
    finally:
        signal.signal(number, previous)
    assert_same_bits(ran, [flat(twins.model.parameters())])
    twins.oracle.step(), twins.zero_grad()
    twins.train(1).check()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_is_handled_once_the_step_is_whole(ranks, number):
    ranks(2, interrupted, number)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError, RuntimeError])
def test_a_step_that_fails_halfway_is_neither_saved_nor_continued(error, tmp_path):
    twins = Twins(1).train(1)
    so.save(tmp_path, twins.model, twins.opt)
    plain_loss(twins.model, batch(0, 0), 0).backward()
    with mock.patch.object(stepper, "_update", side_effect=error), pytest.raises(error):
        twins.opt.step()
    save = lambda: so.save(tmp_path, twins.model, twins.opt)  # noqa: E731
    for call in (save, twins.opt.state_dict, twins.opt.step):
        with pytest.raises(RuntimeError, match=r"failed halfway.*load a checkpoint"):
            call()
    so.load(tmp_path, twins.model, twins.opt)
    twins.train(2).check()


def a_constructor_fails(folder):
    twins = Twins(2).train(1)
    with pytest.raises(OSError):
        ours(twins.model, sharding=sharding(2), offload=so.Offload(directory=f"{__file__}/x"))
    twins.train(2).check()
    so.save(folder, twins.model, twins.opt)


@pytest.mark.parametrize("rule", ["adamw", "lora-pro"])
def test_a_constructor_that_fails_leaves_the_working_optimizer_working(ranks, rule, tmp_path):
    ranks(2, under_rule, rule, a_constructor_fails, tmp_path)


def test_a_named_backend_does_not_fall_back_for_the_update_on_the_host():
    from tests.simulated import simulated_device

    missing = mock.patch.object(kernels, "_load_cpu", side_effect=RuntimeError("not built"))
    present = mock.patch.object(kernels, "_load_triton", return_value=kernels.ReferenceBackend())
    with simulated_device(0), missing, present, pytest.raises(RuntimeError, match="not built"):
        so.AdamW(Net().parameters(), backend="triton", offload=so.Offload("cpu"))


@pytest.mark.parametrize("rule", PAIRLESS_RULES[:2])
def test_adding_a_group_does_no_work_for_the_earlier_parameters(rule):
    def looks_at_weights(count):
        params = [nn.Parameter(torch.ones(4, 4)) for _ in range(count + 1)]
        opt = under_rule(rule, ours, params, [{"params": [param]} for param in params[1:]])
        with mock.patch.object(Slot, "weight", new_callable=mock.PropertyMock) as weight:
            weight.return_value = params[0]
            with mock.patch.object(
                type(opt), "_rule", autospec=True, side_effect=type(opt)._rule
            ) as made:
                opt.add_param_group({"params": params[:1]})
        return weight.call_count, made.call_count

    assert looks_at_weights(2) == looks_at_weights(40)


def test_a_private_name_that_fsdp_has_lost_is_an_error():
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    module, state = nn.Identity(), FSDPState()
    state._fsdp_param_groups = [object()]
    registered = mock.patch.dict(_module_state_mapping, {module: lambda: state})
    with registered, pytest.raises(RuntimeError, match="cannot find FSDP2's parameters"):
        fsdp_units()
