"""What `deepspeed.initialize`'s arguments mean, whichever engine then runs."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from sharded_optim.integrations.deepspeed.config import Config, ConfigError

CONFIG_ARGUMENTS = ("deepspeed_config", "deepscale_config")

_log = logging.getLogger("sharded_optim")


def usable_config(
    args: Any,
    given: tuple[Any, ...],
    auto: Mapping[str, Any] | None,
    optimizer: Any,
    sections: tuple[str, ...] = (),
) -> Config:
    """The one config in `args` and `given`. With `sections`, only those must be usable."""
    in_args = (getattr(args, name, None) for name in CONFIG_ARGUMENTS)
    sources = [source for source in (*given, *in_args) if source is not None]
    if not sources or any(source != sources[0] for source in sources):
        raise ValueError("give one config: as config= or as args.deepspeed_config")
    config = Config(sources[0], auto)
    overridden = () if optimizer is None else ("optimizer",)
    config.require_usable(*sections, ignoring=overridden, has_engine=True)
    if optimizer is not None and config.values.optimizer.type is not None:
        _log.warning("%s: optimizer has no effect, since optimizer= overrides it", config.name)
    return config


def require_one_scheduler(config: Config, optimizer: Any, scheduler: Any) -> None:
    """`optimizer` is the script's, once it is built, or None."""
    # torch's schedulers leave this key in the groups.
    is_scheduled = any("initial_lr" in group for group in getattr(optimizer, "param_groups", ()))
    if config.has_scheduler and (scheduler is not None or is_scheduled):
        raise ConfigError(
            f"{config.name}: scheduler: the config has one and the script has another, so they "
            "conflict: remove one of the two"
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError(
            "lr_scheduler belongs to an optimizer that was not passed as optimizer=: pass that "
            "too, or pass a function from the optimizer to a scheduler"
        )
