"""The PEFT adapter that `train` trains: a new one for `--lora-rank`, or that of `--model`."""

from __future__ import annotations

import json
import re
from argparse import Namespace
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from sharded_optim.cli.errors import UsageError, as_usage_errors, require_packages, trying_to
from sharded_optim.integrations.deepspeed.config import Config
from sharded_optim.optimizers.catalogue import RULES


class SavedAdapter(NamedTuple):
    name: str
    config: Any
    weights: dict[str, Tensor]

    @property
    def has_only_factors(self) -> bool:
        """Then it needs nothing of its base's weights, which can be read later and in parts."""
        is_random = self.config.init_lora_weights in (True, False, "gaussian")
        return is_random and all(re.search(r"\.lora_[AB]\.weight$", key) for key in self.weights)


def read(flags: Namespace) -> SavedAdapter:
    """Returns the adapter that `--model` names, and gives `flags` its rank and alpha."""
    require_packages("peft")
    import peft

    with trying_to(f"load the adapter {flags.model!r}"):
        config = peft.PeftConfig.from_pretrained(flags.model)
        saved = SavedAdapter(flags.model, config, peft.load_peft_weights(flags.model, device="cpu"))
    if config.peft_type != peft.PeftType.LORA:
        raise UsageError(f"{flags.model} is no LoRA adapter: merge it into its base with PEFT")
    for name, value in (("lora_rank", config.r), ("lora_alpha", config.lora_alpha)):
        if getattr(flags, name) not in (None, value):
            raise UsageError(
                f"--{name.replace('_', '-')} is {value} in the adapter {flags.model}, which "
                "trains on: leave it out, or merge the adapter into its base first"
            )
        setattr(flags, name, value)
    if flags.tensor_parallel > 1 and not saved.has_only_factors:
        raise UsageError(f"{flags.model} has more than LoRA's factors: leave out --tensor-parallel")
    config.inference_mode = False
    return saved


def check(optimizer: str, rank: int | None, given: Set[str]) -> None:
    """Refuses the flags for adapters that would have no effect. `plan` shares it."""
    rule = RULES.get(optimizer)
    if rank is None:
        if (rule and rule.needs_adapter) or {"lora_alpha", "lora_moments"} & given:
            raise UsageError("LoRA-Pro, --lora-alpha and --lora-moments need --lora-rank")
    elif "lora_moments" in given and not (rule and "moments" in rule.defaults):
        raise UsageError(f"--lora-moments is LoRA-Pro's, and the optimizer is {optimizer}")


def recipe(flags: Namespace) -> list[float] | None:
    rank = flags.lora_rank
    return rank and [rank, flags.lora_alpha or 2 * rank]


def note_on_full_moments(model: Any, flags: Namespace) -> str:
    """People choose LoRA to save memory, and LoRA-Pro's default saves little state."""
    from peft.tuners.lora import LoraLayer

    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    products = sum(layer.in_features * layer.out_features for layer in layers)
    factors = sum(param.numel() for param in model.parameters() if param.requires_grad)
    base = sum(param.numel() for param in model.parameters()) - factors
    remedy = "--lora-moments factor"
    if flags.config is not None and Config(flags.config).raw.get("optimizer"):
        remedy = f'"moments": "factor" in the optimizer\'s params in {flags.config}'
    return (
        f"LoRA-Pro keeps moments for each whole adapted weight, {products / base:.0%} as many as "
        f"full fine-tuning. With {remedy} it keeps {factors / base:.1%}"
    )


def new_config(rank: int, alpha: float | None) -> Any:
    import peft

    return peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=alpha or 2 * rank, target_modules="all-linear"
    )


def add(model: Any, config: Any) -> Any:
    """Returns the PEFT model."""
    import peft

    with as_usage_errors(ValueError), _keeping_new_parameters(model.dtype):
        return peft.get_peft_model(model, config)


def add_saved(model: Any, saved: SavedAdapter) -> Any:
    """Returns the PEFT model. Raises unless the saved tensors are exactly those that it trains."""
    import peft

    model = add(model, saved.config)
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    with trying_to(f"load the adapter {saved.name!r}"):
        peft.set_peft_model_state_dict(model, dict(saved.weights))
        wanted = peft.get_peft_model_state_dict(model, trained, save_embedding_layers=False)
    for key in sorted(wanted.keys() ^ saved.weights.keys()):
        finding = f"lacks {key!r}" if key in wanted else f"has {key!r}, which it does not train"
        raise UsageError(f"the adapter {saved.name} {finding}: merge it into its base with PEFT")
    return model


def description(model: Any) -> dict[str, Any] | None:
    """Returns the adapter's config as plain data, or None if the model has no adapter."""
    if not hasattr(model, "active_peft_config"):
        return None
    return json.loads(json.dumps(model.active_peft_config.to_dict(), default=sorted))


def shapes_only(model: Any, described: dict[str, Any]) -> Any:
    """Returns a model on the meta device with the adapter of that `description`."""
    import peft

    config = peft.PeftConfig.from_peft_type(**described | {"base_model_name_or_path": None})
    with torch.device("meta"):
        return add(model, config)


def split_with_layers(model: Any, split: dict[str, bool]) -> dict[str, bool]:
    """Returns the PEFT model's layers for tensor parallelism, given those of its base.

    The factor on the side that is split is split with the layer, and the other is replicated.
    """
    layers = {}
    for name, by_inputs in split.items():
        path, factor = f"base_model.model.{name}", "lora_A" if by_inputs else "lora_B"
        if hasattr(model.get_submodule(path), "base_layer"):
            layers[f"{path}.base_layer"] = layers[f"{path}.{factor}.default"] = by_inputs
        else:
            layers[path] = by_inputs
    return layers


@contextmanager
def _keeping_new_parameters(dtype: torch.dtype) -> Iterator[None]:
    """PEFT draws an adapter on the CPU, and moves it to its layer's device, be that meta.

    Drawing it again would give a run other values at stage 3 than at stage 2.
    """
    made: list[tuple[nn.Module, str, nn.Parameter]] = []
    with register_module_parameter_registration_hook(lambda *entry: made.append(entry)):
        yield
    for module, name, param in made:
        moved = getattr(module, name)
        if moved.is_meta and not param.is_meta:
            # A 16-bit layer's adapter has been rounded to that type on its way, and widened again.
            values = param.detach().to(dtype).to(moved.dtype)
            setattr(module, name, nn.Parameter(values, moved.requires_grad))
