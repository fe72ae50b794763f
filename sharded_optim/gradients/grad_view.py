"""What `.grad` shows at stage 2: the average over ranks, as a tensor with no memory of its own.

Norms, scaling and zeroing need no other rank. An element-wise edit acts on each rank's fragment.
Anything else fetches that one tensor, runs, and keeps this rank's part of any change.
"""

from __future__ import annotations

import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from sharded_optim._torch.subclasses import (
    allow_foreach,
    is_one_call_a_tensor,
    name_of,
    schema_of,
    written_by,
)
from sharded_optim._torch.tensors import as_dtensor_like, local_of, tree_leaves, tree_map_only
from sharded_optim.checksums import fingerprint
from sharded_optim.devices import is_capturing
from sharded_optim.gradients.reduced import ReducedGradient, by_replicas, measure, norms_of, scale
from sharded_optim.layout.order import is_dense, memory_order
from sharded_optim.sharding.stand_in import StandIn

aten = torch.ops.aten
_Call = tuple[tuple[Any, ...], dict[str, Any]]
_ALSO_ELEMENTWISE = ("copy_", "fill_", "masked_fill_")


class AveragedGradient(StandIn):
    source: ReducedGradient
    subject = "at stage 2, .grad"

    @classmethod
    def run(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        if any(_is_cast(leaf) for leaf in tree_leaves(args)):
            for cast in filter(_is_cast, written_by(func, args, kwargs)):
                cast.source.fetch_for_good(cast.dtype)
            if any(_is_cast(x) and x.source.values is not None for x in tree_leaves(args)):
                return _on_whole_tensors(func, lambda a, k: func(*a, **k), args, kwargs)
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(func, *args)
        if name.startswith("_foreach_") and is_one_call_a_tensor(func, args):
            results = _run(func, name.removeprefix("_foreach_"), list(_singly(args, kwargs)), True)
            return results if schema_of(func).returns else None
        return _run(func, name, [((*args,), kwargs)], False)[0]

    def viewed_as(self, like: Tensor) -> AveragedGradient:
        view = AveragedGradient(self.source, like)
        if self.source.aliases is None:
            self.source.aliases = weakref.WeakValueDictionary()
        self.source.aliases[id(view)] = view
        return view

    @property
    def is_whole(self) -> bool:
        """Whether it shows every element once."""
        meta = self.as_meta()
        return self.numel() == self.source.numel and is_dense(meta, memory_order(meta))

    @property
    def is_like_its_parameter(self) -> bool:
        slot = self.source.slot
        return self.shape == slot.shape and is_dense(self.as_meta(), slot.order)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """In torch this gives the tensor other memory, and its aliases keep the old values."""
        is_alias = isinstance(values, AveragedGradient) and values.source is self.source
        if is_alias and (values.shape, values.stride()) == (self.shape, self.stride()):
            return
        if values.shape != self.shape:
            raise RuntimeError(f"{self.subject} cannot be given data of another shape")
        source, grad = self.source, self.source.slot.grad
        if (values.dtype, values.device) != (self.dtype, self.device):  # As by `model.to()`.
            if grad is not self:
                raise RuntimeError(f"{self.subject} cannot be given data of another type or device")
            source.slot.grad = values.clone() if isinstance(values, StandIn) else values
            return
        if grad is None or local_of(grad) is not self:
            if source.aliases is not None:
                source.aliases.pop(id(self), None)
            self.source = source.copy()
        elif others := [view for view in (source.aliases or {}).values() if view is not self]:
            kept = source.copy()
            kept.aliases, source.aliases = source.aliases, None
            for view in others:
                view.source = kept  # type: ignore[attr-defined]
        self.copy_(values)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


allow_foreach(AveragedGradient)


@torch.no_grad()
def gradient_showing(average: ReducedGradient) -> Tensor:
    """A tensor for its parameter's `.grad`."""
    slot = average.slot
    like = torch.empty_permuted(slot.shape, slot.order, dtype=slot.grad_dtype, device="meta")
    grad = AveragedGradient(average, like)
    return grad if slot.mesh is None else as_dtensor_like(grad, slot.param)


def _singly(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[_Call]:
    """The calls of a foreach operation, one for each tensor."""
    for at in range(len(args[0])):
        yield tuple(arg[at] if isinstance(arg, list | tuple) else arg for arg in args), kwargs


def _is_whole(value: object) -> bool:
    return isinstance(value, AveragedGradient) and value.is_whole


def _is_cast(value: Any) -> bool:
    """Whether it is a wider copy, which is this rank's to edit as it likes."""
    return isinstance(value, AveragedGradient) and value.source.is_cast


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, AveragedGradient)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (_is_plain(value) and value.numel() == 1)


def _run(func: Any, name: str, calls: Sequence[_Call], is_foreach: bool) -> list[Any]:
    """`name` is that of the operation on one tensor. Returns each call's result."""

    def call(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not is_foreach:
            return func(*args, **kwargs)
        kinds = (
            isinstance(argument.type, torch.ListType) for argument in schema_of(func).arguments
        )
        result = func(
            *([x] if is_list else x for x, is_list in zip(args, kinds, strict=False)), **kwargs
        )
        return args[0] if result is None else result[0]

    firsts = [args[0] for args, _ in calls]
    (_, *rest), kwargs = calls[0]
    are_whole = list(map(_is_whole, firsts))
    if any(are_whole) and not all(are_whole):  # Plain gradients must not slow down the others.
        fast = iter(_run(func, name, list(compress(calls, are_whole)), is_foreach))
        pairs = zip(calls, are_whole, strict=True)
        return [next(fast) if whole else _run(func, name, [c], is_foreach)[0] for c, whole in pairs]
    if all(are_whole):
        averages = [first.source for first in firsts]
        if len(set(averages)) < len(averages):  # Each call must see the one before.
            return [_run(func, name, [each], is_foreach)[0] for each in calls]
        is_shared = len(rest) == 1 and all(args[1] is rest[0] for args, _ in calls)
        if name in ("mul_", "div_") and is_shared and _is_number(rest[0]) and not kwargs:
            # A number that differs among ranks, such as a count of tokens, must not pass unseen.
            is_readable = not isinstance(rest[0], Tensor) or not is_capturing(rest[0].device)
            number = float(rest[0]) if is_readable else rest[0].detach().reshape(())
            scale(averages, number, divides=name == "div_")
            return firsts
        if name == "zero_":
            for average in averages:
                average.clear()
            return firsts
        if _is_plain_norm(name, is_foreach, rest, kwargs):
            dtype = (
                kwargs.get("dtype")
                or (rest[1:] and rest[1])
                or torch.promote_types(firsts[0].dtype, torch.float32)
            )
            return list(norms_of(averages).to(dtype).unbind())
        if name == "_to_copy" and _only_widens(firsts[0], kwargs):
            wider = averages[0].copy()
            wider.is_cast = True
            return [AveragedGradient(wider, firsts[0].as_meta().to(kwargs["dtype"]))]
    if _is_elementwise(name) and all(map(_fits_fragments, calls)):
        _edit_fragments(call, name, calls)
        return firsts
    return [_on_whole_tensors(func, call, *each) for each in calls]


def _is_plain_norm(
    name: str, is_foreach: bool, rest: Sequence[Any], kwargs: dict[str, Any]
) -> bool:
    is_norm = name == ("norm" if is_foreach else "linalg_vector_norm")
    return (
        is_norm
        and list(rest[:1]) in ([], [2])
        and (is_foreach or not any(rest[1:]))
        and "out" not in kwargs
    )


def _only_widens(tensor: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether the cast is one like `grad.float().norm()`, which needs no values."""
    is_wider = kwargs.get("dtype") in {torch.float32, torch.float64} - {tensor.dtype}
    return is_wider and kwargs.get("device", tensor.device) == tensor.device


def _is_elementwise(name: str) -> bool:
    if not name.endswith("_") or (packet := getattr(aten, name, None)) is None:
        return False
    tags = (getattr(packet, overload).tags for overload in packet.overloads())
    return name in _ALSO_ELEMENTWISE or any(torch.Tag.pointwise in its for its in tags)


def _fits_fragments(call: _Call) -> bool:
    """Whether it edits a whole gradient, and any other averaged one is of the same parameter."""
    target = call[0][0]
    averaged = [leaf for leaf in tree_leaves(call) if isinstance(leaf, AveragedGradient)]
    return isinstance(target, AveragedGradient) and all(
        each.source.slot is target.source.slot and each.is_like_its_parameter for each in averaged
    )


def _require_same_edit(name: str, inputs: Mapping[ReducedGradient, Any]) -> None:
    """Collective. Each rank keeps only its part of the result, so the `inputs` must be equal."""
    for alike in by_replicas(list(inputs)):
        facts: list[object] = [name, *(average.slot.index for average in alike)]
        for leaf in tree_leaves([inputs[average] for average in alike]):
            if isinstance(leaf, int | float):
                facts.append(leaf)
            elif _is_plain(leaf) and not is_capturing(leaf.device):
                facts.append(fingerprint(leaf))
        first = alike[0]
        if not first.peers.agree(first.slot, zlib.crc32(repr(facts).encode())):
            raise RuntimeError(
                f"{name}() would change the gradient of {first.slot.label} differently on each "
                "rank, and at stage 2 each keeps only a part of it. Use the same values on every "
                "rank, or assign the result, as in `p.grad = p.grad + g`, to have it averaged"
            )


def _edit_fragments(call: Any, name: str, calls: Sequence[_Call]) -> None:
    averages = [args[0].source for args, _ in calls]
    for average in averages:
        average.require_squares()
    _require_same_edit(name, dict(zip(averages, calls, strict=True)))
    for average, whole in zip(averages, calls, strict=True):

        def fragment_of(tensor: Tensor, slot: Any = average.slot) -> Tensor:
            if isinstance(tensor, AveragedGradient):
                return tensor.source.fragment()
            return tensor if tensor.ndim == 0 else slot.own_part(tensor.expand(slot.shape))

        args, kwargs = tree_map_only(Tensor, fragment_of, whole)
        call(args, kwargs)
        average.set_fragment(args[0])
        average.note(name)
    measure(averages)


def _on_whole_tensors(func: Any, call: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    written = (x for x in written_by(func, args, kwargs) if isinstance(x, AveragedGradient))
    edited = dict.fromkeys(each.source for each in written if not _is_cast(each))
    wholes: dict[ReducedGradient, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def fetched(tensor: AveragedGradient) -> Tensor:
        if (average := tensor.source) not in wholes:
            wholes[average] = (average.gather if edited else average.read)(tensor.dtype)
        view = tensor.within(wholes[average])
        originals[id(view)] = tensor
        return view

    result = call(*tree_map_only(AveragedGradient, fetched, (args, kwargs)))
    if func.namespace == "c10d":  # It may still be running.
        torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()  # type: ignore[attr-defined]
    _require_same_edit(name_of(func), {average: wholes[average] for average in edited})
    for average in edited:
        average.set_fragment(wholes[average][slice(*average.slot.part.span)])
        average.note(name_of(func))
    measure(list(edited))
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _unscale(func: Any, grads: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """Serves torch's GradScaler. The norm is finite exactly when all elements are."""
    averages = [grad.source for grad in grads if isinstance(grad, AveragedGradient)]
    if others := [grad for grad in grads if not isinstance(grad, AveragedGradient)]:
        func(others, found_inf, inverse)
    found_inf.masked_fill_(~norms_of(averages).sum().isfinite(), 1)
    scale(averages, float(inverse) if inverse.is_cpu else inverse.reshape(()))
