"""Watches this rank's waits for the others, since gloo would wait in silence until its timeout."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Sequence
from functools import cache

from sharded_optim.sharding.activity import Suspicion
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.read_server import RankGone

_log = logging.getLogger("sharded_optim")
_POLL_SECONDS = 1.0
_LOG_SECONDS = 60.0
_waits: set[Waiting] = set()


class Waiting:
    """A block in which this rank waits for the others in `call`.

    If that lasts, a thread asks one rank after another whether it is exiting, or waiting for this
    one elsewhere. It then ends the wait by closing the connections, and the block raises.
    """

    def __init__(self, call: str, remedy: str, comms: Sequence[Communicator]) -> None:
        """The first of `comms` has all the ranks, and a `server`."""
        self._call, self._remedy, self._comms = call, remedy, comms
        self._peer, self._has_logged = comms[0].rank + 1, False
        self._suspicion = Suspicion()
        self._finding: str | None = None

    def __enter__(self) -> None:
        if self._comms[0].world > 1:
            _start_watchdog()
            self._since = time.monotonic()
            _waits.add(self)

    def __exit__(self, *_: object) -> None:
        _waits.discard(self)
        if self._finding is not None:
            raise RuntimeError(
                f"this rank is in {self._call}, and {self._finding}. {self._remedy}"
            ) from None

    def look_into(self) -> None:
        if (seconds := time.monotonic() - self._since) < _POLL_SECONDS:
            return
        if seconds >= _LOG_SECONDS and not self._has_logged:
            message = "this rank has waited %d s for the others in %s, and waits on. %s"
            _log.warning(message, seconds, self._call, self._remedy)
            self._has_logged = True
        everyone = self._comms[0]
        self._peer += self._peer % everyone.world == everyone.rank
        peer = self._peer % everyone.world
        try:
            activity = everyone.server.activity_of(peer)
        except RankGone:  # The wait fails by itself.
            return
        if self._suspicion.is_confirmed_by(activity) and self in _waits:
            where = "is exiting" if activity.is_leaving else "waits in another collective"
            self._finding = f"rank {everyone.ranks[peer]} {where}"
            for comm in self._comms:
                comm.close()
        elif not self._suspicion.sightings:
            self._peer += 1


@cache
def _start_watchdog() -> None:
    threading.Thread(target=_watch, name="sharded_optim watchdog", daemon=True).start()


def _watch() -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        _look_into_all()


def _look_into_all() -> None:
    """Its locals end with it, and so keep no optimizer's ranks in use."""
    for wait in list(_waits):
        wait.look_into()
