"""Checks recovered boundaries against the model's own weights, before anything relies on them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from sharded_optim.integrations.deepspeed.inside.zero import Layout, PartitionRun, full_shape
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.state.store import pieces as stretches

Span = tuple[int, int]


def require_true_boundaries(
    layouts: Sequence[Layout], names: Mapping[Tensor, str], comm: Communicator
) -> None:
    """Collective. `names` has every parameter that trains. Raises on all ranks or on none."""
    members = [[names.get(piece.param) for piece in layout.pieces] for layout in layouts]
    comm.require_equal(
        {f"the parameters of partition {number}": some for number, some in enumerate(members)},
        "Build the same model and groups on each",
    )
    # A rank that has found a fault goes on, since the others wait for it in each gather.
    faults = [fault for layout in layouts for fault in _faults_in(layout, names)]
    spans: dict[str, list[Span]] = {name: [] for name in names.values()}
    own = [(names[p.param], p.start, p.stop) for layout in layouts for p in layout.pieces]
    faults_by_rank, pieces_by_rank = zip(*comm.gather_objects((faults, own)), strict=True)
    faults = [f"on rank {rank}, {its[0]}" for rank, its in enumerate(faults_by_rank) if its]
    for name, start, stop in (piece for theirs in pieces_by_rank for piece in theirs):
        spans[name].append((start, stop))
    faults += (
        f"the ranks do not hold each element of {name!r} once"
        for param, name in names.items()
        if not _tiles(spans[name], full_shape(param).numel())
    )
    if faults:
        raise RuntimeError(
            f"the tensor boundaries recovered from DeepSpeed's partitions are wrong: {faults[0]}. "
            "Install the DeepSpeed that sharded-optim[deepspeed] asks for, or use "
            "sharded_optim.initialize"
        )


def _faults_in(layout: Layout, names: Mapping[Tensor, str]) -> list[str]:
    faults = [
        f"the partition does not hold the values of {names[piece.param]!r} where expected"
        for piece in layout.pieces
        if not _holds_its_weight(piece, layout.flat)
    ]
    # Values cannot tell apart tensors that start out alike, as biases do.
    held = sorted((p for p in layout.pieces if p.stop > p.start), key=lambda p: p.offset)
    faults += (
        f"{names[low.param]!r} and {names[high.param]!r} overlap"
        for low, high in pairwise(held)
        if low.offset + low.stop - low.start > high.offset
    )
    return faults


def _holds_its_weight(piece: PartitionRun, flat: Tensor) -> bool:
    from deepspeed import zero

    with zero.GatheredParameters([piece.param]):  # Collective at stage 3.
        weight, master = piece.param.detach().reshape(-1)[piece.start : piece.stop], piece.of(flat)
        if not len(weight) == len(master) == piece.stop - piece.start:
            return False
        return all(
            torch.allclose(master[a:b].to(weight), weight[a:b], rtol=0, atol=0, equal_nan=True)
            for a, b in stretches(len(weight))
        )


def _tiles(spans: Sequence[Span], numel: int) -> bool:
    held = sorted(span for span in spans if span[0] < span[1])
    return [0, *(stop for _, stop in held)] == [*(start for start, _ in held), numel]
