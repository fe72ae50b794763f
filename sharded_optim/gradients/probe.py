"""Notices the first use of a gradient, so that only those which a script touches need a checksum.

Edits through `.data`, collectives and some foreach operations leave a tensor's version as it was.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sharded_optim._torch.subclasses import as_plain_tensors
from sharded_optim._torch.tensors import (
    foreach_div_,
    foreach_mul_,
    local_of,
    tree_leaves,
    version_of,
)
from sharded_optim.checksums import checksum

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


_SCALINGS = {
    *(Tensor.mul_, Tensor.div_, Tensor.__imul__, Tensor.__itruediv__),
    *(foreach_mul_, foreach_div_),
}


@dataclass
class Uses:
    """What the script has done with one step's gradients."""

    has_read: bool = False  # From then on, a factor may depend on what only this rank has seen.
    scalings: set[tuple[bool, float]] = field(default_factory=set)  # For ranks to compare.


class Probe:
    """It holds the gradient's checksum from the moment when the script could first edit it."""

    def __init__(self, grad: Tensor, replicas: Collection[int] | None, uses: Uses) -> None:
        """Without `replicas`, it lets no edit pass."""
        self.version, self._replicas, self._uses = version_of(grad), replicas, uses
        self.checksum: Tensor | None = None
        self.is_needed = True  # Whether its checksum is.
        self.is_transformed = False  # In a way that `allows` has let pass.

    def touch(self, grad: Tensor) -> None:
        self._uses.has_read = True
        if self.is_needed and self.checksum is None:
            self.checksum = checksum(local_of(grad))

    def allows(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether the edit gives the same result before averaging as after."""
        if self._replicas is None:
            return False
        if func is dist.all_reduce:
            others = set(dist.get_process_group_ranks(kwargs["group"])) - {dist.get_rank()}
            is_linear = kwargs["op"] in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)
            return is_linear and others.isdisjoint(self._replicas)
        is_scaling = func in _SCALINGS and not kwargs and type(args[1]) in (int, float)
        if is_scaling and not self._uses.has_read:
            self._uses.scalings.add(("div" in func.__name__, args[1]))
        return is_scaling and not self._uses.has_read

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
            with as_plain_tensors():
                return func(*args, **(kwargs or {}))
        leaves = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        watched = [(leaf, probe) for leaf in leaves if (probe := _restore(leaf)) is not None]
        for grad, _ in watched:
            _restore(local_of(grad))
        is_linear = all(
            probe.version == version_of(grad) and probe.allows(func, args, kwargs or {})
            for grad, probe in watched
        )
        if not is_linear:
            for grad, probe in watched:
                probe.touch(grad)
            return func(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        for grad, probe in watched:
            probe.version, probe.is_transformed = version_of(grad), True
            watch(grad, probe)
        return result

    return type(
        kind.__name__, (kind,), {"__slots__": (), "__torch_function__": classmethod(on_use)}
    )
