"""Joins the process group, whichever launcher started this process."""

from __future__ import annotations

import os
import re
import secrets
import socket
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from sharded_optim.cores import compare_masks, cores_per_rank
from sharded_optim.gpus import select_device

_MPI_SIZES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE")


def init_distributed(*, timeout: timedelta | None = None) -> torch.device:
    """Set up torch.distributed under torchrun, mpirun or srun, and return this rank's device.

    Uses NCCL on GPUs and gloo on CPUs. With no launcher, no process group is made. It sets
    RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE as torchrun does, and may be called twice.

    Args:
        timeout: how long a collective waits for a peer. The default is torch's.

    Raises:
        RuntimeError: the job was given GPUs that torch cannot use.
    """
    env = os.environ
    launcher = None if dist.is_initialized() else detect_launcher(env)
    store = None
    if launcher == "torchrun" and "LOCAL_SIZE" in env:  # DeepSpeed's launcher calls it that.
        env.setdefault("LOCAL_WORLD_SIZE", env["LOCAL_SIZE"])
    if launcher == "mpirun":
        store = _meet_through_mpi(timeout or timedelta(minutes=5))
    elif launcher == "srun":
        env.update(slurm_environment(env))
    elif launcher == "torchrun" and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = _store_of_this_attempt(timeout or timedelta(minutes=30))

    device = select_device()
    if launcher is not None:
        rank, world = int(env["RANK"]), int(env["WORLD_SIZE"])
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=rank,
            world_size=world,
            timeout=timeout,
        )
        # Through the store, since a collective would start NCCL before the program asks for it.
        assert dist.group.WORLD is not None
        compare_masks(dist.group.WORLD.get_group_store(), rank, world)
        if "OMP_NUM_THREADS" not in env:
            torch.set_num_threads(min(torch.get_num_threads(), cores_per_rank()))
    return device


def detect_launcher(env: Mapping[str, str]) -> str | None:
    """The innermost one: torchrun can run under either other, and mpirun inside a Slurm step."""
    if "RANK" in env and "WORLD_SIZE" in env:
        return "torchrun"
    # A batch script has SLURM_NTASKS too, but only srun's tasks belong to a step.
    step_tasks = int(env.get("SLURM_STEP_NUM_TASKS", "1")) if "SLURM_PROCID" in env else 1
    mpi_size = next((int(env[name]) for name in _MPI_SIZES if name in env), 1)
    # srun exports PMI's variables for its own tasks. mpirun uses it only to start daemons.
    by_mpirun = "OMPI_COMM_WORLD_SIZE" in env or "MPI_LOCALRANKID" in env
    if mpi_size > 1 and (by_mpirun or step_tasks == 1):
        return "mpirun"
    return "srun" if step_tasks > 1 and not by_mpirun else None


def slurm_environment(env: Mapping[str, str]) -> dict[str, str]:
    """torchrun's variables for a task of an srun step."""
    tasks_by_node = [
        count
        for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])
        for _ in range(int(repeats or 1))
    ]
    # Below the ephemeral range, and different for steps that share a node.
    port = 15000 + (int(env["SLURM_JOB_ID"]) * 31 + int(env.get("SLURM_STEP_ID", "0"))) % 15000
    return {
        "RANK": env["SLURM_PROCID"],
        "WORLD_SIZE": env["SLURM_STEP_NUM_TASKS"],
        "LOCAL_RANK": env["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": tasks_by_node[int(env["SLURM_NODEID"])],
        "MASTER_ADDR": env.get("MASTER_ADDR") or _first_host(env["SLURM_STEP_NODELIST"]),
        "MASTER_PORT": env.get("MASTER_PORT") or str(port),
    }


def _first_host(node_list: str) -> str:
    """Returns the first host of a Slurm list such as "rack[1-2]-gpu[07-12,15],login"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _store_of_this_attempt(timeout: timedelta) -> dist.Store:
    """torchrun keeps its store over a restart, with the addresses of the ranks that died.

    Nodes do not count restarts alike, so rank 0 makes up a prefix. Each other rank asks for it
    under a name that no earlier attempt can have answered.
    """
    store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    lobby, own_name = dist.PrefixStore("sharded_optim", store), secrets.token_hex(8)
    if rank != 0:
        lobby.set(f"asks/{rank}", own_name)
        prefix = lobby.get(f"answer/{own_name}").decode()
        lobby.add(f"joined/{prefix}", 1)
        return dist.PrefixStore(prefix, store)
    deadline = time.monotonic() + timeout.total_seconds()
    while lobby.add(f"joined/{own_name}", 0) < world - 1:
        if time.monotonic() > deadline:
            raise RuntimeError(f"not all {world} ranks started within {timeout}")
        for other in range(1, world):
            lobby.set(f"answer/{lobby.get(f'asks/{other}').decode()}", own_name)
        time.sleep(0.02)
    return dist.PrefixStore(own_name, store)


def _meet_through_mpi(timeout: timedelta) -> dist.Store:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise RuntimeError(
            "running under mpirun needs mpi4py: install this package's 'mpi' extra"
        ) from error
    world = MPI.COMM_WORLD
    node = world.Split_type(MPI.COMM_TYPE_SHARED)
    launched = next(int(os.environ[name]) for name in _MPI_SIZES if name in os.environ)
    if world.size != launched:
        raise RuntimeError(
            f"mpirun started {launched} ranks but mpi4py sees {world.size}: "
            "they come from different MPI installations"
        )
    _abort_mpi_on_a_crash()
    os.environ.update(
        RANK=str(world.rank),
        WORLD_SIZE=str(world.size),
        LOCAL_RANK=str(node.rank),
        LOCAL_WORLD_SIZE=str(node.size),
    )
    if world.rank != 0:
        host, port = world.bcast(None)
        return dist.TCPStore(host, port, world.size, False, timeout)
    own_name = "127.0.0.1" if node.size == world.size else socket.gethostname()
    host, port = os.environ.get("MASTER_ADDR", own_name), int(os.environ.get("MASTER_PORT", "0"))
    store = dist.TCPStore(host, port, world.size, True, timeout, wait_for_workers=False)
    world.bcast((host, store.port))
    return store


def _abort_mpi_on_a_crash() -> None:
    """A rank that raised would wait in MPI_Finalize for peers that are waiting for it."""
    from mpi4py.run import set_abort_status

    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        set_abort_status(1)
        report(*exception)

    sys.excepthook = report_and_abort
