"""The one message a step in which ranks agree, on the host, on what is to be done."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim._torch_internals import local_of
from sharded_optim.layout.slot import Slot
from sharded_optim.options import FLOAT_DTYPES
from sharded_optim.sharding.communicator import Communicator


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
    """One rank's view. Merged, each flag and set is what any rank reported."""

    rates: Sequence[float]  # Each group's learning rate, where the host knows it.
    has_grad: Collection[int] = ()
    unsent: Collection[int] = ()  # Parameters whose gradient here is not what the owner holds.
    faults: dict[int, Fault] = field(default_factory=dict)
    starts_round: bool = False  # The rank is in a backward pass, and not yet in step().
    loaded_state: bool = False
    dropped_rounds: int = 0


@dataclass
class Verdict:
    merged: Report
    lowest_rates: Sequence[float]
    same_rounds_dropped: bool = True


_HEADER = 4


class Poll:
    """A MAX all-reduce of a report. A value that must be equal is sent negated as well."""

    def __init__(self, comm: Communicator, report: Report, parameters: int) -> None:
        self._groups = len(report.rates)
        dropped = report.dropped_rounds
        scalars = [report.starts_round, report.loaded_state, dropped, -dropped]
        scalars_and_rates = [*scalars, *report.rates, *(-rate for rate in report.rates)]
        has_grad, unsent = set(report.has_grad), set(report.unsent)
        self._message = torch.tensor(
            scalars_and_rates
            + [index in has_grad for index in range(parameters)]
            + [index in unsent for index in range(parameters)]
            + [int(report.faults.get(index, 0)) for index in range(parameters)],
            dtype=torch.float32,
            device="cpu",
        )
        self._work: Any = dist.all_reduce(
            self._message, dist.ReduceOp.MAX, comm.host, async_op=True
        )

    def wait(self) -> None:
        self._work.wait()

    def result(self) -> Verdict:
        self.wait()
        starts_round, loaded_state, most, fewest = self._message[:_HEADER].tolist()
        flags_at = _HEADER + 2 * self._groups
        highest, lowest = self._message[_HEADER:flags_at].view(2, self._groups).tolist()
        flags = self._message[flags_at:]
        has_grad, unsent, faults = flags.view(3, len(flags) // 3).tolist()
        merged = Report(
            rates=highest,
            has_grad=[index for index, flag in enumerate(has_grad) if flag],
            unsent=[index for index, flag in enumerate(unsent) if flag],
            faults={index: Fault(int(fault)) for index, fault in enumerate(faults) if fault},
            starts_round=bool(starts_round),
            loaded_state=bool(loaded_state),
        )
        return Verdict(merged, [-rate for rate in lowest], most == -fewest)
