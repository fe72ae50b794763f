"""Converts a DDP script's optimizer and loss scaler into ours, in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sharded_optim.config import Config
from sharded_optim.engine.setup import Setup
from sharded_optim.integrations import adoption
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.scaler import GradScaler
from sharded_optim.options import GROUP_OPTIONS, Precision, Sharding

_DEFAULTS = Setup(None, True, Sharding(), Precision(), None, "auto")


def checked_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """As in an optimizer's constructor, None leaves an option at its default."""
    options = dict(options or {})
    if unknown := sorted(options.keys() - vars(_DEFAULTS).keys()):
        raise ValueError(
            f"options has {unknown[0]!r}, and takes only {', '.join(vars(_DEFAULTS))}: give the "
            "rule's own options to the optimizer"
        )
    options = {key: value for key, value in options.items() if value is not None}
    _as_under_ddp(replace(_DEFAULTS, **options).sharding)
    return options


def adopt_optimizer(optimizer: Any, options: Mapping[str, Any]) -> None:
    """Collective, and in place. It keeps its state, and its own options where none are given."""
    own = Access(optimizer).setup if isinstance(optimizer, ShardedOptimizer) else _DEFAULTS
    chosen = {**vars(own), **options}
    chosen["sharding"] = _as_under_ddp(chosen["sharding"])
    _as_under_ddp(own.sharding)  # Refuses process groups, which the chosen options would drop.

    # Scripts often load a checkpoint first. Adoption takes no state, so it is loaded again after.
    state, optimizer.state = optimizer.state, defaultdict(dict)
    try:
        adoption.require_adoptable(optimizer, has_mpu=False)
    finally:
        optimizer.state = state
    saved = optimizer.state_dict() if any(state.values()) else None
    groups = [dict(group) for group in optimizer.param_groups]
    # Of the options' clip and the optimizer's own, the lower one counts.
    config = Config({"gradient_clipping": chosen["max_grad_norm"] or 0.0})
    adoption.adopt(optimizer, groups, {}, config, chosen)
    if saved is not None:
        optimizer.load_state_dict(saved)


def adopt_scaler(scaler: Any) -> None:
    """Converts torch's scaler in place, since the script may hold it. A subclass is left as it
    is."""
    if type(scaler).__module__ in ("torch.amp.grad_scaler", "torch.cuda.amp.grad_scaler"):
        scaler.__class__ = GradScaler


def _as_under_ddp(sharding: Sharding | None) -> Sharding:
    """Such scripts clip and log `.grad`, which is the average only at stage 2.

    That stage divides the state as stage 1 does. Only `overlap=False` is beyond it.
    """
    sharding = sharding or Sharding()
    for option in GROUP_OPTIONS:
        if getattr(sharding, option) is not None:
            raise ValueError(f"every rank is a replica here: leave out Sharding's {option}")
    stage = 2 if sharding.stage == 1 and sharding.overlap else sharding.stage
    return replace(sharding, stage=stage, reduce_grads=True)
