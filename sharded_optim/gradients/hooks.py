"""An optimizer's autograd hooks, which neither keep it alive nor outlive it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from sharded_optim._torch.modes import never_compiled
from sharded_optim.sharding.slot import Slot

Method = Callable[[int], None]  # It gets the parameter's number.


class Hooks:
    """Adding a hook that a parameter has already does nothing."""

    def __init__(self) -> None:
        self._handles: dict[tuple[str, int], RemovableHandle] = {}
        self._accumulators: list[object] = []  # Autograd keeps their hooks only while we do.
        weakref.finalize(self, _remove, self._handles)

    def transform(self, slot: Slot, function: Callable[[Tensor], Tensor]) -> None:
        if (key := ("transform", slot.index)) not in self._handles:
            self._handles[key] = slot.param.register_hook(function)

    def before_gradient(self, slot: Slot, method: Method) -> None:
        if (key := (method.__name__, slot.index)) not in self._handles:
            self._accumulators.append(node := get_gradient_edge(slot.param).node)
            hook = partial(_before, weakref.WeakMethod(method), slot.index)
            self._handles[key] = node.register_prehook(hook)

    def after_gradient(self, slot: Slot, method: Method) -> None:
        if (key := (method.__name__, slot.index)) not in self._handles:
            hook = partial(_after, weakref.WeakMethod(method), slot.index)
            self._handles[key] = slot.param.register_post_accumulate_grad_hook(hook)

    def remove(self) -> None:
        _remove(self._handles)
        self._accumulators.clear()


@never_compiled
def _before(method: weakref.WeakMethod[Any], index: int, grads: tuple[Tensor | None]) -> None:
    """A custom function may give None, and autograd then leaves `.grad` alone."""
    if grads[0] is not None:
        _after(method, index)


@never_compiled
def _after(method: weakref.WeakMethod[Any], index: int, *_: object) -> None:
    if (bound := method()) is not None:
        bound(index)


def _remove(handles: dict[Any, RemovableHandle]) -> None:
    while handles:
        handles.popitem()[1].remove()
