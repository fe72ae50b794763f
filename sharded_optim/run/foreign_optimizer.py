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

from sharded_optim.config import Config
from sharded_optim.config.optimizers import in_our_names
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.adam.optimizer import Adam, AdamW
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.catalogue import replacement_for
from sharded_optim.optimizers.lamb.optimizer import Lamb
from sharded_optim.optimizers.saved_forms import options_of
from sharded_optim.optimizers.wrapped.optimizer import Wrapped
from sharded_optim.optimizers.wrapped.trial import Recipe, require_separable
from sharded_optim.options import GROUP_OPTIONS, Precision


def has_counterpart(optimizer: Any) -> bool:
    """Whether one of our rules computes its update."""
    return replacement_for(type(optimizer)) is not None


def require_adoptable(optimizer: Any, has_mpu: bool) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"the optimizer is a {type(optimizer).__name__}, and no torch optimizer")
    is_ours = isinstance(optimizer, ShardedOptimizer)
    # Some constructors make the state, with a count of 0.
    entries = (entry for key, entry in optimizer.state.items() if isinstance(key, Tensor))
    if any(entry and (is_ours or entry.get("step", 1) != 0) for entry in entries):
        raise ValueError(
            "the optimizer has state already, which would be lost: pass a new one, and call its "
            "load_state_dict afterwards"
        )
    for group in optimizer.param_groups:
        if is_ours or has_counterpart(optimizer):
            if group.get("max_grad_norm"):
                raise ValueError(
                    "the optimizer has a max_grad_norm for a group: clip over all groups, as with "
                    "a config's gradient_clipping"
                )
        else:
            device = "cuda" if torch.cuda.is_available() else "cpu"  # Where the model will be.
            params = [torch.ones([1] * p.ndim, device=device) for p in group["params"]]
            require_separable(Recipe.of(optimizer), options_of(group), params or [torch.ones(2, 2)])
    sharding = Access(optimizer).setup.sharding if isinstance(optimizer, ShardedOptimizer) else None
    if sharding and any(getattr(sharding, option) for option in GROUP_OPTIONS) and not has_mpu:
        raise ValueError("the engine must know the optimizer's process groups: pass them as mpu=")


def adopt(
    optimizer: Any,
    groups: list[dict[str, Any]],
    successors: Mapping[Tensor, Tensor],
    config: Config,
    options: dict[str, Any],
) -> None:
    """`groups` are the optimizer's own, with the parameters that the model has now."""
    for group in groups:
        if names := group.pop("param_names", None):
            group["params"] = list(zip(names, group["params"], strict=True))
    if isinstance(optimizer, ShardedOptimizer):
        built = Access(optimizer).rebuilt(groups, successors, _merged(optimizer, config, options))
    elif has_counterpart(optimizer):
        built = _counterpart(optimizer, groups, options)
    else:
        built = Wrapped(Recipe.of(optimizer), groups, **options)
    become(optimizer, built)


def become(held: Any, built: torch.optim.Optimizer) -> None:
    """`held` keeps its hooks, and the identity of its groups."""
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


def shared_defaults(optimizer: Any) -> dict[str, Any]:
    keys = (
        *inspect.signature(counterpart_class(optimizer)).parameters,
        "bias_correction",
        "maximize",
    )
    return {key: value for key, value in optimizer.defaults.items() if key in keys}


def counterpart_class(optimizer: Any) -> type[ShardedOptimizer]:
    rule = replacement_for(type(optimizer))
    assert rule is not None
    decouples = getattr(optimizer, "adam_w_mode", optimizer.defaults.get("decoupled_weight_decay"))
    return Adam if rule.optimizer is AdamW and not decouples else rule.optimizer


def _counterpart(
    optimizer: Any, groups: list[dict[str, Any]], options: dict[str, Any]
) -> ShardedOptimizer:
    defaults = optimizer.defaults
    options = options | shared_defaults(optimizer)
    if type(optimizer).__name__ == "FusedLamb":
        options |= in_our_names({key: defaults[key] for key in ("min_coeff", "max_coeff")})
        for group in groups:
            group.pop("max_grad_norm", None)
        renamed = [in_our_names(group) for group in groups]
        return Lamb(renamed, variant="deepspeed", eps_inside_sqrt=not optimizer.eps_mode, **options)
    if type(optimizer) is torch.optim.Muon:
        groups, options["ns_dtype"] = [g | {"use_muon": True} for g in groups], torch.bfloat16
    return counterpart_class(optimizer)(groups, **options)


def _merged(optimizer: ShardedOptimizer, config: Config, options: dict[str, Any]) -> dict[str, Any]:
    """The optimizer keeps the options that the config is silent on. The stage is the config's."""
    setup, merged = Access(optimizer).setup, dict(options)
    if setup.max_grad_norm is not None:
        # DeepSpeed would clip, and then the optimizer would.
        stated = config.max_grad_norm if "gradient_clipping" in config.values.given() else None
        merged["max_grad_norm"] = min(setup.max_grad_norm, stated or setup.max_grad_norm)
    if setup.sharding and setup.sharding.tied:
        merged["sharding"] = replace(options["sharding"], tied=setup.sharding.tied)
    own = config.values.sharded_optim.given()
    silent = {"precision": Precision(), "offload": None, "backend": "auto", "skip_nonfinite": True}
    for key, default in silent.items():
        if key not in own and options[key] == default:
            merged[key] = getattr(setup, key)
    return merged
