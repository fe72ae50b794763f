"""What `.grad` shows at stage 2: the average over ranks, as a tensor with no memory of its own.

Norms, scaling and zeroing need no other rank. An element-wise edit acts on each rank's fragment.
Anything else gathers that one tensor, runs, and keeps this rank's part of any change.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from sharded_optim._torch_internals import allow_foreach
from sharded_optim.gradients.reduced import ReducedGradient, measure, norms_of, scale
from sharded_optim.layout.order import is_dense, memory_order

aten = torch.ops.aten
_Call = tuple[tuple[Any, ...], dict[str, Any]]
_ALSO_ELEMENTWISE = ("copy_", "fill_", "masked_fill_")


class AveragedGradient(Tensor):
    """A view of one is one too. Its strides and offset refer to the whole gradient's memory."""

    average: ReducedGradient
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, average: ReducedGradient, like: Tensor) -> AveragedGradient:
        """`like` is a meta tensor with the view's dtype and geometry."""
        made: Any = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            strides=like.stride(),
            storage_offset=like.storage_offset(),
            dtype=like.dtype,
            device=average.sums.device,
        )
        made.average = average
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, func._opname
        if func.is_view:
            return _view(func, args, kwargs)
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            return _unscale(func, *args)
        if name.startswith("_foreach_"):
            results = _run(func, name.removeprefix("_foreach_"), list(_singly(args, kwargs)), True)
            return results if func._schema.returns else None
        return _run(func, name, [(args, kwargs)], False)[0]

    @property
    def is_whole(self) -> bool:
        """Whether it shows every element once."""
        slot = self.average.slot
        return self.numel() == slot.numel and is_dense(meta := _meta(self), memory_order(meta))

    @property
    def is_like_its_parameter(self) -> bool:
        slot = self.average.slot
        return self.shape == slot.shape and is_dense(_meta(self), slot.order)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        is_alias = isinstance(values, AveragedGradient) and values.average is self.average
        if not (is_alias and (values.shape, values.stride()) == (self.shape, self.stride())):
            self.copy_(values)

    def data_ptr(self) -> int:
        raise RuntimeError("at stage 2, .grad has no memory that a kernel could read: clone it")

    def numpy(self, *, force: bool = False) -> Any:
        values = self.clone().numpy(force=force)
        values.flags.writeable = False  # A write would not reach the gradient.
        return values

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"AveragedGradient(shape={tuple(self.shape)}, dtype={self.dtype})"


allow_foreach(AveragedGradient)


def _meta(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, AveragedGradient)
    memory = torch.empty(tensor.average.slot.numel, dtype=tensor.dtype, device="meta")
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _view(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    viewed, *rest = args
    views = func(_meta(viewed), *rest, **kwargs)
    if any(view.dtype != viewed.dtype for view in tree_leaves(views)):
        raise RuntimeError("at stage 2, .grad cannot be viewed as another dtype: clone it")
    return tree_map_only(Tensor, lambda view: AveragedGradient(viewed.average, view), views)


def _singly(args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[_Call]:
    """The calls of a foreach operation, one for each tensor."""
    for at in range(len(args[0])):
        yield tuple(arg[at] if isinstance(arg, list | tuple) else arg for arg in args), kwargs


def _is_whole(value: object) -> bool:
    return isinstance(value, AveragedGradient) and value.is_whole


def _is_number(value: object) -> bool:
    is_plain = isinstance(value, Tensor) and not isinstance(value, AveragedGradient)
    return isinstance(value, int | float) or (is_plain and value.numel() == 1)  # type: ignore[attr-defined]


def _run(func: Any, name: str, calls: Sequence[_Call], is_foreach: bool) -> list[Any]:
    """`name` is that of the operation on one tensor. Returns each call's result."""

    def call(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not is_foreach:
            return func(*args, **kwargs)
        kinds = (isinstance(argument.type, torch.ListType) for argument in func._schema.arguments)
        result = func(
            *([x] if is_list else x for x, is_list in zip(args, kinds, strict=False)), **kwargs
        )
        return args[0] if result is None else result[0]

    firsts = [args[0] for args, _ in calls]
    (_, *rest), kwargs = calls[0]
    if all(map(_is_whole, firsts)):
        averages = [first.average for first in firsts]
        is_shared = len(rest) == 1 and all(args[1] is rest[0] for args, _ in calls)
        if name in ("mul_", "div_") and is_shared and _is_number(rest[0]) and not kwargs:
            scale(averages, rest[0], divides=name == "div_")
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
            return [AveragedGradient(averages[0].copy(), _meta(firsts[0]).to(kwargs["dtype"]))]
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
    """Whether the cast is one like `grad.float().norm()`, which scripts log on one rank."""
    is_wider = kwargs.get("dtype") in (torch.float32, torch.float64)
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
        each.average.slot is target.average.slot and each.is_like_its_parameter for each in averaged
    )


def _edit_fragments(call: Any, name: str, calls: Sequence[_Call]) -> None:
    averages = [args[0].average for args, _ in calls]
    for average in averages:
        average.require_squares()
    first = min(averages, key=lambda average: average.slot.split.is_expert)
    first.meet(first.slot.index)
    for average, whole in zip(averages, calls, strict=True):

        def fragment_of(tensor: Tensor, slot: Any = average.slot) -> Tensor:
            if isinstance(tensor, AveragedGradient):
                return tensor.average.fragment()
            return tensor if tensor.ndim == 0 else slot.own_part(tensor.expand(slot.shape))

        args, kwargs = tree_map_only(Tensor, fragment_of, whole)
        call(args, kwargs)
        average.set_fragment(args[0])
        average.note(name, [leaf for leaf in tree_leaves(whole) if isinstance(leaf, int | float)])
    measure(averages)


def _on_whole_tensors(func: Any, call: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    wholes: dict[ReducedGradient, Tensor] = {}
    originals: dict[int, Tensor] = {}

    def gathered(tensor: AveragedGradient) -> Tensor:
        if tensor.average not in wholes:
            wholes[tensor.average] = tensor.average.gather(tensor.dtype)
        view = wholes[tensor.average].as_strided(
            tensor.shape, tensor.stride(), tensor.storage_offset()
        )
        originals[id(view)] = tensor
        return view

    plain = tree_map_only(AveragedGradient, gathered, (args, kwargs))
    result = call(*plain)
    given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
    written = [
        given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write
    ]
    if func.namespace == "c10d":  # Collectives write without saying so, and may still be running.
        torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()  # type: ignore[attr-defined]
        written = list(args)
    edited = dict.fromkeys(
        x.average for x in tree_leaves(written) if isinstance(x, AveragedGradient)
    )
    for average in edited:
        average.set_fragment(wholes[average][slice(*average.slot.part.span)])
        average.note(func._opname)
    if edited:
        measure(list(edited))
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _unscale(func: Any, grads: Sequence[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """Serves torch's GradScaler. The norm is finite exactly when all elements are."""
    averages = [grad.average for grad in grads if isinstance(grad, AveragedGradient)]
    if others := [grad for grad in grads if not isinstance(grad, AveragedGradient)]:
        func(others, found_inf, inverse)
    found_inf.masked_fill_(~norms_of(averages).sum().isfinite(), 1)
    scale(averages, inverse)
