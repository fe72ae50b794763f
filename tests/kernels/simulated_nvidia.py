"""Stand-ins for the kernels' PTX, which Triton's interpreter cannot run.

Roots and reciprocals are a step off in either direction, and flush subnormals where PTX says so.
"""

import contextlib
from unittest import mock

import torch

SMALLEST_NORMAL = 2.0**-126


def _values(tile):
    return torch.tensor(tile.handle.data)


def _tile_like(tile, values):
    result = tile * 1.0
    result.handle.data = values.numpy()
    return result


def _flushed(values):
    return torch.where(values.abs() < SMALLEST_NORMAL, values * 0, values)


def _unary(instruction, tile):
    x = _flushed(_values(tile)) if ".ftz" in instruction else _values(tile)
    exact = {"sqrt": torch.sqrt, "rcp": torch.reciprocal}[instruction.split(".")[0]](x.double())
    # Powers of two get the error that does harm: roots go up, and reciprocals go down.
    goes_up = (x.view(torch.int32) % 2 == 0) == instruction.startswith("sqrt")
    result = (exact * torch.where(goes_up, 1 + 2.0**-23, 1 - 2.0**-23).double()).float()
    return _tile_like(tile, _flushed(result) if ".ftz" in instruction else result)


def _saturated_product(x, y):
    product = x * y
    return _tile_like(product, _values(product).nan_to_num(0).clamp(0, 1))


@contextlib.contextmanager
def simulated_instructions():
    from sharded_optim.kernels.triton import approximate, packing

    byte_of, as_high_half = packing.byte_of, packing.as_high_half
    with (
        mock.patch.multiple(approximate, _unary=_unary, saturated_product=_saturated_product),
        mock.patch.multiple(
            packing,
            byte_of=lambda words, place, _: byte_of(words, place, 0),
            as_high_half=lambda halves, _: as_high_half(halves, 0),
        ),
    ):
        yield
