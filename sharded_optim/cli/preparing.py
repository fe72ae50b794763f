"""Checks `train`'s flags, and loads the data and the model that they name."""

from __future__ import annotations

import copy
import math
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

import sharded_optim as so
from sharded_optim.cli import adapters, configured, models, parallel, results, resuming
from sharded_optim.cli.data import corpus
from sharded_optim.cli.errors import UsageError, as_usage_errors
from sharded_optim.cli.hyperparameters import (
    OPTION_FLAGS,
    default_batch_size,
    peak_rate,
    rule_of,
    steps_for_epochs,
    take_default_rule_and_length,
)
from sharded_optim.cli.trainer import PreparedRun, offload_of, precision_of
from sharded_optim.formats.storage import resolve_storage
from sharded_optim.kernels import select_backend
from sharded_optim.options import DTYPES
from sharded_optim.quant.selection import select_layers
from sharded_optim.quantize import default_group_size, layers_for

_MOST_SEQUENCES_AT_ONCE = 4096
_UNCOUNTED_STEPS = 10**9  # Stands for those of --epochs until the data has been read.


def prepare(flags: Namespace, world: int, device: torch.device) -> PreparedRun:
    progress = resuming.newest_progress(flags.output)
    resuming.keep_settings(flags, progress)
    replicas, spare = divmod(world, flags.tensor_parallel)
    if spare:
        raise UsageError(
            f"--tensor-parallel {flags.tensor_parallel} does not divide {world} rank(s)"
        )
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = DTYPES.get(flags.dtype, torch.bfloat16 if has_bf16 else torch.float32)
    base = models.base_of(flags.model)
    saved_adapter = adapters.read(flags) if base != flags.model else None
    take_default_rule_and_length(flags)
    if flags.offload_params and "stage" not in flags.given:
        flags.stage = 3
    flags.steps = flags.steps or _UNCOUNTED_STEPS
    config, precision = None, precision_of(flags)
    unsettled, flags_dtype = copy.copy(flags), dtype
    if flags.config is not None:
        config = configured.settle(flags, replicas, dtype)
        dtype, precision = DTYPES[flags.dtype], config.optimizer_options()["precision"]
    batch_size = flags.batch_size or default_batch_size(replicas)
    if batch_size < replicas:
        raise UsageError(f"--batch-size {batch_size} leaves some of {replicas} replicas nothing")
    if batch_size > _MOST_SEQUENCES_AT_ONCE * replicas * flags.grad_accum:
        raise UsageError(
            f"--batch-size {batch_size} is over the limit of {_MOST_SEQUENCES_AT_ONCE:,} sequences "
            "that a rank runs at once: raise --grad-accum"
        )
    _check_flags(flags)
    _check_output(flags)
    flags.defaults.setdefault("lr", peak_rate(flags))
    with as_usage_errors(ValueError, RuntimeError):
        resolve_storage(precision, dtype, "the model")
        if flags.backend != "auto":
            select_backend(flags.backend, device)

    tokenizer = models.load_tokenizer(flags.model)
    data = _load_corpus(flags, tokenizer, progress)
    flags.seq_len = data.seq_len
    if flags.epochs is not None:
        steps = steps_for_epochs(flags.epochs, len(data.train), batch_size, progress)
        flags.steps = unsettled.steps = steps
        # The file gave the batch size, and only now can its scheduler be given the steps.
        config = config and configured.settle(unsettled, replicas, flags_dtype)

    torch.manual_seed(flags.seed)
    model = models.load_model(base, dtype, not saved_adapter or saved_adapter.has_only_factors)
    if flags.activation_checkpointing:
        offloads = offload_of(flags, config) is not None
        models.enable_checkpointing(model, offloads and device.type != "cpu")
    parts = flags.tensor_parallel
    split = parallel.layers_to_split(model, parts) if parts > 1 else {}
    origin = models.fingerprint(model, base, saved_adapter.weights if saved_adapter else {})
    _quantize(model, flags, [name for name, by_inputs in split.items() if by_inputs])
    if saved_adapter:
        model = adapters.add_saved(model, saved_adapter)
    elif flags.lora_rank is not None:
        model = adapters.add(model, adapters.new_config(flags.lora_rank, flags.lora_alpha))
    if flags.lora_rank is not None:
        split = adapters.split_with_layers(model, split)
    longest = getattr(model.config, "max_position_embeddings", None) or flags.seq_len
    if flags.seq_len > longest:
        raise UsageError(f"--seq-len {flags.seq_len} is over this model's limit of {longest}")
    return PreparedRun(model, tokenizer, data, batch_size, config, origin, split)


def _check_flags(flags: Namespace) -> None:
    adapters.check(flags.optimizer, flags.lora_rank, flags.given)
    if {"steps", "epochs"} <= flags.given:
        raise UsageError("--steps and --epochs both set the length of the run: give one")
    if flags.offload_params and flags.stage != 3:
        raise UsageError(f"--offload-params needs stage 3, and this run has stage {flags.stage}")
    if flags.offload_params and (flags.offload_fraction is not None or flags.offload == "device"):
        raise UsageError(
            "--offload-params updates everything on the host: leave out --offload-fraction and "
            "--offload device"
        )
    for option, flag in OPTION_FLAGS.items():
        if flag in flags.given and option not in rule_of(flags).defaults:
            raise UsageError(f"--{flag} has no meaning for {flags.optimizer}: leave it out")


def _check_output(flags: Namespace) -> None:
    """Only the run that wrote a model replaces it, by going on from a checkpoint."""
    if Path(flags.model).resolve() == flags.output.resolve() and flags.model != models.TINY:
        raise UsageError("--output is the --model folder, whose weights would be overwritten")
    kept: tuple[str, ...] = results.MODEL_FILES + results.ADAPTER_FILES
    if resuming.complete_checkpoints(flags.output / resuming.FOLDER):
        # `from_pretrained` applies an adapter to the model beside it, whichever run wrote each.
        kept = results.MODEL_FILES if flags.lora_rank else results.ADAPTER_FILES
    results.require_none_of(kept, flags.output, "use another --output")


def _load_corpus(
    flags: Namespace, tokenizer: Any, progress: dict[str, Any] | None
) -> corpus.Corpus:
    version = progress["data_version"] if progress else corpus.VERSION
    if version > corpus.VERSION:
        raise resuming.refusal(flags.output, "a later release saved it, so upgrade")
    if version > 1:
        return corpus.load(flags, tokenizer, models.longest_sequence(flags.model), version)
    if (data := corpus.load_version_1(flags, tokenizer)) is None:
        raise resuming.refusal(flags.output, "the run was started with other data")
    return data


def _fit_groups_to_split(flags: Namespace, layers: dict[str, Any], split: list[str]) -> None:
    """If tensor parallelism would cut default groups, the run gets one size that fits all parts."""
    sizes = {
        name: default_group_size(layer, flags.quantize, layer.weight.shape) or 1
        for name, layer in layers.items()
    }
    widths = {name: layers[name].weight.shape[1] // flags.tensor_parallel for name in split}
    if any(width % sizes[name] for name, width in widths.items()):
        size = math.gcd(*sizes.values(), *widths.values())
        flags.group_size = flags.settings["group_size"] = size if size > 1 else None


def _quantize(model: Any, flags: Namespace, split_by_inputs: list[str]) -> None:
    if flags.quantize is None:
        if {"group_size", "hadamard", "keep_wide"} & flags.given:
            raise UsageError("--group-size, --hadamard or --keep-wide needs --quantize")
        return
    with as_usage_errors(ValueError):
        wide = select_layers(model, flags.keep_wide) if flags.keep_wide else {}
        layers = layers_for(model, flags.quantize, flags.group_size, None)
        include = [name for name in layers if name not in wide]
        split_by_inputs = [name for name in split_by_inputs if name in include]
        if flags.group_size == "auto":
            _fit_groups_to_split(flags, {name: layers[name] for name in include}, split_by_inputs)
        options = {"group_size": flags.group_size, "weights": models.deferred_files(model)}
        so.quantize_linears(model, flags.quantize, flags.hadamard, include, **options)
        for name in split_by_inputs:  # Raises now if the parts would not hold whole groups.
            model.get_submodule(name).weight.chunk(flags.tensor_parallel, dim=1)
