"""Chooses this rank's device, and raises if the job was given GPUs that torch cannot see."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping
from pathlib import Path

import torch

_GPU_LISTS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_NO_GPUS = ("", "-1", "none", "void", "nodevfiles")  # The last is Slurm's.
_ROOT = Path("/")


def _sign_of_gpus(env: Mapping[str, str]) -> str | None:
    """What shows that this process was given GPUs. None if it was not, or if they were hidden."""
    if any(env[name].strip().lower() in _NO_GPUS for name in _GPU_LISTS if name in env):
        return None
    # DeepSpeed's launcher sets CROSS_RANK, and lists its slots as GPUs even on a host without any.
    files = [*_ROOT.glob("dev/nvidia[0-9]*"), *_ROOT.glob("dev/kfd")]
    for name in ("SLURM_STEP_GPUS", *(_GPU_LISTS if files or "CROSS_RANK" not in env else ())):
        if env.get(name):
            return f"{name}={env[name]}"
    if env.get("SLURM_GPUS_ON_NODE", "0") != "0":
        return f"SLURM_GPUS_ON_NODE={env['SLURM_GPUS_ON_NODE']}"
    # NVIDIA's images say "all" wherever they run.
    if env.get("NVIDIA_VISIBLE_DEVICES", "").lower() not in (*_NO_GPUS, "all"):
        return f"NVIDIA_VISIBLE_DEVICES={env['NVIDIA_VISIBLE_DEVICES']}"
    # A host shows its device files to every job, but a container has only those it was given.
    in_container = "KUBERNETES_SERVICE_HOST" in env or any(
        (_ROOT / name).exists() for name in (".dockerenv", "run/.containerenv")
    )
    return f"/dev/{min(files).name} is in its container" if in_container and files else None


def require_given_gpus() -> None:
    """Raises `RuntimeError` if the job would spend its time on GPUs by running on CPUs."""
    if torch.cuda.is_available() or not (sign := _sign_of_gpus(os.environ)):
        return
    if torch.version.cuda or torch.version.hip:
        built_for = f"CUDA {torch.version.cuda}" if torch.version.cuda else "ROCm"
        remedy = (
            f"Check that the driver supports {built_for} and that its libraries are on "
            "LD_LIBRARY_PATH (on GKE, /usr/local/nvidia/lib64)"
        )
    else:
        remedy = f"Install a build of torch for GPUs: {torch.__version__} is for CPUs alone"
    raise RuntimeError(
        f"this job was given GPUs ({sign}), but torch sees none on {socket.gethostname()}. "
        f"{remedy}. To use CPUs on purpose, set CUDA_VISIBLE_DEVICES to nothing"
    )


def select_device() -> torch.device:
    require_given_gpus()
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if "LOCAL_RANK" in os.environ:
        local_rank, visible = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        # A scheduler may show each task its own GPU alone.
        if visible > 1 and local_rank >= visible:
            raise RuntimeError(
                f"local rank {local_rank} has no GPU: this node shows {visible}. "
                "Start at most one rank a GPU"
            )
        torch.cuda.set_device(local_rank if visible > 1 else 0)
    return torch.device("cuda", torch.cuda.current_device())
