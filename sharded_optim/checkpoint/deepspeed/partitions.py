"""Says where the elements of one tensor lie, in each of the ways that DeepSpeed cuts them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from sharded_optim.checkpoint.deepspeed.unpickling import TensorOnDisk
from sharded_optim.checkpoint.source import row_major_strides
from sharded_optim.layout.buckets import ceil_div


class Stretch(NamedTuple):
    """Elements `start:stop` of a tensor, counted row by row."""

    on_disk: TensorOnDisk
    start: int
    stop: int
    shift: int  # The tensor's first element would lie so many elements into `on_disk`.


class Scattered(NamedTuple):
    """A tensor. Its stretches are listed on demand, since there may be one for every rank."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    stretches: Callable[[], Iterator[Stretch]]


def whole(on_disk: TensorOnDisk) -> Scattered:
    stretch = Stretch(on_disk, 0, on_disk.shape.numel(), 0)
    return Scattered(on_disk.dtype, on_disk.shape, on_disk.strides, lambda: iter([stretch]))


def from_flat_partitions(
    flats: Sequence[TensorOnDisk], offset: int, shape: torch.Size
) -> Scattered:
    """At stages 1 and 2, the ranks' partitions follow each other, and the tensor is a part."""

    def stretches() -> Iterator[Stretch]:
        start = -offset
        for flat in flats:
            stop = start + flat.span
            yield Stretch(flat, max(start, 0), min(stop, shape.numel()), -start)
            start = stop

    return Scattered(flats[0].dtype, shape, row_major_strides(shape), stretches)


def from_stage_3_shards(flats: Sequence[TensorOnDisk], offset: int, shape: torch.Size) -> Scattered:
    """At stage 3, each rank has an equal share of the tensor, at the same offset."""
    share = ceil_div(shape.numel(), len(flats))

    def stretches() -> Iterator[Stretch]:
        for rank, flat in enumerate(flats):
            start = rank * share
            yield Stretch(flat, start, min(start + share, shape.numel()), offset - start)

    return Scattered(flats[0].dtype, shape, row_major_strides(shape), stretches)
