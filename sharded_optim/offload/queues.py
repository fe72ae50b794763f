"""The streams and threads that offloading uses. The tests put simulated ones in their place."""

from __future__ import annotations

import torch

from sharded_optim.streams import open_link
from sharded_optim.streams.queues import Link, Queue, WorkerThread


def link_to(device: torch.device) -> Link | None:
    return open_link(device)


def worker() -> Queue:
    return WorkerThread()
