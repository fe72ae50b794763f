"""What `from_pretrained` and PEFT do for a model beside reading its files.

All that loading uses of their private interfaces is in this file.
"""

from __future__ import annotations

import copy
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sharded_optim._torch.layers import is_persistent
from sharded_optim.checkpoint.source import SavedWeight, Slices

# What PEFT puts into the names of the weights that it wraps, and into its copies of whole modules.
_WRAPPING = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)")
_FACTOR = re.compile(r"(.*)\.lora_(?:embedding_)?[AB]\.([^.]+)(?:\.weight|\.bias)?")


class InSafetensors(dict[str, SavedWeight]):
    """The tensors of safetensors files. Other sources have the model's own names and layouts."""


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def lost_adapters(model: nn.Module, empty: Collection[str]) -> list[str]:
    """Returns those of the meta tensors into which PEFT has loaded a saved adapter, in vain."""
    lost = []
    for name in empty:
        if factor := _FACTOR.fullmatch(name):
            # Only a config that was read has the mark. Where PEFT sets none, the copy still shows:
            # a new weight has had no write on that device, or two if it was built there.
            was_read = "_peft_version_missing" in dir(_adapter_config(model, factor[2]))
            if was_read or (name.endswith(".weight") and _tensor_named(model, name)._version == 1):
                lost.append(name)
    return lost


def is_left_out(model: nn.Module, name: str) -> bool:
    """Whether files rightly lack it: a new adapter or head, or what Transformers does not save."""
    if is_adapter(name) or _is_in_new_head(model, name):
        return True
    return any(
        re.search(pattern, name)
        for prefix, owner in _pretrained_models(model)
        if name.startswith(prefix)
        for patterns in (owner._keys_to_ignore_on_save, owner._keys_to_ignore_on_load_missing)
        for pattern in patterns or ()
    )


def has_own_adapter(model: nn.Module) -> bool:
    """Whether it is a Transformers model that got an adapter by `add_adapter` or `load_adapter`."""
    return vars(model).get("_hf_peft_config_loaded", False)


def reload_own_adapter(model: Any, folder: Path) -> None:
    """Reads into that adapter what `save_pretrained` wrote of it."""
    import peft

    saved = peft.load_peft_weights(str(folder), device="cpu")
    entries = {key.removeprefix("base_model.model."): value for key, value in saved.items()}
    result = peft.set_peft_model_state_dict(model, entries, model.active_adapters()[0])
    if result.unexpected_keys:
        raise ValueError(
            f"{folder} has {result.unexpected_keys[0]!r}, which the model's adapter lacks: add "
            "the adapter as the saved run did"
        )


def _adapter_config(model: nn.Module, adapter: str) -> Any:
    configs = (m.peft_config for m in model.modules() if hasattr(m, "peft_config"))
    by_adapter: Any = next(configs, {})
    return by_adapter.get(adapter)


def _is_in_new_head(model: nn.Module, name: str) -> bool:
    """A head is new if the model was saved as another class, which `architectures` names."""
    owners = [pair for pair in _pretrained_models(model) if name.startswith(pair[0])]
    if len(owners) != 1:
        return False
    prefix, owner = owners[0]
    is_tied = _WRAPPING.sub("", name).removeprefix(prefix) in owner.all_tied_weights_keys
    # FSDP2 and scripts make subclasses.
    was_saved = {kind.__name__ for kind in type(owner).__mro__} & {
        *(owner.config.architectures or ())
    }
    return owner.base_model is not owner and not (is_tied or was_saved)


def materialize(tensor: Tensor, values: Tensor) -> None:
    """A meta tensor cannot be given `.data` of another device."""
    is_parameter = isinstance(tensor, nn.Parameter)
    successor = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
    vars(successor).update(vars(tensor))
    torch.utils.swap_tensors(tensor, successor)


def _pretrained_models(model: nn.Module) -> Iterator[tuple[str, Any]]:
    """Yields the Transformers models within, outer ones first, each with its names' prefix."""
    if "transformers" in sys.modules:
        from transformers import PreTrainedModel

        for name, module in model.named_modules():
            if isinstance(module, PreTrainedModel):
                yield name and f"{name}.", module


def in_models_names(model: nn.Module, saved: Mapping[str, SavedWeight]) -> dict[str, SavedWeight]:
    """Returns the tensors as Transformers would load them, and under the names that PEFT gives."""
    prefix, inner = next(_pretrained_models(model), ("", None))
    if inner is None:
        return dict(saved)
    entries = inner.state_dict()
    bare = {name: _WRAPPING.sub("", f".{name}")[1:] for name in entries}
    converted = _converted(inner, saved, {bare[name]: entry for name, entry in entries.items()})
    found = {prefix + name: converted[key] for name, key in bare.items() if key in converted}
    used = set(bare.values())
    return {key: value for key, value in converted.items() if key not in used} | found


def _converted(
    model: Any, saved: Mapping[str, SavedWeight], entries: dict[str, Tensor]
) -> dict[str, SavedWeight]:
    from transformers import conversion_mapping
    from transformers import core_model_loading as core

    # Such files keep the names and layouts of the model's release: a tensor an expert, for example.
    is_as_released = isinstance(saved, InSafetensors)
    steps = conversion_mapping.get_model_conversion_mapping(model) if is_as_released else []
    renamings = [step for step in steps if isinstance(step, core.WeightRenaming)]
    converters = [step for step in steps if isinstance(step, core.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found, parts = dict[str, SavedWeight](), defaultdict(list)
    for key in sorted(saved, key=core.dot_natural_key):
        base = model.base_model_prefix
        name, pattern = core.rename_source_key(key, renamings, converters, base, entries)
        if name not in entries:
            found[key] = saved[key]
        elif pattern is None:
            found[name] = saved[key]
        else:
            parts[name].append((key, pattern))

    def convert(first: str, on_meta: bool = False) -> dict[str, Tensor]:
        converter = copy.deepcopy(by_pattern[parts[first][0][1]])
        for key, pattern in parts[first]:
            shape, dtype, read = saved[key]
            shaped = partial(torch.empty, shape, dtype=dtype, device="meta")
            converter.add_tensor(first, key, pattern, shaped if on_meta else partial(read, ()))
        results = converter.convert(first, model=model, config=model.config)
        return {name: t[0] if isinstance(t, list) else t for name, t in results.items()}

    def read_converted(first: str, name: str, slices: Slices) -> Tensor:
        return convert(first)[name][slices]

    for first in parts:
        try:
            results = convert(first, on_meta=True)
        except RuntimeError as error:
            raise ValueError(f"the saved parts of {first!r} do not fit: {error}") from error
        for name, result in results.items():
            found[name] = SavedWeight(
                result.shape, result.dtype, partial(read_converted, first, name)
            )
    return found


@torch.no_grad()
def make_values(model: nn.Module, names: Collection[str]) -> list[str]:
    """Start these meta tensors as a new model would, on the CPU. Returns those that cannot be.

    That is right for a Transformers model's unsaved buffers and new head, and for LoRA's factors.
    """
    makers = {name: _maker(model, name) for name in names}
    if unknown := [name for name, maker in makers.items() if maker is None]:
        return unknown
    tensors = {name: _tensor_named(model, name) for name in names}
    for tensor in dict.fromkeys(tensors.values()):
        materialize(tensor, torch.full_like(tensor, _unset(tensor), device="cpu"))
    for name, maker in makers.items():
        if maker is not None and _has_unset(tensors[name]):
            maker()
    for name, tensor in tensors.items():
        if _has_unset(tensor):
            unknown.append(name)
            materialize(tensor, torch.empty_like(tensor, device="meta"))
    return unknown


def _tensor_named(model: nn.Module, name: str) -> Tensor:
    path, _, last = name.rpartition(".")
    return getattr(model.get_submodule(path), last)


def _unset(tensor: Tensor) -> Any:
    """Returns a value that no initialisation leaves. A mask has none."""
    if tensor.dtype == torch.bool:
        return False
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    return torch.iinfo(tensor.dtype).max if is_integer else torch.nan


def _has_unset(tensor: Tensor) -> bool:
    if tensor.dtype == torch.bool:
        return not tensor.any()
    return bool((tensor.isnan() | (tensor == _unset(tensor))).any())


def _maker(model: nn.Module, name: str) -> Any:
    """Returns a function that initialises the tensor's module, or None."""
    if factor := _FACTOR.fullmatch(name):
        kind = getattr(_adapter_config(model, factor[2]), "init_lora_weights", None)
        layer: Any = model.get_submodule(factor[1])
        # The other kinds are computed from the base's weights.
        is_random = kind in (True, "gaussian")
        return partial(layer.reset_lora_parameters, factor[2], kind) if is_random else None
    owners = [pair for pair in _pretrained_models(model) if name.startswith(pair[0])]
    if not owners:
        return None
    path, _, last = name.rpartition(".")
    module = model.get_submodule(path)
    is_new = _is_in_new_head(model, name) or not is_persistent(module, last)
    return partial(_initialise, owners[-1][1], module) if is_new and not is_adapter(name) else None


def _initialise(model: Any, module: nn.Module) -> None:
    """`_init_weights` starts all of a module's tensors, but for those that have this mark."""
    from transformers import initialization

    for tensor in (*module.parameters(), *module.buffers()):
        vars(tensor)["_is_hf_initialized"] = tensor.is_meta or not _has_unset(tensor)
    with initialization.guard_torch_init_functions():
        model._init_weights(module)
