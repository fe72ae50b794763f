"""The stand-in's functions that start a job or describe its device, and its small helpers."""

from __future__ import annotations

import os
import sys
from argparse import ArgumentParser
from datetime import timedelta
from functools import wraps
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from sharded_optim import bootstrap
from sharded_optim._torch.tensors import tree_map_only
from sharded_optim.integrations.deepspeed import engine


@wraps(engine.initialize)
def initialize(*args: Any, **kwargs: Any) -> tuple[Any, Any, Any, Any]:
    started = engine.initialize(*args, **kwargs)
    init_distributed()  # Scripts count on a process group from here on.
    running, optimizer = started[:2]
    if running.global_rank == 0:
        rule = "no optimizer" if optimizer is None else type(optimizer).__name__
        print(
            f"sharded-optim: this engine is sharded_optim's, and not DeepSpeed's: {rule}, "
            f"stage {running.zero_optimization_stage()}, {running.world_size} rank(s)",
            file=sys.stderr,
        )
    return started


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Makes the process group, also for a lone process. By default the device picks its backend."""
    if not dist.is_initialized():
        if init_method is not None:
            dist.init_process_group(dist_backend, init_method, timeout, world_size, rank)
        elif bootstrap.detect_launcher(os.environ) is None:
            dist.init_process_group(dist_backend, store=dist.HashStore(), rank=0, world_size=1)
        elif "RANK" in os.environ:
            os.environ.setdefault("MASTER_PORT", str(distributed_port))
    bootstrap.init_distributed(timeout=timeout)
    _show_group_to_accelerate()


def is_initialized() -> bool:
    _show_group_to_accelerate()
    return dist.is_initialized()


def _show_group_to_accelerate() -> None:
    """On CPUs Accelerate finds no backend for DeepSpeed, and each rank would think itself alone.

    It calls `is_initialized` and `init_distributed` between that search and its count of the ranks.
    """
    module = sys.modules.get("accelerate.state")
    state = module.PartialState._shared_state if module else {}
    if state.get("backend", "") is None and "num_processes" not in state and dist.is_initialized():
        state["backend"] = dist.get_backend()


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def add_config_arguments(parser: ArgumentParser) -> ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    for name in ("--deepspeed", "--deepscale"):
        group.add_argument(name, action="store_true", help="for the script's own use")
        group.add_argument(f"{name}_config", help="the path of the config")
    return parser


class Accelerator:
    """The kind of device that trains. Other methods are those of `torch.cuda` or `torch.cpu`."""

    def __init__(self) -> None:
        self._name = "cuda" if torch.cuda.is_available() else "cpu"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(getattr(torch, self._name), name):
            raise AttributeError(
                f"sharded_optim stands in for DeepSpeed here, and has no get_accelerator().{name}: "
                "use torch's own function"
            )
        return getattr(getattr(torch, self._name), name)

    def device_name(self, device_index: int | str | None = None) -> str:
        is_numbered = self._name == "cuda" and device_index is not None
        return f"cuda:{device_index}" if is_numbered else self._name

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return "nccl" if self._name == "cuda" else "gloo"

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def manual_seed_all(self, seed: int) -> None:
        torch.cuda.manual_seed_all(seed)


def get_accelerator() -> Accelerator:
    return Accelerator()


class TorchCheckpointEngine:
    """Writes and reads single files. The engine's checkpoints do not pass through it."""

    def __init__(self, config_params: Any = None) -> None:
        self.save, self.load = torch.save, torch.load


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Returns `item` with copies of its tensors, so that none brings its whole bucket along."""
    return tree_map_only(torch.Tensor, lambda x: x.detach().to(device, copy=True), item)


def recursive_getattr(model: Any, module_name: str) -> Any:
    return attrgetter(module_name)(model)


def recursive_setattr(model: Any, module_name: str, module: Any) -> None:
    path, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, path) if path else model, name, module)
