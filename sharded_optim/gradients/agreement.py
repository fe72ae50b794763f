"""The one message a step in which ranks agree, on the host, on what is to be done."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim._torch.tensors import local_of
from sharded_optim.gradients.grad_view import AveragedGradient
from sharded_optim.options import FLOAT_DTYPES
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.waiting import Waiting


class Fault(IntEnum):
    NONE = 0
    EDITED = 1
    SPARSE = 2
    MISSHAPEN = 3
    FOREIGN = 4
    MISREAD = 5


EDIT_REMEDY = (
    "With Sharding(stage=2), .grad is the average after any backward pass outside no_sync(), and "
    "may be edited. Or clip by passing max_grad_norm to the optimizer"
)
_FAULTS = {
    Fault.EDITED: "the gradient of {} was changed after backward, while it was still one rank's "
    f"own and not the average. {EDIT_REMEDY}",
    Fault.MISREAD: "{} was changed between two backward passes, after the script had read a "
    "gradient that was one rank's own and not the average. Use Sharding(stage=2) or, if that is "
    "meant, run the first pass under no_sync()",
    Fault.SPARSE: "{} has a sparse gradient, which is not supported: use sparse=False",
    Fault.MISSHAPEN: "the gradient of {} is not a float tensor with its weight's shape and device",
    Fault.FOREIGN: "the gradient of {} is a view of an averaged gradient, or another parameter's: "
    "assign a clone",
}


def fault_of(slot: Slot, grad: Tensor) -> Fault:
    """Kernels read a gradient by its address, so nothing may be taken on trust."""
    if grad.layout != torch.strided:
        return Fault.SPARSE
    local = local_of(grad)
    if isinstance(local, AveragedGradient):
        return Fault.FOREIGN
    fits = local.shape == slot.shape and local.device == slot.device
    return Fault.NONE if fits and local.dtype in FLOAT_DTYPES else Fault.MISSHAPEN


@dataclass
class Report:
    """One rank's view of a step. Merged, each flag and set is what any rank reported."""

    options: Sequence[float] = ()  # Those of all groups, as far as the host knows them.
    has_grad: Collection[int] = ()
    unsent: Collection[int] = ()  # Parameters whose gradient here is not what the owner holds.
    written: Collection[int] = ()  # Weights that something else has written since the last step.
    faults: dict[int, Fault] = field(default_factory=dict)
    loaded_state: bool = False
    has_collectives: bool = False  # Whether the model has launched any on NCCL during backward.
    # Checksums of what the script has done to the averaged gradients of dense weights and experts.
    edits: tuple[int, int] = (0, 0)
    # Only once merged: parameters with no gradient here, whose siblings on other ranks have one.
    siblings_with_grad: Collection[int] = ()

    def digest(self) -> int:
        """Python hashes numbers alike in every process."""
        sets = self.has_grad, self.unsent, self.written, self.faults.items()
        scalars = *self.options, self.loaded_state, self.has_collectives, *self.edits
        return hash((*(tuple(sorted(members)) for members in sets), *scalars)) >> 1


STEP, USE_OF_GRAD = "step()", "a use of .grad that needs all ranks"
AVERAGING, METHOD = "averaged_weights()", "a method of the class that shard() was given"
_CALLS = (
    STEP,
    USE_OF_GRAD,
    "so.save()",
    "so.load()",
    "consolidate_state_dict()",
    "add_param_group()",
    AVERAGING,
    METHOD,
    "safe_get_full_*()",
)
_SAME_CALLS = "Every rank must make these calls, in the same order, and take as many steps"
LONE_BACKWARD = (
    "Every rank must make this backward pass, or go on to step(). Run one that is only this "
    "rank's under the optimizer's no_sync()"
)


class Tally(NamedTuple):
    starts_round: bool  # Some rank is in a backward pass, and not yet in a call.
    is_unanimous: bool
    rounds: int  # The most that any rank's backward passes have begun.
    flags: list[int]  # Those that any rank has raised.


class Vote:
    """Six words that show whether all ranks are in one call with one report, as is usual."""

    def __init__(
        self,
        comm: Communicator,
        call: str | None,
        digest: int = 0,
        rounds: int = 0,
        flags: Sequence[bool] = (),
    ) -> None:
        """With no `call`, it announces a round of gradients. All must give as many `flags`."""
        self._call, number = call, 0 if call is None else _CALLS.index(call)
        words = [call is None, number, -number, digest, -digest, rounds, *flags]
        self._comm = comm
        self._words = torch.tensor(words, dtype=torch.int64, device="cpu")
        self._work: Any = None
        if comm.world > 1:
            self._work = dist.all_reduce(self._words, dist.ReduceOp.MAX, comm.host, async_op=True)

    def tally(self) -> Tally:
        remedy = _SAME_CALLS if self._call else LONE_BACKWARD
        if self._work is not None:
            with Waiting(self._call or "backward", remedy, [self._comm]):
                self._work.wait()
        starts_round, last, first, highest, lowest, rounds, *flags = self._words.tolist()
        if not starts_round and last != -first:
            raise RuntimeError(
                f"one rank is in {_CALLS[-first]} and another in {_CALLS[last]}. {_SAME_CALLS}"
            )
        return Tally(bool(starts_round), highest == -lowest, rounds, flags)


def accept(
    own: Report,
    is_unanimous: bool,
    option_names: Sequence[str],
    partition: Partition,
    reduces: Callable[[Slot], bool],
) -> Report:
    """Collective. Returns all ranks' reports as one, or raises on all if they cannot step."""
    slots, verdict = partition.slots, MergedReports(own, own.options)
    if not is_unanimous:
        verdict = merge_reports(own, partition, list(map(reduces, slots)))
    report = verdict.merged
    for index, fault in sorted(report.faults.items()):
        raise RuntimeError(_FAULTS[fault].format(slots[index].label))
    if is_unanimous:
        return report
    extremes = zip(report.options, verdict.lowest_options, strict=True)
    for at, (high, low) in enumerate(extremes):
        if not math.isclose(high, low, rel_tol=1e-6):
            group, name = at // len(option_names), option_names[at % len(option_names)]
            remedy = "step the scheduler" if name == "lr" else "change its options"
            raise RuntimeError(
                f"group {group} has {name}={low:g} on one rank and {name}={high:g} on another: "
                f"{remedy} on every rank, with the same inputs"
            )
    if not verdict.same_edits:
        raise RuntimeError(
            "only some ranks dropped a batch or edited a gradient, or they did so differently, "
            "while each works on a part of the average: do the same on every rank. If ranks "
            "hold different experts, clip by passing max_grad_norm to the optimizer"
        )
    for index in verdict.lopsided:
        raise RuntimeError(
            f"{slots[index].label} has a gradient on some ranks only, so its copies would "
            "drift apart. If nobody has averaged the gradients, use reduce_grads=True"
        )
    return report


@dataclass
class MergedReports:
    merged: Report  # It has the highest of each option.
    lowest_options: Sequence[float]
    same_edits: bool = True
    lopsided: Sequence[int] = ()  # Parameters of which only some copies would be updated.


def merge_reports(
    report: Report, partition: Partition, is_reduced: Sequence[bool]
) -> MergedReports:
    """Collective, for ranks whose reports differ. `is_reduced` has a flag for each parameter.

    It is one MAX all-reduce, in which a value that must be equal is sent negated as well.
    """
    slots, topology = partition.slots, partition.topology
    teams = topology.dense, topology.experts
    rows = max(team.of for team in teams)  # Each set of replicas has one.
    values = [
        report.loaded_state,
        report.has_collectives,
        *(-2.0 if math.isnan(x) else x for x in report.options),
    ]
    shapes = (2, len(values)), (2, len(teams), rows), (3 + 2 * rows, len(slots))
    message = torch.zeros(sum(map(math.prod, shapes)), dtype=torch.float32, device="cpu")
    extremes, edits, flags = map(Tensor.view, message.split([*map(math.prod, shapes)]), shapes)
    extremes.copy_(torch.tensor([values, [-x for x in values]], dtype=torch.float32, device="cpu"))
    edits.fill_(-torch.inf)
    for kind, (team, checksum) in enumerate(zip(teams, report.edits, strict=True)):
        edits[0, kind, team.number] = checksum % 2**24
        edits[1, kind, team.number] = -(checksum % 2**24)
    unsent, written, faults = flags[:3]
    has_grad, misses = flags[3:].chunk(2)
    unsent[list(report.unsent)] = written[list(report.written)] = 1
    for index, fault in report.faults.items():
        faults[index] = int(fault)
    own_row, teams_of, siblings, expert_ranks = (
        torch.tensor(column, dtype=torch.int64, device="cpu")
        for column in (
            [topology.team_of(slot).number for slot in slots],
            [topology.team_of(slot).of for slot in slots],
            [slot.split.sibling.of for slot in slots],
            [topology.expert_rank.of if slot.split.is_expert else 1 for slot in slots],
        )
    )
    own, listed = set(report.has_grad), list(report.has_grad)
    missed = [s.index for s in slots if s.index not in own and _is_missed(s, partition, is_reduced)]
    has_grad[own_row[listed], listed] = misses[own_row[missed], missed] = 1
    dist.all_reduce(message, dist.ReduceOp.MAX, partition.everyone.host)

    loaded_state, has_collectives, *highest = extremes[0].tolist()
    _, _, *lowest = (-extremes[1]).tolist()
    # Whether any rank has a gradient for the parameter that a row has, and for just its experts.
    is_wanted, has_tokens = (_any_in_run(has_grad, teams_of, n) for n in (siblings, expert_ranks))
    has_grad, reduced = has_grad > 0, torch.tensor(is_reduced, dtype=torch.bool, device="cpu")
    ours = is_wanted.gather(0, own_row[None])[0]
    # What only other parts of the model have a gradient for gets a sum of zeros there.
    is_late = (unsent > 0) | (is_wanted & ~has_grad).any(dim=0)
    faulty = {index: Fault(int(faults[index])) for index in _where(faults > 0)}
    merged = Report(highest, _where(ours), _where(is_late), _where(written > 0), faulty)
    merged.loaded_state, merged.has_collectives = bool(loaded_state), bool(has_collectives)
    merged.siblings_with_grad = _where(has_grad.any(dim=0) & ~ours)
    is_lopsided = (has_tokens & (misses > 0) & ~(has_grad & reduced)).any(dim=0)
    same_edits = bool((edits[0] <= -edits[1]).all())
    return MergedReports(merged, lowest, same_edits, _where(is_lopsided))


def _any_in_run(flags: Tensor, rows: Tensor, runs: Tensor) -> Tensor:
    """Each column uses so many `rows`, in equal `runs`. A flag is spread over its whole run."""
    row = torch.arange(len(flags), device="cpu")[:, None]
    run = row.minimum(rows - 1) * runs // rows
    return (torch.zeros_like(flags).scatter_add_(0, run, flags).gather(0, run) > 0) & (row < rows)


def _is_missed(slot: Slot, partition: Partition, is_reduced: Sequence[bool]) -> bool:
    """Zeros can stand in for the gradient of a part, unless another rank has the same part."""
    agreed_among = slot.replica_count if is_reduced[slot.index] else 1
    return slot.numel > 0 and slot.distinct_parts * agreed_among < partition.everyone.world


def _where(flags: Tensor) -> list[int]:
    return flags.nonzero().flatten().tolist()
