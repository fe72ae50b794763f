"""Turns the script's optimizer into one of ours, in place.

The script and its scheduler hold on to that object. Were it left behind, they would set rates
that nothing reads, or step tensors that the model no longer has.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from functools import partial, update_wrapper
from types import new_class
from typing import Any

import torch
from torch import Tensor

from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.adam.optimizer import Adam, AdamW
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.catalogue import replacement_for
from sharded_optim.optimizers.lamb.optimizer import Lamb
from sharded_optim.optimizers.lamb.rule import in_our_names
from sharded_optim.optimizers.saved_forms import options_of
from sharded_optim.optimizers.wrapped.optimizer import Wrapped
from sharded_optim.optimizers.wrapped.trial import Recipe, require_separable
from sharded_optim.options import Precision

_DEFAULTS = {"precision": Precision(), "offload": None, "backend": "auto", "skip_nonfinite": True}


def require_adoptable(optimizer: Any, may_have_state: bool = False) -> None:
    """Raises for what `adopt` cannot convert, before the model is changed for it."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"the optimizer is a {type(optimizer).__name__}, and no torch optimizer")
    is_ours = isinstance(optimizer, ShardedOptimizer)
    if _has_state(optimizer) and not may_have_state:
        raise ValueError(
            "the optimizer has state already, which would be lost: pass a new one, and call its "
            "load_state_dict afterwards"
        )
    for group in optimizer.param_groups:
        if is_ours or replacement_for(type(optimizer)):
            if group.get("max_grad_norm"):
                raise ValueError(
                    "the optimizer has a max_grad_norm for a group: clip over all groups, as with "
                    "a config's gradient_clipping"
                )
        else:
            device = "cuda" if torch.cuda.is_available() else "cpu"  # Where the model will be.
            params = [torch.ones([1] * p.ndim, device=device) for p in group["params"]]
            require_separable(Recipe.of(optimizer), options_of(group), params or [torch.ones(2, 2)])


def adopt(optimizer: Any, options: Mapping[str, Any]) -> None:
    """Collective. Converts the optimizer in place, with its state, hooks and schedulers.

    One of ours keeps its own options where none are given, and of two clips the lower holds.
    """
    saved = optimizer.state_dict() if _has_state(optimizer) else None
    groups = [dict(group) for group in optimizer.param_groups]
    for group in groups:
        if names := group.pop("param_names", None):
            group["params"] = list(zip(names, group["params"], strict=True))
    if isinstance(optimizer, ShardedOptimizer):
        built = Access(optimizer).rebuilt(groups, _over_own(optimizer, options))
    elif replacement_for(type(optimizer)):
        built = _build_counterpart(optimizer, groups, dict(options))
    else:
        built = Wrapped(Recipe.of(optimizer), groups, **options)
    become(optimizer, built)
    if saved is not None:
        optimizer.load_state_dict(saved)


def without_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the options that only restate a default, so that they override no optimizer's own."""
    return {key: x for key, x in options.items() if key not in _DEFAULTS or x != _DEFAULTS[key]}


def become(held: Any, built: torch.optim.Optimizer) -> None:
    """Makes `held` the optimizer `built`, but with its own hooks and the same group objects."""
    for kept, group in zip(held.param_groups, built.param_groups, strict=True):
        kept.clear()
        kept.update(group)
    built.param_groups = held.param_groups
    hooks = {key: value for key, value in vars(held).items() if key.endswith("_hooks")}
    tracked = vars(held).get("step")
    held.__class__, held.__dict__ = _laid_out_like(type(held), type(built)), vars(built)
    vars(held).update(hooks)
    if tracked is not None:
        # torch's schedulers wrap the old step(), and warn if they find neither mark.
        step = update_wrapper(partial(type(built).step, held), tracked)
        vars(held).update(step=step, _opt_called=True)


def _laid_out_like(theirs: type, ours: type) -> type:
    """Returns a class that acts as `ours`, and that Python lets an object of `theirs` take on.

    Both must add their `__dict__` to the same base, which for some libraries is `ABC`.
    """
    base = theirs
    while base.__dictoffset__:
        base = base.__base__ or object
    if base is object:
        return ours
    return new_class(ours.__name__, (new_class("WithDict", (base,)), ours, base))


def counterpart_of(optimizer: Any) -> tuple[type[ShardedOptimizer], dict[str, Any]]:
    """Returns our class with the same update, and those of the defaults that it takes."""
    rule, defaults = replacement_for(type(optimizer)), optimizer.defaults
    assert rule is not None
    decouples = getattr(optimizer, "adam_w_mode", defaults.get("decoupled_weight_decay"))
    kind = Adam if rule.optimizer is AdamW and not decouples else rule.optimizer
    keys = (*inspect.signature(kind).parameters, "bias_correction", "maximize")
    return kind, {key: value for key, value in defaults.items() if key in keys}


def _build_counterpart(
    optimizer: Any, groups: list[dict[str, Any]], options: dict[str, Any]
) -> ShardedOptimizer:
    kind, shared = counterpart_of(optimizer)
    options = options | shared
    if type(optimizer).__name__ == "FusedLamb":
        options |= in_our_names(
            {key: optimizer.defaults[key] for key in ("min_coeff", "max_coeff")}
        )
        for group in groups:
            group.pop("max_grad_norm", None)
        renamed = [in_our_names(group) for group in groups]
        return Lamb(renamed, variant="deepspeed", eps_inside_sqrt=not optimizer.eps_mode, **options)
    if type(optimizer) is torch.optim.Muon:
        groups, options["ns_dtype"] = [g | {"use_muon": True} for g in groups], torch.bfloat16
    return kind(groups, **options)


def _has_state(optimizer: Any) -> bool:
    """Some constructors make the state, with a count of 0, and that does not count."""
    is_ours = isinstance(optimizer, ShardedOptimizer)
    entries = (entry for key, entry in optimizer.state.items() if isinstance(key, Tensor))
    return any(entry and (is_ours or entry.get("step", 1) != 0) for entry in entries)


def _over_own(optimizer: ShardedOptimizer, options: Mapping[str, Any]) -> dict[str, Any]:
    own = Access(optimizer).setup
    merged = vars(own) | dict(options)
    clips = filter(None, (own.max_grad_norm, options.get("max_grad_norm")))
    merged["max_grad_norm"] = min(clips, default=None)
    if own.sharding and own.sharding.tied:
        merged["sharding"] = replace(merged["sharding"], tied=own.sharding.tied)
    return merged
