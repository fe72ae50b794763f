import copy
import importlib.util

import pytest
import torch
from torch import nn

import sharded_optim as so
from benchmarks.common import timm_lamb
from tests.oracles import LAMB_VARIANTS, FormulaLamb
from tests.training import STAGES, assert_same_on_all_ranks, flat, rank, sharding, world

needs_timm = pytest.mark.skipif(
    importlib.util.find_spec("timm") is None, reason="needs timm, which `make test` installs"
)


def layers():
    """Norms 100 times apart, one above the cap of 10, one zero, and some across any cut."""
    torch.manual_seed(0)
    sizes = {"large": (41, 50), "small": (37, 21), "zero": (300,), "scalar": ()}
    scales = {"large": 1.0, "small": 0.01, "zero": 0.0, "scalar": 1.0}
    return nn.ParameterDict({name: torch.randn(sizes[name]) * scales[name] for name in sizes})


def compare(make_ours, make_oracle, clip=None):
    model = layers()
    twin, start = copy.deepcopy(model), copy.deepcopy(model)
    opt, exact = make_ours(model.named_parameters()), make_oracle(twin.parameters())
    for _ in range(10):
        for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            by_rank = torch.randn(world(), *mine.shape) * 0.1
            (mine * by_rank[rank()]).sum().backward()
            theirs.grad = by_rank.mean(dim=0)
        norm = flat(param.grad for param in twin.parameters()).norm()
        assert norm > 2
        for param in twin.parameters() if clip else ():
            param.grad *= clip / norm
        opt.step(), exact.step(), opt.zero_grad()
    for name, theirs in twin.items():
        assert (model[name] - theirs).norm() < 1e-5 * (theirs - start[name]).norm()
    assert_same_on_all_ranks(flat(model.parameters()))
    return opt, exact, twin


def against_the_formula(stage, variant, options, in_the_formula):
    clip = options.get("max_grad_norm", 1.0 if variant in ("apex", "timm") else None)
    opt, exact, twin = compare(
        lambda params: so.Lamb(params, 0.05, variant=variant, sharding=sharding(stage), **options),
        lambda params: FormulaLamb(params, 0.05, variant, **in_the_formula),
        clip,
    )
    expected = {name: exact.ratios[param] for name, param in twin.items()}
    assert opt.trust_ratios() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("variant", LAMB_VARIANTS)
def test_each_variant_equals_its_formula(ranks, variant, size, stage):
    ranks(size, against_the_formula, stage, variant, {}, {})


@pytest.mark.parametrize(
    ("variant", "options", "in_the_formula"),
    [
        ("npu", {"adam": True}, {"adam": True}),
        ("npu", {"weight_decay": 0.1, "max_grad_norm": 2.0}, {"weight_decay": 0.1}),
        ("npu", {"weight_norm_cap": None}, {"cap": None}),
        ("apex", {"weight_decay": 0.0}, {"weight_decay": 0.0}),
        ("apex", {"weight_decay": 0.0, "always_adapt": True}, {"weight_decay": 0, "always": True}),
        ("apex", {"adam_w_mode": False}, {"coupled": True}),
        ("apex", {"grad_averaging": False, "max_grad_norm": None}, {"averaging": False}),
        ("apex", {"bias_correction": False}, {"correction": None}),
        ("apex", {"eps_inside_sqrt": True, "eps": 1e-3}, {"eps_inside": True, "eps": 1e-3}),
        ("timm", {"max_trust_ratio": 1.0}, {"bounds": (0, 1)}),
        ("deepspeed", {"eps_inside_sqrt": True, "eps": 1e-3}, {"eps_inside": True, "eps": 1e-3}),
        ("deepspeed", {"weight_decay": 0.1, "skip_nonfinite": False}, {"weight_decay": 0.1}),
        ("deepspeed", {"min_trust_ratio": 0.1, "max_trust_ratio": 0.2}, {"bounds": (0.1, 0.2)}),
    ],
    ids=str,
)
def test_each_option_overrides_its_preset(ranks, variant, options, in_the_formula):
    ranks(2, against_the_formula, 2, variant, options, in_the_formula)


def against_timm(options):
    theirs = {"trust_clip": True} if options else {}
    compare(
        lambda params: so.Lamb(params, 0.05, variant="timm", sharding=sharding(2), **options),
        lambda params: timm_lamb()(params, 0.05, **theirs),
    )


@pytest.mark.parametrize("options", [{}, {"max_trust_ratio": 1.0}], ids=str)
@pytest.mark.parametrize("size", [1, 2, 3, 4])
@needs_timm
def test_equals_timm(ranks, size, options):
    ranks(size, against_timm, options)


@needs_timm
def test_continues_from_timms_state_dict():
    model, twin = layers(), layers()
    peer = timm_lamb()(twin.parameters(), 0.05, trust_clip=True)
    opt = so.Lamb(model.parameters(), variant="timm")
    for step in range(4):
        if step == 3:
            model.load_state_dict(twin.state_dict())
            opt.load_state_dict(peer.state_dict())
        for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            theirs.grad = mine.grad.clone()
        peer.step()
    opt.step()
    torch.testing.assert_close(flat(model.parameters()), flat(twin.parameters()), rtol=0, atol=1e-6)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("adam", [False, True])
def test_the_npu_constructor(adam, clips):
    compare(
        lambda params: so.compat.NpuFusedLamb(params, 0.05, (0.8, 0.9), 1e-3, 0.1, adam, clips),
        lambda params: FormulaLamb(
            params, 0.05, "npu", betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1, adam=adam
        ),
        clip=1.0 if clips else None,
    )


def test_trust_ratios_are_those_of_each_parameters_last_update():
    first, second = nn.Parameter(torch.full((4,), 3.0)), nn.Parameter(torch.ones(4))
    opt = so.Lamb([first], lr=0.0, eps=0.0, weight_decay=0.0, always_adapt=True)
    assert opt.trust_ratios() == {}
    first.grad = torch.ones(4)
    opt.step()
    opt.add_param_group({"params": second})
    first.grad = torch.full((4,), torch.inf)
    opt.step()
    assert opt.trust_ratios() == pytest.approx({0: 3.0})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variant": "nvidia"}, "'apex', 'timm', 'npu', 'deepspeed'"),
        ({"weight_norm_cap": -1}, "weight_norm_cap"),
        ({"min_trust_ratio": 2, "max_trust_ratio": 1}, "above max_trust_ratio"),
        ({"correct_in": "step"}, "correct_in"),
        ({"amsgrad": True}, "amsgrad"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        so.Lamb(layers().parameters(), **options)
