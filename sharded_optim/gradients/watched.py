"""Notices the first use of a gradient, so that only those which a script touches need a checksum.

Edits through `.data`, collectives and some foreach operations leave a tensor's version as it was.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from sharded_optim._torch_internals import local_of
from sharded_optim.formats.floats import checksum

# These neither hand out the gradient's memory nor write it unseen.
_HARMLESS = {
    Tensor.zero_,
    Tensor.requires_grad_,
    Tensor.numel,
    *(
        getattr(Tensor, name).__get__
        for name in ("grad_fn", "shape", "dtype", "device", "layout", "is_sparse", "_version")
    ),
}


class Probe:
    """It holds the gradient's checksum from the moment when the script could first edit it."""

    def __init__(self) -> None:
        self.checksum: Tensor | None = None
        self.is_needed = True

    def touch(self, grad: Tensor) -> None:
        if self.is_needed and self.checksum is None:
            self.checksum = checksum(local_of(grad))

    def sees_edit(self, grad: Tensor) -> bool:
        """If the gradient was touched, this waits for the device."""
        return self.checksum is not None and not torch.equal(
            self.checksum, checksum(local_of(grad))
        )


def watch(grad: Tensor, probe: Probe) -> None:
    for layer in _layers(grad):
        vars(layer)["_watch"], layer.__class__ = (type(layer), probe), _watching(type(layer))


def stop_watching(grad: Tensor) -> bool:
    """Returns whether nothing has touched it."""
    return None not in list(map(_restore, _layers(grad)))


def _layers(grad: Tensor) -> list[Tensor]:
    local = local_of(grad)
    return [grad] if local is grad else [grad, local]


def _restore(tensor: Tensor) -> Probe | None:
    kind, probe = vars(tensor).pop("_watch", (None, None))
    if kind is not None:
        tensor.__class__ = kind
    return probe


@cache
def _watching(kind: type) -> type:
    def on_use(cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HARMLESS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, Tensor) and (probe := _restore(leaf)) is not None:
                _restore(local_of(leaf))
                probe.touch(leaf)
        return func(*args, **(kwargs or {}))

    return type(
        kind.__name__, (kind,), {"__slots__": (), "__torch_function__": classmethod(on_use)}
    )
