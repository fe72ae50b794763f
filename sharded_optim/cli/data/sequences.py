"""Sequences of tokens, and the batches that are drawn from them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sharded_optim.cli.data.tokenizing import TokenRow, token_ids

_NO_LOSS = -100  # The label that Transformers leaves out.


@dataclass(frozen=True)
class Sequences:
    """Stretches of `tokens`. Their bounds are arrays, or ranges, which take no memory."""

    tokens: TokenRow
    starts: Any
    stops: Any

    @classmethod
    def packed(cls, tokens: TokenRow, length: int) -> Sequences:
        """The tokens that would not fill a last sequence are left out."""
        bounds = range(0, len(tokens) + 1, length)
        return cls(tokens, bounds[:-1], bounds[1:])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, part: slice | NDArray[np.bool_]) -> Sequences:
        return Sequences(self.tokens, self.starts[part], self.stops[part])

    def __iter__(self) -> Iterator[TokenRow]:
        return map(self.row, range(len(self)))

    def row(self, number: int) -> TokenRow:
        return np.array(self.tokens[self.starts[number] : self.stops[number]])


def batches(sequences: Sequences, size: int, seed: int, used: int = 0) -> Iterator[list[TokenRow]]:
    """Endless shuffled batches, after `used` sequences. They are the same at every world size."""
    order = _shuffled(len(sequences), seed, used)
    while True:
        yield [sequences.row(number) for number in islice(order, size)]


def _shuffled(count: int, seed: int, used: int) -> Iterator[int]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator, dtype=torch.int32).numpy()[used:]
        used = max(0, used - count)


def targets_in(row: TokenRow) -> int:
    """The number of tokens that the loss is taken on."""
    return int((row[1:] >= 0).sum())


def model_inputs(rows: Sequence[TokenRow]) -> dict[str, Tensor]:
    """Shorter rows are padded on the right, where no token of theirs attends."""
    tensors = [torch.from_numpy(row).long() for row in rows]
    padded = pad_sequence(tensors, batch_first=True, padding_value=~0)
    inputs = {
        "input_ids": torch.from_numpy(token_ids(padded.numpy())),
        "labels": padded.masked_fill(padded < 0, _NO_LOSS),
    }
    if any(len(row) < padded.shape[1] for row in rows):  # A router's loss would count padding.
        inputs["attention_mask"] = pad_sequence(list(map(torch.ones_like, tensors)), True)
    return inputs
