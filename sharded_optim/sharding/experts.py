"""Tells experts, which are divided among data-parallel ranks, from the rest of a model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim._torch.fsdp import FsdpUnit
from sharded_optim.sharding.slot import Slot


def is_marked(tensor: Tensor) -> bool:
    """Whether it has the mark that Megatron and DeepSpeed give an expert."""
    return getattr(tensor, "allreduce", True) is False


def expert_prefixes(model: nn.Module) -> tuple[str, ...]:
    """Of the names in modules that hold only marked experts, whose buffers are the experts' too."""
    if not any(map(is_marked, model.parameters())):
        return ()
    return tuple(
        name and f"{name}."
        for name, module in model.named_modules()
        if (params := list(module.parameters())) and all(map(is_marked, params))
    )


def lacks_group(label: str) -> ValueError:
    return ValueError(
        f"{label} is marked as an expert by allreduce=False, so other ranks may hold other experts "
        "in its place: pass the ranks among which they are divided as Sharding(expert_group=...)"
    )


def is_divided_among(slot: Slot, fsdp: FsdpUnit | None, experts: set[int]) -> bool:
    """Whether it is a DTensor that its own mesh cuts among just these ranks."""
    return any(ranks == experts and not cut.is_replicate() for _, ranks, cut in _axes(slot, fsdp))


def tensor_parallel_ranks(
    slots: Iterable[Slot], units: Mapping[int, FsdpUnit], experts: set[int], is_told: bool
) -> list[int]:
    """The ranks that share our batch, as far as the meshes show them.

    Unless one `is_told` who the replicas are, the `experts` ranks count as data-parallel.
    """
    found = [dist.get_rank()]
    for slot in slots:
        cutting = []
        for dim, ranks, cut in _axes(slot, units.get(id(slot.param))):
            if ranks == experts and not is_told and getattr(cut, "dim", None) != 0:
                raise ValueError(
                    f"{slot.label} has the placement {cut!r} among the ranks of expert_group, so "
                    "it is not clear whether those share a batch: pass Sharding(group=...) with "
                    "one rank for each batch"
                )
            if ranks != experts and not cut.is_replicate():
                cutting.append(dim)
        if cutting:
            here = enumerate(slot.mesh.get_coordinate())
            through_us = tuple(slice(None) if dim in cutting else at for dim, at in here)
            found = max(found, slot.mesh.mesh[through_us].flatten().tolist(), key=len)
    return found


def _axes(slot: Slot, fsdp: FsdpUnit | None) -> Iterator[tuple[int, set[int], Any]]:
    """Each dimension of its mesh that is not FSDP2's, with its ranks and the placement."""
    param: Any = slot.param
    for dim, group in enumerate(slot.mesh.get_all_groups() if slot.mesh is not None else ()):
        ranks = set(dist.get_process_group_ranks(group))
        if len(ranks) > 1 and not (fsdp and ranks <= fsdp.ranks):
            yield dim, ranks, param.placements[dim]
