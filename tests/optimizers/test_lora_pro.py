"""LoRA-Pro's algebra, its pairs and its refusals, in one process."""

import copy
import doctest
import gc
import inspect
import weakref
from unittest import mock

import peft
import peft.helpers
import pytest
import torch
import transformers
from torch import nn

import sharded_optim as so
from sharded_optim.optimizers.lora_pro import algebra, tiles
from sharded_optim.optimizers.lora_pro.algebra import X_MODES
from tests.lora import DenseLoRAPro, LoraNet, dense_adjust
from tests.quant.test_quantized_layers import assert_near, tiny_llama
from tests.training import assert_same_bits, batch, flat, plain_loss

MOMENTS = ["full", "factor"]
SETTINGS = {"lr": 0.003, "eps": 1e-5, "weight_decay": 0.1}


def adjusted(a, b, full, scale, mode, dtype=torch.float64):
    one = torch.ones(1, 1, 1, dtype=torch.float64)
    of_a, of_b = ((scale * g).to(dtype).double()[None] for g in (b.T @ full, full @ a.T))
    pairs, grads = (
        algebra.Pairs(a[None], b[None], one * scale),
        algebra.FactorGradients(of_a, of_b, one, one),
    )
    columns, beyond, within, rows = pairs.sides(grads)
    return *(change[0] for change in pairs.adjust(grads, mode)), (columns @ within + beyond @ rows)[
        0
    ]


def random_pair():
    torch.manual_seed(0)
    return (torch.randn(shape, dtype=torch.float64) for shape in [(8, 16), (24, 8), (24, 16)])


def projected(a, b, full):
    on_b, on_a = b @ torch.linalg.pinv(b, rtol=1e-6), torch.linalg.pinv(a, rtol=1e-6) @ a
    return on_b @ full + full @ on_a - on_b @ full @ on_a, on_b, on_a


@pytest.mark.parametrize("mode", X_MODES)
def test_each_mode_projects_the_gradient_and_has_its_defining_property(mode):
    a, b, full = random_pair()
    with mock.patch.object(algebra, "_DAMPING", 0.0):
        of_a, of_b, product = adjusted(a, b, full, 2.0, mode)
    expected, on_b, on_a = projected(a, b, full)
    assert_near(2 * (b @ of_a + of_b @ a), expected, 1e-12)
    assert_near(product, expected, 1e-12)
    plain = torch.linalg.solve(b.T @ b, 2 * b.T @ full) / 4
    x = (of_a - plain) @ torch.linalg.pinv(a)
    residuals = {
        "sylvester": b.T @ b @ x + x @ a @ a.T + plain @ a.T,
        "symmetry": on_b @ (b @ of_a - of_b @ a) @ on_a,
        "zero": b.T @ of_b,
        "zero_in": of_a @ a.T,
    }
    assert [name for name, residual in residuals.items() if residual.norm() < 1e-10] == [mode]


@pytest.mark.parametrize("mode", X_MODES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-6), (torch.bfloat16, 2**-7)])
@pytest.mark.parametrize(("rank_a", "rank_b"), [(8, 0), (8, 2), (3, 8), (3, 2), (0, 0)])
def test_deficient_factors_and_narrow_gradients_stay_accurate(
    rank_a, rank_b, dtype, tolerance, mode
):
    a, b, full = random_pair()
    a, b = a[:, :rank_a] @ a[:rank_a], b[:, :rank_b] @ b[:rank_b]
    a, b = a.float().double(), b.float().double()
    of_a, of_b, product = adjusted(a, b, full, 2.0, mode, dtype)
    assert_near(2 * (b @ of_a + of_b @ a), projected(a, b, full)[0], 4 * tolerance)
    assert_near(product, projected(a, b, full)[0], 4 * tolerance)
    assert rank_b or not of_a.any()
    exact = dense_adjust(a, b, 2 * b.T @ full, 2 * full @ a.T, 2.0, mode)
    assert_near(flat([of_a, of_b]), flat(exact), 4 * tolerance)


def assert_follows_the_formulas(model, opt, triples_of, loss, mode, moments, masters=None):
    """Both sides get the model's own gradients."""
    twin = copy.deepcopy(model).double()
    trained = [
        (p, q)
        for p, q in zip(model.parameters(), twin.parameters(), strict=True)
        if p.requires_grad
    ]
    dense = DenseLoRAPro([q for _, q in trained], triples_of(twin), mode, moments, **SETTINGS)
    start = flat(q for _, q in trained)
    for step in range(4):
        opt.zero_grad()
        loss(step).backward()
        for param, other in trained:
            other.grad = None if param.grad is None else param.grad.double()
        opt.step(), dense.step()
    mine, theirs = (
        flat((masters or (lambda p: p))(p) for p, _ in trained),
        flat(q for _, q in trained),
    )
    assert (mine - theirs).norm() < 2e-5 * (theirs - start).norm()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("moments", MOMENTS)
def test_every_type_follows_the_formulas_through_small_tiles(moments, dtype, backend):
    model, precision = LoraNet().to(dtype), so.Precision(master="fp32")
    options = {"params": model.parameters(), "backend": backend, "precision": precision}
    opt = so.LoRAPro(model.triples(), moments=moments, **options, **SETTINGS)
    with mock.patch.object(tiles, "_HOST_TILE", 700):
        assert_follows_the_formulas(
            *(model, opt, LoraNet.triples, lambda step: plain_loss(model, batch(step, 0), 0)),
            *("sylvester", moments, lambda p: opt.state[p].get("master_param", p)),
        )


def peft_triples(model):
    """The scales come from the config, not from the layers."""
    config, triples = model.peft_config[model.active_adapter], []
    named = dict(model.named_parameters())
    for name, a in named.items():
        if "_A." in name and a.requires_grad:
            alpha = next(
                (v for k, v in config.alpha_pattern.items() if k in name), config.lora_alpha
            )
            scale = alpha / len(a) ** (0.5 if config.use_rslora else 1)
            triples.append((a, named[name.replace("_A.", "_B.")], scale))
    return triples


def tiny_gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, n_positions=32)
    return transformers.GPT2LMHeadModel(config).eval()


PATTERNS = {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}}
PEFT_MODELS = {
    "patterns": (
        tiny_llama,
        {"target_modules": "all-linear", "modules_to_save": ["norm"], **PATTERNS},
    ),
    "rslora": (tiny_llama, {"target_modules": ["embed_tokens", "v_proj"], "use_rslora": True}),
    "conv1d": (tiny_gpt2, {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True}),
}


def with_adapter(name, **changes):
    make, options = PEFT_MODELS[name]
    return peft.get_peft_model(make(), peft.LoraConfig(r=4, lora_alpha=6, **options | changes))


def language_loss(model):
    def loss(step):
        tokens = torch.randint(64, (2, 20), generator=torch.Generator().manual_seed(step))
        return model(input_ids=tokens, labels=tokens).loss

    return loss


@pytest.mark.parametrize("moments", MOMENTS)
@pytest.mark.parametrize("name", PEFT_MODELS)
def test_pairs_and_scales_come_from_a_peft_model(name, moments):
    model = with_adapter(name)
    opt = so.LoRAPro(model, moments=moments, x_mode="symmetry", **SETTINGS)
    assert_follows_the_formulas(model, opt, peft_triples, language_loss(model), "symmetry", moments)


def test_an_adapter_that_becomes_active_later_is_adjusted_too():
    model = with_adapter("rslora")
    model.add_adapter("other", peft.LoraConfig(r=2, lora_alpha=5, target_modules=["q_proj"]))
    opt = so.LoRAPro(model, **SETTINGS)
    opt.preinitialize()
    assert opt.state_bytes() == 8 * (64 * 32 + 32 * 32)
    model.set_adapter("other")
    assert_follows_the_formulas(model, opt, peft_triples, language_loss(model), "sylvester", "full")


@pytest.mark.parametrize("moments", MOMENTS)
def test_a_scale_that_changes_later_is_followed(moments):
    model = with_adapter("patterns")
    opt = so.LoRAPro(model, moments=moments, **SETTINGS)

    def doubled(twin):
        return [(a, b, 2 * scale) for a, b, scale in peft_triples(twin)]

    with peft.helpers.rescale_adapter_scale(model, 2):
        assert_follows_the_formulas(model, opt, doubled, language_loss(model), "sylvester", moments)
    with peft.helpers.rescale_adapter_scale(model, 0), pytest.raises(ValueError, match="scale of"):
        opt.step()


@pytest.mark.parametrize("moments", MOMENTS)
def test_a_discarded_optimizer_goes_without_the_garbage_collector(moments):
    """Ranks collect at different times, and until then its hooks would communicate."""
    model = LoraNet()
    gc.disable()
    try:
        opt = so.LoRAPro(model.triples(), moments=moments)
        plain_loss(model, batch(0, 0), 0).backward()
        opt.step()
        engine = weakref.ref(opt._engine)
        del opt
        assert engine() is None
    finally:
        gc.enable()


def test_a_convolution_in_channels_last():
    base = nn.Sequential(nn.Conv2d(5, 9, 3))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["0"]))
    model.to(memory_format=torch.channels_last)
    opt, x = so.LoRAPro(model, **SETTINGS), torch.randn(4, 2, 5, 6, 6)
    loss = lambda step: model(x[step]).square().mean()  # noqa: E731
    assert_follows_the_formulas(model, opt, peft_triples, loss, "sylvester", "full")


def test_a_frozen_quantized_base_trains():
    base = so.quantize_linears(tiny_llama(), "a8w4", 16)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
    codes = [p.codes.clone() for p in model.parameters() if hasattr(p, "codes")]
    opt = so.LoRAPro(model, **SETTINGS)
    assert_follows_the_formulas(model, opt, peft_triples, language_loss(model), "sylvester", "full")
    assert len(codes) == 7
    assert_same_bits([p.codes for p in model.parameters() if hasattr(p, "codes")], codes)


@pytest.mark.parametrize("moments", MOMENTS)
def test_each_factor_has_its_groups_rate_and_pairs_can_be_added(moments):
    def moved(rate_of_b, adds):
        model = LoraNet()
        layers = [model.up, model.down]
        groups = [{"params": [model.up.a.weight]}, {"params": [model.up.b.weight], "lr": rate_of_b}]
        later = {"params": [model.down.a.weight, model.down.b.weight]}
        opt = so.LoRAPro(
            model.triples(), 0.01, params=groups + [later] * (not adds), moments=moments
        )
        if adds:
            opt.add_param_group(later)
        factors = [factor.weight for layer in layers for factor in (layer.a, layer.b)]
        before = copy.deepcopy(factors)
        plain_loss(model, batch(0, 0), 0).backward()
        opt.step()
        return [now - then for now, then in zip(factors, before, strict=True)]

    for ratio, mine, theirs in zip(
        [1, 3, 1, 1], moved(0.03, True), moved(0.01, False), strict=True
    ):
        assert_near(mine, theirs.double() * ratio, 1e-4)


def test_a_missing_gradient_is_plain_adamw_for_factor_moments_and_an_error_for_full():
    a, b = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.randn(5, 2))
    b.grad, before = torch.randn(5, 2), b.detach().clone()
    with pytest.raises(RuntimeError, match=r'only one of .* moments="factor"'):
        so.LoRAPro([(a, b, 1.0)]).step()
    assert torch.equal(b, before)
    so.LoRAPro([(a, b, 1.0)], lr=0.1, moments="factor").step()
    assert_near(before - b, 0.1 * b.grad.sign().double(), 1e-5)


def test_deleting_the_state_restarts_the_products_moments():
    results = []
    for deletes in (True, False):
        model = LoraNet()
        opt = so.LoRAPro(model.triples(), **SETTINGS)
        for step in range(2):
            model.zero_grad()
            plain_loss(model, batch(step, 0), 0).backward()
            opt.step()
            if deletes:
                opt.state.clear()
            else:
                opt = so.LoRAPro(model.triples(), **SETTINGS)
        results.append(flat(model.parameters()))
    assert torch.equal(*results)


def pair(*shapes):
    return [nn.Parameter(torch.ones(shape)) for shape in shapes or [(2, 6), (5, 2)]]


def half_frozen():
    a, b = pair()
    return so.LoRAPro([(a.requires_grad_(False), b, 1.0)])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: so.LoRAPro(nn.Linear(3, 3)), "no pair"),
        (lambda: so.LoRAPro([]), "no pair"),
        (lambda: so.LoRAPro(with_adapter("conv1d").requires_grad_(False)), "no pair"),
        (lambda: so.LoRAPro(with_adapter("patterns", use_dora=True)), "q_proj.*DoRA"),
        (lambda: so.LoRAPro([(*pair(), 1.0)], x_mode="skew"), "'sylvester', 'symmetry'"),
        (lambda: so.LoRAPro([(*pair(), 1.0)], moments="half"), "'full', 'factor'"),
        (lambda: so.LoRAPro([(*pair(), 1.0)], amsgrad=True), "amsgrad"),
        (lambda: so.LoRAPro([(*pair(), 0.0)]), "scale"),
        (lambda: so.LoRAPro([(*pair((5, 2), (2, 6)), 1.0)]), r"A \[rank, in\]"),
        (lambda: so.LoRAPro([(*pair(), 1.0)] * 2), "two pairs"),
        (lambda: so.LoRAPro(with_adapter("conv1d").parameters()), "takes a PEFT model"),
        (lambda: so.LoRAPro([(*(p := pair()), 1.0)], params=p[:1]), "both or neither"),
        (half_frozen, "both or neither"),
    ],
)
def test_refusals(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()


def test_the_docstring_runs():
    results = doctest.testmod(inspect.getmodule(so.LoRAPro))
    assert results.attempted and not results.failed
