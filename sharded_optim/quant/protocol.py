"""All that the optimizer knows of quantization."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from sharded_optim.formats.weights import WeightFormat

# Bounds the temporaries, but never cuts a row.
_PIECE = 1 << 20


class Quantizer(ABC):
    """A way to keep a weight as codes and scales. Pass one to `quantize_linears` as `scheme`.

    The hooks get a piece of a weight, `[rows, columns]`, which may begin and end within a row,
    and `scales` that broadcast over it. They must be deterministic, and never communicate: the
    optimizer completes the maxima over ranks.

    Attributes:
        name: identifies the codes in checkpoints, so it must tell apart all that changes them.
        per_row: a scale for each row, or else one for the tensor.
        group: so many neighbours in a row always come in one piece. A power of two up to 256.
        packing: so many neighbours share an element of the codes. It divides `group`.
    """

    name: str
    per_row: bool = True
    group: int = 1
    packing: int = 1
    # Set where the fused kernels can stand in for the hooks.
    _format: WeightFormat | None = None
    # So many neighbours in a row share a scale of their own, which `scales` then has a column for.
    _group_size: int = 0
    # Whether its layers' product is one operator, which torch.compile can take.
    _compiles: bool = False

    def maxima(self, master: Tensor) -> Tensor:
        """A non-negative fp32 value for each row, of which only the largest over pieces counts."""
        return master.abs().amax(dim=1)

    @abstractmethod
    def scales(self, maxima: Tensor) -> Tensor:
        """An fp32 scale from each maximum, element by element."""

    @abstractmethod
    def quantize(self, master: Tensor, scales: Tensor) -> Tensor:
        """The codes, `[rows, columns / packing]`."""

    @abstractmethod
    def dequantize(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The fp32 values that the codes stand for."""


class Piece(NamedTuple):
    """Whole rows, or a part of one. Where groups have scales, each group counts as a row."""

    first_row: int
    rows: int
    begin: int  # Within its run.
    end: int

    def of(self, run: Tensor, packing: int = 1) -> Tensor:
        return run[self.begin // packing : self.end // packing].view(self.rows, -1)

    def lines(self, vector: Tensor, per_row: bool) -> Tensor:
        """Its entries of a vector that has one for each row, or one for all."""
        return vector[self.first_row : self.first_row + self.rows] if per_row else vector[:1]


def pieces_of(start: int, length: int, width: int) -> Iterator[Piece]:
    """Cuts a run of a matrix's elements into pieces of whole or partial rows."""
    done = 0
    while done < length:
        row, column = divmod(start + done, width)
        rows = 0 if column else min((length - done) // width, max(1, _PIECE // width))
        count = rows * width or min(width - column, length - done)
        yield Piece(row, max(rows, 1), done, done + count)
        done += count


def raise_maxima(
    quantizer: Quantizer, master: Tensor, start: int, width: int, maxima: Tensor
) -> None:
    """Raises `maxima`, which begins with the matrix's first row, to those of a run of the
    matrix."""
    for piece in pieces_of(start, len(master), width):
        found = quantizer.maxima(piece.of(master).to(maxima.device, maxima.dtype))
        known = piece.lines(maxima, quantizer.per_row)
        known.copy_(known.maximum(found if quantizer.per_row else found.amax()))
