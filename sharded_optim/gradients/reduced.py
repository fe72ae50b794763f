"""One parameter's gradient, averaged over its replicas and held in fragments by them."""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sharded_optim._torch.tensors import foreach_copy_
from sharded_optim.gradients.away import AwaySums
from sharded_optim.gradients.peers import GradientPeers
from sharded_optim.sharding.slot import Slot


@dataclass(eq=False)
class ReducedGradient:
    """The gradient is each rank's `sums`, times `factor`, over the number of batches in them.

    Scaling and zeroing change only the factor, since another rank may still be reading our sums.
    """

    slot: Slot
    sums: Tensor  # Our fragment of the sum over ranks.
    peers: GradientPeers
    factor: Tensor  # A float64 scalar. It is 1 unless the gradient `is_scaled`.
    away: AwaySums | None = None  # What keeps the sums, if they are not on the device.
    squares: Tensor | None = None  # Of all ranks' sums, in float64. None while backward runs.
    is_scaled: bool = False
    is_zero: bool = False  # Whatever the sums hold.
    is_cleared: bool = False  # Whether it was zeroed since the optimizer last looked.
    edits: int = 0  # A checksum of the script's edits, which must be the same on all ranks.
    # None while its memory is the optimizer's. Then `peers.changes` when it left, or -1 if edited.
    parted_at: int | None = None
    is_taken_back: bool = False  # Put back into `.grad`, which each rank does in its own time.
    is_cast: bool = False  # Whether it is a copy in a wider type.
    values: Tensor | None = None  # All of such a copy, once the script has edited it.
    aliases: weakref.WeakValueDictionary[int, Tensor] | None = None  # The views of `.grad`.

    @property
    def device(self) -> torch.device:
        return self.slot.device

    @property
    def numel(self) -> int:
        return self.slot.numel

    def copy(self) -> ReducedGradient:
        self.require_squares()
        twin = replace(self, aliases=None)
        twin.part_ways()
        return twin

    def part_ways(self) -> None:
        """The optimizer needs its buffers back, and the script still holds this gradient."""
        if self.away is not None:
            self.away.join()
        self.sums, self.factor = self.sums.clone(), self.factor.clone()
        self.squares = None if self.squares is None else self.squares.clone()
        if self.parted_at is None:
            self.parted_at = self.peers.changes

    def require_squares(self) -> Tensor:
        if self.squares is None:
            raise RuntimeError(
                f"the gradient of {self.slot.label} is on its way to the other ranks, so at stage "
                "2 or 3 it cannot be used until backward has ended: use a hook on the tensor, "
                "which sees this rank's own gradient"
            )
        return self.squares

    def before_edit(self) -> None:
        if self.away is not None:
            self.away.before_edit(self.slot.index)

    def note(self, *what: object) -> None:
        self.edits = zlib.crc32(repr(what).encode(), self.edits)

    def prepare_to_add(self) -> list[Callable[[], Any]]:
        """More is on its way. Returns the work that puts the factor into the sums, for when no rank
        can be reading them."""
        work: list[Callable[[], Any]] = []
        if self.is_scaled:
            work.append(self.sums.zero_ if self.is_zero else partial(self.sums.mul_, self.factor))
        self.is_scaled = self.is_zero = self.is_taken_back = False
        self.squares = None
        return work

    def settle_zero(self) -> None:
        """Zeroes the sums if the gradient was cleared. All ranks must have met."""
        if self.is_zero:
            self.before_edit()
            self.sums.zero_()
            self.factor.fill_(1)
            self.is_zero = self.is_scaled = False

    def fragment(self) -> Tensor:
        """Our part of the gradient, as a new tensor."""
        return self._values_of(self.sums.to(self.device))

    def set_fragment(self, values: Tensor) -> None:
        """Replaces this rank's part, once all replicas have met. Call `measure` afterwards."""
        self.before_edit()
        self.sums.copy_(values).mul_(self.slot.batches_in_sum)
        if self.is_scaled:
            self.factor.fill_(1)
        self.is_scaled = self.is_zero = False
        if self.parted_at is None:
            self.peers.changes += 1
        else:
            self.parted_at = -1

    def clear(self) -> None:
        self.factor.zero_()
        if self.squares is not None:
            self.squares.zero_()
        self.is_scaled = self.is_zero = self.is_cleared = True
        self.edits = 0

    def read(self, dtype: torch.dtype) -> Tensor:
        """The whole gradient, flat and in the order of the weight's memory. One rank can do this
        alone, unless the script has kept the gradient since before the sums last changed."""
        if self.values is not None:
            return self.values
        squares = self.require_squares()
        if self.is_zero:
            return torch.zeros(self.numel, dtype=dtype, device=self.device)
        if self.is_taken_back or self.parted_at not in (None, self.peers.changes):
            return self.gather(dtype)
        if self.peers.are_all_reading(self.slot):
            return self._sum_of_fragments(dtype)
        squares.item()  # Each rank added to this after its sums were complete.
        return self._values_of(self.peers.read_sums(self.slot, self.sums).to(self.device)).to(dtype)

    def fetch_for_good(self, dtype: torch.dtype) -> None:
        self.values = self.read(dtype)

    def gather(self, dtype: torch.dtype) -> Tensor:
        """`read` as a collective call."""
        if self.values is not None:
            return self.values
        self.require_squares()
        if not self.peers.agree(self.slot, self.slot.index):
            raise RuntimeError("ranks use different parameters' .grad: do the same on every rank")
        return self._sum_of_fragments(dtype)

    def _values_of(self, sums: Tensor) -> Tensor:
        if self.is_zero:
            return torch.zeros_like(sums)
        values = sums / self.slot.batches_in_sum
        return values.mul_(self.factor) if self.is_scaled else values

    def _sum_of_fragments(self, dtype: torch.dtype) -> Tensor:
        whole = torch.zeros(self.numel, dtype=dtype, device=self.device)
        whole[slice(*self.slot.part.span)] = self.fragment()
        _sum_over_replicas(whole, self.slot)
        return whole


def norms_of(averages: Sequence[ReducedGradient]) -> Tensor:
    """Returns the gradients' norms in float64, without communicating."""
    norms = torch.stack([average.require_squares() for average in averages]).sqrt()
    norms *= torch.stack([average.factor for average in averages]).abs()
    return norms / averages[0].slot.batches_in_sum  # Experts have as many as dense weights.


def scale(
    averages: Sequence[ReducedGradient], number: Tensor | float, divides: bool = False
) -> None:
    """It makes no pass over the gradients: the update applies the factor.

    Ranks compare a number that the host knows. A tensor must be the same on all of them.
    """
    for average in averages:
        average.require_squares()
        average.is_scaled = True
        average.note(divides, None if isinstance(number, Tensor) else number)
    factors = [average.factor for average in averages]
    scaled = torch.stack(factors) / number if divides else torch.stack(factors) * number
    foreach_copy_(factors, scaled.unbind())


def by_replicas(averages: Sequence[ReducedGradient]) -> list[list[ReducedGradient]]:
    """The dense parameters' and the experts', if there are any."""
    kinds = ([a for a in averages if a.slot.split.is_expert == kind] for kind in (False, True))
    return list(filter(None, kinds))


def measure(averages: Sequence[ReducedGradient]) -> None:
    """Collective, after an edit. A norm can then again be asked for on one rank alone."""
    for alike in by_replicas(averages):
        norms = [torch.linalg.vector_norm(a.sums, dtype=torch.float64) for a in alike]
        squares = torch.stack([norm.to(alike[0].device) for norm in norms]).square()
        _sum_over_replicas(squares, alike[0].slot)
        foreach_copy_([a.require_squares() for a in alike], squares.unbind())


def _sum_over_replicas(values: Tensor, slot: Slot) -> None:
    assert slot.split.replicas is not None
    slot.split.replicas.sum(values)
