"""What torch's operators do to a quantized weight.

Moving, copying and splitting keep the codes. Whatever else only reads gets the dequantized
values, and whatever else writes is refused, since it would be lost.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from sharded_optim._torch.subclasses import NO_TORCH_FUNCTION, make_wrapper, schema_of
from sharded_optim._torch.tensors import tree_leaves, tree_map_only
from sharded_optim.quant.weight import FALLBACK, OPERATIONS, QuantizedWeight, with_rows

aten, c10d = torch.ops.aten, torch.ops.c10d
Weight = QuantizedWeight


def _implements(*operators: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        OPERATIONS.update(dict.fromkeys(operators, function))
        return function

    return register


class _Snapshot(Tensor):
    """Stands for a view that codes cannot express, so that a write to it can be refused."""

    source: Tensor  # Its values, or a weight that it only reshapes.
    label: str
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def of(cls, base: Any, view: Tensor) -> Tensor:
        """`view` has the values, or on the meta device only a new shape for `base`."""
        layout = view.shape, view.stride(), view.storage_offset()
        with torch.inference_mode(base.is_inference()):
            self: Any = make_wrapper(cls, *layout, dtype=view.dtype, device=base.device)
        self.source, self.label = base if view.is_meta else view, base.label
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(func, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_values(self))


def _values(tensor: Any) -> Tensor:
    source = tensor.source if isinstance(tensor, _Snapshot) else tensor
    if not isinstance(source, Weight):
        return source
    return source.dequantize().to(tensor.dtype).reshape(tensor.shape)


def _refuse_write(label: str, how: object) -> NoReturn:
    raise RuntimeError(
        f"{label} is quantized, so {how} cannot change it in place. Train it with an optimizer of "
        "sharded_optim, which keeps a master for it, or call dequantize_linears first"
    )


@_implements(FALLBACK)
def _on_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    kwargs, ours = kwargs or {}, (Weight, _Snapshot)
    # There torch leaves operators such as `to` whole, which it otherwise builds from simpler ones.
    if torch.is_inference_mode_enabled() and (
        (result := func.decompose(*args, **kwargs)) is not NotImplemented
    ):
        return result
    for place, argument in enumerate(schema_of(func).arguments):
        given = args[place] if place < len(args) else kwargs.get(argument.name)
        writes = argument.alias_info is not None and argument.alias_info.is_write
        if writes or func.namespace == "c10d":
            for tensor in tree_leaves(given):
                if isinstance(tensor, ours):
                    _refuse_write(tensor.label, func)
    values, options = tree_map_only(ours, _values, (args, kwargs))
    result = func(*values, **options)
    if func.is_view:
        return tree_map_only(Tensor, lambda view: _Snapshot.of(args[0], view), result)
    return result


@_implements(aten.detach.default, aten.alias.default)
def _alias(weight: Weight) -> Weight:
    return weight.like(shape=tuple(weight.shape))


@_implements(aten.view.default)
def _view(weight: Weight, shape: Sequence[int]) -> Any:
    """FSDP2 keeps a flat view of each shard for good, so it must hold no values."""
    view = torch.empty(weight.shape, dtype=weight.dtype, device="meta").view(shape)
    return _alias(weight) if view.shape == weight.shape else _Snapshot.of(weight, view)


@_implements(aten.as_strided.default)
def _first_rows(weight: Weight, shape: Any, strides: Any, offset: int | None = None) -> Any:
    width = weight.shape[1]
    if offset or list(shape[1:]) != [width] or list(strides) != [width, 1]:
        return NotImplemented
    return _slice(weight, 0, 0, shape[0]).like(rows_of_parent=None)


@_implements(aten.clone.default)
def _clone(weight: Weight, **_: Any) -> Weight:
    return weight.like([t.clone(memory_format=torch.contiguous_format) for t in weight.contents])


@_implements(aten._to_copy.default)
def _to(weight: Weight, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        return NotImplemented
    inner = [tensor.to(device or weight.device, copy=True) for tensor in weight.contents]
    return weight.like(inner, dtype=dtype or weight.dtype)


@_implements(aten._pin_memory.default)
def _pin(weight: Weight, device: Any = None) -> Weight:
    return weight.like([tensor.pin_memory() for tensor in weight.contents])


@_implements(aten.is_pinned.default)
def _is_pinned(weight: Weight, device: Any = None) -> bool:
    return weight.codes.is_pinned()


@_implements(aten.slice.Tensor)
def _slice(weight: Weight, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    start, end, _ = slice(start, end).indices(weight.shape[dim])
    (codes, scales), quantizer = weight.contents, weight.quantizer
    if step != 1 or (dim % 2 and (start % quantizer.group or end % quantizer.group)):
        return NotImplemented
    if dim % 2:
        codes = codes[:, start // quantizer.packing : end // quantizer.packing]
        if size := quantizer._group_size:
            scales = scales[:, start // size : end // size]
    else:
        codes, scales = codes[start:end], scales[start:end] if quantizer.per_row else scales
    return weight.like((codes, scales), rows_of_parent=len(weight))


@_implements(aten.split.Tensor)
def _split(weight: Weight, size: int, dim: int = 0) -> list[Weight]:
    if dim % 2 and size % (group := weight.quantizer.group):
        raise ValueError(
            f"{weight.label} is quantized in groups of {group} inputs, which do not divide the "
            f"local width {size}: choose a group_size that does"
        )
    return [_slice(weight, dim, at, at + size) for at in range(0, weight.shape[dim], size)]


@_implements(aten.new_zeros.default)
def _new_shard(weight: Weight, shape: Sequence[int], **options: Any) -> Any:
    """FSDP2 copies its shard into this."""
    if len(shape) != 2 or options.get("dtype") not in (None, weight.dtype):
        return NotImplemented
    if shape[1] != weight.shape[1]:
        raise ValueError(f"{weight.label} is quantized, so FSDP2 can shard it only by rows")
    codes, scales = weight.contents
    per_row = weight.quantizer.per_row
    scales = scales.new_zeros(shape[0], *scales.shape[1:]) if per_row else scales.clone()
    inner = codes.new_zeros(shape[0], codes.shape[1]), scales
    return weight.like(inner, rows_of_parent=None)


@_implements(aten.constant_pad_nd.default)
def _pad(weight: Weight, margins: Sequence[int], value: float = 0) -> Any:
    """DTensor pads uneven parts while it scatters them."""
    left, right, top, bottom = (*margins, 0, 0)[:4]
    (codes, scales), quantizer = weight.contents, weight.quantizer
    if left or top or value or right % quantizer.group:
        return NotImplemented
    more = right // quantizer.packing * codes.element_size()
    codes = pad(codes.view(torch.uint8), (0, more, 0, bottom)).view(codes.dtype)
    scales = with_rows(scales, len(codes)) if quantizer.per_row else scales
    if quantizer._group_size:
        scales = pad(scales, (0, right // quantizer._group_size))
    return weight.like((codes, scales))


@_implements(aten.empty_like.default)
def _empty_part(weight: Weight, **options: Any) -> Any:
    """DTensor scatters into this. For a whole weight, scripts expect an ordinary tensor."""
    is_part = weight.rows_of_parent is not None and options.get("dtype") is None
    return _clone(weight) if is_part else NotImplemented


def _as_bytes(weight: Weight) -> list[Tensor]:
    return [tensor.view(torch.uint8) for tensor in weight.contents]


@_implements(c10d.scatter_.default)
def _scatter(outputs: Any, inputs: Any, *options: Any) -> tuple[Any, Any]:
    sources = [_as_bytes(_clone(part)) for parts in inputs for part in parts]
    for number, target in enumerate(_as_bytes(outputs[0])):
        parts = [[source[number] for source in sources]] if sources else []
        _, work = c10d.scatter_([target], parts, *options)
        _wait_for(work)
    torch.autograd.graph.increment_version(outputs[0].contents)
    return outputs, work


@_implements(c10d.broadcast_.default)
def _broadcast(weights: Any, *options: Any) -> Any:
    if not isinstance(weights[0], Weight):
        return NotImplemented
    dense = _clone(weights[0])
    for tensor in _as_bytes(dense):
        _, work = c10d.broadcast_([tensor], *options)
        _wait_for(work)
    _copy(weights[0], dense)
    return weights, work


def _wait_for(work: Any) -> None:
    if work is not None and (unboxed := torch.distributed.Work.unbox(work)) is not None:
        unboxed.wait()


@_implements(aten.copy_.default)
def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(target, Weight):
        return NotImplemented
    origin = target.origin
    replaces_origin = origin.has_values and target.shape == origin.shape
    is_alike = isinstance(source, Weight) and source.quantizer.name == target.quantizer.name
    if is_alike and source.shape == target.shape:
        values = source.contents
        if replaces_origin and source.origin is not origin and not _has_codes_of(target, source):
            origin.replace_values(None)
    elif target.rows_of_parent is None or target.quantizer._group_size:
        wide = source.dequantize() if isinstance(source, Weight) else source
        wide = _values(wide).expand(target.shape)
        if wide.dtype == target.dtype and torch.equal(wide.to(target.device), _values(target)):
            return target  # DDP writes back what it has read, and rounding again would move codes.
        values = target.quantize_alike(wide).contents
        if replaces_origin and target.requires_grad:
            origin.replace_values(wide.detach().to("cpu", copy=True))
    else:
        raise RuntimeError(
            f"this is a part of {target.label}, whose scales depend on the other parts: load "
            "unquantized values before quantize_linears"
        )
    for kept, value in zip(target.contents, values, strict=True):
        kept.copy_(value)
    torch.autograd.graph.increment_version(target.contents)  # Tells the optimizer.
    return target


def _has_codes_of(weight: Weight, other: Weight) -> bool:
    ours, theirs = (each.codes.view(torch.uint8) for each in (weight, other))
    return torch.equal(ours, theirs.to(ours.device))
