"""A rule's record is all that the front ends need to offer it."""

import json

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.cli.main import main
from sharded_optim.integrations.deepspeed.config import Config, ConfigError
from sharded_optim.integrations.transformers import ShardedTrainer
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.catalogue import RULES
from sharded_optim.optimizers.lion.rule import LionRule
from sharded_optim.optimizers.record import Rates, RuleRecord
from tests.cli.test_cli import held_out, metrics
from tests.integrations.frameworks import as_if_launched
from tests.integrations.test_transformers import build


class SignDescent(ShardedOptimizer):
    """Steps along the sign of the momentum."""

    def __init__(
        self, network, lr=0.5, momentum=0.0, weight_decay=0.0, *, params=None, gain=1.0, **options
    ):
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "gain": gain}
        super().__init__(params or network.named_parameters(), defaults, **options)

    def _rule(self, group):
        betas = group["momentum"], group["momentum"]
        return LionRule({**group, "betas": betas, "lr": group["lr"] * group["gain"]})


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    record = RuleRecord(
        "sign-descent",
        SignDescent,
        Rates(1e-5, 1e-4, 2e-3),
        {"momentum": 0.7},
        takes_model=True,
        keywords_for=lambda **options: {"gain": 0.5, **options},
    )
    monkeypatch.setitem(RULES, record.name, record)


def test_a_config_names_it_and_checks_its_options():
    def config(**params):
        return {"train_batch_size": 1, "optimizer": {"type": "SignDescent", "params": params}}

    model = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(model.weight)
    engine, *_ = so.initialize(model=model, config=config(gain=0.25))
    engine.backward(engine(torch.tensor([[3.0, -0.1]], device=engine.device)).sum())
    engine.step()
    assert model.weight.tolist() == [[-0.125, 0.125]]
    for wrong in ({"gain": "much"}, {"betas": [0.9, 0.99]}):
        with pytest.raises(ConfigError, match=f"optimizer.params.{next(iter(wrong))}"):
            Config(config(**wrong)).require_usable()


@as_if_launched()
def test_the_trainer_gives_it_only_what_it_takes(tmp_path):
    trainer = build(ShardedTrainer, tmp_path, args={"learning_rate": 0.03}, rule=SignDescent)
    optimizer = trainer.create_optimizer()
    assert type(optimizer) is SignDescent
    assert (optimizer.defaults["lr"], optimizer.defaults["gain"]) == (0.03, 0.5)


def test_train_offers_it_with_its_defaults(tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(["train", "--help"])
    assert "sign-descent0.7" in "".join(capsys.readouterr().out.split())
    command = f"train --optimizer sign-descent --steps 3 --seq-len 16 --output {tmp_path}".split()
    assert main([*command, "--betas", "0.9", "0.99"]) == 2
    assert "--betas has no meaning for sign-descent" in capsys.readouterr().err
    assert main(command) == 0
    before, after = held_out(capsys.readouterr().out)
    assert after < before and metrics(tmp_path)[0]["lr"] == 2e-3


def test_plan_counts_its_state_and_writes_its_recipe(capsys):
    def plan(rule):
        flags = "--model tiny --gpus 1 --gpu-memory 2 --dtype fp32 --activations 0 --json"
        assert main(["plan", "--optimizer", rule, *flags.split()]) == 0
        return json.loads(capsys.readouterr().out)

    ours = plan("sign-descent")
    assert 2 * ours["recommended"]["state"] == plan("adamw")["recommended"]["state"]
    assert "--optimizer sign-descent" in ours["command"]
    assert "SignDescent(\n    model,\n    gain=0.5, lr=0.002" in ours["python"]
