"""Turns a model's linear layers into quantized ones, and back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import sharded_optim.quant.operations  # noqa: F401 (registers them)
from sharded_optim._torch_internals import fsdp_units, local_of
from sharded_optim.engine import parameters
from sharded_optim.formats.floats import BLOCK
from sharded_optim.options import require_choice
from sharded_optim.quant.activations import InputScales
from sharded_optim.quant.linear import (
    Fp8Backward,
    Groups,
    QuantizedLinear,
    largest_over,
    split_groups,
)
from sharded_optim.quant.protocol import Quantizer, raise_maxima
from sharded_optim.quant.schemes import KINDS, Scheme, scheme_named
from sharded_optim.quant.weight import OWN_ATTRIBUTES, QuantizedWeight
from sharded_optim.sharding.gathered import put_shards_back

Include = Callable[[str, nn.Module], bool] | Collection[str]

_HEADS = {"head", "output", "classifier", "score", "qa_outputs"}
# What DDP, torch.compile and PEFT put before the names of a model's own modules.
_WRAPPERS = {"module", "_orig_mod", "base_model", "model"}
_SIZES = [2**power for power in range(BLOCK.bit_length())]


@torch.no_grad()
def quantize_linears(
    model: nn.Module,
    scheme: str | Quantizer = "a8w8",
    hadamard: int | None = None,
    include: Include | None = None,
    *,
    fp8_backward: str | None = None,
    fp8_grad_dtype: torch.dtype = torch.float8_e5m2,
    model_group: dist.ProcessGroup | None = None,
) -> nn.Module:
    """Keep the weights of `nn.Linear` layers as codes and scales, in place. Returns the model.

    Call it before `fully_shard` and before building the optimizer. On layers that are already
    split it is collective. If it raises, the model is unchanged.

    Args:
        scheme: "a8w8", "a8w4", "fp8" or a `Quantizer`.
        hadamard: rotate weights and inputs in blocks of this size, a power of two up to 256.
        include: a predicate on (name, module), or endings of names such as "q_proj". The default
            is every layer but the output head, tied weights and LoRA's factors.
        fp8_backward: under "fp8", compute the gradient of the "input", the "weight" or "both" in
            fp8 as well.
        fp8_grad_dtype: the type of the output's gradient there: e5m2 or e4m3fn.
        model_group: the ranks across which weights with `tensor_model_parallel` are split.
    """
    put_shards_back(model)
    layers = select_layers(model, include)
    try:
        quantizer = _quantizer(scheme, hadamard)
        fp8 = _fp8_backward(scheme, fp8_backward, fp8_grad_dtype)
    except ValueError as error:
        raise ValueError(f"{_label(next(iter(layers)))} cannot be quantized: {error}") from None
    _require_convertible(model, layers, quantizer, model_group)
    for name, layer in layers.items():
        quantized = _quantize(layer.weight, quantizer, _label(name), model_group)
        declared = split_groups(layer.weight, model_group)
        _replace_weight(layer, quantized, f"{_label(name)} was quantized")
        layer.__class__ = QuantizedLinear
        vars(layer).update(_fp8=fp8, _input_scales=InputScales(), _declared_groups=declared)
    return model


@torch.no_grad()
def dequantize_linears(model: nn.Module) -> nn.Module:
    """Make quantized layers ordinary ones with the values of their codes, in place."""
    put_shards_back(model)
    layers = {n: m for n, m in model.named_modules() if isinstance(m, QuantizedLinear)}
    managed = _managed_by_fsdp(layers.values())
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
        layer.__class__ = nn.Linear  # type: ignore[assignment]
        del layer._fp8, layer._input_scales, layer._declared_groups
    return model


def _label(name: str) -> str:
    return f"layer {name!r}" if name else "the layer"


def _managed_by_fsdp(layers: Collection[nn.Linear]) -> set[int]:
    has_dtensors = any(hasattr(layer.weight, "placements") for layer in layers)
    return set(fsdp_units()) if has_dtensors else set()


def _quantizer(scheme: str | Quantizer, hadamard: int | None) -> Quantizer:
    if not isinstance(scheme, Quantizer):
        require_choice("scheme", scheme, list(KINDS))
        require_choice("hadamard", hadamard, [None, *_SIZES])
        return Scheme(KINDS[scheme], hadamard or 1)
    if hadamard is not None:
        raise ValueError("hadamard applies only to the built-in schemes")
    if not isinstance(getattr(scheme, "name", None), str):
        raise ValueError(f"{type(scheme).__name__} needs a name")
    if not isinstance(scheme, Scheme) and scheme_named(scheme.name):
        raise ValueError(
            f"checkpoints would take {scheme.name!r} for the built-in scheme: rename it"
        )
    require_choice("group", scheme.group, _SIZES)
    require_choice("packing", scheme.packing, [n for n in _SIZES if n <= scheme.group])
    return scheme


def _fp8_backward(scheme: object, choice: str | None, dtype: torch.dtype) -> Fp8Backward:
    require_choice("fp8_backward", choice, (None, "input", "weight", "both"))
    require_choice("fp8_grad_dtype", dtype, (torch.float8_e5m2, torch.float8_e4m3fn))
    if choice is not None and scheme != "fp8":
        raise ValueError('fp8_backward needs scheme="fp8"')
    return Fp8Backward(choice in ("input", "both"), choice in ("weight", "both"), dtype)


def _tied(model: nn.Module) -> set[int]:
    held = (p for module in model.modules() for p in module.parameters(recurse=False))
    return {key for key, count in Counter(map(id, held)).items() if count > 1}


def _is_ordinary(layer: nn.Module) -> bool:
    """Any other might not use its weight through our forward."""
    has_parameter = "weight" in dict(layer.named_parameters(recurse=False))
    return type(layer) is nn.Linear and "forward" not in vars(layer) and has_parameter


def _heads(model: nn.Module) -> set[nn.Module]:
    """With all that is inside them, such as the layer that an adapter wraps."""
    heads = []
    for name, module in model.named_modules():
        *path, last = name.split(".")
        is_outermost = _WRAPPERS.issuperset(path)
        if last == "lm_head" or (is_outermost and last in _HEADS):
            heads.append(module)
        if is_outermost and last in ("", *_WRAPPERS):
            heads.append(getattr(module, "get_output_embeddings", lambda: None)())
    return {inner for head in heads if isinstance(head, nn.Module) for inner in head.modules()}


def select_layers(model: nn.Module, include: Include | None) -> dict[str, nn.Linear]:
    found = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}
    if include is None:
        heads, tied = _heads(model), _tied(model)
        chosen = [
            name
            for name, layer in found.items()
            if (_is_ordinary(layer) or id(layer.weight) in _managed_by_fsdp([layer]))
            and not (layer in heads or id(layer.weight) in tied)
            and not any(part.startswith("lora_") for part in name.split("."))
        ]
    elif callable(include):
        chosen = [name for name, layer in found.items() if include(name, layer)]
    else:
        chosen = []
        for ending in [include] if isinstance(include, str) else include:
            if not (matches := [name for name in found if f".{name}".endswith(f".{ending}")]):
                raise ValueError(f"no linear layer's name ends in {ending!r}")
            chosen += matches
    if not chosen:
        raise ValueError(
            "there is no layer to quantize: only nn.Linear layers that are not quantized yet are "
            "converted, and by default not the output head or tied weights"
        )
    return {name: found[name] for name in chosen}


def _require_convertible(
    model: nn.Module,
    layers: dict[str, nn.Linear],
    quantizer: Quantizer,
    model_group: dist.ProcessGroup | None,
) -> None:
    """Raises on all ranks that share a layer, or on none."""
    tied, managed = _tied(model), _managed_by_fsdp(layers.values())
    problems, groups = [], dict[dist.ProcessGroup, None]()
    for name, layer in layers.items():
        weight: Any = layer.weight
        if id(weight) in managed:
            problem = "FSDP2 has sharded it. Quantize before fully_shard"
        elif isinstance(layer, QuantizedLinear):
            problem = "it is quantized already"
        elif not _is_ordinary(layer):
            problem = "it is not a plain nn.Linear, and may use its weight in a way of its own"
        elif id(weight) in tied:
            problem = "its weight is tied to another module's"
        elif getattr(weight, "tensor_model_parallel", False) and model_group is None:
            problem = "it has tensor_model_parallel set. Pass the ranks of that as model_group"
        else:
            groups |= dict.fromkeys(g for kind in split_groups(weight, model_group) for g in kind)
            problem = _problem_with(local_of(weight), quantizer)
        if problem:
            problems.append(f"{_label(name)} cannot be quantized: {problem}")
    for group in groups:
        by_rank: list[Any] = [None] * group.size()
        dist.all_gather_object(by_rank, problems[:1], group)
        problems = [problem for theirs in by_rank for problem in theirs]
    if problems:
        raise ValueError(problems[0])


def _problem_with(weight: Tensor, quantizer: Quantizer) -> str:
    if weight.is_meta or weight.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its weight is {weight.dtype} on {weight.device}, not fp32, bf16 or fp16 values"
    if weight.shape[1] % quantizer.group or not weight.shape[1]:
        return (
            f"{quantizer.name} takes inputs in groups of {quantizer.group}, which do not divide "
            f"its local width {weight.shape[1]}"
        )
    if not weight.isfinite().all():
        return "its weight has non-finite values"
    if isinstance(quantizer, Scheme):
        return ""
    # A trial that is thrown away: keeping every layer's codes beside its weight could fill a GPU.
    codes, scales = _encode(weight, quantizer, [])
    shape = len(weight), weight.shape[1] // quantizer.packing
    count = len(weight) if quantizer.per_row else 1
    if (codes.shape, scales.shape, scales.dtype) != (shape, (count,), torch.float32):
        return (
            f"{quantizer.name} must give codes of shape {shape} and an fp32 scale for each maximum"
        )
    return ""


def _encode(weight: Tensor, quantizer: Quantizer, sharers: Groups) -> tuple[Tensor, Tensor]:
    """Codes and scales of a local weight. `sharers` hold other elements under the same scales."""
    master = weight.detach().float().contiguous()
    maxima = master.new_zeros(len(master) if quantizer.per_row else 1)
    raise_maxima(quantizer, master.view(-1), 0, master.shape[1], maxima)
    scales = quantizer.scales(largest_over(sharers, maxima))
    return quantizer.quantize(master, scales[:, None]).contiguous(), scales


def _quantize(
    weight: Tensor, quantizer: Quantizer, label: str, model_group: dist.ProcessGroup | None
) -> QuantizedWeight:
    of_rows, of_columns = split_groups(weight, model_group)
    sharers = of_columns if quantizer.per_row else [*of_rows, *of_columns]
    codes, scales = _encode(local_of(weight), quantizer, sharers)
    inner = codes, scales, codes.new_zeros(2, dtype=torch.int32)
    rows_of_parent = len(codes) if of_rows or of_columns else None
    return QuantizedWeight(inner, quantizer, weight.dtype, label, rows_of_parent)


def _replace_weight(layer: nn.Linear, local: Tensor, event: str) -> None:
    old: Any = layer.weight
    if hasattr(old, "placements"):
        local = type(old).from_local(
            local, old.device_mesh, old.placements, shape=old.shape, stride=old.stride()
        )
    layer.weight = nn.Parameter(local, old.requires_grad)
    marks = {
        key: value for key, value in vars(old).items() if key not in (*OWN_ATTRIBUTES, "_is_param")
    }
    vars(layer.weight).update(marks)  # Such as those that declare a split.
    parameters.disown(old, f"{event} after it was built")
