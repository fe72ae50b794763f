"""Process groups that torch's own naming cannot disturb, and what torch knows of the script's."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

_c10d: Any = dist.distributed_c10d
# torch 2.13 renamed both.
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

_UNUSED_TAG = 99
_POINT_TO_POINT = "send", "recv", "send_object_list", "recv_object_list"


class _WorldStore(dist.Store):
    """Stands for the job's store. A group that held that would keep its port and keys in use
    after `destroy_process_group`."""

    def set(self, *args: Any) -> Any:  # type: ignore[override]
        return world_store().set(*args)

    def get(self, *args: Any) -> Any:  # type: ignore[override]
        return world_store().get(*args)

    def add(self, *args: Any) -> Any:  # type: ignore[override]
        return world_store().add(*args)

    def wait(self, *args: Any) -> Any:  # type: ignore[override]
        return world_store().wait(*args)

    def check(self, *args: Any) -> Any:  # type: ignore[override]
        return world_store().check(*args)


_WORLD_STORE = _WorldStore()


def world_store() -> dist.Store:
    return _c10d._get_default_store()


def new_gloo_group(name: str, ranks: Sequence[int], timeout: timedelta) -> dist.ProcessGroup:
    """Collective among `ranks`. torch does not list it, so it outlasts `destroy_process_group`."""
    kind: Any = dist.ProcessGroup
    place = ranks.index(dist.get_rank()), len(ranks)
    backend = _c10d.ProcessGroupGloo(dist.PrefixStore(name, _WORLD_STORE), *place, timeout)
    group = kind(dist.HashStore(), *place)
    group._set_default_backend(kind.BackendType.GLOO)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind.BackendType.GLOO, backend)
    group._set_group_name(name)
    return group


def gloo_backend_of(group: Any) -> Any:
    """Its messages bypass the dispatcher, and so whichever mode is tracing the thread."""
    return group._get_backend(torch.device("cpu"))


def close_connections(backend: Any) -> None:
    """Ends all waits on a gloo backend, here and on other ranks. A wait that runs out does that."""
    for peer in set(range(backend.size())) - {backend.rank()}:
        with suppress(RuntimeError):
            nothing = torch.empty(1, device="cpu")
            backend.recv([nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def new_listed_group(
    name: str, ranks: Sequence[int], timeout: timedelta, backend: str, max_ctas: int | None = None
) -> dist.ProcessGroup:
    """Collective among `ranks`. Unlike `new_group`, it neither reads nor moves the counters after
    which torch names groups, and which differ among ranks once only some have made one."""
    options = None
    if backend == "nccl" and dist.is_nccl_available():
        options = _c10d.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        if max_ctas is not None:
            options.config.max_ctas = max_ctas
    # With a bound device, torch would split it off the world's, in which every rank takes part.
    world: Any = dist.group.WORLD
    device, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = _c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            list(ranks),
            dist.Backend(backend),
            world_store(),
            name,
            backend_options=options,
            timeout=timeout,
        )
    finally:
        world.bound_device_id = device
    _c10d._world.pg_group_ranks[group] = {rank: at for at, rank in enumerate(ranks)}
    return group


def timeout_of(group: dist.ProcessGroup) -> timedelta:
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return options._timeout if options else dist.default_pg_timeout


class GroupUse(NamedTuple):
    """How far this rank has come in one of the groups that torch lists."""

    ranks: Sequence[int]
    is_nccl: bool
    launches: int  # Of collectives. gloo counts point-to-point messages too.


def group_uses() -> dict[str, GroupUse]:
    """By the groups' names. Any thread may ask."""
    world, uses = _c10d._world, {}
    for group, name in list(world.pg_names.items()):
        backends = world.pg_backend_config.get(group, "")
        if "gloo" in backends or "nccl" in backends:
            ranks, launches = world.pg_group_ranks.get(group, ()), _launches_of(group)
            uses[name] = GroupUse(ranks, "nccl" in backends, launches)
    return uses


def _launches_of(group: Any) -> int:
    """A group with both backends counts for NCCL."""
    has_cuda = any(device.type == "cuda" for device in group._device_types)
    backend = group._get_backend(torch.device("cuda" if has_cuda else "cpu"))
    return backend._get_sequence_number_for_group()


class MainThread(NamedTuple):
    waits_in: str | None  # The name of the group whose collective it has called.
    place: tuple[int, int]  # Its innermost frame, and the instruction in that.


def main_thread() -> MainThread:
    """What the main thread is doing, for another thread to ask."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None:
        return MainThread(None, (0, 0))
    module, call = frame.f_globals.get("__name__"), frame.f_code.co_name
    group = None
    if module == _c10d.__name__ and call not in _POINT_TO_POINT:
        arguments = inspect.getargvalues(frame).locals
        group = (arguments["group"] or dist.group.WORLD) if "group" in arguments else None
    return MainThread(_c10d._world.pg_names.get(group), (id(frame), frame.f_lasti))
