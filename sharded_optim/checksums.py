"""Short summaries of a tensor's bits, which show an edit or a difference between ranks."""

from __future__ import annotations

import zlib

import torch
from torch import Tensor

from sharded_optim.devices import bytes_of

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # By their size.
# Of the matrix whose lines a fingerprint sums. With a layer's own width, all of that layer's
# permutation matrices would have the same sums.
_WIDTH, _ROWS_AT_ONCE = 1021, 1024


def checksum(values: Tensor) -> Tensor:
    """Three integers that show an edit, whatever order a device sums in. They stay on it.

    The sum of the bit patterns wraps, and misses scalings by a power of two. The extremes do not.
    """
    values = values.detach()
    if values.numel() == 0:
        return torch.zeros(3, dtype=torch.int64, device=values.device)
    if values.element_size() == 1:
        values = values.view(torch.int8)
    integers = _INTEGERS[values.element_size()]
    total = torch.int32 if integers == torch.int8 else integers
    extremes = (extreme.view(integers) for extreme in values.aminmax())
    return torch.stack([values.view(integers).sum(dtype=total), *extremes]).long()


def fingerprint(values: Tensor) -> int:
    """Unlike a checksum, it shows the same values in other places. It waits for the device."""
    flat = values.detach().reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % 4:
        flat = flat.clone(memory_format=torch.contiguous_format)  # It cannot be viewed as words.
    raw = flat.view(torch.uint8)
    even = len(raw) // (4 * _WIDTH) * 4 * _WIDTH
    sums = [raw[even:].long()]
    for rows in raw[:even].view(torch.int32).view(-1, _WIDTH).split(_ROWS_AT_ONCE):
        sums += [rows.sum(dim=dim, dtype=torch.int64) for dim in (0, 1)]
    on_host = torch.cat(sums).cpu()
    return zlib.crc32(bytes_of(on_host))
