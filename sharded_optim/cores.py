"""Counts the cores that are this rank's to use."""

from __future__ import annotations

import json
import os
import socket
from contextlib import suppress
from fractions import Fraction
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

_CGROUP = Path("/sys/fs/cgroup")
# The affinity mask of each rank on this host, once the ranks have compared them.
_host_masks: list[set[int]] = []


def cores_per_rank() -> int:
    """This rank's share of the host: a core counts in full only if no other rank may use it."""
    return _share(_local_ranks())


def kernel_threads() -> int:
    """torch's thread count, unless that is only the 1 that torchrun sets for every rank."""
    return cores_per_rank() if _local_ranks() > 1 else torch.get_num_threads()


def compare_masks(store: dist.Store, rank: int, world: int) -> None:
    """Learn which cores the other ranks of this host are bound to. Every rank must call it."""
    store = dist.PrefixStore("sharded_optim/cores", store)
    host = f"host/{socket.gethostname()}"
    line = json.dumps(sorted(_mask_of(0))) + "\n"
    store.append(host, line)  # type: ignore[attr-defined]  # torch's stubs lack it.
    _arrive(store, "written", world)
    store.wait(["written"])
    _host_masks[:] = [set(json.loads(line)) for line in store.get(host).splitlines()]
    _share.cache_clear()
    _arrive(store, "read", world)
    if rank == 0:  # It may hold the store, which ends with it.
        store.wait(["read"])


def _arrive(store: dist.Store, key: str, world: int) -> None:
    if store.add(f"{key}/count", 1) == world:
        store.set(key, "")


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


@cache
def _share(ranks: int) -> int:
    own = _mask_of(0)
    if _host_masks:
        users = [sum(core in mask for mask in _host_masks) for core in own]
        cores = int(sum(Fraction(1, max(count, 1)) for count in users))
    else:
        cores = min(len(own), _launchers_cores() // ranks)
    # Hosts can have the same name, but no more than `ranks` compete for a core.
    cores = max(cores, len(own) // ranks)
    if (quota := _quota()) is not None:
        cores = min(cores, quota // ranks)
    return max(1, cores)


def _mask_of(pid: int) -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(pid)
    return set(range(os.cpu_count() or 1))


def _launchers_cores() -> int:
    """The cores of the parent process, which a launcher that binds its ranks deals out to them."""
    try:
        cores = len(_mask_of(os.getppid()))
    except OSError:
        return 0
    # Slurm's daemon may run on cores that belong to other jobs.
    return min(cores, int(os.environ.get("SLURM_CPUS_ON_NODE", cores)))


def _quota() -> int | None:
    """The cores' worth of time that all ranks of this container share, under cgroup v2 or v1."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # No such cgroup, or "max" for no limit.
            quota, period = map(int, " ".join((_CGROUP / n).read_text() for n in names).split())
            if quota > 0:
                return quota // period
    return None
