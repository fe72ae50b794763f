"""The base of tensors that have a whole tensor's shape, while its values lie on several ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from sharded_optim._torch.subclasses import NO_TORCH_FUNCTION, make_wrapper, name_of
from sharded_optim._torch.tensors import tree_leaves, tree_map_only


class Geometry(NamedTuple):
    """What makes a view of flat memory."""

    shape: Sequence[int]
    strides: Sequence[int]
    offset: Any
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Geometry:
        return cls(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)


class StandIn(Tensor):
    """It has no memory. A view of one is one too, whose strides refer to the whole tensor's."""

    source: Any  # Where the values come from. It has a `device`, and the whole tensor's `numel`.
    subject: str  # What it is called in errors.
    has_views_of_other_types = False
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls: Any, source: Any, like: Tensor | Geometry) -> Any:
        """`like` may be a meta tensor."""
        shape, strides, offset, dtype = like if type(like) is Geometry else Geometry.of(like)  # type: ignore[arg-type]
        made: Any = make_wrapper(cls, shape, strides, offset, dtype=dtype, device=source.device)
        made.source = source
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(
                f"{cls.subject} cannot be given another shape or memory, as by {name_of(func)}(): "
                "assign a new tensor in its place"
            )
        if not func.is_view:
            return cls.run(func, args, kwargs)
        # In inference mode `to` and `reshape` arrive whole, and may or may not be views.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        viewed, *rest = args
        views = func(viewed.as_meta(), *rest, **kwargs)
        is_retyped = any(view.dtype != viewed.dtype for view in tree_leaves(views))
        if is_retyped and not cls.has_views_of_other_types:
            raise RuntimeError(f"{cls.subject} cannot be viewed as another dtype: clone it")
        with torch.inference_mode(viewed.is_inference()):
            return tree_map_only(Tensor, viewed.viewed_as, views)

    @classmethod
    def run(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Does an operation that is no view."""
        raise NotImplementedError

    def viewed_as(self, like: Tensor) -> Self:
        return type(self)(self.source, like)

    def as_meta(self) -> Tensor:
        return self.within(torch.empty(self.source.numel, dtype=self.dtype, device="meta"))

    def within(self, whole: Tensor) -> Tensor:
        """The same view of `whole`, which is flat and in the order of the tensor's memory."""
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def data_ptr(self) -> int:
        raise RuntimeError(f"{self.subject} has no memory that a kernel could read: clone it")

    def numpy(self, *, force: bool = False) -> Any:
        values = self.clone().numpy(force=force)
        values.flags.writeable = False  # A write would reach only this copy.
        return values

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if self.ndim == 0 else format(repr(self), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"
