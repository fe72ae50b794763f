"""The optimizer that `TrainingArguments(optim=...)` names, or that the script gives as `rule`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from sharded_optim.integrations.deepspeed.config.optimizers import OptimizerSpec
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.catalogue import RULES, record_of
from sharded_optim.optimizers.wrapped.optimizer import shard
from sharded_optim.options import Precision


class Served(NamedTuple):
    """How one value of `optim` is served."""

    rule: str  # Its name in the catalogue.
    int8_moments: tuple[str, ...] = ()
    optim_args: Mapping[str, Callable[[str], Any]] = {}  # The keys it takes, each with its parser.


def _flag(text: str) -> bool:
    return text.lower() in ("true", "1", "yes")


_ADAMW, _ADAMW_8BIT = Served("adamw"), Served("adamw", ("exp_avg", "exp_avg_sq"))
_LION, _LION_8BIT = Served("lion"), Served("lion", ("exp_avg",))
DEFAULTS = ("adamw_torch", "adamw_torch_fused")
# Paging only spills state when a GPU runs out of memory, so it has no part in the update.
SERVED = {
    **dict.fromkeys((*DEFAULTS, "paged_adamw_32bit"), _ADAMW),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), _ADAMW_8BIT),
    "adamw_torch_8bit": _ADAMW_8BIT,
    **dict.fromkeys(("lion_32bit", "paged_lion_32bit"), _LION),
    **dict.fromkeys(("lion_8bit", "paged_lion_8bit"), _LION_8BIT),
    "sgd": Served("sgd", optim_args={"momentum": float, "dampening": float, "nesterov": _flag}),
}
_STEP_ON_THEIR_OWN = "galore", "apollo", "lomo"


def name_of(args: Any) -> str:
    return getattr(args.optim, "value", args.optim)


def is_ours(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, ShardedOptimizer)


def rule_from(args: Any, chosen: tuple[Any, Any] | None, model: nn.Module) -> OptimizerSpec:
    """`chosen` is the script's class with its keywords, which wins over `optim`."""
    name, parsed = name_of(args), dict[str, Any]()
    if chosen is not None:
        kind, its_keywords = chosen
    elif name in SERVED:
        kind, parsed = RULES[SERVED[name].rule].optimizer, _parsed_optim_args(args)
    elif any(word in name for word in _STEP_ON_THEIR_OWN):
        raise ValueError(
            f"optim={name!r} has no sharded counterpart, since it picks its own parameters or "
            f"steps during backward: pass rule=, or choose one of {', '.join(SERVED)}"
        )
    else:
        kind, its_keywords = transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)
    if not is_ours(kind):
        return _sharded(kind, its_keywords, args.weight_decay)
    rule = record_of(kind)
    if next(iter(inspect.signature(kind).parameters)) == "model":  # A subclass may, too.
        rule = rule._replace(takes_model=True)
    keywords = {"betas": (args.adam_beta1, args.adam_beta2), "eps": args.adam_epsilon}
    keywords = {key: value for key, value in keywords.items() if key in rule.defaults}
    keywords |= {"lr": args.learning_rate, "weight_decay": args.weight_decay, **parsed}
    return OptimizerSpec(rule.name, rule.build, keywords, takes_model=True)


def precision_from(args: Any, precision: Precision) -> Precision:
    """An 8-bit `optim` narrows the moments that `precision` leaves in fp32."""
    narrow = SERVED.get(name_of(args), _ADAMW).int8_moments
    wide = (name for name in narrow if getattr(precision, name) == "fp32")
    changes: dict[str, Any] = dict.fromkeys(wide, "int8")
    return replace(precision, **changes)


def _sharded(kind: Any, keywords: Mapping[str, Any], decay: float) -> OptimizerSpec:
    """For a class that has no rule here. `keywords` are all that `Trainer` would give it."""
    if not (isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer)):
        raise TypeError(f"rule must be an optimizer's class, not {kind!r}")

    def build(groups: list[Any], weight_decay: float = decay, **options: Any) -> ShardedOptimizer:
        # Trainer puts the decay in the groups, where it wins over the class's keywords.
        groups = [{"weight_decay": weight_decay, **group} for group in groups]
        return shard(kind, groups, **{**keywords, **options})

    return OptimizerSpec(kind.__name__, build, {})


def _parsed_optim_args(args: Any) -> dict[str, Any]:
    parsers, parsed = SERVED[name_of(args)].optim_args, {}
    for entry in filter(None, (args.optim_args or "").replace(" ", "").split(",")):
        key, _, text = entry.partition("=")
        if key not in parsers or not text:
            raise ValueError(
                f"optim_args has {entry!r}, and optim={name_of(args)!r} takes "
                f"{', '.join(f'{key}=' for key in parsers) or 'none'}: pass others in options="
            )
        parsed[key] = parsers[key](text)
    return parsed
