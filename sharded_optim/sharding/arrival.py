"""Lets weights arrive while the next forward pass has already begun."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

# What scripts ask of a parameter between steps, and what does not depend on its values.
_HARMLESS = {
    Tensor.grad.__set__,  # type: ignore[union-attr]
    Tensor.numel,
    *(
        getattr(Tensor, name).__get__
        for name in ("grad", "requires_grad", "shape", "dtype", "device")
    ),
}


class Arrival:
    """One bucket's gather. Until it is done its parameters have a type that waits when they are
    used, so no module hook is needed, and no use outside a module can be missed."""

    def __init__(self, works: list[Any], params: Sequence[Tensor]) -> None:
        self._works, self._params = works, params
        for param in params:
            param.__class__, _arrivals[id(param)] = _Arriving, self

    def wait(self) -> None:
        while self._works:
            self._works.pop().wait()
        for param in self._params:
            param.__class__ = nn.Parameter
            del _arrivals[id(param)]
        self._params = ()


_arrivals: dict[int, Arrival] = {}


@torch.compiler.disable
def _wait_for(*arguments: Any) -> None:
    for leaf in tree_leaves(arguments):
        if isinstance(leaf, _Arriving):
            _arrivals[id(leaf)].wait()


class _Arriving(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HARMLESS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        _wait_for(args, kwargs)
        return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        _wait_for(self)
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _wait_for(self)
        return self.__reduce_ex__(protocol)
