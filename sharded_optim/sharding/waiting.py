"""Waits for other ranks on the host, and raises where gloo would wait in silence for ever."""

from __future__ import annotations

import logging
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

from sharded_optim.sharding.read_server import RankGone, ReadServer

_log = logging.getLogger("sharded_optim")
_POLL_SECONDS = 1.0
_LOG_SECONDS = 60.0
# So often in a row must a rank be found waiting for us. It may just be slow to see our arrival.
SIGHTINGS = 4


def is_done_within(work: Any, seconds: float) -> bool:
    """`work` is a gloo collective, which unlike a message survives a wait that runs out."""
    with suppress(RuntimeError):
        work.wait(timedelta(seconds=seconds))
    if is_done := work.is_completed():
        work.wait()  # Raises if it has failed.
    return is_done


def wait_for_all(work: Any, server: ReadServer, call: str, remedy: str) -> None:
    """Waits for a collective of `server`'s group. Meanwhile it asks one rank after another whether
    that is exiting, or waiting for this one elsewhere."""
    start, has_logged, sightings = time.monotonic(), False, 0
    peer = (server.rank + 1) % server.world
    while not is_done_within(work, _POLL_SECONDS):
        try:
            activity = server.activity_of(peer)
        except RankGone:  # The collective fails by itself.
            continue
        if activity.is_leaving or activity.awaits_us(we_are_leaving=False):
            sightings += 1
        else:
            sightings, peer = 0, (peer + 1) % server.world
        if sightings == SIGHTINGS:
            where = "is exiting" if activity.is_leaving else "waits in another collective"
            raise RuntimeError(f"this rank is in {call}, and rank {peer} {where}. {remedy}")
        if peer == server.rank:
            peer = (peer + 1) % server.world
        if not has_logged and (seconds := time.monotonic() - start) >= _LOG_SECONDS:
            message = "this rank has waited %d s for the others in %s, and waits on. %s"
            _log.warning(message, seconds, call, remedy)
            has_logged = True
