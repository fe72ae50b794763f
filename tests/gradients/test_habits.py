"""Random sequences of what scripts do around a step, on real ranks, against one process."""

import contextlib
import copy
import random
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sharded_optim as so
from tests.training import (
    Net,
    assert_same_on_all_ranks,
    batch,
    device,
    flat,
    plain_loss,
    rank,
    sharding,
    world,
)


class Script:
    """One side of the comparison. It trains on the batches of these `sources`."""

    def __init__(self, model, wrapped, opt, sources):
        self.model, self.wrapped, self.opt, self.sources = model, wrapped, opt, sources
        self.params, self.batches, self.log = list(model.parameters()), 0, []
        self.scaler = torch.amp.GradScaler(device().type, init_scale=64.0)

    def backward(self, scale=lambda loss, source: loss):
        self.batches += 1
        for source in self.sources:
            loss = plain_loss(self.wrapped, batch(self.batches, source), source)
            (scale(loss, source) / len(self.sources)).backward()

    def no_sync(self):
        owner = self.opt if self.wrapped is self.model else self.wrapped
        return getattr(owner, "no_sync", contextlib.nullcontext)()

    @property
    def grads(self):
        return [param.grad for param in self.params if param.grad is not None]


def clip_by_norm(script):
    script.log.append(nn.utils.clip_grad_norm_(script.params, 0.05))


def clip_by_norm_one_at_a_time(script):
    script.log.append(nn.utils.clip_grad_norm_(script.params, 0.1, foreach=False))


def clip_by_largest(script):
    script.log.append(nn.utils.clip_grad_norm_(script.params, 0.02, norm_type="inf"))


def clip_by_value(script):
    nn.utils.clip_grad_value_(script.params, 0.003)


def mask(script):
    for grad in script.grads:
        grad.mul_(torch.arange(grad.numel(), device=grad.device).view_as(grad) % 3 > 0)


def mask_rows(script):
    for grad in script.grads[1:3]:
        grad[:5] = 0


def divide_by_tokens(script):
    for param in script.params:
        if param.grad is not None:
            param.grad /= torch.tensor(7, device=device())


def scale_through_data(script):
    for grad in script.grads:
        grad.data.mul_(0.3)


def replace(script):
    if (grad := script.model.last.weight.grad) is not None:
        script.model.last.weight.grad = grad - grad.mean(dim=1, keepdim=True)


def replace_data(script):
    if (grad := script.model.last.bias.grad) is not None:
        grad.data = grad.data * 2


def add_decay(script):
    for param in script.params:
        if param.grad is not None:
            param.grad.add_(param.detach(), alpha=0.01)


def log_norms_on_one_rank(script):
    if rank() == 0:
        script.log += [grad.norm() for grad in script.grads]
        script.log += [grad.detach().data.float().norm(2) for grad in script.grads]


def log_values_on_one_rank(script):
    if rank() == 0:
        time.sleep(0.02)  # The others run ahead meanwhile.
        script.log += [grad.abs().max() for grad in script.grads]
        script.log += [grad.double().flatten()[:3].clone() for grad in script.grads]


def cancel_one(script):
    script.model.last.weight.grad = None


def accumulate(script):
    script.backward()


def accumulate_without_sync(script):
    with script.no_sync():
        script.backward()
    script.backward()


def dropping(how):
    def drop_the_batch(script):
        how(script)
        script.backward()

    return drop_the_batch


@torch.no_grad()
def look_ahead(script):
    """Sharpness-aware minimisation."""
    norm = torch.stack([grad.norm() for grad in script.grads]).norm()
    before = [param.clone() for param in script.params]
    for param in script.params:
        if param.grad is not None:
            param.add_(param.grad * (0.5 / norm))
    script.model.zero_grad()
    with torch.enable_grad():
        script.backward()
    torch._foreach_copy_(script.params, before)


def swap_in_other_weights(script):
    live = [param.data for param in script.params]
    for param in script.params:
        param.data = param.data * 0.5
    for param, weights in zip(script.params, live, strict=True):
        param.data = weights


@torch.no_grad()
def clamp_weights(script):
    script.model.first.weight.clamp_(-0.25, 0.25)


def change_options(script):
    script.opt.param_groups[0]["lr"] *= 0.7


HABITS = [
    clip_by_norm,
    clip_by_norm_one_at_a_time,
    clip_by_largest,
    clip_by_value,
    mask,
    mask_rows,
    divide_by_tokens,
    scale_through_data,
    replace,
    replace_data,
    add_decay,
    look_ahead,
]
HARMLESS_HABITS = [
    log_norms_on_one_rank,
    log_values_on_one_rank,
    cancel_one,
    accumulate,
    accumulate_without_sync,
    dropping(lambda script: script.model.zero_grad()),
    dropping(lambda script: script.model.zero_grad(set_to_none=False)),
    dropping(lambda script: script.opt.zero_grad()),
    dropping(lambda script: script.opt.zero_grad(set_to_none=False)),
    swap_in_other_weights,
    change_options,
]
CLEARINGS = [
    lambda script: script.opt.zero_grad(),
    lambda script: script.opt.zero_grad(set_to_none=False),
    lambda script: script.model.zero_grad(),
    lambda script: script.model.zero_grad(set_to_none=False),
    lambda script: (script.opt.zero_grad(), clamp_weights(script)),
]


def plain_step(script, habits):
    script.backward()
    for habit in habits:
        habit(script)
    script.opt.step()


def scaled_step(script, habits, poison=0.0):
    def scale(loss, source):
        return script.scaler.scale(loss + script.model.gain * poison if source == 1 else loss)

    script.backward(scale)
    if habits:
        script.scaler.unscale_(script.opt)
        clip_by_value(script)
    script.scaler.step(script.opt)
    script.scaler.update()
    script.log.append(torch.tensor(script.scaler.get_scale()))


def overflowing_step(script, habits):
    scaled_step(script, habits, poison=torch.inf)
    script.opt.zero_grad()


def build(stage, wrapper, kind, options, offload=None):
    model = Net().to(device())
    twin = copy.deepcopy(model)
    wrapped = DistributedDataParallel(model) if wrapper == "before" else model
    shard = sharding(3, whole_below=60, prefetch_mb=0.01) if stage == 3 else sharding(stage)
    opt = getattr(so, kind)(model.parameters(), sharding=shard, offload=offload, **options)
    wrapped = DistributedDataParallel(model) if wrapper == "after" else wrapped
    oracle = getattr(torch.optim, kind)(twin.parameters(), **options)
    return Script(model, wrapped, opt, [rank()]), Script(twin, twin, oracle, range(world()))


def play(stage, wrapper, seed, offload=None):
    """Returns whether it reached the end."""
    pick = random.Random(seed)
    rule = pick.choice(
        [("SGD", {"lr": 0.3, "momentum": 0.9}), ("AdamW", {"lr": 0.01, "eps": 1e-4})]
    )
    ours, theirs = build(stage, wrapper, *rule, offload)
    start, sees_averages = flat(ours.params), stage >= 2 or wrapper is not None
    # One edit ends a run that sees no averages, so those are rare there.
    weights = [1 if sees_averages else 0.1] * len(HABITS) + [1] * len(HARMLESS_HABITS)
    for _ in range(4):
        (step,) = pick.choices([plain_step, scaled_step, overflowing_step], [12, 1, 1])
        habits = pick.choices(HABITS + HARMLESS_HABITS, weights, k=pick.randrange(4))
        clear = pick.choice(CLEARINGS)
        step(theirs, habits), clear(theirs)
        try:
            step(ours, habits), clear(ours)
        except RuntimeError as error:
            is_harmless = step is plain_step and set(habits) <= set(HARMLESS_HABITS)
            if sees_averages or is_harmless or not re.search("stage[= ]2", str(error)):
                raise
            return False
        error = (flat(ours.params) - flat(theirs.params)).norm()
        names = [step.__name__, *(habit.__name__ for habit in habits)]
        # Weights below 1 are rounded by 3e-8 each, however little a clipped step moves them.
        assert error <= 2e-5 * (flat(theirs.params) - start).norm() + 1e-6, (seed, names)
    assert_same_on_all_ranks(flat(ours.params))
    if sees_averages:
        torch.testing.assert_close(ours.log, theirs.log, rtol=1e-4, atol=1e-7)
    return True


def play_many(stage, wrapper, seeds):
    endings = [play(stage, wrapper, seed) for seed in seeds]
    everyones = [None] * world()
    dist.all_gather_object(everyones, endings)
    assert any(endings) and all(theirs == endings for theirs in everyones)


SETUPS = [(0, None), (1, None), (2, None), (0, "after"), (1, "before"), (2, "after"), (2, "before")]
SETUPS.append((3, None))


@pytest.mark.parametrize("count", [8, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(("stage", "wrapper"), SETUPS)
def test_any_sequence_ends_in_torchs_result_or_an_error(ranks, stage, wrapper, size, count):
    first = 1000 * SETUPS.index((stage, wrapper)) + 200 * size
    count *= 3 if stage >= 2 and wrapper is None else 1
    seeds = range(first, first + count)
    for start in seeds[::20]:  # Each call has its own time limit.
        ranks(size, play_many, stage, wrapper, range(start, min(start + 20, seeds.stop)))


def look_ahead_from_own_gradients():
    ours, _ = build(1, None, "SGD", {"lr": 0.1})
    with pytest.raises(RuntimeError, match="changed between two backward passes"):
        plain_step(ours, [look_ahead])
    ours.opt.zero_grad()
    with ours.no_sync():
        ours.backward()
    look_ahead(ours)
    ours.opt.step()
    assert_same_on_all_ranks(flat(ours.params))


def test_a_two_pass_method_gets_its_own_gradient_only_if_it_asks(ranks):
    ranks(2, look_ahead_from_own_gradients)
