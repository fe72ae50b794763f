"""Counts and logs skipped steps without making the host wait for a GPU."""

from __future__ import annotations

import logging
from collections import deque

import torch
from torch import Tensor

from sharded_optim.devices import download, is_capturing

_log = logging.getLogger("sharded_optim")


class SkipCounter:
    def __init__(self, device: torch.device) -> None:
        self._count = 0
        # Replays of a CUDA graph run no Python: their skips are counted here, and not logged.
        self._replayed = torch.zeros((), dtype=torch.int64, device=device)
        self._calls = 0
        self._unread: deque[tuple[int, Tensor, torch.cuda.Event | None]] = deque()

    def record(self, skipped: Tensor) -> None:
        if is_capturing(skipped.device):
            self._replayed += skipped
            return
        self._calls += 1
        event = None
        if skipped.is_cuda:
            stream, skipped = torch.cuda.current_stream(skipped.device), download(skipped)
            event = stream.record_event()
        self._unread.append((self._calls, skipped, event))
        self._read(wait=False)

    def total(self) -> int:
        self._read(wait=True)
        return self._count + int(self._replayed)

    def restart_at(self, count: int) -> None:
        self._count, self._calls = count, 0
        self._unread.clear()
        self._replayed.zero_()

    def _read(self, wait: bool) -> None:
        while self._unread:
            call, skipped, event = self._unread[0]
            if event is not None:
                if not wait and not event.query():
                    return
                event.synchronize()
            self._unread.popleft()
            if skipped:
                self._count += 1
                _log.warning(
                    "skipped step %d: non-finite gradients (%d skipped so far)", call, self._count
                )
