"""`train --lora-rank`: a PEFT adapter on the model's linear layers."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from sharded_optim.cli.errors import UsageError, as_usage_errors
from sharded_optim.integrations.deepspeed.config import Config
from sharded_optim.optimizers.catalogue import RULES


def check(optimizer: str, rank: int | None, given: Set[str]) -> None:
    """Refuses the flags for adapters that would have no effect. `plan` shares it."""
    rule = RULES.get(optimizer)
    if rank is None:
        if (rule and rule.needs_adapter) or {"lora_alpha", "lora_moments"} & given:
            raise UsageError("LoRA-Pro, --lora-alpha and --lora-moments need --lora-rank")
    elif "lora_moments" in given and not (rule and "moments" in rule.defaults):
        raise UsageError(f"--lora-moments is LoRA-Pro's, and the optimizer is {optimizer}")


def require_no_other_kind(flags: Namespace) -> None:
    """`from_pretrained` applies an adapter to the model beside it, whichever run wrote each."""
    other = "adapter_config.json" if flags.lora_rank is None else "config.json"
    if os.path.exists(flags.output / other):
        raise UsageError(
            f"{flags.output} has {other}, so an adapter and a model that do not belong together "
            "would load as one: use another --output"
        )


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


def add(model: Any, flags: Namespace, split: dict[str, bool]) -> tuple[Any, dict[str, bool]]:
    """Returns the PEFT model, and the layers of it that tensor parallelism is to split."""
    import peft

    rank, alpha = cast(list[float], recipe(flags))
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules="all-linear"
    )
    with as_usage_errors(ValueError), _keeping_new_parameters(model.dtype):
        model = peft.get_peft_model(model, config)
    # The factor on the side that is split is split with the layer, and the other is replicated.
    return model, {
        f"base_model.model.{name}.{part}": by_inputs
        for name, by_inputs in split.items()
        for part in ("base_layer", "lora_A.default" if by_inputs else "lora_B.default")
    }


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
