"""Queues of work that runs later: a GPU's streams, and threads."""

from __future__ import annotations

import torch

from sharded_optim.streams.cuda import CudaLink
from sharded_optim.streams.queues import Link


def open_link(device: torch.device) -> Link | None:
    """Returns None where the device's memory is the host's."""
    return CudaLink(device) if device.type == "cuda" else None
