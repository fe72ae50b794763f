"""One parameter's gradient, averaged over its replicas and held in fragments by them."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from sharded_optim.sharding.slot import Slot


@dataclass(eq=False)
class ReducedGradient:
    """The gradient is each rank's `sums`, times `factor`, over the number of batches in them."""

    slot: Slot
    sums: Tensor  # Our fragment of the sum over ranks.
    meet: Callable[[int], None]  # Begins a collective use of this parameter's gradient.
    squares: Tensor | None = None  # Of all ranks' sums, in float64. None while backward runs.
    factor: Tensor | None = None  # A float64 scalar. None stands for 1.
    edits: int = 0  # A checksum of the script's edits, which must be the same on all ranks.
    is_cleared: bool = False  # Whether it was zeroed since the optimizer last looked.

    def copy(self) -> ReducedGradient:
        return replace(self, sums=self.sums.clone(), squares=self.require_squares().clone())

    def part_ways(self) -> None:
        """The optimizer needs its buffers back, and the script still holds this gradient."""
        self.sums = self.sums.clone()
        self.squares = None if self.squares is None else self.squares.clone()

    def require_squares(self) -> Tensor:
        if self.squares is None:
            raise RuntimeError(
                f"the gradient of {self.slot.label} is on its way to the other ranks, so at stage "
                "2 it cannot be used until backward has ended: use a hook on the tensor, which "
                "sees this rank's own gradient"
            )
        return self.squares

    def note(self, *what: object) -> None:
        self.edits = zlib.crc32(repr(what).encode(), self.edits)

    def fold_factor(self) -> None:
        """Multiply it into the sums. Their squares are then out of date."""
        if self.factor is not None:
            self.sums.mul_(self.factor)
            self.factor = None

    def fragment(self) -> Tensor:
        """Our part of the gradient, as a new tensor."""
        values = self.sums / self.slot.batches_in_sum
        return values if self.factor is None else values.mul_(self.factor)

    def set_fragment(self, values: Tensor) -> None:
        """Replaces this rank's part. Call `measure` afterwards."""
        self.sums.copy_(values).mul_(self.slot.batches_in_sum)
        self.factor = None

    def clear(self) -> None:
        self.sums.zero_()
        if self.squares is not None:
            self.squares.zero_()
        self.factor, self.edits, self.is_cleared = None, 0, True

    def gather(self, dtype: torch.dtype) -> Tensor:
        """Collective. The whole gradient, flat and in the order of the weight's memory."""
        self.require_squares()
        self.meet(self.slot.index)
        whole = self.sums.new_zeros(self.slot.numel, dtype=dtype)
        whole[slice(*self.slot.part.span)] = self.fragment()
        _sum_over_replicas(whole, self.slot)
        return whole


def factors_of(averages: Sequence[ReducedGradient | None], device: torch.device) -> Tensor:
    one = torch.ones((), dtype=torch.float64, device=device)
    return torch.stack([one if a is None or a.factor is None else a.factor for a in averages])


def norms_of(averages: Sequence[ReducedGradient]) -> Tensor:
    """Returns the gradients' norms in float64, without communicating."""
    squares = torch.stack([average.require_squares() for average in averages])
    norms = squares.sqrt() * factors_of(averages, squares.device).abs()
    return norms / averages[0].slot.batches_in_sum  # Experts have as many as dense weights.


def scale(
    averages: Sequence[ReducedGradient], number: Tensor | float, divides: bool = False
) -> None:
    """It makes no pass over the gradients: the update applies the factor."""
    factors = factors_of(averages, averages[0].sums.device)
    if isinstance(number, Tensor):
        number = float(number) if number.is_cpu else number.detach().reshape(())
    scaled = factors / number if divides else factors * number
    for average, factor in zip(averages, scaled.unbind(), strict=True):
        average.require_squares()
        average.factor = factor
        average.note(divides, None if isinstance(number, Tensor) else number)


def measure(averages: Sequence[ReducedGradient]) -> None:
    """Collective, after an edit. A norm can then again be asked for on one rank alone."""
    for is_expert in (False, True):
        if alike := [a for a in averages if a.slot.split.is_expert == is_expert]:
            norms = [torch.linalg.vector_norm(a.sums, dtype=torch.float64) for a in alike]
            squares = torch.stack(norms).square()
            _sum_over_replicas(squares, alike[0].slot)
            torch._foreach_copy_([a.require_squares() for a in alike], squares.unbind())


def _sum_over_replicas(values: Tensor, slot: Slot) -> None:
    assert slot.split.replicas is not None
    slot.split.replicas.sum(values)
