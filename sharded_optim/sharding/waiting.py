"""Says in the log what a rank is waiting for, since gloo and NCCL wait in silence."""

from __future__ import annotations

import logging
import threading
import time
from functools import cache

_log = logging.getLogger("sharded_optim")
_SECONDS = 60.0
_waits: dict[Waiting, float] = {}  # When each began.


class Waiting:
    """A block in which this rank waits for the others in `call`."""

    def __init__(self, call: str, usual_cause: str) -> None:
        self.call, self.usual_cause = call, usual_cause

    def __enter__(self) -> None:
        _start_watchdog()
        _waits[self] = time.monotonic()

    def __exit__(self, *_: object) -> None:
        _waits.pop(self, None)


@cache
def _start_watchdog() -> None:
    threading.Thread(target=_watch, name="sharded_optim watchdog", daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(1)
        for wait, since in list(_waits.items()):
            if (seconds := time.monotonic() - since) >= _SECONDS and _waits.pop(wait, 0.0):
                message = "this rank has waited %d s for the others in %s, and waits on. %s"
                _log.warning(message, seconds, wait.call, wait.usual_cause)
