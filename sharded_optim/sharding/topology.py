"""Works out which ranks train the model together, and which of them are data-parallel replicas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from sharded_optim._torch.fsdp import FsdpUnit, fsdp_units
from sharded_optim.options import GROUP_OPTIONS, Sharding
from sharded_optim.sharding import experts
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Sibling, Slot, Split
from sharded_optim.sharding.splits import declared_box, dtensor_box

Ranks = Sequence[int]


class Team(NamedTuple):
    """Our replicas for one kind of parameter. They are one `of` so many such sets."""

    replicas: Communicator
    number: int = 0
    of: int = 1


class Topology:
    """`job` holds all parts and copies of the model, and `everyone` those of our pipeline stage,
    whose ranks list the same parameters. `replicas` hold the same part as we do: it is among them
    that we average gradients and cut state. For experts, only some of them do.

    With no `sharding`, this rank is its only replica.
    """

    def __init__(
        self, sharding: Sharding | None, slots: Sequence[Slot], device: torch.device
    ) -> None:
        self.sharding = sharding
        self.model_group = sharding.model_group if sharding else None
        self.expert_group = sharding.expert_group if sharding else None
        self._model_ranks: Ranks = ()
        self._has_split_layers = False
        self.stage, self.stages = _position_in(sharding and sharding.pipeline_group)
        self.expert_rank = Sibling(*_position_in(self.expert_group))
        self.job = self.everyone = self.with_our_experts = self.replicas = Communicator()
        self.dense = self.experts = Team(self.replicas)
        if not dist.is_initialized():
            return
        meshes = list(dict.fromkeys(slot.mesh for slot in slots if slot.mesh is not None))
        groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        if sharding is not None:
            groups += filter(None, (getattr(sharding, option) for option in GROUP_OPTIONS))
            if sharding.group is None:
                groups = [dist.group.WORLD]
        self.job = self.everyone = Communicator.joining(list(dict.fromkeys(groups)), device)
        if self.stages > 1:
            self.everyone = self.job.among(self.job.alike(self.stage), has_host=True)

        self._model_ranks = self._find_model_ranks(slots, meshes)
        self.dense = self.experts = self._team(self._find_replicas(), self.everyone, 0)
        self.replicas, self.with_our_experts = self.dense.replicas, self.everyone
        if self.expert_rank.of > 1:
            self._find_expert_replicas()

    @property
    def is_plain(self) -> bool:
        """Whether all of the job's ranks hold the same tensors, or parts of them."""
        return self.stages == 1 and self.expert_rank.of == 1

    def team_of(self, slot: Slot) -> Team:
        return self.experts if slot.split.is_expert else self.dense

    def find_boxes(self, slots: Sequence[Slot]) -> None:
        """Collective. Raises on all ranks of the stage or on none."""
        shapes = self.everyone.gather_objects([tuple(slot.shape) for slot in slots])
        units = _units_of(slots)
        with self.everyone.failing_together(ValueError):
            for number, slot in enumerate(slots):
                if slot.mesh is not None:
                    slot.split = Split(dtensor_box(slot), fsdp=units.get(id(slot.param)))
                elif slot.declares_split and self.sharding is not None:
                    self._locate_declared(slot, number, shapes)
                if self.expert_rank.of > 1:
                    self._tell_if_expert(slot)

    def locate(self, slots: Sequence[Slot]) -> None:
        """Like `find_boxes`, and also says whose replicas are ours to keep equal."""
        self.find_boxes(slots)
        with self.everyone.failing_together(ValueError):
            # An optimizer of experts alone may be given their replicas as its `group`.
            has_own_group = dist.is_initialized() and self.everyone.world < dist.get_world_size()
            if not (has_own_group and all(experts.is_marked(slot.param) for slot in slots)):
                self.require_expert_group(slots)
            for slot in slots:
                if slot.split.is_expert:
                    self._locate_expert(slot)
                elif slot.mesh is None or self._is_ours_to_replicate(slot):
                    slot.split = replace(slot.split, replicas=self.replicas)
        self._has_split_layers |= any(s.is_tensor_parallel and not s.split.is_expert for s in slots)
        if self._has_split_layers:
            for slot in slots:
                is_plain_copy = slot.mesh is None and slot.split.box.parts == 1
                slot.split = replace(slot.split, is_sent_in_step=is_plain_copy)

    def require_expert_group(self, slots: Sequence[Slot]) -> None:
        if self.expert_group is None and self.sharding is not None and self.everyone.world > 1:
            for slot in slots:
                if slot.mesh is None and experts.is_marked(slot.param):
                    raise experts.lacks_group(slot.label)

    def _find_model_ranks(self, slots: Sequence[Slot], meshes: Sequence[Any]) -> Ranks:
        if self.model_group is not None:
            return dist.get_process_group_ranks(self.model_group)
        if self.expert_rank.of == 1:
            return max(map(_ranks_of, meshes), key=len, default=[dist.get_rank()])
        is_told = self.sharding is not None and self.sharding.group is not None
        return experts.tensor_parallel_ranks(slots, _units_of(slots), self._expert_ranks(), is_told)

    def _find_replicas(self) -> Ranks:
        if self.sharding is None:
            return [dist.get_rank()]
        if self.sharding.group is not None:
            ranks = dist.get_process_group_ranks(self.sharding.group)
            with self.job.failing_together(ValueError):
                if not set(ranks) <= set(self.everyone.ranks):
                    raise ValueError("Sharding's group has ranks of several pipeline stages")
            return ranks
        spans_all = len(self._model_ranks) == self.everyone.world
        if spans_all and self.model_group is None and self.expert_rank.of == 1:
            return self.everyone.ranks  # No DTensor has another replica, and plain tensors do.
        return self.everyone.alike(self._model_ranks.index(dist.get_rank()))

    def _find_expert_replicas(self) -> None:
        alike = self.everyone.alike(self.expert_rank.number)
        if len(alike) * self.expert_rank.of != self.everyone.world:
            raise ValueError("expert_group must have one size on all ranks, within one stage")
        self.with_our_experts = self.everyone.among(alike)
        replicas = [rank for rank in alike if rank in self.replicas.ranks]
        within = self.replicas if replicas == self.replicas.ranks else self.with_our_experts
        self.experts = self._team(replicas, within, self.expert_rank.number)

    def _team(self, ranks: Ranks, within: Communicator, expert_rank: int) -> Team:
        """Teams that hold the same experts get consecutive numbers."""
        replicas = within.among(ranks)
        if self.sharding is None or replicas is self.everyone:
            return Team(replicas)
        own = expert_rank, replicas.ranks[0]
        teams = sorted(set(self.everyone.gather_objects(own)))
        return Team(replicas, teams.index(own), len(teams))

    def _expert_ranks(self) -> set[int]:
        return set(dist.get_process_group_ranks(self.expert_group))

    def _tell_if_expert(self, slot: Slot) -> None:
        fsdp = slot.split.fsdp
        if experts.is_divided_among(slot, fsdp, self._expert_ranks()):
            slot.split = replace(slot.split, is_expert=True)
        # FSDP2 drops a plain expert's mark, and leaves as a sign that it skips some batches.
        elif experts.is_marked(slot.param) or (fsdp and len(fsdp.ranks) < self.replicas.world):
            slot.split = replace(slot.split, is_expert=True, sibling=self.expert_rank)

    def _locate_expert(self, slot: Slot) -> None:
        replicas, fsdp = self.experts.replicas, slot.split.fsdp
        if fsdp is not None:
            if fsdp.ranks != set(replicas.ranks):
                raise ValueError(
                    f"FSDP2 sums the gradient of {slot.label} over ranks {sorted(fsdp.ranks)}, and "
                    f"that expert's replicas are ranks {replicas.ranks}: shard it over those"
                )
        elif slot.mesh is not None and len(set(_ranks_of(slot.mesh)) & set(replicas.ranks)) > 1:
            raise ValueError(
                f"{slot.label} is replicated by its own mesh, so it is not clear who sums its "
                "gradient: put it on the sub-mesh of expert_group"
            )
        else:
            batches = self.replicas.world // replicas.world
            slot.split = replace(slot.split, replicas=replicas, batches=batches)

    def _is_ours_to_replicate(self, slot: Slot) -> bool:
        mesh, everyone = set(_ranks_of(slot.mesh)), set(self.everyone.ranks)
        replicas = set(self.replicas.ranks)
        if not mesh <= everyone:
            raise ValueError(
                f"{slot.label} is on a mesh with ranks that the optimizer was not built for: "
                "give it to the constructor"
            )
        if slot.split.is_fsdp:
            # Along the model's other dimensions its copies get equal gradients anyway.
            model = set(self._model_ranks)
            covered = len(mesh) * len(model) // len(mesh & model)
            if covered == len(everyone) or (self.expert_rank.of > 1 and mesh >= replicas):
                return False
            raise ValueError(
                f"FSDP2 shards {slot.label} over {len(mesh)} of {len(everyone)} ranks, and nobody "
                "averages over the others: give fully_shard a 2-D mesh of them all, or pass its "
                "group as Sharding(group=...) if the others train apart"
            )
        if mesh == everyone:
            self._refuse_a_second_average(slot, replicas)
            return False
        fills = len(mesh) * len(replicas) == len(everyone) or self.model_group is not None
        if len(mesh & replicas) == 1 and (fills or self.sharding is None):
            return True
        raise ValueError(
            f"it is not clear who averages the gradient of {slot.label}, whose mesh has ranks "
            f"{sorted(mesh)} where the replicas are {sorted(replicas)}: pass Sharding(group=...) "
            "with one rank of each copy of the mesh"
        )

    def _refuse_a_second_average(self, slot: Slot, replicas: set[int]) -> None:
        sharding, param = self.sharding, slot.param
        if sharding is None or sharding.group is None or not sharding.reduce_grads:
            return
        for group, placement in zip(slot.mesh.get_all_groups(), param.placements, strict=True):  # type: ignore[attr-defined]
            shared = replicas.intersection(dist.get_process_group_ranks(group))
            if placement.is_replicate() and len(shared) > 1:
                raise ValueError(
                    f"{slot.label} is replicated over Sharding's group by its own mesh, so it is "
                    "not clear who averages its gradient: put it on the model's sub-mesh, or "
                    "leave out group= if torch does"
                )

    def _locate_declared(self, slot: Slot, number: int, shapes: Sequence[Any]) -> None:
        if self.model_group is None:
            if self.everyone.world > 1:
                raise ValueError(
                    f"{slot.label} has tensor_model_parallel set: pass the ranks that it is split "
                    "across as Sharding(model_group=...)"
                )
            return
        by_rank = dict(zip(self.everyone.ranks, shapes, strict=True))
        if any(number >= len(by_rank[rank]) for rank in self._model_ranks):
            raise ValueError(f"ranks disagree on the parameters: not all have {slot.label}")
        parts = [by_rank[rank][number] for rank in self._model_ranks]
        slot.split = Split(declared_box(slot, parts, self._model_ranks.index(dist.get_rank())))


def _ranks_of(mesh: Any) -> list[int]:
    return mesh.mesh.flatten().tolist()


def _position_in(group: Any) -> tuple[int, int]:
    return (group.rank(), group.size()) if group else (0, 1)


def _units_of(slots: Sequence[Slot]) -> dict[int, FsdpUnit]:
    return fsdp_units() if any(slot.mesh is not None for slot in slots) else {}
