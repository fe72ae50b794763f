"""State in the host's memory."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from sharded_optim.streams.files import Request
from sharded_optim.streams.queues import Link

_CGROUP = Path("/sys/fs/cgroup")


def whole_pages(nbytes: int) -> Tensor:
    """Zeroed bytes that begin on a page, as direct file transfers need."""
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=torch.uint8)


class HostMemory:
    def __init__(self, pinning: Link | None) -> None:
        self._pinning = pinning

    def allocate(self, requests: Sequence[Request]) -> list[Tensor]:
        return [
            self._pinning.pin(count * dtype.itemsize).view(dtype)
            if self._pinning is not None and count
            else torch.zeros(count, dtype=dtype, device="cpu")
            for count, dtype in requests
        ]


def available_bytes() -> int | None:
    """What the machine, and the container if there is one, can still give. None if unknown."""
    try:
        free = _numbers(Path("/proc/meminfo"))["MemAvailable:"] * 1024
    except (OSError, KeyError):
        return None
    try:
        limit, used = (int((_CGROUP / f"memory.{name}").read_text()) for name in ("max", "current"))
        statistics = _numbers(_CGROUP / "memory.stat")
        return min(free, limit - used + statistics["inactive_file"] + statistics["active_file"])
    except (OSError, KeyError, ValueError):  # No container, or one with no limit.
        return free


def _numbers(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
