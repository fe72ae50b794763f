"""`export` of a checkpoint of `train`, as a folder that Transformers or PEFT opens."""

from __future__ import annotations

import copy
import json
import os
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sharded_optim.checkpoint.export import Streamed, write_safetensors
from sharded_optim.cli import adapters, models, results
from sharded_optim.cli.errors import UsageError, warn
from sharded_optim.layout.regions import Run


def write_folder(
    progress: dict[str, Any],
    weights: dict[str, Streamed],
    folder: Path,
    model_name: str | None,
    merges: bool,
) -> None:
    """`progress` is what the run saved beside `weights`. `model_name` is its --model."""
    results.require_none_of(results.MODEL_FILES + results.ADAPTER_FILES, folder, "use another")
    config, adapter = progress["origin"]["config"] | {"dtype": "float32"}, progress["adapter"]
    if merges and "quantization_config" in config:
        raise UsageError("--merge cannot add to weights that another library has quantized")
    model_name = model_name or _recorded_model(progress)
    base = model_name and models.base_of(model_name)
    with results.drafting(folder) as draft:
        config_file = draft / results.MODEL_FILES[0]
        config_file.write_text(json.dumps(config, indent=2))
        model = models.shapes_only(str(draft), torch.float32)
        if model_name and base:
            models.load_tokenizer(model_name).save_pretrained(draft)
            models.take_generation_config(model, base)
        if adapter is not None:
            model.name_or_path = None if base == models.TINY else base  # Tiny is in no file.
            model = adapters.shapes_only(model, adapter)
        if adapter is not None and not merges:
            config_file.unlink()
            trained = (name for name, param in model.named_parameters() if param.requires_grad)
            values = {name: weights[name].whole() for name in trained}
            model.save_pretrained(draft, state_dict=values, save_embedding_layers=False)
            return
        if merges:
            model, weights = _merged(model, weights)
        model.config.save_pretrained(draft)
        model.generation_config.save_pretrained(draft)
        write_safetensors(weights, draft / results.MODEL_FILES[1])


def _recorded_model(progress: dict[str, Any]) -> str | None:
    name = progress["model"]
    if name and (not os.path.isabs(name) or os.path.isdir(name)):
        return name
    finding = f"{name} is gone" if name else "this run did not record its model"
    warn(f"{finding}, so no tokenizer is written, and no base is named: give --model")
    return None


def _merged(model: Any, weights: dict[str, Streamed]) -> tuple[Any, dict[str, Streamed]]:
    """Returns the plain model and its weights. PEFT merges each layer when that is read."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    @lru_cache(1)
    def merged_layer(prefix: str) -> Any:
        layer = copy.deepcopy(layers[prefix])
        values = {name: weights[f"{prefix}.{name}"].whole() for name in layer.state_dict()}
        layer.load_state_dict(values, assign=True)
        for each in layer.modules():  # Adapters on a layer's experts lie within one another.
            if isinstance(each, BaseTunerLayer):
                each.merge()
        return layer

    def read(prefix: str, name: str, run: Run) -> Tensor:
        return merged_layer(prefix).get_parameter(name).detach().reshape(-1)[run.start : run.stop]

    layers: dict[str, Any] = {}
    merged = dict(weights)
    for prefix, module in model.named_modules():
        if isinstance(module, BaseTunerLayer) and not prefix.endswith(".base_layer"):
            layers[prefix] = copy.deepcopy(module)
            for name, _ in module.named_parameters():
                key = f"{prefix}.{name}"
                merged[key] = weights[key]._replace(read=partial(read, prefix, name))

    # Modules keep their identity when PEFT takes its wrappers off, and so give the new names.
    old_prefixes = {module: prefix for prefix, module in model.named_modules()}
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    plain = model.merge_and_unload()
    if ends != (plain.get_input_embeddings(), plain.get_output_embeddings()):
        plain.config.tie_word_embeddings = False  # The adapter has made them differ.
    renamed = {}
    for key in plain.state_dict():
        prefix, _, name = key.rpartition(".")
        renamed[key] = merged[f"{old_prefixes[plain.get_submodule(prefix)]}.{name}"]
    return plain, renamed
