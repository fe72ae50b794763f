"""Where a divided weight and its views get their values, also while torch.compile traces them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import NoReturn
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor

from sharded_optim._torch.modes import unobserved
from sharded_optim.weights.division import Lease
from sharded_optim.weights.shard import Shard

_by_handle: WeakValueDictionary[int, Source] = WeakValueDictionary()
_handles = count()


class Source:
    """Flat values. This kind has them all, as a plain tensor would."""

    lease: Lease | None = None
    shard: Shard | None = None

    def __init__(self, values: Tensor) -> None:
        self._values = values
        self.numel, self.dtype, self.device = len(values), values.dtype, values.device

    @cached_property
    def handle(self) -> Tensor:
        """It stands for the source in a compiled graph."""
        _by_handle[number := next(_handles)] = self
        with unobserved(), torch.inference_mode(False):
            return torch.tensor([number], device="cpu")

    def read(self) -> Tensor:
        return self._values

    def take(self, needs_values: bool = True) -> Tensor:
        """Returns the tensor to edit. `note_edit` must follow."""
        return self._values

    def note_edit(self, whole: Tensor) -> None:
        pass

    def expose(self) -> Tensor:
        """Returns values whose address may be used."""
        return self._values

    def cast(self, dtype: torch.dtype) -> Source | None:
        """Returns a copy in a 16-bit type that holds no memory, if there can be one."""
        return None


class DividedSource(Source):
    """It fetches a shard's tensor. A *copy* does so only until that is about to change."""

    def __init__(self, lease: Lease, shard: Shard, dtype: torch.dtype | None = None) -> None:
        self.lease, self.shard, self._fetcher = lease, shard, lease.division.fetcher
        self.numel, self.device = shard.size, lease.division.device
        self.dtype, self.is_copy = dtype or shard.rows.dtype, False

    def become_copy(self) -> None:
        if self.shard is not None:
            self.is_copy = True
            self.shard.copies.add(self)

    def refuse_parting_from(self, giver: DividedSource) -> None:
        """Our weight was given that one's `.data`, which in torch would tie the two."""
        if self.shard is not None and giver.shard is not None:
            self._tie = _Tie(self, giver)
            self.shard.copies.add(self._tie)
            giver.shard.copies.add(self._tie)

    def part_ways(self) -> None:
        if self.shard is not None:
            with torch.inference_mode(False):
                self._values, self.shard, self.lease = self.read().clone(), None, None

    def read(self) -> Tensor:
        return self._values if self.shard is None else self._fetcher.read(self.shard, self.dtype)

    def take(self, needs_values: bool = True) -> Tensor:
        if self.is_copy:
            self.part_ways()
        return self._values if self.shard is None else self._fetcher.take(self.shard, needs_values)

    def note_edit(self, whole: Tensor) -> None:
        if self.shard is not None:
            self._fetcher.note_edit(self.shard, whole)

    def expose(self) -> Tensor:
        if self.is_copy:
            self.part_ways()
        if self.shard is None or self.lease is None:
            return self._values
        return self.lease.division.expose(self.shard)

    def cast(self, dtype: torch.dtype) -> Source | None:
        if self.lease is None or self.shard is None or self.shard.whole is not None or self.is_copy:
            return None
        copy = DividedSource(self.lease, self.shard, dtype)
        copy.become_copy()
        return copy


class _Tie:
    """It is harmless if either end is given other data before a change, as in a swap."""

    def __init__(self, *ends: DividedSource) -> None:
        self._ends = list(map(ref, ends))

    def part_ways(self) -> None:
        if all((source := end()) and not source.is_copy for end in self._ends):
            raise RuntimeError(
                "at stage 3, `a.data = b.data` cannot make two weights share memory: tie them by "
                "using one Parameter in both modules, or assign `b.data.clone()`"
            )


class TracedSource(Source):
    """Each read becomes an operator in the graph, so backward fetches again there too."""

    def __init__(
        self,
        handle: Tensor,
        numel: int,
        dtype: torch.dtype,
        device: torch.device,
        reads: Iterator[int] | None = None,
    ) -> None:
        self.handle, self.numel, self.dtype, self.device = handle, numel, dtype, device
        self._reads = reads or count()

    def read(self) -> Tensor:
        return fetch(self.handle, self.numel, self.dtype, self.device, next(self._reads))

    def take(self, needs_values: bool = True) -> NoReturn:
        raise RuntimeError("at stage 3, compiled code cannot edit a weight: do that outside it")

    def expose(self) -> NoReturn:
        raise RuntimeError("at stage 3, compiled code cannot take the address of a weight")

    def cast(self, dtype: torch.dtype) -> Source | None:
        return TracedSource(self.handle, self.numel, dtype, self.device, self._reads)


@torch.library.custom_op("sharded_optim::fetch", mutates_args=())
def fetch(handle: Tensor, numel: int, dtype: torch.dtype, device: torch.device, nth: int) -> Tensor:
    """`nth` keeps the compiler from merging two reads. It may reuse the result's memory, so that is
    a copy."""
    source = _by_handle[int(handle)]
    cast = None if dtype == source.dtype else source.cast(dtype)
    return (cast or source).read().to(dtype, copy=True)


@fetch.register_fake
def _shape_of_fetch(
    handle: Tensor, numel: int, dtype: torch.dtype, device: torch.device, nth: int
) -> Tensor:
    return handle.new_empty(numel, dtype=dtype, device=device)
