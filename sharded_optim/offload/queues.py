"""The streams and threads that offloading uses. The tests put simulated ones in their place."""

from __future__ import annotations

from functools import cache, partial

import torch

from sharded_optim.streams import open_link
from sharded_optim.streams.queues import Link, Queue, WorkerThread


@cache  # torch has few streams, and hands out the same ones again.
def link_to(device: torch.device) -> Link | None:
    return open_link(device)


def worker() -> Queue:
    thread = WorkerThread()
    if torch.cuda.is_initialized():  # Or it would make a context on the node's first GPU.
        thread.run(partial(torch.cuda.set_device, torch.cuda.current_device()))
    return thread
