"""Holds back signals while a step or a message is under way, so that none stops it halfway."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds several microseconds to each call.
import signal
import threading
from types import FrameType
from typing import Any

# Those with which users and schedulers stop a job, or ask it to save.
_STOPPING = [
    int(getattr(signal, f"SIG{name}")) for name in ("INT", "TERM", "ALRM", "HUP", "USR1", "USR2")
]


class DeferredSignals:
    """Python handlers, such as the one that raises KeyboardInterrupt, run when the block ends."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._received: dict[int, FrameType | None] = {}
        self._is_open = False

    def __enter__(self) -> None:
        for number in _STOPPING if threading.current_thread() is threading.main_thread() else ():
            if callable(handler := _signal.getsignal(number)):
                self._handlers[number] = handler
                _signal.signal(number, self._receive)
        self._is_open = True

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        for number, frame in self._received.items():
            self._handlers[number](number, frame)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        """A signal can cut short the swapping of handlers, and leave this one in place."""
        if self._is_open:
            self._received[number] = frame
        else:
            _signal.signal(number, self._handlers[number])
            self._handlers[number](number, frame)
