"""Cerebras's Adam and AdamW."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sharded_optim.engine.rule import Betas, Group, Rule
from sharded_optim.formats.storage import FIRST, SECOND
from sharded_optim.optimizers.adam.rule import AdamRule
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.state.whole_tensor import StateReader

_L2 = "l2_regularization_rate"
_POWERS = ("beta1_power", "beta2_power")
_THEIR_NAMES = {"l2": _L2, "bias_correction": "correct_bias"}


class CerebrasAdamW(ShardedOptimizer):
    """AdamW with eps added to the uncorrected root, and beta powers in its state dict.

    After n updates, `step` is n, and `beta1_power` and `beta2_power` are beta ** (n + 1). At a load
    the powers win over `step`, until they underflow.
    """

    _shards_by_default = False
    _decoupled = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        amsgrad: bool = False,
        *,
        l2_regularization_rate: float = 0.0,
        **options: Any,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"correct_bias": correct_bias, "amsgrad": amsgrad, _L2: l2_regularization_rate}
        super().__init__(params, defaults, **options)

    def state_names_to_sparsify(self) -> list[str]:
        """The entries of `state` to which a weight's sparsity mask applies."""
        if any(slot.part.is_cut for slot in self._engine.slots) or any(
            storage.codec(kind).scaled
            for storage in self._engine.state.store.storages.values()
            for kind in (FIRST, SECOND)
        ):
            raise RuntimeError(
                "sharded or scaled moments are not shaped like their weights, so no mask fits "
                "them: use stage 0 with fp32 or bf16 moments"
            )
        return [field.name for field in AdamRule.fields]

    def convert_state_dict_for_checkpoint(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """A copy with torch's step counts in place of beta powers. Either kind loads."""
        state = dict(state_dict["state"])
        for key, group in _entries(state_dict):
            entry = state[key]
            state[key] = {name: value for name, value in entry.items() if name not in _POWERS}
            if all(name in entry for name in _POWERS):
                state[key]["step"] = torch.tensor(float(_finished_updates(entry, group["betas"])))
            elif not group.get("correct_bias", True):
                state[key].setdefault("step", torch.tensor(0.0))
        return {**state_dict, "state": state}

    def _rule(self, group: Group) -> Rule:
        ours = {our_name: group[name] for our_name, name in _THEIR_NAMES.items()}
        return AdamRule(
            {**group, **ours, "eps_mode": "raw", "decoupled_weight_decay": self._decoupled}
        )

    def _export(
        self, state_dict: dict[str, Any], is_consolidated: bool, reader: StateReader | None
    ) -> dict[str, Any]:
        for key, group in _entries(state_dict):
            entry = state_dict["state"][key]
            if group["correct_bias"]:
                for name, beta in zip(_POWERS, group["betas"], strict=True):
                    entry[name] = torch.tensor(float(beta) ** (int(entry["step"]) + 1))
        return state_dict

    def _import(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        groups = [
            {_THEIR_NAMES.get(key, key): value for key, value in group.items()}
            for group in state_dict["param_groups"]
        ]
        return self.convert_state_dict_for_checkpoint({**state_dict, "param_groups": groups})


class CerebrasAdam(CerebrasAdamW):
    """`weight_decay` is an L2 term, which the groups keep as `l2_regularization_rate`."""

    _decoupled = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        options[_L2] = options.get(_L2, 0.0) + weight_decay
        super().__init__(params, lr, betas, eps, amsgrad=amsgrad, **options)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(_decay_as_l2(param_group))

    def _import(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        imported = super()._import(state_dict)
        return {**imported, "param_groups": list(map(_decay_as_l2, imported["param_groups"]))}


def _decay_as_l2(group: dict[str, Any]) -> dict[str, Any]:
    """Doing it twice changes nothing."""
    if "weight_decay" not in group:
        return group
    return {**group, _L2: group.get(_L2, 0.0) + group["weight_decay"], "weight_decay": 0.0}


def _entries(state_dict: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    for group in state_dict["param_groups"]:
        yield from ((key, group) for key in group["params"] if state_dict["state"].get(key))


def _finished_updates(entry: dict[str, Any], betas: Betas) -> int:
    """A power is beta ** (updates + 1). That of the larger beta is the last to underflow."""
    pairs = zip(map(float, betas), (float(entry[name]) for name in _POWERS), strict=True)
    beta, power = max(pairs)
    if not 0 <= power <= beta * (1 + 1e-6) or beta >= 1:
        raise ValueError(f"the saved beta power {power} is no power of beta={beta}")
    smallest = torch.finfo(torch.float32).tiny
    if power >= smallest:
        return round(math.log(power) / math.log(beta)) - 1
    # Both corrections are 1 by now, so any count that is large enough will do.
    saturated = math.floor(math.log(smallest) / math.log(beta)) if beta > 0 else 0
    return max(int(entry.get("step", 0)), saturated)
