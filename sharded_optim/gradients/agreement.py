"""The one message a step in which ranks agree, on the host, on what is to be done."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim._torch_internals import local_of
from sharded_optim.gradients.averaged import AveragedGradient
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
    wrote_shard: bool = False  # Whether this rank has serialised its state dict.
    is_shard_lone: bool = False  # Only once merged: whether just some ranks have.
    edits: int = 0  # A checksum of what the script has done to averaged gradients.

    def digest(self) -> int:
        """Python hashes numbers alike in every process."""
        sets = self.has_grad, self.unsent, self.written, self.faults.items()
        scalars = *self.options, self.loaded_state, self.wrote_shard, self.edits
        return hash((*(tuple(sorted(members)) for members in sets), *scalars)) >> 1


STEP, USE_OF_GRAD = "step()", "a use of .grad that needs all ranks"
_CALLS = (
    STEP,
    USE_OF_GRAD,
    "so.save()",
    "so.load()",
    "consolidate_state_dict()",
    "add_param_group()",
)
_SAME_CALLS = "Every rank must make these calls, in the same order, and take as many steps"


class Tally(NamedTuple):
    starts_round: bool  # Some rank is in a backward pass, and not yet in a call.
    is_unanimous: bool
    rounds: int  # The most that any rank's backward passes have begun.


class Vote:
    """Six words that show whether all ranks are in one call with one report, as is usual."""

    def __init__(
        self, comm: Communicator, call: str | None, digest: int = 0, rounds: int = 0
    ) -> None:
        """With no `call`, it announces a round of gradients."""
        self._call, number = call, 0 if call is None else _CALLS.index(call)
        words = [call is None, number, -number, digest, -digest, rounds]
        self._words = torch.tensor(words, dtype=torch.int64, device="cpu")
        self._work: Any = dist.all_reduce(self._words, dist.ReduceOp.MAX, comm.host, async_op=True)

    def tally(self) -> Tally:
        with Waiting(self._call or STEP, f"{_SAME_CALLS}."):
            self._work.wait()
        starts_round, last, first, highest, lowest, rounds = self._words.tolist()
        if not starts_round and last != -first:
            raise RuntimeError(
                f"one rank is in {_CALLS[-first]} and another in {_CALLS[last]}. {_SAME_CALLS}"
            )
        return Tally(bool(starts_round), highest == -lowest, rounds)


@dataclass
class Verdict:
    merged: Report  # It has the highest of each option.
    lowest_options: Sequence[float]
    same_edits: bool = True
    lopsided: Sequence[int] = ()  # Parameters of which only some copies would be updated.


def merge_reports(report: Report, partition: Partition, is_reduced: Sequence[bool]) -> Verdict:
    """Collective, for ranks whose reports differ. `is_reduced` has a flag for each parameter.

    It is one MAX all-reduce, in which a value that must be equal is sent negated as well.
    """
    slots, own_set, sets = (
        partition.slots,
        partition.topology.replica_set,
        partition.topology.replica_sets,
    )
    values = [
        report.loaded_state,
        report.wrote_shard,
        *(-2.0 if math.isnan(x) else x for x in report.options),
    ]
    sizes = [2 * len(values), 2 * sets, (3 + 2 * sets) * len(slots)]
    message = torch.zeros(sum(sizes), dtype=torch.float32, device="cpu")
    extremes, edits, flags = (
        part.view(rows, size // rows)
        for part, size, rows in zip(message.split(sizes), sizes, (2, 2, 3 + 2 * sets), strict=True)
    )
    extremes.copy_(torch.tensor([values, [-x for x in values]], dtype=torch.float32, device="cpu"))
    edits.fill_(-torch.inf)
    edits[0, own_set], edits[1, own_set] = report.edits % 2**24, -(report.edits % 2**24)
    unsent, written, faults = flags[:3]
    has_grad, misses = flags[3:].chunk(2)
    unsent[list(report.unsent)] = written[list(report.written)] = 1
    has_grad[own_set, list(report.has_grad)] = 1
    for index, fault in report.faults.items():
        faults[index] = int(fault)
    own = set(report.has_grad)
    missed = [s.index for s in slots if s.index not in own and _is_missed(s, partition, is_reduced)]
    misses[own_set, missed] = 1
    dist.all_reduce(message, dist.ReduceOp.MAX, partition.everyone.host)

    (loaded_state, any_wrote, *highest), (_, all_wrote, *lowest) = (
        extremes[0].tolist(),
        (-extremes[1]).tolist(),
    )
    has_grad, reduced = has_grad > 0, torch.tensor(is_reduced, dtype=torch.bool, device="cpu")
    anywhere = has_grad.any(dim=0)
    # What only other parts of the model have a gradient for gets a sum of zeros here.
    is_late = (unsent > 0) | (anywhere & ~has_grad[own_set])
    faulty = {index: Fault(int(faults[index])) for index in _where(faults > 0)}
    merged = Report(highest, _where(anywhere), _where(is_late), _where(written > 0), faulty)
    merged.loaded_state, merged.is_shard_lone = bool(loaded_state), any_wrote != all_wrote
    is_lopsided = anywhere & ((misses > 0) & ~(has_grad & reduced)).any(dim=0)
    return Verdict(merged, lowest, torch.equal(edits[0], -edits[1]), _where(is_lopsided))


def _is_missed(slot: Slot, partition: Partition, is_reduced: Sequence[bool]) -> bool:
    """Zeros can stand in for the gradient of a part, unless another rank has the same part."""
    agreed_among = slot.replica_count if is_reduced[slot.index] else 1
    return slot.numel > 0 and slot.split.box.parts * agreed_among < partition.everyone.world


def _where(flags: Tensor) -> list[int]:
    return flags.nonzero().flatten().tolist()
