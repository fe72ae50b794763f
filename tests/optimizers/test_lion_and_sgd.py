"""What is particular to Lion and SGD. The shared scenarios cover the rest."""

import copy
import doctest

import pytest
import torch

import sharded_optim as so
from sharded_optim.checkpoint import manifest
from sharded_optim.cli.main import main
from tests.integrations.inside_deepspeed import with_deepspeed
from tests.oracles import FormulaLion
from tests.training import Net, batch, flat, plain_loss, rank, sharding, whole_state, world


def pair(kind, oracle, stage=1, **options):
    model = Net().double()
    twin = copy.deepcopy(model)
    opt = kind(model.parameters(), sharding=sharding(stage), **options)
    return model, opt, twin, oracle(twin.parameters(), **options)


def train(model, opt, twin, exact, steps, poison=False):
    for step in steps:
        torch.manual_seed(step)
        for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            by_rank = torch.randn(world(), *mine.shape, dtype=torch.float64)
            mine.grad, theirs.grad = (
                by_rank[rank()] * (torch.inf if poison else 1),
                by_rank.mean(dim=0),
            )
        opt.step(), poison or exact.step()
    torch.testing.assert_close(
        flat(model.parameters()), flat(twin.parameters()), rtol=0, atol=1e-13
    )


SGD_OPTIONS = [
    {},
    {"weight_decay": 0.1},
    {"momentum": 0.9},
    {"momentum": 0.5, "dampening": 0.4, "weight_decay": 0.1},
    {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1},
]


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("options", SGD_OPTIONS, ids=str)
def test_sgd_equals_torchs_also_when_its_first_step_is_skipped(options, backend):
    def kind(params, **rest):
        return so.SGD(params, backend=backend, **rest)

    run = pair(kind, torch.optim.SGD, lr=0.1, **options)
    train(*run, [0], poison=True)
    train(*run, range(5))
    assert (run[1].state_bytes() == 0) == ("momentum" not in options)


def momentum_comes_and_goes():
    run = pair(so.SGD, torch.optim.SGD, lr=0.1, dampening=0.5)
    for turn, momentum in enumerate((0, 0.9, 0, 0.8)):
        for opt in run[1::2]:
            opt.param_groups[0]["momentum"] = momentum
        train(*run, range(2 * turn, 2 * turn + 2))


def test_sgd_starts_a_momentum_in_mid_run_as_torch_does(ranks):
    ranks(3, momentum_comes_and_goes)


def exchanges_state_with_torch(options):
    model, opt, twin, exact = run = pair(so.SGD, torch.optim.SGD, lr=0.1, **options)
    train(*run, range(2))
    mine, theirs = whole_state(opt), copy.deepcopy(exact.state_dict())
    opt, exact = so.SGD(model.parameters()), torch.optim.SGD(twin.parameters())
    opt.load_state_dict(theirs), exact.load_state_dict(mine)
    train(model, opt, twin, exact, range(2, 4))


@pytest.mark.parametrize("options", SGD_OPTIONS[::3], ids=str)
def test_sgd_exchanges_state_dicts_with_torch(ranks, options):
    ranks(2, exchanges_state_with_torch, options)


def test_lion_equals_its_formula_and_loads_state_without_a_count():
    model, _, twin, exact = run = pair(
        so.Lion, FormulaLion, lr=0.01, betas=(0.8, 0.9), weight_decay=0.3
    )
    train(*run, range(4))
    saved = copy.deepcopy(exact.state_dict())
    saved["state"] = {key: {"exp_avg": entry["exp_avg"]} for key, entry in saved["state"].items()}
    opt = so.Lion(model.parameters())
    opt.load_state_dict(saved)
    train(model, opt, twin, exact, range(4, 6))


@pytest.mark.parametrize("kind", [so.Lion, so.SGD])
def test_adams_state_is_refused(kind):
    model, *_, adam = run = pair(so.AdamW, torch.optim.AdamW)
    train(*run, [0])
    with pytest.raises(ValueError, match="belongs to another rule"):
        kind(model.parameters()).load_state_dict(adam.state_dict())


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (so.SGD, {"nesterov": True}, "needs a momentum"),
        (so.SGD, {"nesterov": True, "momentum": 0.9, "dampening": 0.1}, "dampening=0"),
        (so.SGD, {"momentum": -1}, "momentum must be at least 0"),
        (so.Lion, {"betas": (0.9, 1.0)}, r"betas.1. must be"),
    ],
)
def test_bad_options_are_named(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(Net().parameters(), **options)


@pytest.mark.parametrize("kind", [so.Lion, so.SGD])
def test_the_docstrings_example_runs(kind):
    [example] = [test for test in doctest.DocTestFinder().find(kind) if test.examples]
    assert doctest.DocTestRunner().run(example).failed == 0


def from_a_config(name, params, oracle, inside_deepspeed):
    from sharded_optim.integrations.deepspeed import initialize

    model = Net()
    twin, start = copy.deepcopy(model), flat(model.parameters())
    config = {"train_micro_batch_size_per_gpu": 6, "gradient_clipping": 0, "log_level": "error"}
    config |= {"optimizer": {"type": name, "params": params}, "zero_optimization": {"stage": 2}}
    engine, *_ = (initialize if inside_deepspeed else so.initialize)(model=model, config=config)
    exact = oracle(twin.parameters(), **{"betas": (0.9, 0.999)} if name == "Lion" else {}, **params)
    for step in range(4):
        engine.backward(plain_loss(engine, batch(step, 0), 0))
        plain_loss(twin, batch(step, 0), 0).backward()
        engine.step(), exact.step(), exact.zero_grad()
        if name == "Lion":
            exact.settle_ties(twin.parameters(), model.parameters())
    getattr(engine, "destroy", lambda: None)()
    mine, theirs = flat(model.parameters()), flat(twin.parameters())
    assert (mine - theirs).norm() < 1e-5 * (theirs - start).norm()


@pytest.mark.parametrize("inside_deepspeed", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        ("Lion", {"lr": 0.01, "weight_decay": 0.1}, FormulaLion),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1}, torch.optim.SGD),
    ],
    ids=lambda case: case[0],
)
def test_a_deepspeed_config_names_them(ranks, case, inside_deepspeed):
    ranks(2, with_deepspeed, from_a_config, *case, inside_deepspeed)


def test_train_takes_lion_and_refuses_flags_that_it_would_ignore(tmp_path, capsys):
    command = [
        "train",
        "--steps",
        "8",
        "--seq-len",
        "32",
        "--optimizer",
        "lion",
        "--output",
        str(tmp_path),
    ]
    assert (
        main([*command, "--eps", "1e-6"]) == 2 and "--eps has no meaning" in capsys.readouterr().err
    )
    assert main([*command, "--save-every", "8"]) == 0
    saved = manifest.read(tmp_path / "checkpoints/step-00000008")
    assert (saved["rule"], saved["groups"][0]["options"]["betas"]) == ("lion", [0.9, 0.99])
