"""The real DeepSpeed engine on test ranks, beside one process on the data of all of them."""

import copy
import os
import warnings
from contextlib import contextmanager
from unittest import mock

import torch

from sharded_optim.integrations.deepspeed import initialize
from tests.oracles import FormulaAdamMini, FormulaLamb
from tests.training import (
    Net,
    assert_same_on_all_ranks,
    batch,
    device,
    flat,
    plain_loss,
    rank,
    world,
)

# Where ranks' gradients happen to cancel, Adam magnifies their rounding by 1 / eps.
SETTINGS = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-5}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ROUND_ROBIN = {"round_robin_gradients": True}
SUB_GROUPS = {"sub_group_size": 400, "stage3_param_persistence_threshold": 10}
EIGHT_BITS = {"sharded_optim": {"precision": {"exp_avg": "int8", "exp_avg_sq": "fp8"}}}


def with_deepspeed(scenario, *args):
    """Run a scenario in the environment that a launcher would give, with nothing to compile."""
    accelerator = {"DS_ACCELERATOR": "cpu"} if device().type == "cpu" else {}
    local_rank = rank() if device().type == "cpu" else device().index  # Ranks may share a card.
    with mock.patch.dict(os.environ, LOCAL_RANK=str(local_rank), **accelerator):
        import deepspeed

        with (
            mock.patch.dict(deepspeed.ops.__compatible_ops__, deepspeed_shm_comm=False),
            mock.patch("torch.utils.cpp_extension.load", side_effect=AssertionError("a build")),
            mock.patch("gc.collect"),  # DeepSpeed's memory reports would take most of the time.
            mock.patch("torch.cuda.is_available", return_value=device().type == "cuda"),
            warnings.catch_warnings(action="ignore", category=FutureWarning),
        ):
            return scenario(*args)


def config(rule, stage, zero=None, params=None, **keys):
    return {
        "train_micro_batch_size_per_gpu": 6,
        "gradient_clipping": 0,
        "log_level": "error",
        "optimizer": {"type": rule, "params": SETTINGS | (params or {})},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2000, **(zero or {})},
        **keys,
    }


@contextmanager
def engine_for(settings, model=None, start=initialize, **arguments):
    engine, *_ = start(model=model or Net(), config=settings, **arguments)
    try:
        yield engine
    finally:
        engine.destroy()


def train(engine, steps, loss=plain_loss):
    accumulation = engine.gradient_accumulation_steps()
    for number in range(steps.start * accumulation, steps.stop * accumulation):
        engine.backward(loss(engine, batch(number, rank()), rank()))
        engine.step()


def weights_of(engine):
    import deepspeed

    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        return [param.detach().clone() for param in engine.module.parameters()]


def oracle_for(rule, twin, groups=None, **options):
    params, options = groups or twin.parameters(), SETTINGS | options
    if rule == "Lamb":
        return FormulaLamb(params, variant="deepspeed", **options)
    if rule == "AdamMini":
        return FormulaAdamMini(params, {p: name for name, p in twin.named_parameters()}, **options)
    return torch.optim.AdamW(params, **options)


def train_alone(twin, oracle, steps, accumulation=1, clip=None, loss=plain_loss, scheduler=None):
    for step in steps:
        for number in range(step * accumulation, (step + 1) * accumulation):
            for source in range(world()):
                (loss(twin, batch(number, source), source) / world() / accumulation).backward()
        if clip is not None:
            assert torch.nn.utils.clip_grad_norm_(twin.parameters(), clip) > clip
        oracle.step()
        oracle.zero_grad()
        if scheduler is not None:
            scheduler.step()


class Reference:
    """A copy of a model, taken before DeepSpeed has it."""

    def __init__(self, model):
        self.twin = copy.deepcopy(model).to(device())
        self.start = copy.deepcopy(list(self.twin.parameters()))

    def error_of(self, engine):
        """The worst tensor's, as a share of the distance that it has moved."""
        weights = weights_of(engine)
        assert_same_on_all_ranks(flat(weights))
        errors = [
            ((mine - theirs).norm() / (theirs - first).norm().clamp(min=1e-30)).item()
            for mine, theirs, first in zip(weights, self.twin.parameters(), self.start, strict=True)
        ]
        return torch.tensor(errors).max().item()
