"""Logs the steps that the device has skipped, without making the host wait for it."""

from __future__ import annotations

import logging

import torch

from sharded_optim.devices import is_capturing
from sharded_optim.kernels.work import Status

_log = logging.getLogger("sharded_optim")


class SkipLog:
    def __init__(self, device: torch.device) -> None:
        self.status = torch.zeros(len(Status), dtype=torch.int64, device=device)
        self._seen = self.status if device.type == "cpu" else self.status.cpu().pin_memory()
        self._logged = 0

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

    def _report(self, status: list[int]) -> None:
        if status[Status.SKIPS] > self._logged:
            self._logged = status[Status.SKIPS]
            message = "skipped step %d: non-finite gradients (%d skipped so far)"
            _log.warning(message, status[Status.LAST_SKIPPED_CALL], self._logged)
