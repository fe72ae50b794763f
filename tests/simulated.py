"""A device that has no hardware, and does queued work as late and as out of order as it may.

Ordinary torch operations cannot be deferred. They are modelled instead: after `device_works()`, a
copy that is not ordered behind a later event of the compute queue delivers garbage.
"""

import random
import sys
from collections import deque
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from sharded_optim.offload import memory, queues

_GO_BETWEENS = "queues.py", "simulated_nccl.py"


class Event:
    def __init__(self, queue):
        self.queue, self.position, self.epoch = queue, queue.queued, queue.epoch

    def is_done(self):
        return self.queue.done >= self.position

    def synchronize(self):
        device = self.queue.device
        if device.honours_this_wait():
            device.host_epoch = max(device.host_epoch, self.epoch)
            device.finish(self)


class Queue:
    def __init__(self, device):
        self.device, self.pending = device, deque()
        self.queued = self.done = self.epoch = 0
        self.is_busy = False  # Its work may give other queues theirs.
        self.eagerness = device.random.choice([0, 0, 0.3, 1])
        device.queues.append(self)

    def run(self, work):
        self.pending.append(work if isinstance(work, Event) else self.device.as_of_now(work))
        self.queued += 1
        self.device.make_some_progress()

    def copy(self, pairs):
        is_safe = max(self.epoch, self.device.host_epoch) >= self.device.epoch_of_work()
        for target, source in pairs:
            self.device.bytes_moved += source.nbytes
            garbage = None if is_safe else torch.ones_like(source)
            self.run(lambda t=target, s=source, g=garbage: t.copy_(s if g is None else g))

    def record(self):
        if self is self.device.compute:
            self.epoch = self.device.epoch
        return Event(self)

    def wait(self, event):
        if isinstance(event, Event) and self.device.honours_this_wait():
            self.epoch = max(self.epoch, event.epoch)
            self.run(event)

    def advance(self):
        head = self.pending.popleft()
        self.is_busy = True
        self.device.finish(head) if isinstance(head, Event) else head()
        self.done, self.is_busy = self.done + 1, False

    def is_ready(self):
        if self.is_busy or not self.pending:
            return False
        return not isinstance(self.pending[0], Event) or self.pending[0].is_done()


class Device:
    def __init__(self, seed, ignored_wait=None):
        self.random, self.ignored_wait, self.waits = random.Random(seed), ignored_wait, set()
        self.queues, self.pinned, self._running = [], [], []
        self.epoch = self.host_epoch = self.bytes_moved = 0
        self.compute, self.upload, self.download = Queue(self), Queue(self), Queue(self)

    def pin(self, nbytes):
        self.pinned.append(nbytes)
        return memory.whole_pages(nbytes)

    def device_works(self):
        self.epoch += 1

    def as_of_now(self, work):
        """A thread's work needs only what the device had done when that was queued."""
        epoch = self.epoch_of_work()

        def run():
            self._running.append(epoch)
            with _disable_current_modes():
                work()
            self._running.pop()

        return run

    def epoch_of_work(self):
        return self._running[-1] if self._running else self.epoch

    def honours_this_wait(self):
        """A wait is known by the line that asks for it."""
        frame = sys._getframe(2)
        while (
            Path(frame.f_code.co_filename).name in _GO_BETWEENS or frame.f_code.co_name == "_settle"
        ):
            frame = frame.f_back
        place = Path(frame.f_code.co_filename).name, frame.f_code.co_name, frame.f_lineno
        self.waits.add(place)
        return place != self.ignored_wait

    def finish(self, event):
        while not event.is_done():
            event.queue.advance()

    def make_some_progress(self):
        for queue in self.random.sample(self.queues, len(self.queues)):
            while queue.is_ready() and self.random.random() < queue.eagerness:
                queue.advance()


@contextmanager
def simulated_device(seed, ignored_wait=None):
    """Optimizers in this block take their CPU tensors to be on it."""
    device = Device(seed, ignored_wait)
    with mock.patch.multiple(queues, link_to=lambda _: device, worker=lambda: Queue(device)):
        yield device
