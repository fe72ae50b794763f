"""One script and one config, under the real DeepSpeed and under `so.initialize`."""

import copy
import random
import sys
from unittest import mock

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.integrations.deepspeed.config import Config
from tests.integrations.inside_deepspeed import with_deepspeed
from tests.training import device, rank

# Where ranks' gradients happen to cancel, Adam magnifies their rounding by 1 / eps.
ADAM = {"lr": 0.01, "eps": 1e-5, "weight_decay": 0.1, "torch_adam": True}
CLIP = 0.5
WARMUP = {"warmup_num_steps": 5, "total_num_steps": 25}
CYCLE = {"cycle_min_lr": 0.001, "cycle_max_lr": 0.02, "cycle_first_step_size": 7}
SCHEDULERS = [
    ("WarmupLR", {"warmup_num_steps": 5}),
    ("WarmupDecayLR", {**WARMUP, "warmup_max_lr": 0.02, "warmup_type": "linear"}),
    ("WarmupCosineLR", WARMUP),
    ("OneCycle", {**CYCLE, "decay_step_size": 2, "decay_lr_rate": 0.1}),
]
MORE_SCHEDULERS = [
    ("WarmupLR", {}),
    ("WarmupLR", {"warmup_num_steps": 1, "warmup_min_lr": [0.1, 0.2], "warmup_max_lr": [1, 2]}),
    ("WarmupLR", {"warmup_num_steps": 9, "warmup_type": "linear", "last_batch_iteration": 4}),
    ("WarmupDecayLR", {**WARMUP, "warmup_min_lr": 1e-4}),
    ("WarmupDecayLR", {"warmup_num_steps": 10, "total_num_steps": 4}),
    ("WarmupCosineLR", {**WARMUP, "warmup_min_ratio": 0.2, "cos_min_ratio": 0.1}),
    ("WarmupCosineLR", {"warmup_num_steps": 8, "total_num_steps": 8, "warmup_type": "linear"}),
    ("OneCycle", CYCLE),
    ("OneCycle", {**CYCLE, "cycle_second_step_size": 0, "cycle_momentum": False}),
    ("OneCycle", {**CYCLE, "cycle_first_stair_count": 3, "cycle_max_mom": [0.9, 0.95]}),
    ("OneCycle", {**CYCLE, "cycle_second_step_size": 20, "cycle_second_stair_count": 4}),
    ("OneCycle", {**CYCLE, "decay_step_size": 5, "decay_mom_rate": 0.001}),
]


def script(initialize, config, clears=(), own_optimizer=False):
    torch.manual_seed(rank())  # Both engines start from rank 0's weights.
    model = nn.Sequential(nn.Linear(13, 37), nn.LayerNorm(37), nn.Tanh(), nn.Linear(37, 5))
    inputs = torch.randn(2 * 20 * 3 * 4, 13, generator=torch.Generator().manual_seed(1))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == 2]},
        {"params": []},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    arguments = {"model_parameters": groups}
    if own_optimizer:
        given = torch.optim.AdamW([groups[0], groups[2]], lr=0.01, eps=1e-5)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(given, 0.9)
        arguments = {"optimizer": given, "lr_scheduler": scheduler}
    engine, optimizer, _, _ = initialize(model=model, config=copy.deepcopy(config), **arguments)
    log = {"losses": [], "shares": [], "rates": [], "boundaries": [], "norms": []}
    for x, y in engine.deepspeed_io(
        torch.utils.data.TensorDataset(inputs, inputs[:, :5].sin()), num_local_io_workers=0
    ):
        for name in clears:
            {"engine": engine, "optimizer": optimizer, "model": model}[name].zero_grad()
        loss = 5 * (engine(x.to(engine.device)) - y.to(engine.device)).square().mean()
        log["losses"].append(loss.item())
        log["shares"].append(engine.backward(loss).item())
        log["boundaries"].append(engine.is_gradient_accumulation_boundary())
        engine.step()
        log["rates"].append(list(engine.get_lr()))
        if log["boundaries"][-1] and engine.zero_optimization_stage() > 0:
            log["norms"].append(float(engine.get_global_grad_norm()))
    assert (engine.global_steps, engine.global_samples, engine.micro_steps) == (20, 480, 60)
    assert engine.train_micro_batch_size_per_gpu() == 4
    getattr(engine, "destroy", lambda: None)()
    return log


def compare(config, options):
    import deepspeed

    config = {"train_batch_size": 24, "gradient_accumulation_steps": 3, **config}
    config["log_level"] = "error"
    theirs = script(deepspeed.initialize, config, **options)
    ours = script(so.initialize, config, **options)
    assert ours["boundaries"] == theirs["boundaries"]
    for key in ("losses", "shares", "norms"):
        torch.testing.assert_close(ours[key], theirs[key], rtol=1e-5, atol=0)
    torch.testing.assert_close(ours["rates"], theirs["rates"], rtol=1e-12, atol=0)
    assert ours["losses"][-1] < ours["losses"][0] / 2
    assert not ours["norms"] or max(ours["norms"]) > 1.5, "the clip does not bite"
    return max(abs(a / b - 1) for a, b in zip(ours["losses"], theirs["losses"], strict=True))


def settings(stage, kind="AdamW", params=ADAM, scheduler=None, **keys):
    config = {"zero_optimization": {"stage": stage, "reduce_bucket_size": 300}, **keys}
    if kind:
        config["optimizer"] = {"type": kind, "params": params}
    if scheduler:
        config["scheduler"] = {"type": scheduler[0], "params": scheduler[1]}
    return config


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.sampled(1, at_most=2)
def test_losses_and_rates_are_deepspeeds(ranks, stage):
    config = settings(stage, scheduler=SCHEDULERS[stage], gradient_clipping=CLIP)
    errors = ranks(2, with_deepspeed, compare, config, {})
    print(f"stage {stage}: losses differ by at most {max(errors):.1e}")


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (
            settings(
                2,
                "SGD",
                {"lr": 0.05, "momentum": 0.9, "nesterov": True},
                zero_allow_untested_optimizer=True,
            ),
            {},
        ),
        (settings(1, "adam"), {}),  # It decouples the decay, and clips at 1.
        pytest.param(
            settings(1, "Adam", ADAM | {"adam_w_mode": False}), {}, marks=pytest.mark.slow
        ),
        (
            settings(2, "AdamW", {"lr": 0.01, "eps": 1e-5, "torch_adam": True}),
            {"clears": ("engine", "optimizer", "model")},
        ),
        pytest.param(
            settings(3, None),
            {"own_optimizer": True, "clears": ("engine", "model")},
            marks=pytest.mark.slow,
        ),
        *(
            pytest.param(settings(stage), {"clears": ("optimizer",)}, marks=pytest.mark.slow)
            for stage in (0, 1, 3)
        ),
    ],
)
def test_defaults_and_habits_mean_the_same(ranks, config, options):
    ranks(2, with_deepspeed, compare, config, options)


def adopt_deepspeeds_optimizers():
    from deepspeed.ops import adam, lamb

    shared = {"lr": 0.5, "weight_decay": 0.25, "bias_correction": False}
    for kind, options, expected in [
        (adam.FusedAdam, {}, {"decoupled_weight_decay": True}),
        (adam.FusedAdam, {"adam_w_mode": False}, {"decoupled_weight_decay": False}),
        (adam.DeepSpeedCPUAdam, {"adamw_mode": False}, {"decoupled_weight_decay": False}),
        (lamb.FusedLamb, {"max_coeff": 2}, {"max_trust_ratio": 2, "eps_inside_sqrt": False}),
    ]:
        model, module = nn.Linear(2, 2), sys.modules[kind.__module__]
        builders = {name: mock.MagicMock() for name in vars(module) if name.endswith("Builder")}
        if hasattr(module, "get_cpu_info"):
            builders["get_cpu_info"] = dict
        with mock.patch.multiple(module, **builders):
            given = kind(model.parameters(), **shared, **options)
        engine, *_ = so.initialize(model=model, optimizer=given, config={"train_batch_size": 2})
        engine.backward(engine(torch.ones(2, device=device())).sum())
        engine.step()
        assert (shared | expected).items() <= given.param_groups[0].items()
        assert given.state[model.weight]["step"] == 1


def test_deepspeeds_optimizers_become_ours(ranks):
    ranks(2, with_deepspeed, adopt_deepspeeds_optimizers)


def follow_schedules():
    from deepspeed.runtime import lr_schedules

    for name, params in SCHEDULERS + MORE_SCHEDULERS:
        groups = [[{"params": [torch.ones(1)], "lr": lr} for lr in (0.01, 0.003)] for _ in "ab"]
        ours, theirs = map(torch.optim.AdamW, groups)
        config = Config({"scheduler": {"type": name.upper(), "params": params}})
        config.require_usable()
        mine = config.build_scheduler(ours)
        reference = getattr(lr_schedules, name)(theirs, **params)
        for step in range(60):
            values = [[(g["lr"], *g["betas"]) for g in o.param_groups] for o in (ours, theirs)]
            torch.testing.assert_close(*values, rtol=1e-12, atol=1e-17, msg=f"{params} {step}")
            mine.step()
            reference.step()
            assert mine.get_last_lr() == pytest.approx(reference.get_last_lr(), 1e-12, 1e-17)
            assert mine.state_dict() == reference.state_dict()


def test_schedulers_match_step_for_step(ranks):
    ranks(2, with_deepspeed, follow_schedules)


def follow_loss_scales(keys):
    import deepspeed
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler
    from deepspeed.runtime.precision_config import DeepSpeedFP16Config

    deepspeed.init_distributed(auto_mpi_discovery=False)
    theirs = DynamicLossScaler(**DeepSpeedFP16Config(**keys).dynamic_loss_scale_args())
    ours, draws = Config({"fp16": keys}).loss_scaler(), random.Random(0)
    scales = []
    for step in range(2000):
        overflowed = draws.random() < (0.15 if step < 200 else 0.9)
        ours._overflowed = overflowed
        try:
            theirs.update_scale(overflowed)
        except Exception:  # It has no narrower kind.
            with pytest.raises(FloatingPointError, match="min_loss_scale"):
                ours.update()
            assert (torch.tensor(scales).diff() > 0).any(), "it never grew"
            return
        ours.update()
        scales.append(ours.get_scale())
        assert ours.get_scale() == theirs.cur_scale
    pytest.fail("the scale never reached its minimum")


@pytest.mark.parametrize(
    "keys",
    [{}, {"hysteresis": 1, "min_loss_scale": 3}, {"hysteresis": 3, "consecutive_hysteresis": True}],
)
def test_the_loss_scale_moves_as_deepspeeds(ranks, keys):
    keys = {"enabled": True, "loss_scale_window": 3, **keys}
    ranks(2, with_deepspeed, follow_loss_scales, keys)
