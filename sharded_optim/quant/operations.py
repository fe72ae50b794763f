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
from torch.utils._pytree import tree_leaves, tree_map_only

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

    values_: Tensor
    label: str
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, values: Tensor, label: str) -> Tensor:
        layout = values.shape, values.stride(), values.storage_offset()
        self: Any = Tensor._make_wrapper_subclass(
            cls, *layout, dtype=values.dtype, device=values.device
        )
        self.values_, self.label = values, label
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_values(func, args, kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.values_)


def _values(tensor: Any) -> Tensor:
    is_weight = isinstance(tensor, Weight)
    return tensor.dequantize().to(tensor.dtype).view(tensor.shape) if is_weight else tensor.values_


def _refuse_write(label: str, how: object) -> NoReturn:
    raise RuntimeError(
        f"{label} is quantized, so {how} cannot change it in place. Train it with an optimizer of "
        "sharded_optim, which keeps a master for it, or call dequantize_linears first"
    )


@_implements(FALLBACK)
def _on_values(func: Any, args: Sequence[Any], kwargs: dict[str, Any] | None) -> Any:
    kwargs, ours = kwargs or {}, (Weight, _Snapshot)
    for place, argument in enumerate(func._schema.arguments):
        given = args[place] if place < len(args) else kwargs.get(argument.name)
        writes = argument.alias_info is not None and argument.alias_info.is_write
        for tensor in tree_leaves(given) if writes or func.namespace == "c10d" else ():
            if isinstance(tensor, ours):
                _refuse_write(tensor.label, func)
    values, options = tree_map_only(ours, _values, (args, kwargs))
    result = func(*values, **options)
    if func.is_view:
        return tree_map_only(Tensor, lambda view: _Snapshot.of(view, args[0].label), result)
    return result


@_implements(aten.detach.default, aten.alias.default)
def _alias(weight: Weight) -> Weight:
    return weight.like(shape=tuple(weight.shape))


@_implements(aten.view.default)
def _view(weight: Weight, shape: Sequence[int]) -> Any:
    return _alias(weight) if tuple(shape) == weight.shape else NotImplemented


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


@_implements(aten.slice.Tensor)
def _slice(weight: Weight, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    start, end, _ = slice(start, end).indices(weight.shape[dim])
    (codes, scales, statistics), quantizer = weight.contents, weight.quantizer
    if step != 1 or (dim % 2 and (start % quantizer.group or end % quantizer.group)):
        return NotImplemented
    if dim % 2:
        codes = codes[:, start // quantizer.packing : end // quantizer.packing]
    else:
        codes, scales = codes[start:end], scales[start:end] if quantizer.per_row else scales
    return weight.like((codes, scales, statistics), rows_of_parent=len(weight))


@_implements(aten.split.Tensor)
def _split(weight: Weight, size: int, dim: int = 0) -> list[Weight]:
    if dim % 2 and size % (group := weight.quantizer.group):
        raise ValueError(
            f"{weight.label} is quantized in groups of {group} inputs, which do not divide the "
            f"local width {size}"
        )
    return [_slice(weight, dim, at, at + size) for at in range(0, weight.shape[dim], size)]


@_implements(aten.new_zeros.default)
def _new_shard(weight: Weight, shape: Sequence[int], **options: Any) -> Any:
    """FSDP2 copies its shard into this."""
    if len(shape) != 2 or options.get("dtype") not in (None, weight.dtype):
        return NotImplemented
    if shape[1] != weight.shape[1]:
        raise ValueError(f"{weight.label} is quantized, so FSDP2 can shard it only by rows")
    codes, scales, statistics = weight.contents
    scales = scales.new_zeros(shape[0]) if weight.quantizer.per_row else scales.clone()
    inner = codes.new_zeros(shape[0], codes.shape[1]), scales, statistics.clone()
    return weight.like(inner, rows_of_parent=None)


@_implements(aten.constant_pad_nd.default)
def _pad(weight: Weight, margins: Sequence[int], value: float = 0) -> Any:
    """DTensor pads uneven parts while it scatters them."""
    left, right, top, bottom = (*margins, 0, 0)[:4]
    (codes, scales, statistics), quantizer = weight.contents, weight.quantizer
    if left or top or value or right % quantizer.group:
        return NotImplemented
    more = right // quantizer.packing * codes.element_size()
    codes = pad(codes.view(torch.uint8), (0, more, 0, bottom)).view(codes.dtype)
    scales = with_rows(scales, len(codes)) if quantizer.per_row else scales
    return weight.like((codes, scales, statistics))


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
        if work is not None:
            torch.distributed.Work.unbox(work).wait()
    return outputs, work


@_implements(aten.copy_.default)
def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(target, Weight):
        return NotImplemented
    quantizer = target.quantizer
    is_alike = isinstance(source, Weight) and source.quantizer.name == quantizer.name
    if is_alike and source.shape == target.shape:
        values = source.contents
    elif target.rows_of_parent is None:
        wide = source.dequantize() if isinstance(source, Weight) else source
        wide = wide.to(target.device, torch.float32).expand(target.shape).contiguous()
        if not wide.isfinite().all():
            raise ValueError(f"{target.label} cannot be quantized from non-finite values")
        maxima = quantizer.maxima(wide)
        scales = quantizer.scales(maxima if quantizer.per_row else maxima.amax(0, keepdim=True))
        values = quantizer.quantize(wide, scales[:, None]), scales, target.contents[2]
    else:
        raise RuntimeError(
            f"this is a part of {target.label}, whose scales depend on the other parts: load "
            "unquantized values before quantize_linears"
        )
    for kept, value in zip(target.contents, values, strict=True):
        kept.copy_(value)
    torch.autograd.graph.increment_version(target.contents)  # Tells the optimizer.
    return target
