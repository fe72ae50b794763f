"""All that the package knows of streams, events and pinning, and the queues that need no GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Protocol

from torch import Tensor

Work = Callable[[], object]
Copies = Sequence[tuple[Tensor, Tensor]]  # Target, then source.


class Event(Protocol):
    def synchronize(self) -> None:
        """Block the calling thread until the work queued before this event is done."""


class Queue(Protocol):
    """Work runs in the order in which it was queued, at any later time."""

    def run(self, work: Work) -> None: ...

    def record(self) -> Event: ...

    def wait(self, event: Event) -> None:
        """Hold back the work that is queued from now on until `event`, of any queue."""


class Bus(Queue, Protocol):
    def copy(self, pairs: Copies) -> None:
        """The caller keeps the tensors alive until the copies are done."""


class Marker(Event, Protocol):
    def query(self) -> bool:
        """Whether the work queued before this event is done. It does not wait."""


class SideStream(Queue, Protocol):
    def record(self) -> Marker: ...

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Their memory is not reused, even once they are freed, while work queued here needs it."""


class Link(Protocol):
    """A device with memory of its own."""

    @property
    def compute(self) -> SideStream:
        """The current stream, where torch's own operations go."""

    @property
    def traffic(self) -> SideStream:
        """The stream that feeds collectives. Its kernels go ahead of those of other streams."""

    @property
    def upload(self) -> Bus: ...

    @property
    def download(self) -> Bus: ...

    def pin(self, nbytes: int) -> Tensor:
        """Zeroed bytes on the host, beginning on a page, which copies need not wait for."""


class CallingThread:
    """Does everything at once, and so is its own event."""

    def run(self, work: Work) -> None:
        work()

    def record(self) -> Event:
        return self

    def wait(self, event: Event) -> None:
        event.synchronize()

    def synchronize(self) -> None:
        """Nothing is ever outstanding."""


class AllOf:
    """It is over when all of its events are, even if one of them raises."""

    def __init__(self, events: Iterable[Event]) -> None:
        self._events = list(events)

    def synchronize(self) -> None:
        with ExitStack() as stack:
            for event in self._events:
                stack.callback(event.synchronize)


class _Outcome:
    def __init__(self, future: Future[None]) -> None:
        self._future = future

    def synchronize(self) -> None:
        self._future.result()


class WorkerThread:
    """A queue for the host's work. After a failure it does no more work, and every event raises."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="sharded_optim")
        self._last = self._pool.submit(lambda: None)

    def run(self, work: Work) -> None:
        def after(previous: Future[None]) -> None:
            previous.result()
            work()

        self._last = self._pool.submit(after, self._last)

    def record(self) -> Event:
        return _Outcome(self._last)

    def wait(self, event: Event) -> None:
        self.run(event.synchronize)
