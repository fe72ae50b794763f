"""Converting layers, and what they compute, against float64 formulas."""

import copy
import io
from unittest import mock

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.quant import products
from tests.quant.quantizing import LARGEST, SCHEMES, levels_of, numbers, rotated, weight_formula
from tests.training import assert_same_bits

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def layer_and_input(scheme="a8w8", hadamard=None, where="cpu", shape=(64, 48), **options):
    torch.manual_seed(0)
    layer = nn.Linear(*shape).to(where)
    wide = layer.weight.detach().clone()
    assert so.quantize_linears(layer, scheme, hadamard, group_size=None, **options) is layer
    return layer, wide, torch.randn(2, 16, shape[0], device=where, requires_grad=True)


def assert_near(mine, theirs, tolerance=2e-6):
    assert (mine.double() - theirs).norm() <= tolerance * theirs.norm()


def product_tolerance(scheme, where):
    """The fp8 units of a GPU keep about 14 bits of their partial sums."""
    return 5e-4 if (scheme, where) == ("fp8", "cuda") else 2e-6


def input_formula(x, scheme, size):
    largest, turned = max(127, LARGEST[scheme]), rotated(x.detach().flatten(0, 1), size)
    scale = turned.abs().amax(1, keepdim=True) / largest + 1e-8
    return levels_of(turned, scale, largest), scale


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("shape", [(64, 48), (40, 7)])
@pytest.mark.parametrize(("scheme", "hadamard"), SCHEMES)
def test_codes_output_and_gradients_match_the_formulas(scheme, hadamard, shape, where):
    layer, wide, x = layer_and_input(scheme, hadamard, where, shape)
    size = hadamard or 1
    codes, scales = weight_formula(wide, scheme, size)
    assert torch.equal(numbers(layer.weight.codes), codes)
    assert_near(layer.weight.scales, scales.flatten())
    assert layer.weight.codes.nbytes == wide.numel() * (0.5 if scheme == "a8w4" else 1)

    y = layer(x)
    dy = torch.randn_like(y)
    y.backward(dy)
    x_codes, x_scale = input_formula(x, scheme, size)
    expected = x_codes @ codes.T * x_scale * scales.T + layer.bias.double()
    assert_near(y.flatten(0, 1), expected, product_tolerance(scheme, where))
    dy = dy.double().flatten(0, 1)
    assert_near(x.grad.flatten(0, 1), dy @ (rotated(codes, size) * scales))
    assert_near(layer.weight.grad, dy.T @ x.double().flatten(0, 1))
    assert_near(layer.bias.grad, dy.sum(0))
    assert type(layer.weight.grad) is torch.Tensor


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fn])
@pytest.mark.parametrize(("choice", "size"), [("input", 1), ("weight", 8), ("both", 8)])
def test_the_fp8_backward_matches_its_formula(choice, size, dtype, where):
    layer, wide, x = layer_and_input("fp8", size, where, fp8_backward=choice, fp8_grad_dtype=dtype)
    dy = torch.randn(2, 16, 48, device=where) * 1e-9
    layer(x).backward(dy)
    (codes, scale), (x_codes, x_scale) = (
        weight_formula(wide, "fp8", size),
        input_formula(x, "fp8", size),
    )
    dy, largest = dy.double().flatten(0, 1), torch.finfo(dtype).max

    def narrow(rows):
        scales = 2 ** (rows.abs().amax(1, keepdim=True) / largest).log2().ceil()
        return levels_of(rows, scales, largest, dtype) * scales

    of_input = rotated((dy if choice == "weight" else narrow(dy)) @ codes * scale, size)
    of_weight = rotated(narrow((dy * x_scale).T) @ x_codes, size) / size
    if choice == "input":
        of_weight = dy.T @ x.double().flatten(0, 1)
    assert_near(x.grad.flatten(0, 1), of_input, product_tolerance("fp8", where))
    assert_near(layer.weight.grad, of_weight, product_tolerance("fp8", where))


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("shape", [(1, 8, 8), (17, 4104, 24), (5, 3001, 3), (0, 8, 8)])
def test_integer_products_are_exact(shape, native, where):
    rows, depth, columns = shape
    left, right = (torch.randint(100, 128, (n, depth), dtype=torch.int8) for n in (rows, columns))
    left[:, ::9], right[:, ::7] = -128, -128
    with mock.patch("sharded_optim.quant.products.cpu_has_int8_dot_product", lambda: native):
        sums = products._integer_product(left.to(where), right.to(where))
    assert torch.equal(sums.cpu().long(), left.long() @ right.long().T)


@pytest.mark.parametrize("where", DEVICES)
@pytest.mark.parametrize(("scheme", "hadamard"), SCHEMES[:3])
def test_autocast_narrows_the_output_and_keeps_the_gradients_types(scheme, hadamard, where):
    layer, _, x = layer_and_input(scheme, hadamard, where)
    exact = layer(x)
    of_exact = torch.autograd.grad(exact.sum(), [x, layer.weight])
    with torch.autocast(where, torch.bfloat16):
        y = layer(x)
    assert y.dtype == torch.bfloat16
    assert_near(y, exact.double(), 2**-7)
    for grad, wide in zip(torch.autograd.grad(y.sum(), [x, layer.weight]), of_exact, strict=True):
        assert grad.dtype == torch.float32
        assert_near(grad, wide.double(), 2**-7)


def test_backward_keeps_no_wide_weight():
    layer, _, x = layer_and_input()
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        layer(x)
    assert [hasattr(t, "codes") for t in kept if t.numel() == layer.weight.numel()] == [True]


def tiny_llama(**options):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes | options)
    return transformers.LlamaForCausalLM(config)


def converted(model):
    return [name for name, param in model.named_parameters() if hasattr(param, "codes")]


@pytest.mark.parametrize("tied", [True, False])
def test_a_llama_is_converted_but_for_its_head_and_comes_back(tied, tmp_path):
    model = so.quantize_linears(tiny_llama(tie_word_embeddings=tied), "a8w4", 16, group_size=None)
    assert len(converted(model)) == 7 and all("_proj" in name for name in converted(model))
    opt, tokens = so.AdamMini(model), torch.arange(20)[None]
    model(tokens, labels=tokens).loss.backward()
    opt.step()
    weight = model.model.layers[0].mlp.up_proj.weight
    expected = rotated(numbers(weight.codes), 16) * weight.scales[:, None]

    assert so.dequantize_linears(model) is model
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path).model.layers[0].mlp.up_proj
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear
    assert_near(loaded.weight, expected)
    with pytest.raises(RuntimeError, match="_proj' was dequantized after it was built"):
        opt.step()


def test_include_takes_a_predicate_or_endings():
    by_name = so.quantize_linears(tiny_llama(), include=["mlp.up_proj", "lm_head"])
    assert converted(by_name) == ["model.layers.0.mlp.up_proj.weight", "lm_head.weight"]
    by_shape = so.quantize_linears(tiny_llama(), include=lambda _, layer: layer.in_features == 48)
    assert converted(by_shape) == ["model.layers.0.mlp.down_proj.weight"]


def test_attention_that_reads_its_projections_weight_is_left_alone():
    model = so.quantize_linears(nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True))
    assert converted(model) == ["linear1.weight", "linear2.weight"]
    x = torch.randn(2, 5, 16)
    trained = model(x)
    with torch.no_grad():
        assert_near(model.eval()(x), trained.double(), 1e-5)


def spoil(model):
    model[1].weight.data[0, 0] = torch.nan


def tie(model):
    model[2].weight = model[1].weight


class Padding(so.Quantizer):
    """Its codes have the right shape only for an even number of inputs."""

    name = "padding"

    def scales(self, maxima):
        return maxima

    def quantize(self, master, scales):
        return nn.functional.pad(master / scales, (0, master.shape[1] % 2)).to(torch.int8)

    def dequantize(self, codes, scales):
        return codes * scales


class Namesake(Padding):
    name = "a8w8"


class Refusing(Padding):
    def quantize(self, master, scales):
        if master.shape[1] % 2:
            raise ValueError("an odd width")
        return super().quantize(master, scales)


@pytest.mark.parametrize(
    ("options", "change", "message"),
    [
        ({"hadamard": 16}, None, "layer '1'.*groups of 16.*local width 24"),
        ({"hadamard": 12}, None, "layer '0'.*hadamard=12"),
        ({"scheme": "int3"}, None, "layer '0'.*scheme='int3'.*'a8w8', 'a8w4', 'fp8'"),
        ({}, spoil, "layer '1'.*non-finite"),
        ({"scheme": "a8w4"}, None, "layer '3'.*local width 5"),
        ({"scheme": Padding()}, None, r"layer '3'.*codes of shape \(3, 5\)"),
        ({"scheme": Namesake()}, None, "'a8w8' for the built-in scheme"),
        ({"scheme": Refusing()}, None, "an odd width"),
        ({"fp8_backward": "both"}, None, "needs scheme"),
        ({"include": ["0", "1"]}, tie, "layer '1'.*tied"),
        ({"include": ["0", "q_proj"]}, None, "'q_proj'"),
        ({"include": lambda *_: False}, None, "no layer"),
        ({}, nn.Module.double, "layer '0'.*float64"),
    ],
)
def test_a_refusal_names_the_layer_and_changes_nothing(options, change, message):
    sizes = [(32, 24), (24, 24), (24, 24), (5, 3)]
    model = nn.Sequential(*(nn.Linear(*size) for size in sizes))
    if change:
        change(model)
    before = list(model.parameters())
    with pytest.raises(ValueError, match=message):
        so.quantize_linears(model, **options)
    assert all(type(layer) is nn.Linear for layer in model)
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))


@pytest.mark.parametrize("kind", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("stock", [torch.optim.AdamW, torch.optim.SGD])
def test_a_stock_optimizer_fails_clearly(stock, kind):
    layer, _, x = layer_and_input()
    layer(x).sum().backward()
    with pytest.raises(RuntimeError, match=r"is quantized.*optimizer of sharded_optim"):
        stock(layer.parameters(), lr=0.1, **kind).step()


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.data.mul_(2),
        lambda weight: weight.data[0].zero_(),
        lambda weight: weight.data.T[:2].copy_(torch.ones(2, 48)),
        lambda weight: weight.data[:2].copy_(torch.ones(2, 64)),
        lambda weight: nn.init.normal_(weight),
    ],
)
def test_a_write_that_would_be_lost_is_refused(write):
    with pytest.raises(RuntimeError, match="the layer"):
        write(layer_and_input()[0].weight)


@pytest.mark.parametrize(("scheme", "hadamard"), SCHEMES[:3])
def test_copies_state_dicts_and_casts_keep_the_codes(scheme, hadamard):
    layer, wide, x = layer_and_input(scheme, hadamard)
    layer(x)
    file, loaded = io.BytesIO(), so.quantize_linears(nn.Linear(64, 48), scheme, hadamard)
    torch.save(layer.state_dict(), file)
    assert file.tell() < wide.nbytes * 0.6
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (loaded, copy.deepcopy(layer), copy.deepcopy(layer).bfloat16()):
        assert isinstance(other.weight, nn.Parameter) and other.weight.requires_grad
        assert other.weight.codes.data_ptr() != layer.weight.codes.data_ptr()
        assert_same_bits(
            *([t.view(torch.uint8) for t in m.weight.contents] for m in (other, layer))
        )
    assert other(x.bfloat16()).dtype == torch.bfloat16

    loaded.weight.data = wide * 2
    assert torch.equal(
        numbers(loaded.weight.codes), weight_formula(wide * 2, scheme, hadamard or 1)[0]
    )
    plain = nn.Linear(64, 48)
    plain.load_state_dict(layer.state_dict())
    assert torch.equal(plain.weight, layer.weight.dequantize())
