"""`shard`, and the optimizer that it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sharded_optim._torch.tensors import tree_leaves, tree_map_only
from sharded_optim.engine.rule import Group, Rule
from sharded_optim.gradients.agreement import METHOD
from sharded_optim.optimizers.base import PER_PARAMETER_OPTIONS, SETUP_OPTIONS, ShardedOptimizer
from sharded_optim.optimizers.saved_forms import list_params, options_of
from sharded_optim.optimizers.wrapped import trial
from sharded_optim.optimizers.wrapped.foreign import Witness
from sharded_optim.optimizers.wrapped.rule import Delegation, WrappedRule
from sharded_optim.sharding.slot import Slot
from sharded_optim.state import whole_dict
from sharded_optim.state.keys import foreign_part
from sharded_optim.state.whole_tensor import StateReader

# In a state dict, "step" is the class's own.
_OUR_STEP, _KEPT = "sharded_optim_step", "sharded_optim_kept"


def shard(
    optimizer_class: type[torch.optim.Optimizer], params: ParamsT, **options: Any
) -> ShardedOptimizer:
    """Any torch optimizer, with each tensor's state on one rank, and with fp32 masters.

    >>> import torch, sharded_optim as so
    >>> weight = torch.nn.Parameter(torch.ones(2, 3))
    >>> opt = so.shard(torch.optim.Adagrad, [weight], lr=0.5, max_grad_norm=1.0)
    >>> weight.grad = torch.ones(2, 3)
    >>> opt.step(); weight[0].tolist()
    [0.5, 0.5, 0.5]

    `max_grad_norm`, `skip_nonfinite`, `sharding`, `precision`, `backend` and `ema_decay` are as
    for `AdamW`. The other options go to the class. Its own methods must be called on every rank.
    During a step each rank holds its tensors' masters and gradients in fp32, and waits for its GPU.
    `state` shows only our masters and counts.

    Raises:
        ValueError: dividing the tensors would change what the class does, or an option needs
            state that is ours, as offload and narrow moments do.
    """
    if not (
        isinstance(optimizer_class, type) and issubclass(optimizer_class, torch.optim.Optimizer)
    ):
        raise TypeError(
            f"shard() takes a subclass of torch.optim.Optimizer, not {optimizer_class!r}"
        )
    if issubclass(optimizer_class, ShardedOptimizer):
        raise TypeError(f"{optimizer_class.__name__} is sharded already: build it directly")
    for option in options.keys() & PER_PARAMETER_OPTIONS:
        raise ValueError(f"shard() has no {option}: use parameter groups")
    ours = {key: options.pop(key) for key in (*SETUP_OPTIONS, "ema_decay") if key in options}
    return Wrapped(trial.Recipe(optimizer_class, options), params, **ours)


class Wrapped(ShardedOptimizer):
    _has_torchs_keys = False
    _group_counts = ()  # They are the class's own, and must be loaded.

    def __init__(self, recipe: trial.Recipe, params: ParamsT, **options: Any) -> None:
        if isinstance(params, Tensor):
            raise TypeError("params must be an iterable of tensors or groups, and not a tensor")
        entries: list[Any] = [list_params(x) if isinstance(x, dict) else x for x in params]
        self._recipe = recipe
        self._mode: str | None = None
        tensors = (x for x in tree_leaves(entries) if isinstance(x, torch.nn.Parameter))
        sample = trial.tiny_like(next(tensors, torch.ones(2, 2)))
        defaults = dict(recipe.build([{"params": [sample]}]).defaults)
        self._options_of_others = set(defaults)
        super().__init__(entries, defaults, **options)

    def __getattr__(self, name: str) -> Any:
        """The class's own methods and plain attributes."""
        if (inner := self._inner_with(name)) is None:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if callable(value := getattr(inner, name)):
            return partial(self._call, name)
        if not trial.is_plain(value):
            raise AttributeError(f"under shard(), each rank has only its own part of {name!r}")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name in vars(self) or hasattr(type(self), name)
        if not is_ours and (inner := self._inner_with(name)) is not None:
            return setattr(inner, name, value)
        super().__setattr__(name, value)

    def consolidate_state_dict(self, to: int = 0) -> None:
        super().consolidate_state_dict(to)
        entries = {slot.index: entry for slot, entry in self._delegation.kept().items()}
        on_host = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), entries)
        by_rank = self._engine.everyone.at_first(on_host, first=to)
        if (whole := self._engine.state.consolidated) is not None:
            whole.of_keepers = {index: entry for its in by_rank for index, entry in its.items()}

    @property
    def _delegation(self) -> Delegation:
        return cast(Delegation, self._engine.stepper.extensions[WrappedRule])

    def _inner_with(self, name: str) -> Any:
        if name.startswith("_") or not vars(self).get("_is_built"):
            return None
        inner = self._delegation.foreign.optimizer
        return inner if hasattr(inner, name) else None

    def _rule(self, group: Group) -> Rule:
        return WrappedRule(group, self._recipe)

    def _characterize(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            slot.treat(has_keeper=True)

    def _admit(self, first_group: int) -> None:
        name, precision = self._recipe.kind.__name__, self._setup.precision
        offloads_state = self._setup.offload and not self._setup.offload.params
        if offloads_state or (precision.exp_avg, precision.exp_avg_sq) != ("fp32", "fp32"):
            raise ValueError(
                f"{name} keeps its state itself, so that cannot be offloaded or stored in another "
                "format: leave those options out, or use one of sharded_optim's rules"
            )
        witnesses = list(map(self._try, self.param_groups[first_group:]))
        super()._admit(first_group)
        delegation = self._delegation
        new = [s for s in delegation.keepers.rank_of if s.group >= first_group and s.placed]
        delegation.follow_cuts()
        with torch.no_grad():
            # Copies, since a constructor may keep what it is given.
            wholes = {s: x.clone() for s, x in delegation.gather_masters(new).items()}
        ordered = dict(sorted(wholes.items(), key=lambda pair: pair[0].index))
        delegation.foreign.add_groups(self.param_groups, witnesses, ordered)

    def _try(self, group: Group) -> Witness:
        trained = [param for param in group["params"] if param.requires_grad]
        params = trained or [torch.ones(2, 2)]
        state = trial.require_separable(self._recipe, options_of(group), params)
        return Witness(trial.tiny_like(params[0]), state)

    @torch.no_grad()
    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Collective. The method sees the whole masters, and what it does to them is kept."""
        if not trial.is_plain((args, kwargs)):
            raise TypeError(f"under shard(), {name}() can take only numbers and strings")
        # Training loops ask for their mode before every batch.
        mode = name if name in ("train", "eval") and not (args or kwargs) else None
        if mode is not None and mode == self._mode:
            return None
        engine, delegation = self._engine, self._delegation
        engine.meet(METHOD, across_stages=True)
        engine.settle()
        engine.follow_quantized_weights()
        delegation.follow_cuts()
        slots = [slot for slot in delegation.keepers.rank_of if slot.placed]
        wholes = {slot: whole.clone() for slot, whole in delegation.gather_masters(slots).items()}
        with engine.partition.topology.job.failing_together(Exception):
            result = delegation.foreign.call(self.param_groups, wholes, name, args, kwargs)
        engine.rewrite(delegation.keepers.scatter(slots, wholes))
        self._mode = mode
        result = None if result is delegation.foreign.optimizer else result
        results = engine.everyone.gather_objects(repr(result) if trial.is_plain(result) else None)
        if None in results or len(set(results)) > 1:
            raise RuntimeError(
                f"under shard(), each rank has only its own part of {name}()'s result"
            )
        return result

    def _load_whole_entries(self, entries: Mapping[Slot, dict[Any, Any]]) -> None:
        store, delegation = self._engine.state.store, self._delegation
        delegation.foreign.load(self.param_groups, entries, store.loose_entries())
        steps = store.steps.tolist()
        delegation.has_stepped = {slot for slot in entries if steps[slot.index]}
        self._mode = None

    def _export(
        self, state_dict: dict[str, Any], is_consolidated: bool, reader: StateReader | None
    ) -> dict[str, Any]:
        """The class's own layout, with our keys beside its own."""
        kept = {slot.index: entry for slot, entry in self._delegation.kept().items()}
        if is_consolidated and (whole := self._engine.state.consolidated) is not None:
            kept = whole.of_keepers
        elif reader is not None:
            kept = whole_dict.kept_entries(reader, self._engine.slots)
        elif self._engine.everyone.world > 1:
            state_dict[_KEPT] = sorted(kept)
        state = state_dict["state"]
        for entry in state.values():
            entry[_OUR_STEP] = entry.pop("step")
        for index, entry in kept.items():
            if entry:
                state[index] = state.get(index, {}) | entry
        return state_dict

    def _read_state_dict(self, state_dict: dict[str, Any]) -> Callable[[], None]:
        kept = self._delegation.kept()
        if state_dict.get(_KEPT) not in (None, sorted(slot.index for slot in kept)):
            raise ValueError("this state dict is another rank's shard: use sharded_optim.save")
        keys = [key for group in state_dict.get("param_groups", ()) for key in group["params"]]
        state, entries = dict(state_dict.get("state", {})), dict[Slot, Any]()
        for key, slot in zip(keys, self._engine.slots, strict=False):
            if entry := dict(state.get(key) or {}):
                step, theirs = entry.pop(_OUR_STEP, 1), foreign_part(entry, slot)
                theirs |= {"step": entry["step"]} if "step" in entry else {}
                state[key] = {k: x for k, x in entry.items() if k not in theirs} | {"step": step}
                entries |= {slot: whole_dict.with_values(theirs)} if slot in kept else {}
        load_ours = super()._read_state_dict(state_dict | ({"state": state} if state else {}))

        def load() -> None:
            load_ours()
            self._load_whole_entries(entries)

        return load
