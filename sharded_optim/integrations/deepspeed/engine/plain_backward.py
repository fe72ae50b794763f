"""Lets a script call `loss.backward()` in place of `engine.backward(loss)`."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import ClassVar

from torch import Tensor

from sharded_optim._torch.autograd import will_get_gradient
from sharded_optim._torch.modes import never_compiled


class PlainBackward:
    """Passes each gradient through `adjust`, in backward passes that no engine has started.

    The hooks are on the parameters. On the outputs, they would act twice on a loss that the model
    has computed from its logits, and never on a penalty on the weights.
    """

    # By a parameter's id, the engine that has run it since its last update. A model can have two.
    _runners: ClassVar[weakref.WeakValueDictionary[int, PlainBackward]] = (
        weakref.WeakValueDictionary()
    )
    _engine_passes: ClassVar[list[None]] = []  # One engine's pass may reach another's parameters.

    def __init__(self, adjust: Callable[[Tensor], Tensor]) -> None:
        self._adjust = weakref.WeakMethod(adjust)
        self._hooked: dict[int, Tensor] = {}
        self._is_expected = False

    def expect(self, params: Iterable[Tensor]) -> None:
        """Call it with each forward pass. It holds until `rest`."""
        self._is_expected = True
        for param in params:
            if param.requires_grad and self._runners.get(id(param)) is not self:
                self._runners[id(param)] = self
                if id(param) not in self._hooked:
                    self._hooked[id(param)] = param
                    param.register_hook(partial(_on_gradient, weakref.ref(self), id(param)))

    def rest(self) -> None:
        self._is_expected = False

    @classmethod
    @contextmanager
    def engines_own(cls) -> Iterator[None]:
        """The backward pass in this block has its factors already."""
        cls._engine_passes.append(None)
        try:
            yield
        finally:
            cls._engine_passes.pop()

    def adjusted(self, key: int, grad: Tensor | None) -> Tensor | None:
        adjust, is_ours = self._adjust(), self._is_expected and self._runners.get(key) is self
        if self._engine_passes or not is_ours or adjust is None or grad is None:
            return None
        try:
            will_get_gradient(self._hooked[key])
        except RuntimeError:  # That is torch's answer in `autograd.grad`, which fills no `.grad`.
            return None
        return adjust(grad)


@never_compiled
def _on_gradient(owner: weakref.ref[PlainBackward], key: int, grad: Tensor | None) -> Tensor | None:
    plain = owner()
    return None if plain is None else plain.adjusted(key, grad)
