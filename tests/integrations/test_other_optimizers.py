"""Muon, and optimizers for which we have no rule, in `so.initialize` and `ShardedTrainer`."""

from types import MethodType

import pytest
import torch
import transformers

import sharded_optim as so
from sharded_optim.integrations.transformers import ShardedTrainer
from sharded_optim.optimizers.access import Access
from tests.integrations.frameworks import as_if_launched, language_model
from tests.integrations.test_dropin import WARMUP, assert_trained_as, config, start
from tests.integrations.test_transformers import SAVING, STAGE_3, assert_alike, build, outcome, run
from tests.oracles import FormulaMuon, newton_schulz
from tests.training import Net, device


def by_name(stage, kind, params):
    settings = config(stage, gradient_clipping=0.1, optimizer={"type": kind, "params": params})
    twin = Net().to(device())
    oracle = getattr(torch.optim, kind)(twin.parameters(), **params)
    assert_trained_as(start(settings)[0], twin, oracle, clip=0.1)


@pytest.mark.parametrize(
    ("stage", "kind", "params"),
    [
        (1, "Adagrad", {"lr": 0.05, "eps": 1e-5, "lr_decay": 0.1}),
        (2, "RMSprop", {"lr": 0.01, "eps": 1e-5, "momentum": 0.5, "centered": True}),
        (3, "Adafactor", {"lr": 0.1, "weight_decay": 0.1}),
    ],
)
def test_a_config_names_one_of_torchs_optimizers(ranks, stage, kind, params):
    ranks(2, by_name, stage, kind, params)


def passed_with_a_scheduler(stage):
    models = Net().to(device()), Net().to(device())
    mine, oracle = (torch.optim.Adafactor(model.parameters(), lr=0.1) for model in models)
    own, theirs = (torch.optim.lr_scheduler.StepLR(each, 1, 0.7) for each in (mine, oracle))
    settings = config(stage, None, gradient_clipping=0.1)
    engine, returned, *_ = start(settings, models[0], optimizer=mine, lr_scheduler=own)
    assert returned is mine
    assert_trained_as(engine, models[1], oracle, scheduler=theirs, clip=0.1)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_scripts_own_optimizer_is_sharded_in_place(ranks, stage):
    ranks(2, passed_with_a_scheduler, stage)


def test_a_config_names_muon():
    params = {"muon_lr": 0.05, "adam_lr": 0.002, "momentum": 0.8, "weight_decay": 0.1}
    settings = config(1, optimizer={"type": "Muon", "params": params})
    model = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in ("hidden", "head")})
    optimizer = start(settings, model)[1]
    muon, adamw = optimizer.param_groups
    assert type(optimizer) is so.Muon
    assert (muon["use_muon"], muon["lr"], muon["momentum"]) == (True, 0.05, 0.8)
    assert (adamw["use_muon"], adamw["lr"], adamw["betas"]) == (False, 0.002, (0.9, 0.95))
    unstated = {key: value for key, value in settings.items() if key != "gradient_clipping"}
    for clipped in (unstated, settings | {"gradient_clipping": 1.0, "scheduler": WARMUP}):
        with pytest.raises(ValueError, match="would take longer steps here"):
            start(clipped, model)
        accepted = start(clipped | {"sharded_optim": {"clip_muon_gradients": True}}, model)[1]
        assert Access(accepted).setup.max_grad_norm == 1.0
    model = Net()
    assert type(start(unstated, model, optimizer=torch.optim.SGD(model.parameters()))[1]) is so.SGD


def test_optim_names_adafactor_through_a_resume_on_other_ranks(ranks, tmp_path):
    args = SAVING | {"optim": "adafactor"}
    theirs = ranks(2, run, transformers.Trainer, tmp_path / "stock", language_model, args)[0]
    assert_alike(ranks(2, run, ShardedTrainer, tmp_path, language_model, args)[0], theirs)
    assert_alike(run(ShardedTrainer, tmp_path, args=args, resume=tmp_path / "checkpoint-4"), theirs)


@as_if_launched()
def given_to_the_trainer(folder, how, extra):
    options, runs = {"lr": 0.005, "eps": 1e-5, "weight_decay": 0.3}, []
    for kind, keywords in ((ShardedTrainer, extra), (transformers.Trainer, {})):
        model = language_model()
        given = {
            "optimizers": (torch.optim.RMSprop(model.parameters(), **options), None),
            "optimizer_cls_and_kwargs": (torch.optim.RMSprop, options),
        }
        runs.append(outcome(build(kind, folder, model, **{how: given[how]}, **keywords)))
    assert_alike(*runs)


@pytest.mark.parametrize(
    ("how", "extra"), [("optimizers", {"config": STAGE_3}), ("optimizer_cls_and_kwargs", {})]
)
def test_the_trainer_takes_any_optimizer(ranks, how, extra, tmp_path):
    ranks(2, given_to_the_trainer, tmp_path, how, extra)


@as_if_launched()
def muon_beside_its_formula(folder):
    model = language_model()
    stock = build(transformers.Trainer, folder, model)
    groups = [
        {key: group[key] for key in ("params", "weight_decay")}
        for group in stock.create_optimizer().param_groups
    ]

    def sized_as_adamw(x):
        unscaled = newton_schulz(x, 2) / max(1, len(x) / x.shape[1]) ** 0.5
        return unscaled * 0.2 * max(x.shape) ** 0.5

    special = {p: sized_as_adamw if "proj" in n else None for n, p in model.named_parameters()}
    stock.optimizer = FormulaMuon(groups, special, lr=0.01, eps=1e-5)
    formula_step = stock.optimizer.step
    stock.optimizer.step = MethodType(lambda _, closure: formula_step(), stock.optimizer)
    mine = build(ShardedTrainer, folder, rule=so.Muon, options={"ns_steps": 2})
    assert_alike(outcome(mine), outcome(stock))


def test_the_trainer_takes_muon(ranks, tmp_path):
    ranks(2, muon_beside_its_formula, tmp_path)
