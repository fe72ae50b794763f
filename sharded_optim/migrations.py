"""Brings what earlier releases stored into today's forms.

State dicts need nothing: version 1 is version 2 without a `holder`. `cli/data/` still reads data
as each version did, since a resumed run must see the same tokens.
"""

from __future__ import annotations

import ast
import json
import re
import sys
import zlib
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

# Checkpoints.


def upgraded_manifest(content: dict[str, Any]) -> dict[str, Any]:
    """Up to version 5, a quantized weight came with the running scale of its layer's inputs.

    `ShardedTrainer` saved those of frozen layers as weights of their own.
    """
    if content["version"] > 5:
        return content
    tensors = content["tensors"]
    of_frozen = {
        name
        for name in content["weights"]
        if name.endswith("weight_statistics") and tensors[f"model/{name}"]["dtype"] == "int32"
    }
    unused = {f"statistics/{name}" for name in content.get("quantized", ())}
    unused |= {f"model/{name}" for name in of_frozen}
    return content | {
        "weights": [name for name in content["weights"] if name not in of_frozen],
        "aliases": {name: to for name, to in content["aliases"].items() if to not in of_frozen},
        "tensors": {key: tensor for key, tensor in tensors.items() if key not in unused},
    }


# Pickled quantized models, and their state dicts.


class InputScales:
    """Stands in for an object in each pickled layer of version 0.1."""


sys.modules["sharded_optim.quant.activations"] = sys.modules[__name__]  # Where pickles look for it.


def upgraded_layer(attributes: Mapping[str, Any]) -> dict[str, Any]:
    unused = "_input_scales", "_has_statistics"
    return {name: value for name, value in attributes.items() if name not in unused}


def codes_and_scales(pickled: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """In version 0.1 the running scale came third."""
    return pickled[0], pickled[1]


# Runs of `train`.

_DTYPE_FLAGS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
# The default rates of version 0.1, for a pretrained model and for the tiny one.
_FIRST_RATES = {
    "adam": (1e-4, 3e-3),
    "lamb": (2e-4, 2e-2),
    "adam-mini": (2e-5, 3e-3),
    "lion": (1e-5, 1e-3),
    "sgd": (1e-2, 1e-1),
    "muon": (1e-4, 1e-2),
}


def upgraded_progress(progress: dict[str, Any], manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Version 0.1 did not save its flags, so they are worked out from the rest."""
    progress = _first_defaults(progress, manifest) | progress
    if "settings" in progress:
        return progress
    recipe, precision = progress["recipe"], manifest["options"]["precision"]
    settings = {name: precision[name] for name in ("exp_avg", "exp_avg_sq", "master", "rounding")}
    settings |= {"stage": _stage(manifest), **_quantization(manifest)}
    settings |= _from_recipe(recipe, ["seed", "seq_len"])
    if adapter := recipe["--lora-rank or --lora-alpha"]:
        settings["lora_rank"], settings["lora_alpha"] = adapter
    if recipe["optimizer, scheduler or clipping in --config"] is None:
        settings |= _left_to_flags(progress, manifest)
    return {"data_version": 1, **progress, "settings": settings}


def _first_defaults(progress: Mapping[str, Any], manifest: Mapping[str, Any]) -> dict[str, Any]:
    """Version 0.1 saved neither its defaults, nor its model's name, nor its adapter's config."""
    rates = _FIRST_RATES.get(manifest["optimizers"][0]["rule"], _FIRST_RATES["adam"])
    is_tiny = len(progress["origin"]["weights"]) == 0
    defaults = {"length": {"steps": 30}, "lr": rates[is_tiny], "optimizer": "adamw"}
    adapter = None
    if sizes := progress["recipe"]["--lora-rank or --lora-alpha"]:
        defaults["optimizer"] = "lora-pro"
        adapter = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": "all-linear"}
        adapter["r"], adapter["lora_alpha"] = sizes
    return {"defaults": defaults, "model": None, "adapter": adapter}


def _from_recipe(recipe: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    values = {name: ast.literal_eval(recipe[f"--{name.replace('_', '-')}"]) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _stage(manifest: Mapping[str, Any]) -> int:
    """The optimizer knows stage 3 as stage 2. Only there is every trained tensor in parts."""
    state = manifest["state"]
    parts = [len(state[name]["parts"]) for name in manifest["weights"] if name in state]
    return 3 if parts and min(parts) > 1 else manifest["options"]["stage"]


def _quantization(manifest: Mapping[str, Any]) -> dict[str, Any]:
    if not manifest.get("quantized"):
        return {}
    family, *options = next(iter(manifest["quantized"].values()))["scheme"].split("+")
    sizes = {kind: int(size) for kind, size in re.findall(r"(\D+)(\d+)", "".join(options))}
    return {"quantize": family, "group_size": sizes.get("group"), "hadamard": sizes.get("hadamard")}


def _left_to_flags(progress: Mapping[str, Any], manifest: Mapping[str, Any]) -> dict[str, Any]:
    """What a config would have decided."""
    recipe, rule = progress["recipe"], manifest["rule"]
    names = "lr", "schedule", "warmup_steps", "betas", "eps", "weight_decay", "max_grad_norm"
    settings = _from_recipe(recipe, names)
    if settings["betas"] == [0.9, 0.999]:  # The flag's default, which means another under Lion.
        del settings["betas"]
    if recipe.get("--momentum") is not None:
        settings["momentum"] = recipe["--momentum"]
    settings["optimizer"] = "adamw" if rule == "adam" else rule.removesuffix("-factor")
    if rule == "lora-pro-factor":
        settings["lora_moments"] = "factor"
    embedding = manifest["tensors"][f"model/{manifest['weights'][0]}"]
    settings["dtype"] = _DTYPE_FLAGS.get(embedding["dtype"], "auto")
    batch_size, spare = divmod(progress["sequences"], progress["step"])
    if not spare and batch_size != max(4, manifest["world_size"]):  # The default follows the ranks.
        settings["batch_size"] = batch_size
    return settings


def tokens_of_data_version_1(
    lines: Iterable[str], suffix: str, field: str, tokenizer: Any
) -> list[int]:
    """It dropped blank lines, added no BOS, and took all but JSON Lines for prose.

    Returns no tokens for a file that it would have refused.
    """
    filled = [line for line in lines if line.strip()]
    texts: list[Any] = ["".join(filled)]
    first = _parsed(filled[0]) if filled else None
    if suffix in (".jsonl", ".ndjson", ".json") or (isinstance(first, dict) and field in first):
        texts = [x.get(field) if isinstance(x, dict) else x for x in map(_parsed, filled)]
    if not all(isinstance(text, str) for text in texts):
        return []
    if not (documents := list(filter(None, map(_without_blank_lines, texts)))):
        return []
    separator = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    encoded = tokenizer(documents, add_special_tokens=False, verbose=False)["input_ids"]
    return [token for ids in encoded for token in (*ids, *separator)]


def fingerprint_of_data_version_1(trained_tokens: Sequence[int]) -> int:
    return zlib.crc32(array("q", trained_tokens))


# Those that a record needs one of, and the others that were read.
KEYS_OF_DATA_VERSION_2: tuple[tuple[str, ...], tuple[str, ...]] = (
    ("messages", "prompt", "completion"),
    ("tools", "chat_template_kwargs"),
)


def is_json_to_data_version_2(first_line: str, keys: Sequence[str]) -> bool:
    value = _parsed(first_line)
    return isinstance(value, dict) and any(key in value for key in keys)


def example_of_data_version_2(
    fields: Mapping[str, Any], field: str
) -> str | tuple[list[dict[str, Any]], list[int], dict[str, Any], bool] | None:
    """Returns a record's text, the fields of its conversation, or None if it is empty.

    That version passed messages and tools to the template as they were, and read no other key.
    """

    def decoded(value: Any) -> Any:
        return json.loads(value) if isinstance(value, str) else value

    def messages_in(value: Any, role: str) -> list[dict[str, Any]]:
        given = [{"role": role, "content": value}] if isinstance(value, str) else value
        messages = [{k: v for k, v in each.items() if v is not None} for each in given]
        for message in messages:
            if not isinstance(content := message.setdefault("content", ""), str):
                message["content"] = "".join(part["text"] for part in content)
        return messages

    layouts = [(field,), ("messages",), ("prompt", "completion")][: 3 if field == "text" else 1]
    for layout in layouts:
        last = fields.get(layout[-1]) if layout[0] in fields else None
        if last.strip() if isinstance(last, str) else last:
            break
    else:
        return None
    if len(layout) == 1 and layout[0] != "messages" and isinstance(last, str):
        return last
    prompt = messages_in(fields["prompt"], "user") if len(layout) == 2 else []
    messages = prompt + messages_in(last if len(layout) == 2 else decoded(last), "assistant")
    answers = [
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("weight") != 0
        if number >= max(1, len(prompt))
    ]
    tools, options = (decoded(fields.get(key) or None) for key in KEYS_OF_DATA_VERSION_2[1])
    options = {"tools": tools or None} | {k: v for k, v in (options or {}).items() if v is not None}
    is_plain_pair = len(layout) == 2 and all(isinstance(fields[key], str) for key in layout)
    return messages, answers, options, is_plain_pair


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _without_blank_lines(text: str) -> str:
    lines = (line.removeprefix("\ufeff") for line in re.split(r"\r\n|\r|\n", text))
    return "\n".join(line for line in lines if line.strip())
