"""DeepSpeed's own save_checkpoint and load_checkpoint, around our state."""

import copy

import pytest
import torch

from tests.integrations.inside_deepspeed import (
    EIGHT_BITS,
    OFFLOAD,
    ROUND_ROBIN,
    SETTINGS,
    SUB_GROUPS,
    Reference,
    config,
    engine_for,
    oracle_for,
    train,
    train_alone,
    weights_of,
    with_deepspeed,
)
from tests.training import Net, assert_same_bits

BF16 = {"bf16": {"enabled": True}}
WARMUP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 9}}}


def saved_state(engine):
    saved = engine.optimizer.state_dict()
    return copy.deepcopy(saved.get("base_optimizer_state") or saved["optimizer_state_dict"])


def resumes(folder, settings):
    with engine_for(settings) as engine:
        train(engine, range(2))
        engine.save_checkpoint(folder)
        train(engine, range(2, 4))
        weights, state = weights_of(engine), saved_state(engine)
    with engine_for(settings, Net(seed=1)) as engine:
        train(engine, range(1))  # What was built for the state that is replaced must go too.
        engine.load_checkpoint(folder)
        train(engine, range(2, 4))
        assert_same_bits((weights_of(engine), saved_state(engine)), (weights, state))
    first = state["state"][0]["state"][0]
    assert (first["step"], first["fields"]["exp_avg"]["codes"].dtype) == (4, torch.int8)


RUNS = [
    config("AdamW", 1, params={"amsgrad": True}, data_types={"grad_accum_dtype": "fp32"}, **BF16),
    config("Lamb", 2, ROUND_ROBIN | OFFLOAD, **WARMUP),
    config("AdamMini", 3, SUB_GROUPS, **BF16),
]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(RUNS[0], marks=pytest.mark.slow),
        RUNS[1],
        pytest.param(RUNS[2], marks=pytest.mark.slow),
    ],
)
def test_8_bit_state_resumes_bit_for_bit(ranks, tmp_path, settings):
    ranks(2, with_deepspeed, resumes, str(tmp_path), settings | EIGHT_BITS)


@pytest.mark.gpu
@pytest.mark.parametrize("settings", RUNS)
def test_8_bit_state_resumes_bit_for_bit_on_nccl(ranks, tmp_path, settings):
    ranks(1, with_deepspeed, resumes, str(tmp_path), settings | EIGHT_BITS, backend="nccl")


def changes_precision(folder):
    with engine_for(config("AdamMini", 2, **EIGHT_BITS)) as engine:
        train(engine, range(3))
        engine.save_checkpoint(folder)
        train(engine, range(3, 4))
        weights = weights_of(engine)
    with engine_for(config("AdamMini", 2), Net(seed=1)) as engine:
        engine.load_checkpoint(folder)
        train(engine, range(3, 4))
        # A step rounds its moments only as it stores them.
        assert_same_bits(weights_of(engine), weights)


def test_8_bit_state_loads_into_fp32_with_no_loss(ranks, tmp_path):
    ranks(2, with_deepspeed, changes_precision, str(tmp_path))


def save_stock(folder, stage, zero=None, kind=torch.optim.AdamW, options=SETTINGS):
    import deepspeed

    model, settings = Net(), config("AdamW", stage, zero, zero_allow_untested_optimizer=True)
    arguments = {"start": deepspeed.initialize, "optimizer": kind(model.parameters(), **options)}
    with engine_for(settings, model, **arguments) as engine:
        train(engine, range(3))
        engine.save_checkpoint(folder)


def continues_stock(folder, stage, zero, ours, bounds):
    reference = Reference(Net())
    train_alone(reference.twin, oracle_for("AdamW", reference.twin), range(6))
    save_stock(folder, stage, zero)
    with engine_for(config("AdamW", stage, zero, {"lr": 1.0}, **ours), Net(seed=1)) as engine:
        engine.load_checkpoint(folder)
        train(engine, range(3, 6))
        assert bounds[0] <= reference.error_of(engine) < bounds[1]


@pytest.mark.parametrize(
    ("stage", "zero", "ours", "bounds"),
    [
        (2, ROUND_ROBIN, {}, (0, 1e-5)),
        pytest.param(3, SUB_GROUPS, {}, (0, 1e-5), marks=pytest.mark.slow),
        pytest.param(1, {}, EIGHT_BITS, (1e-4, 0.1), marks=pytest.mark.slow),
    ],
)
def test_continues_from_a_checkpoint_of_stock_adamw(ranks, tmp_path, stage, zero, ours, bounds):
    ranks(2, with_deepspeed, continues_stock, str(tmp_path), stage, zero, ours, bounds)


def refuses(folder, settings, message):
    with engine_for(settings) as engine:
        train(engine, range(1))
        before = saved_state(engine)
        with pytest.raises(ValueError, match=message):
            engine.load_checkpoint(folder)
        assert_same_bits(saved_state(engine), before)


def foreign_checkpoints(folder):
    with engine_for(config("AdamMini", 2)) as engine:
        train(engine, range(2))
        engine.save_checkpoint(folder)
    refuses(folder, config("AdamMini", 2, ROUND_ROBIN), "partitioned differently")
    refuses(folder, config("AdamW", 2), "has blocks of")
    save_stock(folder, 2)
    refuses(folder, config("AdamMini", 2), "has no blocks")
    save_stock(folder, 2, kind=torch.optim.SGD, options={"momentum": 0.9})
    refuses(folder, config("AdamW", 2), "not this rule's state")


def test_state_that_does_not_fit_is_refused_and_changes_nothing(ranks, tmp_path):
    ranks(2, with_deepspeed, foreign_checkpoints, str(tmp_path))


def state_written_behind_our_back():
    with engine_for(config("AdamW", 2)) as engine:
        (partition,) = engine.optimizer.param_groups[0]["params"]
        engine.optimizer.state[partition]["exp_avg"] = torch.ones_like(partition)
        with pytest.raises(RuntimeError, match="keeps nothing"):
            train(engine, range(1))


def test_state_that_would_be_ignored_is_an_error(ranks):
    ranks(2, with_deepspeed, state_written_behind_our_back)
