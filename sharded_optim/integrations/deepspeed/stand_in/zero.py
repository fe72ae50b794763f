"""The stand-in's names that have to do with divided weights, at stage 3."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ContextDecorator, nullcontext
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from sharded_optim.weights import gathered


class ZeroParamStatus(Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class Init(ContextDecorator):
    """The model is built whole in this block, and `initialize` divides it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        pass


def GatheredParameters(
    params: Tensor | Iterable[Tensor] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> AbstractContextManager[None]:
    """In this block the parameters are whole. Edits are kept, whichever rank makes them."""
    if not enabled or params is None:
        return nullcontext()
    return gathered(params if isinstance(params, Tensor) else [p for p in params if p is not None])


def register_external_parameter(module: nn.Module, parameter: Tensor) -> None:
    """Has nothing to do, since any module may use any weight."""


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Returns the modules of those classes. Ranks may run different ones without a mark."""
    kinds = set(leaf_module_classes)
    return [module for module in model.modules() if {type(module), type(module).__name__} & kinds]


def _unwrapped(constructor: Callable[..., Tensor], *_: Any, **__: Any) -> Callable[..., Tensor]:
    return constructor


# Transformers borrows these, to keep `Init` from changing the type that `torch.arange` gives.
CONSTRUCTOR_WRAPPERS = {
    "_orig_torch_arange": torch.arange,
    "zero_wrapper_for_fp_tensor_constructor": _unwrapped,
}
