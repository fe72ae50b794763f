"""Turns a model's linear layers into quantized ones, and back."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

import sharded_optim.quant.operations  # noqa: F401 (registers them)
from sharded_optim._torch.tensors import as_dtensor_like, local_of
from sharded_optim.checkpoint.source import SavedWeight
from sharded_optim.devices import return_freed_memory
from sharded_optim.engine import parameters
from sharded_optim.formats.floats import BLOCK
from sharded_optim.layout.box import Box
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.model import loading
from sharded_optim.options import require_choice
from sharded_optim.quant import coding
from sharded_optim.quant.linear import (
    Fp8Backward,
    QuantizedLayer,
    QuantizedLinear,
    largest_over,
    split_groups,
)
from sharded_optim.quant.origin import Origin
from sharded_optim.quant.protocol import Quantizer
from sharded_optim.quant.schemes import KINDS, WEIGHT_ONLY, Scheme, scheme_named
from sharded_optim.quant.selection import (
    Census,
    Include,
    NoLayerError,
    is_ordinary,
    managed_by_fsdp,
    select_layers,
    tied_weights,
)
from sharded_optim.quant.weight import OWN_ATTRIBUTES, QuantizedWeight
from sharded_optim.sharding.resharding import put_shards_back
from sharded_optim.weights import tensor as divided

DEFAULT_GROUP_SIZE = 32
_SIZES = [2**power for power in range(BLOCK.bit_length())]
_OF_TYPES = *OWN_ATTRIBUTES, *divided.OWN_ATTRIBUTES, "_is_param"  # No marks of a script's.
_log = logging.getLogger("sharded_optim")


@torch.no_grad()
def quantize_linears(
    model: nn.Module,
    scheme: str | Quantizer = "a8w8",
    hadamard: int | None = None,
    include: Include | None = None,
    *,
    group_size: int | Literal["auto"] | None = "auto",
    weights: str | os.PathLike[str] | None = None,
    fp8_backward: str | None = None,
    fp8_grad_dtype: torch.dtype = torch.float8_e5m2,
    model_group: dist.ProcessGroup | None = None,
) -> nn.Module:
    """Keep the weights of linear layers as codes and scales, in place. Returns the model.

    Call it before `fully_shard` and before building the optimizer. On layers that are already
    split it is collective. If it raises, the model is unchanged.

    A weight that requires a gradient keeps its wide values in host memory until its master has
    started from them, so freeze a model that is only to be served. One that is frozen later gives
    them up in its next forward pass, unless an optimizer trains it.

    Args:
        scheme: "a8w8", "a8w4", "fp8", the weight-only "w8" or "w4", or a `Quantizer`.
        hadamard: rotate weights and inputs in blocks of this size, a power of two up to 256.
        include: a predicate on (name, module), or endings of names such as "q_proj". The default
            is every layer but the output head, tied weights and LoRA's factors.
        group_size: so many neighbours in a row of the weight, or in a token's input, share a scale.
            A power of two up to 256, or None for a scale for each row and token. "auto" is 32,
            or less where a layer's width needs it, and gives way to saved codes without groups.
        weights: a safetensors file, a folder that `save_pretrained` wrote, or a checkpoint. They
            are read a layer at a time, so the model may be on the meta device. Collective.
            Masters start from the wide values in safetensors files, which take no memory.
        fp8_backward: under "fp8", compute the gradient of the "input", the "weight" or "both" in
            fp8 as well.
        fp8_grad_dtype: the type of the output's gradient there: e5m2 or e4m3fn.
        model_group: the ranks across which weights with `tensor_model_parallel` are split.
    """
    put_shards_back(model)
    layers = layers_for(model, scheme, group_size, include)
    try:
        is_auto = group_size == "auto"
        quantizer = _quantizer(scheme, hadamard, None if is_auto else group_size)
        fp8 = _fp8_backward(quantizer, layers, fp8_backward, fp8_grad_dtype)
    except ValueError as error:
        raise ValueError(f"{_label(next(iter(layers)))} cannot be quantized: {error}") from None
    boxes = {name: _box_of(layer.weight, model_group) for name, layer in layers.items()}
    quantizers = dict.fromkeys(layers, quantizer)
    if is_auto and isinstance(scheme, str) and not fp8_backward:
        for name, layer in layers.items():
            size = default_group_size(layer, scheme, boxes[name].whole)
            quantizers[name] = Scheme(scheme, hadamard or 1, size, is_default=True)
    _require_convertible(model, layers, quantizers, model_group, is_loading=weights is not None)
    reading: Any = nullcontext({}) if weights is None else loading.matched(model, weights)
    with reading as found:
        loaded = {} if weights is None else _read_layers(layers, found, quantizers, weights)
        for name, layer in layers.items():
            quantized = loaded.get(name)
            if quantized is None:
                quantized = _quantize(layer.weight, quantizers[name], _label(name), model_group)
                quantized.origin = _origin_on_host(layer, local_of(layer.weight), boxes[name])
            declared = split_groups(layer.weight, model_group)
            _replace_weight(layer, quantized, f"{_label(name)} was quantized")
            layer.__class__ = QuantizedLinear if isinstance(layer, nn.Linear) else _conv1d()
            vars(layer).update(_fp8=fp8, _declared_groups=declared)
        if found:
            loading.fill(model, found, torch.device("cpu"))
    return_freed_memory()
    _report(model, is_own_choice=include is not None)
    return model


def layers_for(
    model: nn.Module, scheme: object, group_size: object, include: Include | None
) -> dict[str, Any]:
    """Returns the layers to quantize. Unless a size of groups is given, a8w8, a8w4 and fp8 take
    `Conv1D` only if no `nn.Linear` is chosen: checkpoints hold a mixed model's `Conv1D` wide."""
    if not isinstance(group_size, int) and scheme not in WEIGHT_ONLY:
        with suppress(NoLayerError):
            return select_layers(model, include, with_conv1d=False)
    return select_layers(model, include)


def default_group_size(layer: nn.Module, scheme: str, shape: torch.Size) -> int:
    """Returns 0 where no group fits. `shape` is the whole weight's, so a split does not matter."""
    rows, width = shape
    groups_rows = not isinstance(layer, nn.Linear) and scheme not in WEIGHT_ONLY
    size = math.gcd(DEFAULT_GROUP_SIZE, width, rows if groups_rows else 0)
    return size if size > 1 else 0


@torch.no_grad()
def dequantize_linears(model: nn.Module) -> nn.Module:
    """Make quantized layers ordinary ones with the values of their codes, in place."""
    put_shards_back(model)
    layers = {n: m for n, m in model.named_modules() if isinstance(m, QuantizedLayer)}
    managed = managed_by_fsdp(layers.values())
    for name, layer in layers.items():
        if id(layer.weight) in managed:
            raise ValueError(
                f"FSDP2 has sharded {_label(name)}, and cannot give it back: each weight's "
                "full_tensor() is dequantized, and `sharded-optim export` reads a checkpoint"
            )
    for name, layer in layers.items():
        weight = local_of(layer.weight)
        values = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
        _replace_weight(layer, values.to(weight.dtype), f"{_label(name)} was dequantized")
        layer.__class__ = type(layer).__bases__[-1]
        for key in ("_fp8", "_declared_groups"):
            vars(layer).pop(key, None)
    return model


def _label(name: str) -> str:
    return f"layer {name!r}" if name else "the layer"


def _conv1d() -> type[QuantizedLayer]:
    from sharded_optim.quant.conv1d import QuantizedConv1D  # It needs Transformers.

    return QuantizedConv1D


def _report(model: nn.Module, is_own_choice: bool) -> None:
    if dist.is_initialized() and dist.get_rank() > 0:
        return
    census = Census.of(model)
    _log.log(logging.WARNING if census.passed_over and not is_own_choice else logging.INFO, census)


def _box_of(weight: Any, model_group: dist.ProcessGroup | None) -> Box:
    """Collective where a split is declared. Finds this rank's part in the whole weight."""
    whole, offsets = list(weight.shape), [0, 0]
    sizes = list(whole)
    for number, placement in enumerate(getattr(weight, "placements", ())):
        if placement.is_shard():
            mesh, dim = weight.device_mesh, placement.dim
            size = ceil_div(sizes[dim], mesh.size(number))
            start = min(size * mesh.get_local_rank(number), sizes[dim])
            sizes[dim], offsets[dim] = min(size, sizes[dim] - start), offsets[dim] + start
    if model_group is not None and getattr(weight, "tensor_model_parallel", False):
        dim, by_rank = weight.partition_dim, [0] * model_group.size()
        dist.all_gather_object(by_rank, whole[dim], model_group)
        whole[dim], offsets[dim] = sum(by_rank), sum(by_rank[: model_group.rank()])
    return Box(torch.Size(whole), torch.Size(sizes), tuple(offsets))


def _origin_on_host(layer: Any, values: Tensor, box: Box) -> Origin:
    may_train = layer.weight.requires_grad and not torch.is_inference_mode_enabled()
    return Origin(values.shape, box.offsets, on_host=values.detach().cpu() if may_train else None)


def _quantizer(scheme: str | Quantizer, hadamard: int | None, group_size: Any) -> Quantizer:
    if not isinstance(scheme, Quantizer):
        require_choice("scheme", scheme, list(KINDS))
        require_choice("hadamard", hadamard, [None, *_SIZES])
        require_choice("group_size", group_size, ["auto", None, *_SIZES[1:]])
        return Scheme(scheme, hadamard or 1, int(group_size or 0))
    if hadamard is not None or group_size is not None:
        option = "group_size" if hadamard is None else "hadamard"
        raise ValueError(f"{option} applies only to the built-in schemes")
    if not isinstance(getattr(scheme, "name", None), str):
        raise ValueError(f"{type(scheme).__name__} needs a name")
    if not isinstance(scheme, Scheme) and scheme_named(scheme.name):
        raise ValueError(
            f"checkpoints would take {scheme.name!r} for the built-in scheme: rename it"
        )
    require_choice("group", scheme.group, _SIZES)
    require_choice("packing", scheme.packing, [n for n in _SIZES if n <= scheme.group])
    return scheme


def _fp8_backward(
    quantizer: Quantizer, layers: Mapping[str, Any], choice: str | None, dtype: torch.dtype
) -> Fp8Backward:
    require_choice("fp8_backward", choice, (None, "input", "weight", "both"))
    require_choice("fp8_grad_dtype", dtype, (torch.float8_e5m2, torch.float8_e4m3fn))
    fits = isinstance(quantizer, Scheme) and (quantizer.family, quantizer.group_size) == ("fp8", 0)
    if choice and not (fits and all(isinstance(layer, nn.Linear) for layer in layers.values())):
        raise ValueError('fp8_backward needs scheme="fp8", no group_size, and nn.Linear layers')
    return Fp8Backward(choice in ("input", "both"), choice in ("weight", "both"), dtype)


def _require_convertible(
    model: nn.Module,
    layers: Mapping[str, Any],
    quantizers: Mapping[str, Quantizer],
    model_group: dist.ProcessGroup | None,
    is_loading: bool,
) -> None:
    """Raises on all ranks that share a layer, or on none."""
    tied, managed = tied_weights(model), managed_by_fsdp(layers.values())
    problems, groups = [], dict[dist.ProcessGroup, None]()
    for name, layer in layers.items():
        weight, quantizer = layer.weight, quantizers[name]
        if id(weight) in managed:
            problem = "FSDP2 has sharded it. Quantize before fully_shard"
        elif isinstance(layer, QuantizedLayer):
            problem = "it is quantized already"
        elif not is_ordinary(layer):
            problem = "it is not a plain nn.Linear, and may use its weight in a way of its own"
        elif id(weight) in tied:
            problem = "its weight is tied to another module's"
        elif getattr(weight, "tensor_model_parallel", False) and model_group is None:
            problem = "it has tensor_model_parallel set. Pass the ranks of that as model_group"
        elif is_loading and any(split_groups(weight, model_group)):
            problem = "it is split. With weights=, quantize before splitting"
        elif _rounds_ragged_inputs(layer, quantizer):
            problem = f"groups of {quantizer.group} do not divide its {len(weight)} inputs"
        else:
            groups |= dict.fromkeys(g for kind in split_groups(weight, model_group) for g in kind)
            problem = _problem_with(local_of(weight), quantizer, is_loading)
        if problem:
            problems.append(f"{_label(name)} cannot be quantized: {problem}")
    for group in groups:
        by_rank: list[Any] = [None] * group.size()
        dist.all_gather_object(by_rank, problems[:1], group)
        problems = [problem for theirs in by_rank for problem in theirs]
    if problems:
        raise ValueError(problems[0])


def _rounds_ragged_inputs(layer: Any, quantizer: Quantizer) -> bool:
    """A `Conv1D` has its inputs along the rows, which the check of the width does not see."""
    if isinstance(layer, nn.Linear) or not isinstance(quantizer, Scheme):
        return False
    is_ragged = len(layer.weight) % max(quantizer.rotation, quantizer.group_size) > 0
    return is_ragged and quantizer.input_kind is not None


def _problem_with(weight: Tensor, quantizer: Quantizer, is_loading: bool = False) -> str:
    """If it `is_loading`, the weight's values are yet to come."""
    if weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its weight is {weight.dtype} on {weight.device}, not fp32, bf16 or fp16 values"
    if weight.is_meta and not is_loading:
        return "its weight is on meta, and has no values: pass weights="
    if weight.shape[1] % quantizer.group or not weight.shape[1]:
        return (
            f"{quantizer.name} takes weights in groups of {quantizer.group}, which do not divide "
            f"its local width {weight.shape[1]}. Choose a group_size and a hadamard that do"
        )
    if is_loading:
        return ""
    if not weight.isfinite().all():
        return "its weight has non-finite values"
    if isinstance(quantizer, Scheme):
        return ""
    # A trial that is thrown away: keeping every layer's codes beside its weight could fill a GPU.
    master = weight.detach().float().contiguous()
    maxima = quantizer.maxima(master)
    scales = quantizer.scales(maxima if quantizer.per_row else maxima.amax(0, keepdim=True))
    codes = quantizer.quantize(master, scales[:, None])
    shape = len(weight), weight.shape[1] // quantizer.packing
    count = len(weight) if quantizer.per_row else 1
    if (codes.shape, scales.shape, scales.dtype) != (shape, (count,), torch.float32):
        return (
            f"{quantizer.name} must give codes of shape {shape} and an fp32 scale for each maximum"
        )
    return ""


def _read_layers(
    layers: Mapping[str, Any],
    found: dict[str, SavedWeight],
    quantizers: Mapping[str, Quantizer],
    source: str | os.PathLike[str],
) -> dict[str, QuantizedWeight]:
    """Takes the layers' weights out of `found`, and reads one at a time."""
    can_read_again = loading.stays_readable(source)
    loaded = {}
    for name, layer in layers.items():
        saved, weight = found.pop(f"{name}.weight".removeprefix("."), None), layer.weight
        values = weight if saved is None else saved.read(())
        values = values.to("cpu" if weight.is_meta else weight.device, weight.dtype)
        if problem := _problem_with(values, quantizers[name]):
            raise ValueError(f"{_label(name)} cannot be quantized: {problem}")
        loaded[name] = _quantize(values, quantizers[name], _label(name), None)
        if can_read_again and saved is not None:
            origin = Origin(saved.shape, in_file=partial(_read_as, saved, weight.dtype))
        else:
            origin = _origin_on_host(layer, local_of(values), Box.around(values.shape))
        loaded[name].origin = origin
    return loaded


def _read_as(saved: SavedWeight, dtype: torch.dtype) -> Tensor:
    return saved.read(()).to(dtype)


def _quantize(
    weight: Tensor, quantizer: Quantizer, label: str, model_group: dist.ProcessGroup | None
) -> QuantizedWeight:
    of_rows, of_columns = split_groups(weight, model_group)
    sharers = of_columns if quantizer.per_row else [*of_rows, *of_columns]
    codes, scales = coding.encode(quantizer, local_of(weight), partial(largest_over, sharers))
    rows_of_parent = len(codes) if of_rows or of_columns else None
    return QuantizedWeight((codes, scales), quantizer, weight.dtype, label, rows_of_parent)


def _replace_weight(layer: nn.Module, local: Tensor, event: str) -> None:
    old: Any = layer.weight
    if hasattr(old, "placements"):
        local = as_dtensor_like(local, old)
    layer.weight = nn.Parameter(local, old.requires_grad)
    marks = {key: value for key, value in vars(old).items() if key not in _OF_TYPES}
    vars(layer.weight).update(marks)  # Such as those that declare a split.
    parameters.disown(old, f"{event} after it was built")
