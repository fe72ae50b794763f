"""Lets one all-reduce complete values that belong to different tensors on different ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from sharded_optim.devices import upload


class Places:
    """Gives each value a place of its own in a wider vector, which is zero elsewhere."""

    def __init__(self, identities: Sequence[tuple[int, int]], device: torch.device) -> None:
        """For each value: its number among the different ones that ranks have, and their count."""
        *firsts, self._width = accumulate((count for _, count in identities), initial=0)
        own = [first + number for first, (number, _) in zip(firsts, identities, strict=True)]
        self._own = None
        if self._width > len(own):
            self._own = upload(torch.tensor(own, dtype=torch.int64, device="cpu"), device)

    def complete(self, values: Tensor, all_reduce: Callable[[Tensor], None]) -> Tensor:
        """Collective. The values run along the last dimension, and may be overwritten."""
        if self._own is None:
            all_reduce(values)
            return values
        wide = values.new_zeros(*values.shape[:-1], self._width).index_copy_(-1, self._own, values)
        all_reduce(wide)
        return wide.index_select(-1, self._own)
