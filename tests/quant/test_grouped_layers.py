"""What layers with groups, weight-only layers and `Conv1D` compute, and how models become them."""

import copy
import io
import logging

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.quant import local
from tests.quant.quantizing import LARGEST, Wide, group_formula, numbers, quantize_as, rotated

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
CASES = [
    ("a8w8", 32, 1),
    ("a8w8", 2, 8),
    ("a8w4", 32, 1),
    ("a8w4", 64, 16),
    ("fp8", 16, 1),
    ("fp8", 256, 4),
    ("w8", 128, 1),
    ("w4", 32, 64),
]


def values_of(matrix, largest, size, rotation):
    codes, scales = group_formula(matrix, largest, size, rotation)
    return rotated(codes * scales.repeat_interleave(size, dim=1), rotation)


def exactly_summable(*shape):
    """No order of a rotation's sums rounds these, so none can move a code."""
    return (torch.randn(shape) * 2 ** torch.randint(0, 6, shape) * 64).round() / 1024


def assert_near(found, expected):
    assert (found.double() - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("scheme", "size", "rotation"), CASES)
def test_a_layer_computes_the_formulas(scheme, size, rotation, device):
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 37), exactly_summable(3, 5, 256).to(device)
    layer.weight.data, x[0, 0] = exactly_summable(37, 256), 0
    layer.weight.data[0], layer.weight.data[1, :2] = 0, torch.tensor([64.0, -64.0])
    original = layer.to(device).weight.detach()
    so.quantize_linears(layer, scheme, rotation, group_size=size)
    codes, scales = group_formula(original, LARGEST[scheme], size, rotation)
    assert torch.equal(numbers(layer.weight.codes), codes)
    torch.testing.assert_close(layer.weight.scales, scales, rtol=2e-7, atol=0)

    weight, rows = values_of(original, LARGEST[scheme], size, rotation), x.view(15, 256).double()
    largest = 448 if scheme == "fp8" else 127
    rounded = rows if scheme[0] == "w" else values_of(rows, largest, size, rotation)
    output, grad = layer(x.requires_grad_()), torch.randn(15, 37, device=device)
    output.view(15, 37).backward(grad)
    assert_near(output.view(15, 37), rounded @ weight.T + layer.bias)
    assert_near(x.grad.view(15, 256), grad.double() @ weight)
    assert_near(layer.weight.grad, grad.double().T @ rows)


@pytest.mark.parametrize("scheme", ["w8", "w4"])
def test_a_weight_only_layer_without_groups_has_a_scale_for_each_row(scheme):
    layer, x = nn.Linear(6, 5), torch.randn(6)
    twin = quantize_as(copy.deepcopy(layer), f"a8{scheme}")
    quantize_as(layer, scheme)
    assert torch.equal(layer.weight.dequantize(), twin.weight.dequantize())
    torch.testing.assert_close(layer(x), layer.weight.dequantize() @ x + layer.bias)


def test_a_token_depends_on_no_other_and_an_empty_batch_passes():
    layer, x = quantize_as(nn.Linear(64, 8), "a8w8+group32"), torch.randn(4, 64)
    alone = layer(x[:1])
    x[1], x[2, 0] = 1e4, torch.nan
    output = layer(x)
    torch.testing.assert_close(output[:1], alone)
    assert output.isnan().all(dim=1).tolist() == [False, False, True, False]
    layer(x[:0]).sum().backward()
    assert not layer.weight.grad.any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("backend", ["triton"])
@pytest.mark.parametrize(
    ("name", "rotation", "shape"),
    [
        ("a8w8+group32", 1, (70, 96, 67)),
        ("a8w4+group32", 1, (5, 64, 130)),
        ("a8w8+group256", 1, (3, 512, 9)),
        ("a8w4+group64", 4, (577, 128, 65)),
        ("w4+group8", 1, (5, 40, 61)),
    ],
)
def test_the_triton_products_equal_torchs(name, rotation, shape, backend, monkeypatch):
    kernels = pytest.importorskip(f"sharded_optim.quant.{backend}_products")
    (rows, depth, columns), device = shape, "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    layer, x = nn.Linear(depth, columns), torch.randn(rows, depth) * torch.randn(depth).exp()
    layer.weight.data[0], x[0], x[1], x[2, 3] = -1, 1, 0, torch.nan  # The largest sums, and NaN.
    quantize_as(layer, name, rotation).to(device)
    results = []
    for chosen in (None, kernels):
        monkeypatch.setattr(local, "_triton_kernels", lambda _, chosen=chosen: chosen)
        inputs = x.to(device, copy=True).requires_grad_()
        output = layer(inputs)
        output.backward(torch.ones_like(output))
        assert output[2].isnan().all()
        results.append((torch.cat([output[:2], output[3:]]), inputs.grad))
    for theirs, mine in zip(*results, strict=True):
        assert_near(mine, theirs.double())


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 96), nn.Linear(96, 64)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def saved_shapes(model, x):
    shapes = []

    def note(tensor):
        shapes.extend(
            [tuple(tensor.shape)] * (tensor.dtype == torch.float32 and type(tensor) is torch.Tensor)
        )
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model(x)
    output.square().sum().backward()
    return output, shapes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_it_compiles_whole_and_once_and_keeps_no_wide_weight(compiler, device):
    torch.compiler.reset()
    eager = quantize_as(nn.Sequential(Residual(), Residual()), "a8w4+group32").to(device)
    compiled, x = copy.deepcopy(eager), torch.randn(5, 64, device=device, requires_grad=True)
    for block in compiled:
        block.compile(backend=compiler, fullgraph=True)
    optimizers = [so.SGD(model.parameters(), lr=0.01) for model in (eager, compiled)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(2):
            (theirs, shapes), (mine, more) = (saved_shapes(model, x) for model in (eager, compiled))
            assert (5, 96) in more and not {(96, 64), (64, 96)} & {*shapes, *more}
            torch.testing.assert_close(mine, theirs)
            for opt in optimizers:
                opt.step(), opt.zero_grad()


def test_a_pickled_model_and_its_state_dict_come_back():
    model = quantize_as(Wide(), "a8w4+group8", 4, include=["up", "down"])
    for saved, weights_only in ((model, False), (model.state_dict(), True)):
        torch.save(saved, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)
        weight = loaded["up.weight"] if weights_only else loaded.up.weight
        assert weight.quantizer.name == "a8w4+group8+hadamard4"
        assert torch.equal(weight.dequantize(), model.up.weight.dequantize())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_size": 16}, "layer 'up'.*groups of 16.*width 40"),
        ({"group_size": 5}, "group_size=5 is not supported"),
        ({"group_size": 0}, "group_size=0 is not supported"),
        ({"group_size": 8, "scheme": "fp8", "fp8_backward": "both"}, "no group_size"),
    ],
)
def test_what_cannot_be_grouped_is_refused(options, message):
    model = Wide()
    with pytest.raises(ValueError, match=message):
        so.quantize_linears(model, include=["down", "up"], **options)
    assert type(model.down) is nn.Linear


def test_it_says_what_stays_wide(caplog):
    def model():
        layers = nn.ModuleDict({"embed": nn.Embedding(9, 8), "dense": nn.Linear(8, 4)})
        layers.experts = nn.Parameter(torch.ones(5, 8, 8))
        return layers

    with caplog.at_level(logging.WARNING):
        so.quantize_linears(model(), group_size=8)
        (message,) = caplog.messages
        assert message.startswith("32 weights are quantized, and 396 are left wide. Of those, 320")
        assert message.endswith("'experts'")
        so.quantize_linears(model(), include=["dense"], group_size=None)
    assert len(caplog.messages) == 1


def gpt2():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()


@pytest.mark.parametrize(("scheme", "hadamard"), [("a8w8", 4), ("a8w8+group8", 16), ("w8", None)])
def test_gpt2_keeps_its_function_and_its_shapes(scheme, hadamard):
    plain, model, tokens = gpt2(), quantize_as(gpt2(), scheme, hadamard), torch.arange(12)[None]
    for each in (plain, model):
        each(tokens, labels=tokens).loss.backward()
    layers = [layer for layer in model.modules() if type(layer).__name__ == "QuantizedConv1D"]
    assert len(layers) == 4
    for mine, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert (mine.grad - theirs.grad).norm() < 0.03 * theirs.grad.norm()  # int8's rounding.
    so.AdamW(model.parameters()).step()
    torch.optim.AdamW(plain.parameters()).step()
    assert str(so.dequantize_linears(model)) == str(plain)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=2.5e-3)


def test_without_groups_a_mixed_models_conv1d_layers_stay_as_checkpoints_have_them():
    for scheme, kind in (("a8w8", "Conv1D"), ("a8w8+group8", "QuantizedConv1D")):
        model = quantize_as(nn.Sequential(nn.Linear(8, 32), gpt2().transformer.h[0].mlp), scheme)
        assert type(model[1].c_fc).__name__ == kind


def test_a_model_on_meta_is_read_a_layer_at_a_time(tmp_path):
    whole = gpt2()
    whole.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = type(whole)(whole.config).eval().bfloat16().requires_grad_(False)
    with pytest.raises(ValueError, match="pass weights="):
        quantize_as(model, "w4+group32")
    quantize_as(model, "w4+group32", weights=tmp_path)
    tokens, expected = torch.arange(12)[None], quantize_as(whole.bfloat16(), "w4+group32")
    assert torch.equal(model(tokens).logits, expected(tokens).logits)
    weight = model.transformer.h[0].mlp.c_fc.weight
    assert not weight.requires_grad and model.lm_head.weight is model.transformer.wte.weight
    assert (weight.codes.nbytes + weight.scales.nbytes) / weight.numel() == 0.625


def test_bad_files_leave_the_model_as_it_was(tmp_path):
    saved, model = Wide(1).state_dict(), Wide()
    saved["down.weight"][0, 0] = torch.nan
    pytest.importorskip("safetensors.torch").save_file(saved, file := tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=r"layer 'down'.*non-finite"):
        quantize_as(model, "w8", include=["up", "down"], weights=file)
    torch.testing.assert_close(model.state_dict(), Wide().state_dict(), rtol=0, atol=0)


def test_a_conv1d_whose_inputs_the_groups_do_not_divide_is_refused():
    from transformers.pytorch_utils import Conv1D

    model = nn.Sequential(Conv1D(nf=32, nx=24))
    with pytest.raises(ValueError, match=r"layer '0'.*do not divide its 24 inputs"):
        so.quantize_linears(model, "a8w8", group_size=16)
    assert so.quantize_linears(model, "w8", group_size=16)(torch.ones(1, 24)).shape == (1, 32)
