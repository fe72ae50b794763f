"""Where a step's gradients come from when there is nothing for us to reduce."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from sharded_optim.layout.slot import Slot
from sharded_optim.sharding.agreement import Fault, Poll, Report, Verdict
from sharded_optim.sharding.partition import Partition

EDIT_REMEDY = (
    "To clip, pass max_grad_norm to the optimizer instead of calling clip_grad_norm_. To edit "
    "gradients, or if the model is wrapped in DDP, let DDP average them and pass "
    "Sharding(reduce_grads=False)"
)


class LocalGradients:
    """Reads `.grad` as it is: in one process, or after a DDP wrapper has averaged it."""

    reduces = False

    def __init__(self, partition: Partition) -> None:
        self._partition = partition
        self._comm = partition.comm
        self.sync = True
        self.terms = 1  # How many ranks' gradients each collected one is the sum of.

    def agree(self, rates: Sequence[float], loaded_state: bool) -> Report:
        """What all ranks together have to do in this step. Raises on all of them or on none."""
        slots = self._partition.slots
        grads = {s.index: grad for s in slots if (grad := s.param.grad) is not None}
        sparse = {i: Fault.SPARSE for i, grad in grads.items() if grad.layout != torch.strided}
        report = Report(rates, list(grads), faults=sparse, loaded_state=loaded_state)
        if self._comm.world == 1:
            return self._accept(Verdict(report, rates))
        report.unsent = [slot.index for slot in slots if slot.index not in grads]
        merged = self._accept(Poll(self._comm, report, len(slots)).result())
        if partial := set(merged.has_grad).intersection(merged.unsent):
            raise RuntimeError(
                f"{slots[min(partial)].label} has a gradient on some ranks only, so gradients "
                "were not averaged as reduce_grads=False promises: use reduce_grads=True"
            )
        return merged

    def collect(self, report: Report, owned: Sequence[Slot]) -> list[Tensor]:
        """The gradient of each owned fragment, dense and in the order of the weight's memory."""
        grads = []
        for slot in owned:
            grad = slot.param.grad
            assert grad is not None and slot.home is not None
            is_ready = not self._partition.is_sharded and grad.stride() == slot.home.stride()
            grads.append(grad if is_ready else slot.own_part(grad))
        return grads

    def follow_partition(self, groups: int) -> None:
        """Parameters, groups or buckets were added."""

    def holds_gradients(self) -> bool:
        """Whether any gradient exists only in our buffers."""
        return False

    def end_step(self, updated: Collection[int]) -> None:
        """The collected gradients were used."""

    def discard(self, set_to_none: bool) -> None:
        """The script called zero_grad()."""

    def close(self) -> None:
        """Remove hooks and free buffers."""

    def _accept(self, verdict: Verdict) -> Report:
        report = verdict.merged
        for index, fault in report.faults.items():
            label = self._partition.slots[index].label
            if fault == Fault.SPARSE:
                raise RuntimeError(
                    f"{label} has a sparse gradient, which is not supported: use sparse=False"
                )
            raise RuntimeError(
                f"the gradient of {label} was changed after backward, while it was still one "
                f"rank's own and not the average. {EDIT_REMEDY}"
            )
        for group, (high, low) in enumerate(zip(report.rates, verdict.lowest_rates, strict=True)):
            if not math.isclose(high, low, rel_tol=1e-6):
                raise RuntimeError(
                    f"group {group} has lr={low:g} on one rank and lr={high:g} on another: "
                    "step the scheduler on every rank, with the same inputs"
                )
        if not verdict.same_rounds_dropped:
            raise RuntimeError(
                "only some ranks dropped a batch with zero_grad(). At stage 2 its gradients are "
                "already mixed with the others': drop it on every rank"
            )
        return report
