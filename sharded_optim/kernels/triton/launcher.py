"""Launches a kernel without Triton's binding of arguments, which takes longer than small kernels.

No kernel is specialised on a value or on an address's alignment. Its constants and the types of its
arguments therefore select the binary, and a view that is only 8-byte aligned can follow any other.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel

WARPS = 4

Argument = Tensor | int | None

_compiled: dict[tuple[object, ...], CompiledKernel] = {}


def unspecialized_kernel(function: Callable[..., None]) -> Any:
    """Declares a kernel for `launch`. An integer's annotation must give its width."""
    parameters = inspect.signature(function).parameters.values()
    variables = [each.name for each in parameters if each.annotation != "tl.constexpr"]
    return triton.jit(function, do_not_specialize=variables)


def launch(
    kernel: Any,
    programs: int,
    device: torch.device,
    arguments: tuple[Argument, ...],
    constants: tuple[int, ...],
    registers: int | None = None,
) -> None:
    """Every launch comes through here, and goes to the device's current stream."""
    current = torch.cuda.current_device() if device.type == "cuda" else None
    if device.index in (None, current):
        _launch_on(current, kernel, programs, arguments, constants, registers)
    else:
        with torch.cuda.device(device):
            _launch_on(device.index, kernel, programs, arguments, constants, registers)


def _launch_on(
    device_index: int | None,
    kernel: Any,
    programs: int,
    arguments: tuple[Argument, ...],
    constants: tuple[int, ...],
    registers: int | None,
) -> None:
    types = [each.dtype if isinstance(each, Tensor) else each is None for each in arguments]
    key, grid = (kernel.fn, device_index, constants, registers, *types), (programs, 1, 1)
    if (compiled := _compiled.get(key)) is not None:
        compiled[grid](*arguments, *constants)
        return
    limit = {} if registers is None else {"maxnreg": registers}
    # Without fusion into FMA the bits are those of the other backends, on every path.
    compiled = kernel[grid](
        *arguments, *constants, num_warps=WARPS, enable_fp_fusion=False, **limit
    )
    if isinstance(compiled, CompiledKernel):  # The interpreter compiles nothing.
        _compiled[key] = compiled
