"""Counts and logs skipped steps without making the host wait for a GPU."""

from __future__ import annotations

import logging
from collections import deque

import torch
from torch import Tensor

_log = logging.getLogger("sharded_optim")


class SkipCounter:
    def __init__(self, count: int = 0) -> None:
        self._count = count
        self._calls = 0
        self._unread: deque[tuple[int, Tensor, torch.cuda.Event | None]] = deque()

    def record(self, skipped: Tensor) -> None:
        self._calls += 1
        event = None
        if skipped.is_cuda:
            event = torch.cuda.Event()
            stream = torch.cuda.current_stream(skipped.device)
            flag = torch.empty((), dtype=skipped.dtype, device="cpu", pin_memory=True)
            skipped = flag.copy_(skipped, non_blocking=True)
            event.record(stream)
        self._unread.append((self._calls, skipped, event))
        self._read(wait=False)

    def total(self) -> int:
        self._read(wait=True)
        return self._count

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
