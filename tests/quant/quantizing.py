"""The formulas of quantized layers in float64, and a model to quantize and split."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

import sharded_optim as so
from tests.splitting import Block, _Sum, grid, split
from tests.training import device, rank, world

SCHEMES = [("a8w8", None), ("a8w4", 4), ("fp8", None), ("a8w8", 8), ("a8w4", None), ("fp8", 8)]
LARGEST = {"a8w8": 127, "a8w4": 7, "fp8": 448, "w8": 127, "w4": 7}


def rotated(values, size):
    signs = [[(-1) ** (i & j).bit_count() for j in range(size)] for i in range(size)]
    matrix = torch.tensor(signs, dtype=torch.float64, device=values.device)
    return (values.double().reshape(-1, size) @ matrix).view(values.shape)


def levels_of(values, scale, largest, dtype=torch.float8_e4m3fn):
    if largest > 127:
        return (values / scale).clamp(-largest, largest).to(dtype).double()
    return (values / scale).round().clamp(-largest - 1, largest)


def weight_formula(weight, scheme, size):
    """Codes as numbers, and the stored scales."""
    magnitudes = rotated(weight, size).abs()
    maxima = magnitudes.amax().view(1, 1) if scheme == "fp8" else magnitudes.amax(1, keepdim=True)
    sigma = maxima / LARGEST[scheme] + 1e-8
    return levels_of(rotated(weight, size), sigma, LARGEST[scheme]), sigma / size


def group_formula(values, largest, size, rotation=1):
    """Codes as numbers, and the stored scales. The divisions are fp32's, which decides the ties."""
    groups = rotated(values, rotation).float().view(len(values), -1, size)
    extremes = groups.gather(2, (groups.abs().double() - 1e-12 * groups).argmax(2, keepdim=True))
    sigma = extremes / -8 if largest == 7 else extremes.abs() / largest
    sigma = torch.where(sigma == 0, 2.0**-100, sigma)
    return levels_of(groups, sigma, largest).flatten(1).double(), sigma[..., 0] / rotation


def numbers(codes):
    if codes.dtype != torch.uint8:
        return codes.double()
    halves = torch.stack([codes % 16, codes // 16], dim=-1).flatten(-2).double()
    return torch.where(halves > 7, halves - 16, halves)


class Wide(Block):
    """Rotations fit `up` and `down`, and each has an outlier that only one part will hold."""

    def __init__(self, seed=0):
        super().__init__(seed)
        self.first, self.norm = nn.Linear(13, 40), nn.LayerNorm(40)
        self.up, self.down = nn.Linear(40, 96), nn.Linear(96, 40)
        self.last, self.gate = nn.Linear(40, 7), nn.Linear(40, 1)
        self.up.weight.data[90, 3], self.down.weight.data[2, 95] = 1.5, -1.25


QUANTIZED = ["up", "down", "last", "gate"]


def hooked_down(model, group):
    """The same row-parallel layer, by hooks alone. Every rank adds the bias."""
    down = model.down
    del down.forward
    down.register_forward_hook(lambda _, __, y: _Sum.apply(y - down.bias, group, True) + down.bias)


def quantize_as(model, scheme, hadamard=None, **options):
    """A built-in scheme has no groups, unless its name ends in "+group8" or "+groupauto"."""
    if isinstance(scheme, str):
        scheme, _, size = scheme.partition("+group")
        options["group_size"] = int(size) if size.isdigit() else size or None
    return so.quantize_linears(model, scheme, hadamard, **options)


def quantized_and_split(layout, tp, scheme, hadamard, dtype=torch.float32, seed=0, **options):
    """Returns the model and what `split` does. "early" quantizes before tensor parallelism."""
    model = Wide(seed).to(device(), dtype)

    def quantize():
        if "megatron" in layout:
            options["model_group"] = grid(world() // tp, tp)["tp"].get_group()
            hooked_down(model, options["model_group"])
        quantize_as(model, scheme, hadamard, include=QUANTIZED, **options)

    if "early" in layout:
        quantize()
    if not layout:
        quantize()
        return model, rank(), world(), {}
    return model, *split(model, layout, tp, None if "early" in layout else quantize)


def unquantized():
    """The model that `quantized_and_split` starts from, and its masters with it."""
    return Wide().to(device())


def local(param):
    return param._local_tensor if isinstance(param, DTensor) else param
