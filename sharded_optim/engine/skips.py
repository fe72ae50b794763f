"""Logs the steps that the device has skipped, without waiting for it, and ends a stuck run."""

from __future__ import annotations

import logging

import torch
from torch import Tensor

from sharded_optim.devices import is_capturing
from sharded_optim.kernels.work import Status

_log = logging.getLogger("sharded_optim")
# A loss scale that starts far too high needs a few dozen.
_MOST_IN_A_ROW = 200


class SkipLog:
    def __init__(self, device: torch.device) -> None:
        self.status = torch.zeros(len(Status), dtype=torch.int64, device=device)
        self._seen = self.status if device.type == "cpu" else self.status.cpu().pin_memory()
        self._logged = self._taken = self._in_a_row = 0

    def poll(self) -> None:
        """On a GPU it reads whichever earlier copy has arrived, so the log may lag a few steps."""
        if self._seen is not self.status:
            if is_capturing(self.status.device):
                return
            self._seen.copy_(self.status, non_blocking=True)
        self._report(self._seen.tolist())

    def total(self) -> int:
        self._report(self.status.tolist())
        return self._logged

    def restart_at(self, count: int) -> None:
        self.status.zero_()[Status.SKIPS] = self._logged = count
        self._seen.copy_(self.status)
        self._in_a_row = 0

    def resume_after(self, steps: Tensor) -> None:
        """Numbers the next steps from the parameters' loaded counts, which leave out skips."""
        if len(steps):
            self.status[Status.CALLS] = steps.max() + self.status[Status.SKIPS]

    def require_progress(self) -> None:
        """Raises if nothing has been learned for long. A script that catches it may go on."""
        if self._in_a_row >= _MOST_IN_A_ROW:
            count, self._in_a_row = self._in_a_row, 0
            raise FloatingPointError(
                f"the last {count} steps were all skipped for non-finite gradients, so the model "
                "is not training: look for inf or NaN in the data, the loss and the weights"
            )

    def _report(self, status: list[int]) -> None:
        if status[Status.SKIPS] > self._logged:
            taken = status[Status.CALLS] - status[Status.SKIPS]
            if taken != self._taken:
                self._taken, self._in_a_row = taken, 0
            self._in_a_row += status[Status.SKIPS] - self._logged
            self._logged = status[Status.SKIPS]
            message = "skipped step %d: non-finite gradients (%d skipped so far)"
            _log.warning(message, status[Status.LAST_SKIPPED_CALL], self._logged)
