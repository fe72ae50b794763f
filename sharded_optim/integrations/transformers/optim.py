"""The optimizer that `TrainingArguments(optim=...)` names, or that the script gives as `rule`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sharded_optim.config.optimizers import Rule
from sharded_optim.optimizers.adam.optimizer import AdamW
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.lamb.optimizer import Lamb
from sharded_optim.optimizers.lion.optimizer import Lion
from sharded_optim.optimizers.sgd.optimizer import SGD
from sharded_optim.options import Precision


class Served(NamedTuple):
    """How one value of `optim` is served."""

    optimizer: type[ShardedOptimizer]
    int8_moments: tuple[str, ...] = ()
    optim_args: Mapping[str, Callable[[str], Any]] = {}  # The keys it takes, each with its parser.


def _flag(text: str) -> bool:
    return text.lower() in ("true", "1", "yes")


_ADAMW, _ADAMW_8BIT = Served(AdamW), Served(AdamW, ("exp_avg", "exp_avg_sq"))
_LION, _LION_8BIT = Served(Lion), Served(Lion, ("exp_avg",))
DEFAULTS = ("adamw_torch", "adamw_torch_fused")
# Paging only spills state when a GPU runs out of memory, so it has no part in the update.
SERVED = {
    **dict.fromkeys((*DEFAULTS, "paged_adamw_32bit"), _ADAMW),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), _ADAMW_8BIT),
    "adamw_torch_8bit": _ADAMW_8BIT,
    **dict.fromkeys(("lion_32bit", "paged_lion_32bit"), _LION),
    **dict.fromkeys(("lion_8bit", "paged_lion_8bit"), _LION_8BIT),
    "sgd": Served(SGD, optim_args={"momentum": float, "dampening": float, "nesterov": _flag}),
}


def name_of(args: Any) -> str:
    return getattr(args.optim, "value", args.optim)


def rule_from(args: Any, kind: type[ShardedOptimizer] | None, options: Mapping[str, Any]) -> Rule:
    """`kind` is the script's choice, which wins over `optim`."""
    parsed: dict[str, Any] = {}
    if kind is None:
        kind, parsed = _served(args).optimizer, _parsed_optim_args(args)
    if not (isinstance(kind, type) and issubclass(kind, ShardedOptimizer)):
        raise TypeError(f"rule must be one of sharded_optim's optimizer classes, not {kind!r}")
    keywords = {
        "lr": args.learning_rate,
        "betas": (args.adam_beta1, args.adam_beta2),
        "eps": args.adam_epsilon,
        "weight_decay": options.get("weight_decay", args.weight_decay),
    }
    if issubclass(kind, Lion | SGD):
        taken = inspect.signature(Lion if issubclass(kind, Lion) else SGD).parameters
        keywords = {key: value for key, value in keywords.items() if key in taken}
    if issubclass(kind, Lamb) and not keywords["weight_decay"]:
        keywords["always_adapt"] = True  # Or the default decay of 0 would turn it into Adam.
    takes_model = next(iter(inspect.signature(kind).parameters)) == "model"
    return Rule(kind.__name__, kind, keywords | parsed, takes_model)


def precision_from(args: Any, precision: Precision) -> Precision:
    """An 8-bit `optim` narrows the moments that `precision` leaves in fp32."""
    wide = (name for name in _served(args).int8_moments if getattr(precision, name) == "fp32")
    changes: dict[str, Any] = dict.fromkeys(wide, "int8")
    return replace(precision, **changes)


def _served(args: Any) -> Served:
    if name_of(args) not in SERVED:
        raise ValueError(
            f"optim={name_of(args)!r} has no sharded counterpart: pass rule=, or choose one of "
            f"{', '.join(SERVED)}"
        )
    return SERVED[name_of(args)]


def _parsed_optim_args(args: Any) -> dict[str, Any]:
    parsers, parsed = _served(args).optim_args, {}
    for entry in filter(None, (args.optim_args or "").replace(" ", "").split(",")):
        key, _, text = entry.partition("=")
        if key not in parsers or not text:
            raise ValueError(
                f"optim_args has {entry!r}, and optim={name_of(args)!r} takes "
                f"{', '.join(f'{key}=' for key in parsers) or 'none'}: pass others in options="
            )
        parsed[key] = parsers[key](text)
    return parsed
