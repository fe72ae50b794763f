"""From a matrix to codes and scales and back, a piece at a time, under any quantizer."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sharded_optim.quant.protocol import Piece, Quantizer, pieces_of, raise_maxima


def pieces_with_scales(
    quantizer: Quantizer, codes: Tensor, scales: Tensor, start: int, length: int
) -> Iterator[tuple[Piece, Tensor, Tensor]]:
    """Of a run of a matrix's elements: each piece, with views of its codes and of its scales."""
    width = quantizer._group_size or codes.shape[1] * quantizer.packing
    run = codes.view(-1)[start // quantizer.packing :]
    for piece in pieces_of(start, length, width):
        lines = piece.lines(scales.view(-1), quantizer.per_row)
        yield piece, piece.of(run, quantizer.packing), lines[:, None]


def write_codes(quantizer: Any, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Writes one piece's codes. The scales of groups are written too, and any others only read."""
    if quantizer._group_size:
        scales.copy_(quantizer.group_scales(values))
    fresh = quantizer.quantize(values, scales).contiguous()
    codes.view(torch.uint8).copy_(fresh.view(torch.uint8))


def keep_fitting(
    quantizer: Quantizer, values: Tensor, fits: Tensor, codes: Tensor, scales: Tensor
) -> Tensor:
    """Of one piece, flat: `values` in each group where all codes fit, and the codes' elsewhere."""
    groups = values.numel() // quantizer.group, -1
    decoded = quantizer.dequantize(codes, scales).reshape(groups)
    stays = fits.view(groups).all(dim=1, keepdim=True)
    return torch.where(stays, values.view(groups), decoded).view(-1)


def encode(
    quantizer: Quantizer, matrix: Tensor, completed: Callable[[Tensor], Tensor] = lambda own: own
) -> tuple[Tensor, Tensor]:
    """`completed` raises maxima to those of other ranks with elements under the same scales."""
    (rows, width), flat = matrix.shape, matrix.detach().reshape(-1)
    scales = flat.new_zeros(rows if quantizer.per_row else 1, dtype=torch.float32)
    if quantizer._group_size:
        scales = scales.new_empty(rows, width // quantizer._group_size)
    else:
        raise_maxima(quantizer, flat, 0, width, scales)
        scales = quantizer.scales(completed(scales))
    row = flat.new_zeros(1, width, dtype=torch.float32)
    sample = quantizer.quantize(row, row.new_ones(1, 1))  # It shows the codes' type.
    codes = sample.new_empty(rows, sample.shape[1])
    for piece, *views in pieces_with_scales(quantizer, codes, scales, 0, len(flat)):
        write_codes(quantizer, piece.of(flat).float(), *views)
    return codes, scales


def decode(quantizer: Quantizer, codes: Tensor, scales: Tensor) -> Tensor:
    """Returns the codes' values in fp32."""
    if not quantizer._group_size:
        return quantizer.dequantize(codes, scales[:, None])
    groups = codes.reshape(scales.numel(), quantizer._group_size // quantizer.packing)
    values = quantizer.dequantize(groups, scales.reshape(-1, 1))
    return values.view(len(codes), codes.shape[1] * quantizer.packing)
