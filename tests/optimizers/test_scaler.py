import pytest
import torch
from torch import nn

import sharded_optim as so
from tests.training import (
    STAGES,
    Net,
    Twins,
    batch,
    device,
    flat,
    plain_loss,
    rank,
    sharding,
    world,
)


def scaled_training_equals_unscaled(stage):
    twins = Twins(stage, clip=0.01)
    scaler = so.GradScaler(device(), init_scale=1024.0, growth_interval=2)
    scales = []
    for step in range(7):
        loss = plain_loss(twins.model, batch(step, rank()), rank())
        scaler.scale(loss * (torch.inf if step == 3 and rank() == world() - 1 else 1)).backward()
        if step % 2:
            scaler.unscale_(twins.opt)
        scaler.step(twins.opt)
        scaler.update()
        if step != 3:
            for source in range(world()):
                (plain_loss(twins.twin, batch(step, source), source) / world()).backward()
            grads = [param.grad for param in twins.twin.parameters()]
            norm = flat(grads).norm().item()
            assert twins.opt.grad_norm.item() == pytest.approx(norm, rel=1e-5)
            torch._foreach_mul_(grads, 0.01 / norm)
            twins.oracle.step()
        twins.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [1024, 2048, 2048, 1024, 1024, 2048, 2048]
    assert twins.opt.skipped_steps == 1
    twins.check()


def fp16_backs_off_and_keeps_small_gradients(stage):
    """The gradients are 1e-9, which is zero in fp16 unless it is scaled."""
    param = nn.Parameter(torch.ones(600, dtype=torch.float16, device=device()))
    opt = so.AdamW(
        [param], 0.125, eps=1e-15, weight_decay=0, skip_nonfinite=False, sharding=sharding(stage)
    )
    scaler = so.GradScaler(device(), init_scale=2.0**48)
    for _ in range(5):
        scaler.scale(param.float().sum() * 1e-9).backward()
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()
    assert (scaler.get_scale(), opt.skipped_steps) == (2.0**45, 3)
    assert torch.equal(param, torch.full_like(param, 0.75))


SCENARIOS = [scaled_training_equals_unscaled, fp16_backs_off_and_keeps_small_gradients]


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(ranks, scenario, size, stage):
    ranks(size, scenario, stage)


def with_the_stock_scaler(stage):
    twins = Twins(stage)
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(plain_loss(twins.model, batch(0, rank()), rank())).backward()
    if world() > 1 and stage < 2:
        with pytest.raises(RuntimeError, match=r"use sharded_optim\.GradScaler"):
            scaler.step(twins.opt)
        twins.zero_grad()
        twins.train(1)
    else:
        scaler.step(twins.opt)
        for source in range(world()):
            (plain_loss(twins.twin, batch(0, source), source) / world()).backward()
        twins.oracle.step()
    twins.check()


@pytest.mark.parametrize(("size", "stage"), [(1, 1), (2, 1), (2, 2)])
def test_the_stock_scaler_works_only_on_averaged_gradients(ranks, size, stage):
    ranks(size, with_the_stock_scaler, stage)


def test_clipping_fp16_gradients_that_are_still_scaled_is_refused():
    model = Net().half()
    opt, scaler = so.AdamW(model.parameters()), so.GradScaler("cpu", init_scale=8.0)
    scaler.scale(plain_loss(model, batch(0, 0), 0)).backward()
    scaler.unscale_(opt)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match=r"still scaled.*max_grad_norm"):
        scaler.step(opt)


def step_with_values_clipped(scaler, opt, param):
    scaler.unscale_(opt)
    nn.utils.clip_grad_value_(param, 0.5)
    scaler.step(opt)
    scaler.update()
    opt.zero_grad()


def overflow_that_is_clipped_away():
    """Gradients count as averaged, as under FSDP2, and only the last rank sees the overflow."""
    param = nn.Parameter(torch.ones(600, device=device()))
    opt = so.AdamW([param], 0.125, weight_decay=0, sharding=sharding(1, reduce_grads=False))
    scaler = so.GradScaler(device(), init_scale=8.0)
    for overflows, weight in ((True, 1.0), (False, 0.875)):
        scaler.scale(param.sum()).backward()
        if overflows and rank() == world() - 1:
            param.grad[-1] = torch.inf
        step_with_values_clipped(scaler, opt, param)
        torch.testing.assert_close(param, torch.full_like(param, weight))
        assert (scaler.get_scale(), opt.skipped_steps) == (4.0, 1)


@pytest.mark.parametrize("size", [1, 2])
def test_an_overflow_that_unscale_found_skips_the_step_though_clipping_hides_it(ranks, size):
    ranks(size, overflow_that_is_clipped_away)


def test_the_stock_scalers_overflow_skips_the_step_though_clipping_hides_it():
    param, scaler = nn.Parameter(torch.ones(3)), torch.amp.GradScaler("cpu")
    opt = so.AdamW([param], 0.125, weight_decay=0)
    for factor, weight in ((torch.inf, 1.0), (1.0, 0.875)):
        scaler.scale(param.sum() * factor).backward()
        step_with_values_clipped(scaler, opt, param)
        torch.testing.assert_close(param, torch.full_like(param, weight))
