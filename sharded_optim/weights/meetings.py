"""Finds out on the host whether all replicas are at hand, and what they want to do together.

A collective is launched only at a meeting that all have come to. A rank that waits in vain can
therefore leave, and no branch of a script can make the ranks' collectives differ.
"""

from __future__ import annotations

from concurrent.futures import Future, wait
from functools import partial
from operator import and_
from time import monotonic
from typing import Any, NamedTuple

from sharded_optim.sharding.read_server import ReadServer
from sharded_optim.weights.forecast import Key


class Agenda(NamedTuple):
    """What one rank brings to a meeting, or all of them."""

    # To be gathered, after how far the rank has come. Those that are behind are served first, so
    # ranks that have skipped a layer wait for the others and then share their gathers again.
    wanted: tuple[tuple[bool, int], list[Key]] | None
    launches: dict[int, tuple[int, int]]  # The fewest and the most collectives in each NCCL group.
    ready: dict[tuple[int, int], int]  # Buckets of gradients, in each round that is open.
    edits: dict[int, int]  # The fingerprints of edited tensors.
    is_done: bool  # With its backward pass, and only there for the others.

    def joined(self, other: Agenda) -> Agenda:
        launches = self.launches | other.launches
        for group in self.launches.keys() & other.launches.keys():
            counts = *self.launches[group], *other.launches[group]
            launches[group] = min(counts), max(counts)
        return Agenda(
            min(filter(None, (self.wanted, other.wanted)), default=None),
            launches,
            {key: min(n, other.ready[key]) for key, n in self.ready.items() if key in other.ready},
            dict(self.edits.items() & other.edits.items()),
            self.is_done and other.is_done,
        )


class Meetings:
    """Each has two phases, which a thread goes through. The first ends when all ranks have come,
    and the second shows whether all are still waiting."""

    def __init__(self, server: ReadServer) -> None:
        self._server = server
        self._ended: Future[None] | None = None  # The last meeting's.
        self._has_waited_in_vain = False

    def attend(self, agenda: Agenda, patience: float) -> Agenda | None:
        """Returns all ranks' agendas as one, or None if some have not come within `patience`.

        After that it does not wait again until they have, so a rank alone loses that time once.
        """
        deadline = monotonic() + patience
        while True:
            if self._ended is not None:
                wait([self._ended], 0 if self._has_waited_in_vain else deadline - monotonic())
                self._has_waited_in_vain = not self._ended.done()
                if self._has_waited_in_vain or self._ended.exception():
                    return None
            outcome: Future[Agenda | None] = Future()
            self._ended = self._server.in_thread(partial(self._hold, agenda, outcome))
            either: list[Future[Any]] = [outcome, self._ended]
            wait(either, deadline - monotonic(), "FIRST_COMPLETED")
            if outcome.cancel():
                self._has_waited_in_vain = True
                return None
            if self._ended.exception():  # A rank has ended.
                return None
            if agreed := outcome.result():
                return agreed
            deadline = monotonic() + patience  # Others had left this one, and come to the next.

    def expect_others(self) -> None:
        """They are likely to come soon, so the next meeting is worth waiting for."""
        self._has_waited_in_vain = False

    def _hold(self, agenda: Agenda, outcome: Future[Agenda | None]) -> None:
        agenda = self._server.combine(agenda, Agenda.joined)
        is_awaited = outcome.set_running_or_notify_cancel()
        are_all_here = self._server.combine(is_awaited, and_)
        if is_awaited:
            outcome.set_result(agenda if are_all_here else None)
