"""Loads a model and its tokenizer, or builds the small one that needs no download."""

from __future__ import annotations

import inspect
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sharded_optim.checkpoint.safetensors_source import safetensors_files
from sharded_optim.cli.errors import UsageError, as_usage_errors, warn
from sharded_optim.model import loading, place, pretrained
from sharded_optim.model.placement import Placement

TINY = "tiny"
_TINY_CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
ENABLE_CHECKPOINTING = next(  # Transformers has renamed the method.
    name
    for name in ("activation_checkpointing_enable", "gradient_checkpointing_enable")
    if hasattr(transformers.PreTrainedModel, name)
)
_INCIDENTAL = ("dtype", "transformers_version", "_name_or_path")


def load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """Returns the model, with its weights on the CPU, and its tokenizer."""
    model = load_model(name, dtype)
    if (files := deferred_files(model)) is not None:
        with _loading(name):
            place(model, Placement(torch.device("cpu")), files)
    return model, load_tokenizer(name)


def base_of(name: str) -> str:
    """Returns the model that an adapter was trained on. A model is its own base."""
    if name == TINY or not _has_file(name, "adapter_config.json"):
        return name
    if _has_file(name, "config.json"):
        raise UsageError(f"{name} has both a model and an adapter: move one to another folder")
    with _loading(name):
        path = transformers.utils.cached_file(name, "adapter_config.json")
        base = json.loads(Path(path).read_bytes()).get("base_model_name_or_path")
    if not base:
        raise UsageError(f"the adapter {name} has no base_model_name_or_path in its config: set it")
    return base


def lasting_name(name: str) -> str:
    """Returns the name under which the model is found from any working directory."""
    return os.path.abspath(name) if name != TINY and os.path.isdir(name) else name


def _has_file(name: str, file: str) -> bool:
    with _loading(name), suppress(OSError, ValueError):  # A later read says what is wrong.
        return transformers.utils.cached_file(name, file) is not None
    return False


def load_tokenizer(name: str) -> Any:
    """An adapter without a tokenizer has that of its base."""
    if name == TINY:
        return _byte_tokenizer()
    if (base := base_of(name)) != name and not _has_file(name, "tokenizer_config.json"):
        name = base
    with _loading(name):
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def take_generation_config(model: Any, name: str) -> None:
    if name != TINY and _has_file(name, "generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_pretrained(name)


def longest_sequence(name: str) -> int | None:
    """The most tokens that the model takes, if its config says so."""
    if name != TINY:
        with suppress(OSError, ValueError):
            config = transformers.AutoConfig.from_pretrained(base_of(name), trust_remote_code=False)
            return getattr(config.get_text_config(), "max_position_embeddings", None)
    return None


def load_model(name: str, dtype: torch.dtype, may_defer: bool = True) -> Any:
    """Returns the model. If `place` can read its files, it is left on the meta device for that."""
    with _loading(name):
        if name == TINY:
            return _tiny_llama(_byte_tokenizer(), dtype)
        read = partial(
            transformers.AutoModelForCausalLM.from_pretrained,
            name,
            dtype=dtype,
            trust_remote_code=False,
        )
        # Transformers 5.8 compares tied weights if the files have both, which fails on meta.
        with suppress(NotImplementedError):
            model = read(device_map="meta", use_kernels=False)
            if pretrained.has_own_adapter(model):
                raise ValueError("it is the base of an adapter, and an adapter itself: merge it")
            if may_defer and _has_plain_safetensors(model):
                return model
        model, report = read(output_loading_info=True)
        for key in sorted(report["missing_keys"]):
            if not pretrained.is_left_out(model, key):
                raise ValueError(f"its files lack {key!r}, which would keep random values")
        return model


def _has_plain_safetensors(model: Any) -> bool:
    is_quantized = getattr(model.config, "quantization_config", None) is not None
    return not is_quantized and bool(safetensors_files(_folder_of(model)))


def _folder_of(model: Any) -> Path:
    """Returns the model's folder, which for a hub's model is in the cache."""
    return Path(transformers.utils.cached_file(model.name_or_path, "config.json")).parent


def shapes_only(name: str, dtype: torch.dtype) -> Any:
    """Builds the model on the meta device from its config, and fetches no weights."""
    with _loading(name), torch.device("meta"):
        if name == TINY:
            return _tiny_llama(_byte_tokenizer(), dtype)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        return auto.from_config(config, dtype=dtype)


@cache
def can_offload_layer_inputs() -> bool:
    enable = getattr(transformers.PreTrainedModel, ENABLE_CHECKPOINTING)
    return "offload" in inspect.signature(enable).parameters


def enable_checkpointing(model: Any, offloads: bool) -> None:
    """Keeps only each layer's input for backward, and if it `offloads`, in pinned host memory."""
    enable = getattr(model, ENABLE_CHECKPOINTING)
    options = {"offload": True} if offloads else {}
    if offloads and not can_offload_layer_inputs():
        warn(f"Transformers {transformers.__version__} keeps layers' inputs on the GPU: upgrade it")
        options = {}
    with as_usage_errors(ValueError, prefix="--activation-checkpointing: "):
        enable({"use_reentrant": False}, **options)


def deferred_files(model: Any) -> Path | None:
    """Returns where the weights are if `load_model` has left them unread."""
    return _folder_of(model) if loading.is_on_meta(model) else None


def fingerprint(model: Any, name: str, adapter: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Its config, and a few of its and its adapter's first weights. Tiny's follow from the seed."""
    config = json.loads(model.config.to_json_string())
    names = dict(model.named_parameters(remove_duplicate=False)).keys()
    with _loading(name), loading.matched(model, deferred_files(model)) as found:
        unread = {model.get_parameter(key): found[key] for key in found.keys() & names}
        weights = (unread[p].read(()) if p in unread else p.detach() for p in model.parameters())
        samples = [
            w.flatten()[:: w.numel() // 16 + 1].to(torch.float32, copy=True)
            for w in chain(weights, (adapter[key] for key in sorted(adapter)))
        ]
    return {
        "config": {key: value for key, value in config.items() if key not in _INCIDENTAL},
        "weights": torch.cat(samples)[: 0 if name == TINY else None],
    }


def is_same_origin(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whatever dtype each was loaded in, and whatever keys Transformers has gained since."""
    shared = first["config"].keys() & second["config"].keys()
    return (
        all(first["config"][key] == second["config"][key] for key in shared)
        and first["weights"].shape == second["weights"].shape
        and torch.allclose(first["weights"], second["weights"], rtol=2**-7, atol=2**-23)
    )


def layers(model: Any) -> list[Any]:
    """The repeated modules, which activation checkpointing recomputes one at a time."""
    kinds = model._no_split_modules or ()
    return [module for module in model.modules() if type(module).__name__ in kinds]


@contextmanager
def _loading(name: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise UsageError(f"cannot load the model {name!r}: there is no such folder")
    # The hub client and each file reader have their own kinds of error.
    with as_usage_errors(Exception, prefix=f"cannot load the model {name!r}: "):
        yield


def _byte_tokenizer() -> Any:
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|end|>"]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=symbols[-1], chat_template=_TINY_CHAT_TEMPLATE
    )


def _tiny_llama(tokenizer: Any, dtype: torch.dtype) -> Any:
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
