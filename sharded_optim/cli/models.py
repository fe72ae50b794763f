"""Loads a model and its tokenizer, or builds the small one that needs no download."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from sharded_optim.cli.errors import UsageError, first_line

TINY = "tiny"
_INCIDENTAL = ("dtype", "transformers_version", "_name_or_path")


def load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    with _loading(name):
        if name == TINY:
            tokenizer = _byte_tokenizer()
            return _tiny_llama(tokenizer, dtype), tokenizer
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False
        )
        return model, transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def shapes_only(name: str, dtype: torch.dtype) -> Any:
    """From its config alone: no weight is fetched or allocated."""
    with _loading(name), torch.device("meta"):
        if name == TINY:
            return _tiny_llama(_byte_tokenizer(), dtype)
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        auto = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        return auto.from_config(config, dtype=dtype)


def fingerprint(model: Any, name: str) -> dict[str, Any]:
    """Its config and a few of its first weights. Those of the tiny model follow from the seed."""
    config = json.loads(model.config.to_json_string())
    samples = [p.detach().flatten()[:: p.numel() // 16 + 1].float() for p in model.parameters()]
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
    try:
        yield
    except Exception as error:  # The hub client and each file reader have their own kinds.
        raise UsageError(f"cannot load the model {name!r}: {first_line(error)}") from error


def _byte_tokenizer() -> Any:
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|end|>"]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=symbols[-1])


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
