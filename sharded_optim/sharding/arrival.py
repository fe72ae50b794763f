"""Lets weights arrive while the next forward pass has already begun."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sharded_optim._torch.modes import before_compiling, was_compiled
from sharded_optim._torch.subclasses import as_plain_tensors
from sharded_optim._torch.tensors import tree_leaves
from sharded_optim.streams.queues import Link

# What scripts ask of a parameter between steps, and what does not depend on its values.
_HARMLESS = {
    Tensor.grad.__set__,  # type: ignore[union-attr]
    Tensor.numel,
    *(
        getattr(Tensor, name).__get__
        for name in ("grad", "grad_dtype", "requires_grad", "shape", "dtype", "device")
    ),
}


def can_arrive_late(params: Sequence[Tensor]) -> bool:
    """A compiled graph cannot stop to wait, and would be compiled anew for the waiting type.

    Layers share compiled code, so one compiled parameter speaks for all.
    """
    before_compiling(_finish_all)
    return not any(map(was_compiled, params))


class Arrival:
    """One bucket's gather. Until it is done its parameters have a type that waits when they are
    used, so no module hook is needed, and no use outside a module can be missed."""

    def __init__(self, works: list[Any], params: Sequence[Tensor], link: Link | None) -> None:
        self._works, self._params, self._link = works, params, link
        if link is not None:
            link.traffic.run(self._wait_for_works)
            self._gathered = link.traffic.record()
        for param in params:
            param.__class__, _arrivals[id(param)] = _Arriving, self

    def before_use(self) -> None:
        """On NCCL only the current stream waits. The next use may be on another, so it must too."""
        if self._link is None or self._gathered.query():
            self.finish()
        else:
            self._link.compute.wait(self._gathered)

    def finish(self) -> None:
        """Wait on the host, after which the weights are safe to use on any stream."""
        if self._link is not None:
            self._gathered.synchronize()
        elif self._works:
            self._wait_for_works()
            if self._params[0].device.type == "cuda":  # gloo has only queued its copy to the GPU.
                torch.cuda.current_stream(self._params[0].device).synchronize()
        for param in self._params:
            param.__class__ = nn.Parameter
            del _arrivals[id(param)]
        self._params = ()

    def _wait_for_works(self) -> None:
        while self._works:
            self._works.pop().wait()


_arrivals: dict[int, Arrival] = {}


def _finish_all(_: object) -> None:
    for arrival in set(_arrivals.values()):
        arrival.finish()


def finish_on_gloo() -> None:
    """Before this rank exits, since the others need its part of those gathers."""
    for arrival in set(_arrivals.values()):
        arrival._wait_for_works()


class _Arriving(nn.Parameter):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _HARMLESS:
            # Another type's __torch_function__ gets its turn only once ours is gone.
            is_mixed = any(kind not in (cls, Tensor, nn.Parameter) for kind in types)
            for leaf in tree_leaves((args, kwargs)):
                if arrival := _arrivals.get(id(leaf)):
                    arrival.finish() if is_mixed else arrival.before_use()
            if is_mixed:
                return func(*args, **(kwargs or {}))
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Any:
        _arrivals[id(self)].finish()
        return self.__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        _arrivals[id(self)].finish()
        return self.__reduce_ex__(protocol)
