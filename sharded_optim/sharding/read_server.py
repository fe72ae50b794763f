"""A thread that answers other ranks' questions, whatever this rank's script is doing.

Shards change only in calls that all ranks make. While one rank has not arrived there, it can
therefore read the others' shards without their help.
"""

from __future__ import annotations

import os
import pickle
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim._torch.process_groups import close_connections, gloo_backend_of
from sharded_optim.devices import bytes_of
from sharded_optim.sharding.activity import Activity, Suspicion, own_activity
from sharded_optim.signals import DeferredSignals

T = TypeVar("T")
_QUESTION, _ANSWER, _COMBINING = 5, 6, 7  # Tags, after those of `Communicator`.
_QUESTION_BYTES, _COMBINED_BYTES = 1024, 16384
_FOR_EVER = timedelta(days=3650)  # When a wait runs out, gloo closes the whole group.

running: list[ReadServer] = []
os.register_at_fork(after_in_child=running.clear)  # A child has their sockets, and no thread.


class NotYet(Exception):
    """The rank that was asked has yet to come as far as the one that asks."""


class RankGone(RuntimeError):
    """The rank that was asked has ended, or no longer answers."""


class ReadServer:
    """Serves one gloo group, which one optimizer after another uses.

    Each use has *shelves*: objects whose methods other ranks may call. They stay until all ranks
    have ended that use, since one may still be saving. So that they keep no optimizer alive, they
    hold only plain tensors and values.
    """

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta, device: torch.device) -> None:
        self.rank, self.world, self.timeout = group.rank(), group.size(), timeout
        self.is_leaving = False
        self._group = gloo_backend_of(group)
        self._global_rank = dist.get_rank()
        self._use = 0
        self._shelves: dict[int, dict[str, Any]] = {}
        self._ended_by: dict[int, set[int]] = {}
        self._notices: list[Any] = []  # gloo does not keep messages under way alive.
        self._combiner: threading.Thread | None = None
        self._asking, self._answering = threading.Lock(), threading.Lock()
        threading.Thread(
            target=self._serve, args=[device], name="sharded_optim reads", daemon=True
        ).start()
        running.append(self)

    def begin_use(self) -> None:
        """All ranks have ended the use before."""
        self._shelves.clear()
        self._ended_by.pop(self._use - 1, None)
        self._use += 1

    def shelve(self, name: str, shelf: object) -> None:
        self._shelves.setdefault(self._use, {})[name] = shelf

    def end_use(self) -> None:
        if self._use in self._shelves:
            self.notify("", "note_end", self._use, self.rank)

    def notify(self, shelf: str, method: str, *args: Any) -> None:
        """Calls a method of every rank's shelf. Its name begins with "note".

        The garbage collector calls this at any moment, so it takes no lock and never waits.
        """
        if self not in running:
            return
        notice = self._question(shelf, method, args)
        for peer in set(range(self.world)) - {self.rank}:
            with suppress(RuntimeError):
                self._notices.append(self._group.send([notice], peer, _QUESTION))
        self._answer(self._use, shelf, method, args)

    def in_thread(self, work: Callable[[], None]) -> Future[None]:
        """For work that may wait for ever in `combine`. It does not keep the process alive."""
        ended: Future[None] = Future()

        def run() -> None:
            try:
                work()
            except Exception as error:
                ended.set_exception(error)
            else:
                ended.set_result(None)

        self._combiner = threading.Thread(target=run, name="sharded_optim meeting", daemon=True)
        self._combiner.start()
        return ended

    def combine(self, value: T, join: Callable[[T, T], T]) -> T:
        """Collective, in as many hops as the ranks' number has bits. gloo's own all-reduce makes
        two for each rank. A value may be joined in twice, as a minimum allows."""
        group, distance = self._group, 1
        while distance < self.world:
            theirs, ours = _bytes(_COMBINED_BYTES), _framed(value, _COMBINED_BYTES)
            works = [
                group.recv([theirs], (self.rank - distance) % self.world, _COMBINING),
                group.send([ours], (self.rank + distance) % self.world, _COMBINING),
            ]
            for work in works:
                work.wait(_FOR_EVER)
            value, distance = join(value, pickle.loads(bytes_of(theirs))), 2 * distance
        return value

    def possible_readers(self) -> set[int]:
        """The other ranks that may yet ask for something on our shelves."""
        if self._use not in self._shelves:
            return set()
        return set(range(self.world)) - self._ended_by.get(self._use, set()) - {self.rank}

    def ask(self, peer: int, shelf: str, method: str, *args: Any, into: Any = None) -> Any:
        """Call a method of that rank's shelf, and return or raise what it does.

        A tensor that it returns arrives in `into`. Both are flat bytes on the host.
        """
        start, pause, looks, suspicion = time.monotonic(), 0.0005, 0, Suspicion()
        while isinstance(answer := self._ask_once(peer, shelf, method, args, into), NotYet):
            if (seconds := time.monotonic() - start) > looks + 1:
                looks, is_late = looks + 1, seconds > self.timeout.total_seconds()
                if is_late or suspicion.is_confirmed_by(self.activity_of(peer)):
                    raise RankGone(f"rank {peer} has not made the same steps and loads as this one")
            time.sleep(pause)
            pause = min(2 * pause, 0.05)
        if isinstance(answer, Exception):
            raise answer
        return answer

    def activity_of(self, peer: int) -> Activity:
        return self.ask(peer, "", "activity", self._global_rank)

    def close(self) -> None:
        """Ends all connections. A thread that woke while Python shuts down would abort it."""
        self._answering.acquire(timeout=1)
        close_connections(self._group)
        if self._combiner is not None:
            self._combiner.join(timeout=1)

    def _ask_once(self, peer: int, shelf: str, method: str, args: Any, into: Any) -> Any:
        if peer == self.rank:
            answer = self._answer(self._use, shelf, method, args)
            return into.copy_(answer) if isinstance(answer, Tensor) else answer
        group, size = self._group, torch.zeros(1, dtype=torch.int64, device="cpu")
        # An answer that was left unread would be taken for the next.
        with self._asking, DeferredSignals():
            try:
                group.send([self._question(shelf, method, args)], peer, _QUESTION).wait()
                group.recv([size], peer, _ANSWER).wait()
                body = _bytes(int(size)) if size else into
                group.recv([body], peer, _ANSWER).wait()
            except RuntimeError as error:
                raise RankGone(f"rank {peer} has ended, or does not answer") from error
        return pickle.loads(bytes_of(body)) if size else into

    def _question(self, shelf: str, method: str, args: Any) -> Tensor:
        return _framed((self.rank, self._use, shelf, method, args), _QUESTION_BYTES)

    def _serve(self, device: torch.device) -> None:
        if device.type == "cuda":  # Or this thread would make a context on the node's first GPU.
            torch.cuda.set_device(device)
        question = _bytes(_QUESTION_BYTES)
        while True:
            try:
                self._group.recv_anysource([question], _QUESTION).wait(_FOR_EVER)
                with self._answering:
                    self._reply(*pickle.loads(bytes_of(question)))
            except RuntimeError:  # The asker has ended.
                time.sleep(0.1)

    def _reply(self, asker: int, use: int, shelf: str, method: str, args: Any) -> None:
        answer = self._answer(use, shelf, method, args)
        if method.startswith("note"):
            return
        if is_pickled := not isinstance(answer, Tensor):
            answer = torch.frombuffer(bytearray(_pickled(answer)), dtype=torch.uint8)
        for part in (torch.tensor([len(answer) if is_pickled else 0], device="cpu"), answer):
            self._group.send([part], asker, _ANSWER).wait(_FOR_EVER)

    def _answer(self, use: int, shelf: str, method: str, args: Any) -> Any:
        """Returns an error too, for the asker to raise."""
        try:
            if method == "activity":
                return own_activity(args[0], self.is_leaving)
            if method == "note_end":
                return self._note_end(*args)
            if shelf not in (shelves := self._shelves.get(use, {})):
                raise NotYet
            return getattr(shelves[shelf], method)(*args)
        except Exception as error:
            return error

    def _note_end(self, use: int, rank: int) -> None:
        (ranks := self._ended_by.setdefault(use, set())).add(rank)
        if len(ranks) == self.world:
            self._shelves.pop(use, None)


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="cpu")


def _framed(value: object, nbytes: int) -> Tensor:
    data = pickle.dumps(value)
    assert len(data) <= nbytes
    return torch.frombuffer(bytearray(data.ljust(nbytes)), dtype=torch.uint8)


def _pickled(answer: object) -> bytes:
    """Whatever goes wrong, the asker must get an answer."""
    try:
        return pickle.dumps(answer)
    except Exception as error:
        return pickle.dumps(RuntimeError(f"another rank cannot send what was asked for: {error}"))
