"""The one message a step in which ranks agree, on the host, on what is to be done."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim._torch_internals import local_of
from sharded_optim.options import FLOAT_DTYPES
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.partition import Partition
from sharded_optim.sharding.slot import Slot


class Fault(IntEnum):
    NONE = 0
    EDITED = 1
    SPARSE = 2
    MISSHAPEN = 3


def fault_of(slot: Slot, grad: Tensor) -> Fault:
    """Kernels read a gradient by its address, so nothing may be taken on trust."""
    if grad.layout != torch.strided:
        return Fault.SPARSE
    local = local_of(grad)
    fits = local.shape == slot.shape and local.device == slot.device
    return Fault.NONE if fits and local.dtype in FLOAT_DTYPES else Fault.MISSHAPEN


@dataclass
class Report:
    """One rank's view of a step. Merged, each flag and set is what any rank reported."""

    rates: Sequence[float]  # Each group's learning rate, where the host knows it.
    has_grad: Collection[int] = ()
    unsent: Collection[int] = ()  # Parameters whose gradient here is not what the owner holds.
    faults: dict[int, Fault] = field(default_factory=dict)
    loaded_state: bool = False
    dropped_rounds: int = 0

    def digest(self) -> int:
        """Python hashes numbers alike in every process."""
        sets = self.has_grad, self.unsent, self.faults.items()
        scalars = *self.rates, self.loaded_state, self.dropped_rounds
        return hash((*(tuple(sorted(members)) for members in sets), *scalars)) >> 1


class Tally(NamedTuple):
    starts_round: bool  # Some rank is in a backward pass, and not yet in step().
    is_unanimous: bool
    rounds: int  # The most that any rank's backward passes have begun.


class Vote:
    """Four words that show whether all ranks have the same report, as they usually do."""

    def __init__(self, comm: Communicator, report: Report | None, rounds: int = 0) -> None:
        """With no `report`, it announces a round of gradients."""
        digest = 0 if report is None else report.digest()
        words = [report is None, digest, -digest, rounds]
        self._words = torch.tensor(words, dtype=torch.int64, device="cpu")
        self._work: Any = dist.all_reduce(self._words, dist.ReduceOp.MAX, comm.host, async_op=True)

    def tally(self) -> Tally:
        self._work.wait()
        starts_round, highest, negated_lowest, rounds = self._words.tolist()
        return Tally(bool(starts_round), highest == -negated_lowest, rounds)


@dataclass
class Verdict:
    merged: Report
    lowest_rates: Sequence[float]
    same_rounds_dropped: bool = True
    lopsided: Sequence[int] = ()  # Parameters of which only some copies would be updated.


def merge_reports(report: Report, partition: Partition, is_reduced: Sequence[bool]) -> Verdict:
    """Collective, for ranks whose reports differ. `is_reduced` has a flag for each parameter.

    It is one MAX all-reduce, in which a value that must be equal is sent negated as well.
    """
    slots, topology = partition.slots, partition.topology
    values = [report.loaded_state, report.dropped_rounds, *report.rates]
    rows = 2 + 2 * topology.replica_sets
    message = torch.zeros(2 * len(values) + rows * len(slots), dtype=torch.float32, device="cpu")
    extremes = message[: 2 * len(values)].view(2, -1)
    flags = message[2 * len(values) :].view(rows, len(slots))
    extremes.copy_(torch.tensor([values, [-x for x in values]], dtype=torch.float32, device="cpu"))
    unsent, faults, (has_grad, misses) = *flags[:2], flags[2:].chunk(2)
    unsent[list(report.unsent)] = has_grad[topology.replica_set, list(report.has_grad)] = 1
    for index, fault in report.faults.items():
        faults[index] = int(fault)
    own = set(report.has_grad)
    missed = [s.index for s in slots if s.index not in own and _is_missed(s, partition, is_reduced)]
    misses[topology.replica_set, missed] = 1
    dist.all_reduce(message, dist.ReduceOp.MAX, partition.everyone.host)

    (loaded_state, most, *highest), (_, fewest, *lowest) = (
        extremes[0].tolist(),
        (-extremes[1]).tolist(),
    )
    has_grad, reduced = has_grad > 0, torch.tensor(is_reduced, dtype=torch.bool, device="cpu")
    anywhere = has_grad.any(dim=0)
    # What only other parts of the model have a gradient for gets a sum of zeros here.
    is_late = (unsent > 0) | (anywhere & ~has_grad[topology.replica_set])
    faulty = {index: Fault(int(faults[index])) for index in _where(faults > 0)}
    merged = Report(highest, _where(anywhere), _where(is_late), faulty, bool(loaded_state))
    is_lopsided = anywhere & ((misses > 0) & ~(has_grad & reduced)).any(dim=0)
    return Verdict(merged, lowest, most == fewest, _where(is_lopsided))


def _is_missed(slot: Slot, partition: Partition, is_reduced: Sequence[bool]) -> bool:
    """Zeros can stand in for the gradient of a part, unless another rank has the same part."""
    agreed_among = slot.replica_count if is_reduced[slot.index] else 1
    return slot.numel > 0 and slot.split.box.parts * agreed_among < partition.everyone.world


def _where(flags: Tensor) -> list[int]:
    return flags.nonzero().flatten().tolist()
