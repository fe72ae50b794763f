"""Decides when a signal takes effect, so that none stops work halfway."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` adds several microseconds to each call.
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

# Those with which users and schedulers stop a job, or ask it to save.
_STOPPING = [
    int(getattr(signal, f"SIG{name}")) for name in ("INT", "TERM", "ALRM", "HUP", "USR1", "USR2")
]


def end_the_command_quietly_on_ctrl_c() -> None:
    """If this process is our own command, and no script, Ctrl-C ends it without a traceback."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # Python is still looking for the module, whose name has no other record.
        program = sys.orig_argv[-len(sys.argv)]
    is_ours = Path(program).name in ("sharded-optim", "sharded_optim", "sharded_optim.cli.launcher")
    if is_ours and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def interruptible() -> Iterator[None]:
    """Within the block, Ctrl-C raises `KeyboardInterrupt` again, so that drafts are removed."""
    is_quiet = signal.getsignal(signal.SIGINT) is signal.SIG_DFL
    with _handling([signal.SIGINT] if is_quiet else [], signal.default_int_handler):
        yield


@contextmanager
def noting_stops() -> Iterator[list[int]]:
    """Within the block, SIGTERM and Ctrl-C only add their number to the list that it yields."""
    received: list[int] = []
    with _handling([signal.SIGTERM, signal.SIGINT], lambda number, _: received.append(number)):
        yield received


@contextmanager
def _handling(numbers: list[int], handler: Any) -> Iterator[None]:
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)


class DeferredSignals:
    """Python handlers, such as the one that raises KeyboardInterrupt, run when the block ends."""

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._received: dict[int, FrameType | None] = {}
        self._is_open = False

    def __enter__(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _STOPPING:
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
