"""Narrow matrix products, the base of normalisation layers, and a module's own tensors."""

from __future__ import annotations

from functools import cache, wraps
from typing import Any

import torch
from torch import nn
from torch.nn.modules import batchnorm

int_mm, scaled_mm = torch._int_mm, torch._scaled_mm
NormBase = batchnorm._NormBase


@cache
def cpu_has_int8_dot_product() -> bool:
    """Without VNNI, `int_mm` is a plain loop, and far slower than an fp32 product."""
    return bool(torch.cpu._is_vnni_supported())


def is_persistent(module: nn.Module, name: str) -> bool:
    """Whether the module's own tensor of that name is in its state dict."""
    return name not in module._non_persistent_buffers_set


def hold_as_parameter(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """An optimizer may train a plain tensor, which `register_parameter` would refuse."""
    module._parameters[name] = tensor  # type: ignore[assignment]


@cache
def convert_in_place(kind: type) -> None:
    """Has `Module.to()` and its like treat parameters of this type as they treat plain ones.

    torch would swap each for another, even if nothing changes. That drops its hooks, and fails
    once an optimizer holds it.
    """
    apply: Any = nn.Module._apply

    @wraps(apply)
    def _apply(module: nn.Module, fn: Any, recurse: bool = True) -> nn.Module:
        ours: Any = {name: p for name, p in module._parameters.items() if type(p) is kind}
        module._parameters.update(dict.fromkeys(ours))
        try:
            apply(module, fn, recurse)
        finally:
            module._parameters.update(ours)
        with torch.no_grad():
            for param in ours.values():
                if (converted := fn(param)) is not param:
                    param.data = converted
                    if (grad := param.grad) is not None:
                        grad.data = fn(grad)
        return module

    nn.Module._apply = _apply  # type: ignore[method-assign,assignment]
