"""Describes the public signatures and flags of whichever release is imported, as plain data."""

import argparse
import importlib
import inspect
import re

from torch import nn

import sharded_optim as so
from sharded_optim.cli.flags import build_parser
from sharded_optim.integrations.deepspeed import initialize

REQUIRED = "(required)"
# Other libraries' classes with our constructor and overrides: only the constructor is ours.
_SUBCLASSES = {
    "ShardedTrainer": "transformers",
    "ShardedAccelerator": "accelerate",
    "ShardedStrategy": "lightning",
}


def signatures():
    """For each callable its parameters, each as [name, kind, default]. A property has None."""
    config = {"train_batch_size": 1, "optimizer": {"type": "AdamW"}}
    engine = so.initialize(model=nn.Linear(1, 1), config=config)[0]
    public = {name: getattr(so, name) for name in so.__all__ if name != "compat"}
    public |= {f"compat.{name}": getattr(so.compat, name) for name in so.compat.__all__}
    public |= {"deepspeed.initialize": initialize}
    for name, module in _SUBCLASSES.items():
        public[name] = getattr(
            importlib.import_module(f"sharded_optim.integrations.{module}"), name
        )
    found = {name: _parameters(value) for name, value in public.items()}
    for name, value in {**public, "engine": type(engine)}.items():
        for base in value.__mro__[::-1] if inspect.isclass(value) else ():
            if base.__module__.startswith("sharded_optim") and name not in _SUBCLASSES:
                members = (member for member in vars(base) if not member.startswith("_"))
                found |= {f"{name}.{each}": _parameters(getattr(value, each)) for each in members}
    found |= {f"engine.{name}": None for name in vars(engine) if not name.startswith("_")}
    return found


def _parameters(function):
    if not callable(function):
        return None
    return [
        [
            each.name,
            each.kind.name,
            REQUIRED if each.default is each.empty else _shown(each.default),
        ]
        for each in inspect.signature(function).parameters.values()
    ]


def _shown(value):
    return re.sub(r" at 0x\w+", "", repr(value))


def flags():
    """For each command and flag: [its default, its choices]."""
    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"{command} {name}": [
            REQUIRED if action.required else repr(action.default),
            action.choices and list(action.choices),
        ]
        for command, parser in commands.choices.items()
        for action in parser._actions
        for name in action.option_strings or [action.dest]
    }
