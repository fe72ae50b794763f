"""The built-in schemes."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from sharded_optim._torch_internals import unobserved
from sharded_optim.formats import weights
from sharded_optim.formats.weights import CodeKind, WeightFormat
from sharded_optim.quant.protocol import Quantizer

KINDS = {"a8w8": CodeKind.INT8, "a8w4": CodeKind.INT4, "fp8": CodeKind.FP8}


@dataclass(frozen=True)
class Scheme(Quantizer):
    """The stored scale is divided by the rotation's size, since rotating twice multiplies by it."""

    kind: CodeKind
    rotation: int = 1

    def __post_init__(self) -> None:
        family = next(name for name, kind in KINDS.items() if kind == self.kind)
        packing = 2 if self.kind == CodeKind.INT4 else 1
        vars(self).update(
            name=family if self.rotation == 1 else f"{family}+hadamard{self.rotation}",
            per_row=self.kind != CodeKind.FP8,
            group=max(self.rotation, packing),
            packing=packing,
            _format=WeightFormat(self.kind, self.rotation),
        )

    def maxima(self, master: Tensor) -> Tensor:
        return super().maxima(weights.rotate(master, self.rotation))

    def scales(self, maxima: Tensor) -> Tensor:
        return weights.scale_for(maxima, weights.LARGEST_CODE[self.kind]) / self.rotation

    def quantize(self, master: Tensor, scales: Tensor) -> Tensor:
        levels = weights.rotate(master, self.rotation) / (scales * self.rotation)
        return weights.encode(levels, self.kind)

    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        return rotate_quickly(weights.unpack(codes, self.kind).float(), self.rotation) * scales


def scheme_named(name: str) -> Scheme | None:
    """The inverse of `Scheme.name`."""
    match = re.fullmatch(rf"({'|'.join(KINDS)})(?:\+hadamard(\d+))?", name)
    return match and Scheme(KINDS[match[1]], int(match[2] or 1))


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
