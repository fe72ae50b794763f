"""Checks the options of parameter groups, and lays them out for the rule on the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from sharded_optim.devices import Uploaded, is_capturing
from sharded_optim.layout.slot import Slot
from sharded_optim.memo import Memo
from sharded_optim.options import require_choice
from sharded_optim.rules.adam import Settings

T = TypeVar("T")
Group = Mapping[str, Any]
Betas = tuple[float | Tensor, float | Tensor]

_WHOLE_OPTIMIZER_ONLY = (
    "max_grad_norm",
    "skip_nonfinite",
    "sharding",
    "precision",
    "offload",
    "backend",
    "lr_ratio",
    "decay_filter",
)


def require_number(option: str, value: Any, below: float = math.inf) -> float:
    if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
        raise ValueError(f"{option} must be a number or a one-element tensor, not {value!r}")
    if not 0 <= float(value) < below:
        bound = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{option} must be at least 0 and {bound}, not {value!r}")
    return float(value)


def check_group(group: Group) -> dict[str, object]:
    """Returns the group's options as plain values, for ranks to compare."""
    for option in _WHOLE_OPTIMIZER_ONLY:
        if option in group:
            raise ValueError(f"{option} cannot be set for a group: pass it to the optimizer")
    if group.get("maximize"):
        raise ValueError("maximize=True is not supported: negate the loss")
    require_choice("eps_mode", group["eps_mode"], ("corrected", "raw"))
    betas = group["betas"]
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(f"betas must be a pair, not {betas!r}")
    return {
        "betas": [require_number(f"betas[{i}]", beta, below=1) for i, beta in enumerate(betas)],
        **{key: require_number(key, group[key]) for key in ("lr", "eps", "weight_decay", "l2")},
        **{
            key: bool(group[key])
            for key in ("amsgrad", "bias_correction", "decoupled_weight_decay")
        },
        "eps_mode": group["eps_mode"],
    }


def _is_on_device(value: object) -> bool:
    return isinstance(value, Tensor) and value.device.type != "cpu"


def host_rates(groups: Sequence[Group]) -> list[float]:
    return [0.0 if _is_on_device(group["lr"]) else float(group["lr"]) for group in groups]


class SettingsTable:
    """Reads the groups afresh at each step, since schedulers and loading change them."""

    def __init__(self, slots: Sequence[Slot], device: torch.device) -> None:
        self._group_of = torch.tensor([s.group for s in slots], dtype=torch.int64, device=device)
        self._ratio, self._decays = (
            torch.tensor(column, dtype=torch.float64, device=device)
            for column in ([s.lr_ratio for s in slots], [s.decays for s in slots])
        )
        self._tables: dict[Hashable, tuple[Tensor, Uploaded, Memo[Any]]] = {}

    def read(self, groups: Sequence[Group]) -> Settings:
        """The rate is read apart, since it is what a scheduler changes."""
        rows: list[Sequence[Any]] = [
            (
                *(*group["betas"], group["eps"], group["weight_decay"], group["l2"]),
                bool(group["decoupled_weight_decay"]),
                bool(group["bias_correction"]),
                group["eps_mode"] != "raw",
            )
            for group in groups
        ]
        rates = self._derive("lr", [[group["lr"]] for group in groups], self._ratio.mul)
        return self._derive("others", rows, self._without_rate)._replace(lr=rates)

    def columns(self, groups: Sequence[Group], kind: Callable[..., T], keys: Sequence[str]) -> T:
        return self._derive(kind, [[group[key] for key in keys] for group in groups], kind)

    def _without_rate(self, *columns: Tensor) -> Settings:
        beta1, beta2, eps, decay, l2, decoupled, bias_correction, eps_corrected = columns
        decay = decay * self._decays
        apart, zeros, betas = decay * decoupled, torch.zeros_like(eps), torch.stack([beta1, beta2])
        l2 = l2 + (decay - apart)
        return Settings(
            zeros, betas, 1 - betas, eps, decay, apart, l2, bias_correction, eps_corrected, zeros
        )

    def _derive(self, name: Hashable, rows: Sequence[Sequence[Any]], make: Callable[..., T]) -> T:
        """`make` gets each column with a value for each parameter, unless none has changed."""
        if name not in self._tables:
            table = self._ratio.new_empty(len(rows), len(rows[0]))
            self._tables[name] = table, Uploaded(table), Memo()
        table, uploaded, memo = self._tables[name]
        # No option is negative, so one that leaves the device counts as changed.
        values = [[-1.0 if _is_on_device(x) else float(x) for x in row] for row in rows]

        def derive() -> T:
            uploaded.write(values)
            for number, row in enumerate(rows):
                for column, value in enumerate(row):
                    if _is_on_device(value):
                        table[number, column] = value.reshape(())
            return make(*table.index_select(0, self._group_of).unbind(dim=1))

        # A graph must compute its own: it would hold only the addresses of those that we keep.
        if is_capturing(table.device) or any(-1.0 in row for row in values):
            return derive()
        return cast(T, memo.get(values, derive))
