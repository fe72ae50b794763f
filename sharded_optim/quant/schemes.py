"""The built-in schemes."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from functools import cache

import torch
from torch import Tensor

from sharded_optim._torch.modes import unobserved
from sharded_optim.formats import weights
from sharded_optim.formats.weights import CodeKind, WeightFormat
from sharded_optim.quant.protocol import Quantizer

KINDS = {
    "a8w8": CodeKind.INT8,
    "a8w4": CodeKind.INT4,
    "fp8": CodeKind.FP8,
    "w8": CodeKind.INT8,
    "w4": CodeKind.INT4,
}
WEIGHT_ONLY = "w8", "w4"


@dataclass(frozen=True)
class Scheme(Quantizer):
    """The stored scale is divided by the rotation's size, since rotating twice multiplies by it."""

    family: str
    rotation: int = 1
    group_size: int = 0
    # Whether we chose the group's size, and not the script.
    is_default: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        packing = 2 if self.kind == CodeKind.INT4 else 1
        groups = f"+group{self.group_size}" if self.group_size else ""
        vars(self).update(
            name=self.family + groups + (f"+hadamard{self.rotation}" if self.rotation > 1 else ""),
            per_row=self.kind != CodeKind.FP8 or self.group_size > 0,
            group=max(self.rotation, packing, self.group_size),
            packing=packing,
            _format=WeightFormat(self.kind, self.rotation, self.group_size),
            _group_size=self.group_size,
            _compiles=self.input_kind is None or self.group_size > 0,
        )

    @property
    def kind(self) -> CodeKind:
        return KINDS[self.family]

    @property
    def input_kind(self) -> CodeKind | None:
        if self.family in WEIGHT_ONLY:
            return None
        return CodeKind.FP8 if self.kind == CodeKind.FP8 else CodeKind.INT8

    def without_groups(self) -> Scheme:
        return Scheme(self.family, self.rotation)

    def group_scales(self, groups: Tensor) -> Tensor:
        """A column, with a scale for each row."""
        rotated = weights.rotate(groups, self.rotation)
        return weights.group_scales(rotated, self.kind)[:, None] / self.rotation

    def could_give(self, groups: Tensor, codes: Tensor, scales: Tensor, slack: float) -> Tensor:
        """For each code, whether it comes from values that are these to a relative `slack`."""
        levels = weights.rotate(groups, self.rotation) / (scales * self.rotation)
        margin = slack * (weights.LARGEST_CODE[self.kind] + 1)
        bounds = (weights.encode(levels + shift, self.kind) for shift in (-margin, margin))
        lowest, highest, actual = (weights.unpack(x, self.kind).float() for x in (*bounds, codes))
        is_near = (self.group_scales(groups).abs() - scales.abs()).abs() <= slack * scales.abs()
        return (lowest <= actual) & (actual <= highest) & is_near

    def maxima(self, master: Tensor) -> Tensor:
        return super().maxima(weights.rotate(master, self.rotation))

    def scales(self, maxima: Tensor) -> Tensor:
        return weights.scale_for(maxima, weights.LARGEST_CODE[self.kind]) / self.rotation

    def quantize(self, master: Tensor, scales: Tensor) -> Tensor:
        levels = weights.rotate(master, self.rotation) / (scales * self.rotation)
        return weights.encode(levels, self.kind)

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        levels = weights.unpack(codes, self.kind).float()
        if self.group_size:  # A rotation may mix groups.
            return rotate_quickly(levels.mul_(scales), self.rotation)
        return rotate_quickly(levels, self.rotation) * scales


@cache
def scheme_named(name: str) -> Scheme | None:
    """The inverse of `Scheme.name`."""
    match = re.fullmatch(rf"({'|'.join(KINDS)})(?:\+group(\d+))?(?:\+hadamard(\d+))?", name)
    return match and Scheme(match[1], int(match[3] or 1), int(match[2] or 0))


_matrices: dict[tuple[int, torch.device], Tensor] = {}


def rotate_quickly(values: Tensor, size: int) -> Tensor:
    """As one fp32 matrix product, which sums in an order of its own."""
    if size == 1:
        return values
    if (key := (size, values.device)) not in _matrices:
        with torch.inference_mode(False), unobserved():
            identity = torch.eye(size, dtype=torch.float32, device=values.device)
            _matrices[key] = weights.rotate(identity, size)
    with torch.autocast(values.device.type, enabled=False):
        return (values.reshape(-1, size) @ _matrices[key]).view(values.shape)
