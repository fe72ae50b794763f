"""A weight at stage 3: a tensor of the full shape, whose values are fetched when they are used.

A view of one holds no memory either. Autograd saves those, so backward fetches again by itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sharded_optim._torch.autograd import kept_by_running_function
from sharded_optim._torch.modes import (
    is_compiler_at_work,
    is_in_autocast,
    never_compiled,
    unobserved,
)
from sharded_optim._torch.subclasses import (
    TO_COPY,
    forbid_raw_pointers,
    is_one_call_a_tensor,
    name_of,
    schema_of,
    written_by,
)
from sharded_optim._torch.tensors import tree_leaves
from sharded_optim.layout.order import is_dense, memory_order
from sharded_optim.sharding.stand_in import Geometry, StandIn
from sharded_optim.weights.division import Lease
from sharded_optim.weights.shard import Shard
from sharded_optim.weights.source import DividedSource, Source, TracedSource

aten = torch.ops.aten
OWN_ATTRIBUTES = "source", "home"
_PLAIN_VIEWS = {aten.t.default, aten.detach.default, aten.alias.default}
_NEED_NO_VALUES = {
    *(f"{kind}_like" for kind in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"new_{kind}" for kind in ("empty", "empty_strided", "zeros", "ones", "full")),
    *("is_same_size", "is_pinned", "record_stream"),
}
_REPLACE_ALL_VALUES = {"copy_", "fill_", "zero_", "normal_", "uniform_"}


class _Effect(Enum):
    VIEWS = auto()
    READS = auto()
    WRITES = auto()
    NEEDS_NO_VALUES = auto()
    ONE_BY_ONE = auto()


@cache
def _effect_of(func: Any) -> _Effect:
    if func.is_view or torch.Tag.inplace_view in func.tags:
        return _Effect.VIEWS
    if name_of(func) in _NEED_NO_VALUES:
        return _Effect.NEEDS_NO_VALUES
    if name_of(func).startswith("_foreach_"):
        return _Effect.ONE_BY_ONE
    return _Effect.WRITES if _writes(func) else _Effect.READS


def _writes(func: Any) -> bool:
    return schema_of(func).is_mutable or (func.namespace == "c10d" and name_of(func) != "send")


class Home(NamedTuple):
    """The shard that a weight belongs to, even while the script has cast or moved the weight."""

    lease: Lease
    shard: Shard
    like: Tensor


class DividedWeight(StandIn):
    source: Source
    home: Home | None = None  # Its views have none.
    subject = "at stage 3, a weight"
    has_views_of_other_types = True

    @staticmethod
    def __new__(cls: Any, source: Source, like: Tensor | Geometry) -> Any:
        return forbid_raw_pointers(StandIn.__new__(cls, source, like))

    @classmethod
    def at(cls, home: Home) -> DividedWeight:
        weight = cls(DividedSource(home.lease, home.shard), home.like)
        weight.home = home
        return weight

    @property
    def shard(self) -> Shard | None:
        """None for a view, and for a weight that the script has cast or moved since."""
        return None if self.home is None else self.source.shard

    def full_tensor(self) -> Tensor:
        """Return a whole, plain copy. Any rank may call it alone."""
        return self.clone()

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        effect, kwargs = _effect_of(func), kwargs or {}
        if effect is _Effect.READS:
            cast = _lazily_cast(args[0], kwargs) if func is TO_COPY else None
            return _call(func, args, kwargs, _values_of) if cast is None else cast
        if effect is _Effect.VIEWS:
            return cls._view(func, types, args, kwargs)
        if effect is _Effect.NEEDS_NO_VALUES:
            return _call(func, args, kwargs, _blank_like)
        if effect is _Effect.ONE_BY_ONE and is_one_call_a_tensor(func, args) and len(args[0]) > 1:
            return _one_by_one(func, args, kwargs)
        return _edit(func, args, kwargs)

    @classmethod
    def _view(cls, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        viewed = args[0]
        if type(viewed) is not cls:  # As in `x.view_as(weight)` in inference mode.
            return _call(func, args, kwargs, _values_of)
        shard = viewed.source.shard
        if shard is not None and shard.holds and torch.Tag.inplace_view not in func.tags:
            return _call(func, args, kwargs, _exposed)
        if func in _PLAIN_VIEWS and shard is not None and not torch.is_inference_mode_enabled():
            return cls(viewed.source, _plain_view(func, Geometry.of(viewed)))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def as_meta(self) -> Tensor:
        flat = torch.empty(self.source.numel, dtype=self.source.dtype, device="meta")
        return self.within(flat)

    def within(self, whole: Tensor) -> Tensor:
        return super().within(whole if whole.dtype == self.dtype else whole.view(self.dtype))

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        """As in torch, aliases keep the old values. With another type, shape or device the weight
        is whole on this rank from now on, until it gets the first ones back."""
        home, is_ours = self.home, isinstance(values, DividedWeight)
        if is_ours and values.source is self.source and Geometry.of(values) == Geometry.of(self):  # type: ignore[attr-defined]
            return
        giver = values.source if isinstance(values, DividedWeight) else None
        if home is not None and isinstance(self.source, DividedSource):
            self.source.become_copy()
        values = values.detach().clone() if is_ours else values.detach()
        fits = home and (values.shape, values.dtype) == (home.like.shape, home.like.dtype)
        if home and fits and values.device == home.lease.division.device:
            self.show(DividedSource(home.lease, home.shard), home.like)
            self.data.copy_(values)
            if isinstance(giver, DividedSource) and isinstance(self.source, DividedSource):
                self.source.refuse_parting_from(giver)
        else:
            count = values.untyped_storage().nbytes() // values.itemsize
            self.show(Source(values.as_strided((count,), (1,), 0)), values)

    def show(self, source: Source, like: Tensor) -> None:
        with torch.inference_mode(self.is_inference()):
            Tensor.data.__set__(self, DividedWeight(source, like))  # type: ignore[attr-defined]
        self.source = source

    def data_ptr(self) -> int:
        """Addresses also tell tensors apart, so outside an autograd function they last long."""
        if (kept := kept_by_running_function()) is None:
            return _exposed(self).data_ptr()
        kept.append(values := _values_of(self))
        return values.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        if isinstance(self.source, TracedSource) or is_compiler_at_work():
            return super().untyped_storage()
        return _exposed(self).untyped_storage()[: _extent(self) * self.itemsize]

    def numpy(self, *, force: bool = False) -> Any:
        return _exposed(self).requires_grad_(self.requires_grad).numpy(force=force)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), self._plain(self.device))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """On the host, since a file's tensors are all held until it is written."""
        return self._plain(torch.device("cpu")).__reduce_ex__(protocol)

    def _plain(self, device: torch.device) -> Tensor:
        values = _values_of(self).to(device, copy=True)
        is_parameter = isinstance(self, nn.Parameter)
        return (nn.Parameter if is_parameter else Tensor.requires_grad_)(values, self.requires_grad)

    @property
    def handle(self) -> Tensor:
        return self.source.handle

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        """Nothing in it tells layers apart, so one that is compiled serves all that are like it."""
        source = self.source
        traced = source.numel, source.dtype, source.device
        return ["handle"], (traced, self.storage_offset(), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, shape: Any, strides: Any) -> DividedWeight:
        traced, offset, dtype = context
        like = Geometry(shape, strides, offset, dtype)
        return DividedWeight(TracedSource(inner["handle"], *traced), like)


@lru_cache(maxsize=4096)
def _plain_view(func: Any, of: Geometry) -> Geometry:
    """Each linear layer makes two a pass, and a meta tensor takes longer than the rest of that."""
    last = sum((size - 1) * step for size, step in zip(of.shape, of.strides, strict=True) if size)
    with unobserved():
        flat = torch.empty(of.offset + last + 1, dtype=of.dtype, device="meta")
        return Geometry.of(func(flat.as_strided(*of[:3])))


def _extent(view: DividedWeight) -> int:
    """The elements of the weight that it is a view of, without their padding."""
    shard = view.source.shard
    numel = view.source.numel if shard is None else shard.numel
    return numel * view.source.dtype.itemsize // view.itemsize


def _values_of(view: DividedWeight) -> Tensor:
    return view.within(view.source.read())


def _exposed(view: DividedWeight) -> Tensor:
    return view.within(view.source.expose())


def _blank_like(view: DividedWeight) -> Tensor:
    """Its memory is never touched."""
    return torch.empty_like(view.as_meta(), device=view.device)


def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any], plain: Callable[..., Any]) -> Any:
    options = {key: _converted(value, plain) for key, value in kwargs.items()}
    return func(*[_converted(value, plain) for value in args], **options)


def _converted(value: Any, plain: Callable[..., Any]) -> Any:
    if type(value) is DividedWeight:
        return plain(value)
    return [_converted(x, plain) for x in value] if type(value) in (list, tuple) else value


def _lazily_cast(view: DividedWeight, kwargs: dict[str, Any]) -> Tensor | None:
    """Autograd would keep autocast's copy of every weight until backward."""
    dtype, source = kwargs.get("dtype"), view.source
    if dtype not in (torch.bfloat16, torch.float16) or view.dtype != torch.float32:
        return None
    stays = kwargs.get("device") in (None, view.device) and source.dtype == view.dtype
    keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
    is_traced = isinstance(source, TracedSource)
    if not (stays and keeps_layout and (is_traced or is_in_autocast()) and _is_dense(view)):
        return None
    like = Geometry.of(view)._replace(dtype=dtype)
    cast = source.cast(dtype)
    return None if cast is None else DividedWeight(cast, like)


def _is_dense(view: DividedWeight) -> bool:
    return view.is_contiguous() or is_dense(meta := view.as_meta(), memory_order(meta))


def _one_by_one(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Or all weights would be whole at once."""
    results: list[Tensor] = []
    for at in range(len(args[0])):
        each = (arg[at : at + 1] if isinstance(arg, list | tuple) else arg for arg in args)
        results += func(*each, **kwargs) or ()
    return results if schema_of(func).returns else None


def _edit(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    written = [x for x in written_by(func, args, kwargs) if isinstance(x, DividedWeight)]
    views = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, DividedWeight)]
    wholes: dict[Source, Tensor] = {}
    for view in written:
        is_only = sum(each.source is view.source for each in views) == 1
        is_all = is_only and view.numel() == _extent(view) and _is_dense(view)
        if view.source not in wholes:
            wholes[view.source] = view.source.take(
                needs_values=not (is_all and name_of(func) in _REPLACE_ALL_VALUES)
            )
    originals: dict[int, Tensor] = {}

    def plain(view: DividedWeight) -> Tensor:
        values = view.within(wholes[view.source]) if view.source in wholes else _values_of(view)
        originals[id(values)] = view
        return values

    result = _call(func, args, kwargs, plain)
    if func.namespace == "c10d" and (work := tree_leaves(result)[-1]) is not None:
        torch.distributed.Work.unbox(work).wait()  # type: ignore[attr-defined]
    for source, whole in wholes.items():
        source.note_edit(whole)
    if isinstance(result, tuple):
        return tuple(originals.get(id(each), each) for each in result)
    return originals.get(id(result), result)
