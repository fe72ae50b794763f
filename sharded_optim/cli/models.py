"""Loads a model and its tokenizer, or builds the small one that needs no download."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sharded_optim.checkpoint.safetensors_source import safetensors_files
from sharded_optim.cli.errors import UsageError, as_usage_errors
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


def load_tokenizer(name: str) -> Any:
    with _loading(name):
        if name == TINY:
            return _byte_tokenizer()
        return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def longest_sequence(name: str) -> int | None:
    """The most tokens that the model takes, if a config says so. An adapter's folder has none."""
    if name != TINY:
        with suppress(OSError, ValueError):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            return getattr(config.get_text_config(), "max_position_embeddings", None)
    return None


def load_model(name: str, dtype: torch.dtype) -> Any:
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
            if _has_plain_safetensors(model := read(device_map="meta", use_kernels=False)):
                return model
        model, report = read(output_loading_info=True)
        for key in sorted(report["missing_keys"]):
            if not pretrained.is_left_out(model, key):
                raise ValueError(f"its files lack {key!r}, which would keep random values")
        return model


def _has_plain_safetensors(model: Any) -> bool:
    is_quantized = getattr(model.config, "quantization_config", None) is not None
    if is_quantized or pretrained.has_own_adapter(model):
        return False
    return bool(safetensors_files(_folder_of(model)))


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


def deferred_files(model: Any) -> Path | None:
    """Returns where the weights are if `load_model` has left them unread."""
    return _folder_of(model) if loading.is_on_meta(model) else None


def fingerprint(model: Any, name: str) -> dict[str, Any]:
    """Its config and a few of its first weights. Those of the tiny model follow from the seed."""
    config = json.loads(model.config.to_json_string())
    names = dict(model.named_parameters(remove_duplicate=False)).keys()
    with _loading(name), loading.matched(model, deferred_files(model)) as found:
        unread = {model.get_parameter(key): found[key] for key in found.keys() & names}
        weights = (unread[p].read(()) if p in unread else p.detach() for p in model.parameters())
        samples = [
            w.flatten()[:: w.numel() // 16 + 1].to(torch.float32, copy=True) for w in weights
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
    """The repeated modules, which FSDP2 gathers one at a time."""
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
