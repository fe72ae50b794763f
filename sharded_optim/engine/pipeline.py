"""Joins the stages of a pipeline: they make each call together, and share tied weights.

The first stage that holds a tied weight trains it. The others add their gradients to its own and
get the new weight back, so the copies have the same bits under any rule and format.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim.engine.sharded_state import storage_of
from sharded_optim.gradients.agreement import Report, Vote
from sharded_optim.gradients.reducer import Collected, Reducer
from sharded_optim.options import Precision
from sharded_optim.sharding.communicator import Communicator, require_agreement
from sharded_optim.sharding.equalizing import broadcast
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot

T = TypeVar("T")
# Megatron's and DeepSpeed's marks on a copy whose gradient the script sums with the first one's.
_MARKS = "shared", "ds_pipe_replicated"


@dataclass(eq=False)
class _Tie:
    slot: Slot
    holders: Communicator  # Our counterparts on the stages that have a copy.
    source: int  # The one among them that trains it.
    total: Tensor | None = None  # Our fragment of all copies' averaged gradients.


class Pipeline:
    def __init__(self, partition: Partition, precision: Precision) -> None:
        self._partition, self._precision, self._job = partition, precision, partition.topology.job
        self._keys: list[str] = []  # Of all stages' ties.
        self._ties: dict[str, _Tie] = {}
        self._due: list[_Tie] = []  # Those that have a gradient on any stage in this step.

    def join(self, slots: Sequence[Slot], facts: Mapping[str, object]) -> None:
        """Collective over all stages. Takes the constructor's parameters, once they are located."""
        sharding, topology = self._partition.sharding, self._partition.topology
        self._job.require_equal(dict(facts), "Give every stage the same options")
        tied, slot_of = dict(sharding.tied or {}), {id(slot.param): slot for slot in slots}
        with self._job.failing_together(ValueError):
            self.read_marks(slots)
            for key, weight in tied.items():
                if id(weight) not in slot_of and weight.requires_grad:
                    raise ValueError(
                        f"tied[{key!r}] is not among the optimizer's parameters: list it after the "
                        "model is split, since that replaces them"
                    )
            own = {key: self._describe(slot_of.get(id(weight))) for key, weight in tied.items()}
        by_rank = dict(zip(self._job.ranks, self._job.gather_objects(own), strict=True))
        line = dist.get_process_group_ranks(sharding.pipeline_group)
        self._keys = sorted(set().union(*by_rank.values()))
        holders = {key: [rank for rank in line if key in by_rank[rank]] for key in self._keys}
        with self._job.failing_together(ValueError):
            for key, ranks in holders.items():
                if len(ranks) < 2:
                    raise ValueError(
                        f"only one stage lists tied[{key!r}]: use the same key wherever there is a "
                        "copy, and leave out a weight that has none on another rank"
                    )
                copies = {rank: {f"tied[{key!r}]": by_rank[rank][key]} for rank in ranks}
                require_agreement(copies, "Its copies must be alike, and split alike")
        teams: dict[tuple[int, ...], Communicator] = {}
        for key, ranks in holders.items():
            if key in tied and (slot := slot_of.get(id(tied[key]))) is not None:
                if (*ranks,) not in teams:
                    teams[*ranks] = topology.job.among(ranks)
                self._ties[key] = _Tie(slot, teams[*ranks], sorted(ranks).index(ranks[0]))
                slot.split = replace(slot.split, tie=key, follows=ranks[0] != dist.get_rank())

    def read_marks(self, slots: Sequence[Slot]) -> None:
        listed = set(map(id, (self._partition.sharding.tied or {}).values()))
        for slot in slots:
            if not (mark := next((m for m in _MARKS if getattr(slot.param, m, False) is True), "")):
                continue
            slot.split = replace(slot.split, is_counted=False)
            if id(slot.param) in listed:
                raise ValueError(
                    f"{slot.label} is in tied, and its mark `{mark}` says that the script sums its "
                    "gradient too: remove the mark and that sum"
                )
            is_noisy = slot.param.requires_grad and storage_of(slot, self._precision).uses_noise
            if is_noisy and self._precision.rounding == "stochastic":
                raise ValueError(
                    f"{slot.label} is marked `{mark}`, and stochastic rounding would part it from "
                    "its copy: list both in Sharding(tied=...) in place of the mark and the "
                    "script's sum, or use rounding='nearest'"
                )

    def equalize(self) -> None:
        for tie in self._ties.values():
            broadcast(tie.slot, tie.holders, tie.source)

    def together(
        self, call: str, in_stage: Callable[[], T], has_grad: Callable[[T], Collection[int]]
    ) -> T:
        """Collective. `in_stage` must raise on all of our stage's ranks or on none."""
        try:
            result = in_stage()
        except (RuntimeError, ValueError):
            Vote(self._job, call, flags=[True, *[False] * len(self._keys)]).tally()
            raise
        indices = has_grad(result)
        wanted = [key in self._ties and self._ties[key].slot.index in indices for key in self._keys]
        has_failed, *flags = Vote(self._job, call, flags=[False, *wanted]).tally().flags
        if has_failed:
            raise RuntimeError(f"another stage of the pipeline has raised an error in {call}")
        pairs = zip(self._keys, flags, strict=True)
        self._due = [self._ties[key] for key, is_due in pairs if is_due and key in self._ties]
        return result

    @property
    def due(self) -> list[Slot]:
        return [tie.slot for tie in self._due]

    def active(self, has_grad: Collection[int]) -> list[int]:
        """The parameters that this stage updates."""
        trained = {slot.index for slot in self.due if not slot.split.follows}
        return sorted(set(has_grad).difference(slot.index for slot in self.due) | trained)

    def collect(
        self, gradients: Reducer, report: Report, owned: Sequence[Slot]
    ) -> tuple[Collected, list[float]]:
        """Collective. Returns the `owned` fragments' gradients, and all parameters' terms."""
        sources = [s for i in report.has_grad if (s := self._partition.slots[i]).part.length]
        grads, factors, _ = gradients.collect(report, sources)
        by_slot, terms = dict(zip(sources, grads, strict=True)), list(gradients.terms)
        for tie in self._due:
            slot = tie.slot
            if not slot.part.length:
                continue
            if tie.total is None or len(tie.total) != slot.part.length:
                dtype = torch.promote_types(slot.grad_dtype, torch.float32)
                tie.total = torch.empty(slot.part.length, dtype=dtype, device=slot.device)
            if slot in by_slot:
                tie.total.copy_(by_slot[slot].as_strided(tie.total.shape, (1,)))
                factor = 1 if factors is None else factors[slot.index]
                tie.total.mul_(factor / terms[slot.index])
            else:
                tie.total.zero_()
            tie.holders.sum(tie.total)
            by_slot[slot], terms[slot.index] = tie.total, 1
            if factors is not None:
                factors[slot.index] = 1
        return Collected([by_slot[slot] for slot in owned], factors), terms

    def share_weights(self, every: bool = False) -> list[Slot]:
        """Collective. Sends the followers our fragments of the `due` ties, or of `every` one."""
        ties = [tie for tie in self._ties.values() if tie.slot.placed] if every else self._due
        for tie in ties:
            slot = tie.slot
            tie.holders.broadcast(slot.own_memory(), tie.source)
            if slot.is_quantized:
                tie.holders.broadcast(slot.quantized.scales, tie.source)
        return [tie.slot for tie in ties]

    def _describe(self, slot: Slot | None) -> str:
        if slot is None:
            return "a frozen weight that is not in the optimizer"
        kind = slot.quantized.quantizer.name if slot.is_quantized else slot.dtype
        replicas = slot.split.replicas
        copy = "" if replicas is None else f", as replica {replicas.rank} of {replicas.world}"
        return (
            f"a {'trainable' if slot.param.requires_grad else 'frozen'} {kind} part "
            f"{tuple(slot.shape)} at {slot.split.box.offsets} of {tuple(slot.split.box.whole)}, in "
            f"order {slot.order}, with {slot.grad_dtype} gradients{copy}"
        )
