"""One of our optimizers without its engine: its options, their checks and its blocks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from sharded_optim.engine.rule import Group, Rule
from sharded_optim.engine.setup import Setup
from sharded_optim.optimizers.base import Footprint, ShardedOptimizer
from sharded_optim.optimizers.saved_forms import take_over
from sharded_optim.sharding.slot import Slot, Treatment
from sharded_optim.state.store import needed_fields


class Detached(ShardedOptimizer):
    """Mixed in ahead of an optimizer's class. It claims no parameter and never steps."""

    @property
    def setup(self) -> Setup:
        return self._setup

    def rule_of(self, group: Group) -> Rule:
        return self._rule(group)

    def facts(self) -> dict[str, object]:
        """Checks the groups. Returns what must be the same on every rank."""
        facts = {"the optimizer": type(self).__name__, **self._setup.facts()}
        for number, group in enumerate(self.param_groups):
            if group.get("ema_decay"):
                raise ValueError("ema_decay needs our engine: use sharded_optim.initialize")
            facts |= {f"{key} of group {number}": v for key, v in self._check_group(group).items()}
        return facts

    def describe(
        self, names: Mapping[Tensor, str], full_shape: Callable[[Tensor], torch.Size]
    ) -> dict[Tensor, Slot]:
        """A slot for each whole parameter, on a stand-in that outlasts DeepSpeed's cutting."""
        slots: dict[Tensor, Slot] = {}
        for number, group in enumerate(self.param_groups):
            for param in group["params"]:
                if param not in names:
                    raise ValueError(
                        f"group {number} holds a tensor of shape {tuple(full_shape(param))} that "
                        "is no parameter of the model: DeepSpeed trains only the model's own"
                    )
                if param in slots:
                    raise ValueError(f"{names[param]!r} is listed twice: list a tied weight once")
                stand_in = torch.empty(full_shape(param), dtype=torch.float32, device="meta")
                treatment = Treatment(self._rule(group).fields)
                slots[param] = Slot(len(slots), number, stand_in, names[param], treatment)
        self._characterize(list(slots.values()))
        return slots

    def plan(self, slots: Sequence[Slot]) -> Footprint:
        """Gives each slot its group and just the state that it would keep."""
        numbers = {p: n for n, group in enumerate(self.param_groups) for p in group["params"]}
        for slot in slots:
            slot.group = numbers[slot.param]
            slot.treat(fields=self._rule(self.param_groups[slot.group]).fields)
            slot.treat(fields=tuple(needed_fields(slot, self.param_groups)))
        return self._footprint(slots)

    def loadable_groups(
        self, groups: Sequence[dict[str, Any]], state_dict: dict[str, Any]
    ) -> list[dict[str, Any]]:
        """`groups` with the saved options. DeepSpeed may have dropped some that we were given."""
        self.param_groups = list(groups)
        return self._loadable_groups(self._import(state_dict)["param_groups"])

    def take_over(self, loaded: Sequence[dict[str, Any]]) -> None:
        """Write the result of `loadable_groups` into its `groups`."""
        take_over(self.param_groups, loaded)

    def _admit(self, first_group: int) -> None:
        self.facts()


def without_engine(kind: type[ShardedOptimizer]) -> Any:
    return type(kind.__name__, (Detached, kind), {})
