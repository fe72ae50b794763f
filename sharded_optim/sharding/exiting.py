"""Keeps a rank that has finished alive for as long as another may read its shards."""

from __future__ import annotations

import atexit
import multiprocessing.util
import sys
import time
from collections import deque
from contextlib import suppress

from sharded_optim.sharding import arrival
from sharded_optim.sharding.activity import Suspicion
from sharded_optim.sharding.read_server import RankGone, ReadServer, running

_POLL_SECONDS = 0.05
_SIGHTING_SECONDS = 0.5


def stay_for_readers_at_exit() -> None:
    """A process that multiprocessing has forked runs only that module's own exit functions."""
    if not running:
        multiprocessing.util.Finalize(None, _stay_for_readers, exitpriority=0)


def _stay_for_readers() -> None:
    servers = [server for server in running if not server.is_leaving]
    for server in servers:
        server.is_leaving = True
    if servers and not _has_failed():
        with suppress(RuntimeError):
            arrival.finish_on_gloo()
        all(map(_outlast_readers, servers))


def _has_failed() -> bool:
    """A failed rank must end at once, so that the launcher stops the job."""
    error = sys.exception()
    if isinstance(error, SystemExit):
        return bool(error.code)
    return error is not None or hasattr(sys, "last_value")


def _outlast_readers(server: ReadServer) -> bool:
    """Returns False if a rank waits for this one, and so will not end until this one has."""
    deadline = time.monotonic() + server.timeout.total_seconds()
    peers, suspicion = deque(sorted(server.possible_readers())), Suspicion(we_are_leaving=True)
    while peers and time.monotonic() < deadline:
        peer = peers.popleft()
        try:
            activity = server.activity_of(peer)
        except RankGone:
            continue
        if activity.is_leaving or peer not in server.possible_readers():
            continue
        if suspicion.is_confirmed_by(activity):
            return False
        peers.insert(0 if suspicion.sightings else len(peers), peer)
        time.sleep(_SIGHTING_SECONDS if suspicion.sightings else _POLL_SECONDS)
    return True


@atexit.register  # On import, so that it comes after the script's own exit functions.
def _leave() -> None:
    try:
        _stay_for_readers()
    finally:
        for server in running:
            server.close()
