"""Which of a model's layers are quantized, and what that leaves wide."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import nn

from sharded_optim._torch.fsdp import fsdp_units
from sharded_optim._torch.tensors import local_of
from sharded_optim.quant.weight import QuantizedWeight

Include = Callable[[str, nn.Module], bool] | Collection[str]

_HEADS = {"head", "output", "classifier", "score", "qa_outputs"}
# What DDP, torch.compile and PEFT put before the names of a model's own modules.
_WRAPPERS = {"module", "_orig_mod", "base_model", "model"}


def managed_by_fsdp(layers: Collection[nn.Module]) -> set[int]:
    has_dtensors = any(hasattr(layer.weight, "placements") for layer in layers)
    return set(fsdp_units()) if has_dtensors else set()


def tied_weights(model: nn.Module) -> set[int]:
    held = (p for module in model.modules() for p in module.parameters(recurse=False))
    return {key for key, count in Counter(map(id, held)).items() if count > 1}


def _is_conv1d(kind: type) -> bool:
    """Goes by the class's name, since Transformers is optional."""
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def is_ordinary(layer: nn.Module) -> bool:
    """Any other might not use its weight through our forward."""
    has_parameter = "weight" in dict(layer.named_parameters(recurse=False))
    is_known = type(layer) is nn.Linear or _is_conv1d(type(layer))
    return is_known and "forward" not in vars(layer) and has_parameter


def _is_adapter(name: str) -> bool:
    return any(part.startswith("lora_") for part in name.split("."))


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


class NoLayerError(ValueError):
    pass


def select_layers(
    model: nn.Module, include: Include | None, with_conv1d: bool = True
) -> dict[str, Any]:
    found: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
        or (with_conv1d and any(map(_is_conv1d, type(module).__mro__)))
    }
    if include is None:
        heads, tied = _heads(model), tied_weights(model)
        chosen = [
            name
            for name, layer in found.items()
            if (is_ordinary(layer) or id(layer.weight) in managed_by_fsdp([layer]))
            and not (layer in heads or id(layer.weight) in tied or _is_adapter(name))
        ]
    elif callable(include):
        chosen = [name for name, layer in found.items() if include(name, layer)]
    else:
        chosen = []
        for ending in [include] if isinstance(include, str) else include:
            if not (matches := [name for name in found if f".{name}".endswith(f".{ending}")]):
                raise NoLayerError(f"no linear layer's name ends in {ending!r}")
            chosen += matches
    if not chosen:
        raise NoLayerError(
            "there is no layer to quantize: only nn.Linear and Conv1D layers that are not "
            "quantized yet are converted, and by default not the output head or tied weights"
        )
    return {name: found[name] for name in chosen}


class Census(NamedTuple):
    """Counts of a model's weights."""

    quantized: int
    wide: int
    # By name, the wide ones that a user may expect to be quantized, such as stacked experts.
    passed_over: dict[str, int]

    @classmethod
    def of(cls, model: nn.Module) -> Census:
        ends = _heads(model) | {m for m in model.modules() if isinstance(m, nn.Embedding)}
        meant = {param for module in ends for param in module.parameters(recurse=False)}
        named = dict(model.named_parameters())
        wide = {n: p for n, p in named.items() if not isinstance(local_of(p), QuantizedWeight)}
        passed_over = {
            name: param.numel()
            for name, param in wide.items()
            if param.ndim > 1 and param not in meant and not _is_adapter(name)
        }
        total, left = (sum(param.numel() for param in each.values()) for each in (named, wide))
        return cls(total - left, left, passed_over)

    def __str__(self) -> str:
        line = f"{self.quantized:,} weights are quantized, and {self.wide:,} are left wide"
        if not self.passed_over:
            return line
        largest = max(self.passed_over, key=self.passed_over.__getitem__)
        return (
            f"{line}. Of those, {sum(self.passed_over.values()):,} are in matrices or stacks of "
            f"them other than embeddings and the head, such as {largest!r}"
        )
