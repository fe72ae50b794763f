"""Backends that run the arithmetic: Triton, C++ and plain torch."""

from __future__ import annotations

import warnings

import torch

from sharded_optim.kernels.reference import ReferenceBackend
from sharded_optim.kernels.work import Backend

BACKENDS = ("auto", "triton", "cpu", "reference")

_reported_causes: set[str] = set()


def select_backend(name: str, device: torch.device) -> Backend:
    """Only "auto" falls back to plain torch, and it says why, once."""
    if name == "reference":
        return ReferenceBackend()
    fused = name if name != "auto" else "triton" if device.type == "cuda" else "cpu"
    try:
        return _load_triton(device) if fused == "triton" else _load_cpu(device)
    except RuntimeError as error:
        if name != "auto":
            raise RuntimeError(f"backend={name!r} cannot be used: {error}") from error
        if str(error) not in _reported_causes:
            _reported_causes.add(str(error))
            warnings.warn(
                f"sharded_optim is using its slower plain-torch backend: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
        return ReferenceBackend()


def _load_cpu(device: torch.device) -> Backend:
    if device.type != "cpu":
        raise RuntimeError(f"the C++ kernels run on the CPU, and the parameters are on {device}")
    try:
        from sharded_optim.kernels.cpu.backend import CpuBackend
    except ImportError as error:
        raise RuntimeError(
            f"the C++ kernels did not load ({error}). They are built at install: "
            "install a C++ compiler with OpenMP, then reinstall the package"
        ) from error
    return CpuBackend()


def _load_triton(device: torch.device) -> Backend:
    try:
        from sharded_optim.kernels.triton.backend import TritonBackend
    except ImportError as error:
        raise RuntimeError(f"Triton did not load ({error}): pip install triton") from error
    return TritonBackend(device)
