"""A foreign optimizer's part of a step. The fused update then only stores its results."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from sharded_optim.engine.rule import Extension, Group, Phase, Rule, Step, with_coefficients
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.kernels.formulas import Coefficients, Formula, Settings
from sharded_optim.kernels.lanes import Meter, Task
from sharded_optim.optimizers.saved_forms import options_of
from sharded_optim.optimizers.wrapped.foreign import Foreign
from sharded_optim.optimizers.wrapped.keepers import Keepers
from sharded_optim.optimizers.wrapped.trial import Recipe
from sharded_optim.sharding.slot import Slot


class WrappedRule(Rule):
    fields = ()

    def __init__(self, group: Group, recipe: Recipe) -> None:
        super().__init__(group)
        self._recipe, self.name = recipe, f"shard({recipe.kind.__name__})"

    def check(self) -> dict[str, object]:
        """The class has checked them itself."""
        plain = {str(key): x for key, x in options_of(self.options).items() if _fits_json(x)}
        return {"class": self._recipe.kind.__name__, **plain}

    def formula(self) -> Formula:
        return Formula.SGD

    def settings(self) -> Settings:
        """The rate is here only for ranks to compare."""
        rate = self.options.get("lr")
        return Settings(rate if isinstance(rate, Real | Tensor) else 0.0)

    @property
    def maximizes(self) -> bool:
        return False  # That is the class's business.

    def new_extension(self, state: ShardedState) -> Extension:
        return Delegation(state, self._recipe)


class Delegation(Extension):
    """Has each tensor's keeper, the one rank with its state, step it with the wrapped class."""

    def __init__(self, state: ShardedState, recipe: Recipe) -> None:
        self.state, self.keepers = state, Keepers(state)
        self.foreign = Foreign(recipe, state.everyone.rank, state.everyone.world)
        self.has_stepped: set[Slot] = set()

    def admit(self, slots: Sequence[Slot]) -> None:
        self.keepers.assign([slot for slot in slots if not slot.split.follows])

    def follow_cuts(self) -> None:
        self.keepers.follow_cuts()

    def peers(self) -> set[int]:
        self.follow_cuts()
        return self.keepers.peers()

    def kept(self) -> dict[Slot, dict[Any, Any]]:
        return {
            s: self.foreign.entry_of(s) for s in self.keepers.rank_of if self.keepers.is_ours(s)
        }

    def plan(self, active: Sequence[Slot], tasks: Sequence[Task], meter: Meter) -> Phase:
        steps = self.state.store.steps.tolist()
        for slot in [slot for slot in self.has_stepped if steps[slot.index] == 0]:
            self.has_stepped.remove(slot)  # The script has deleted its entry of `optimizer.state`.
            self.foreign.forget(slot)
        return _ForeignStep(self, active, tasks)

    def gather_masters(self, slots: Sequence[Slot]) -> dict[Slot, Tensor]:
        return self.keepers.gather(slots, self.state.store.master)

    def require_same_changes(self, changes: dict[str, object]) -> None:
        """Collective. A class may begin to join its tensors only after the steps of our trial."""
        own = zlib.crc32(repr(sorted(changes.items())).encode())
        extremes = torch.tensor([own, -own], device=self.state.device)
        self.state.everyone.maximum(extremes)
        if extremes.sum() != 0:
            self.state.everyone.require_equal(
                {f"the new value for {key}": value for key, value in changes.items()},
                "The optimizer's class derives that from its tensors, so it cannot be sharded: "
                "train it on one rank, or choose another",
            )


class _ForeignStep(Phase):
    def __init__(
        self, delegation: Delegation, active: Sequence[Slot], tasks: Sequence[Task]
    ) -> None:
        state, self._delegation, self._active = delegation.state, delegation, active
        self._owned = [state.slots[task.operands.parameter] for task in tasks]
        stores = []
        for variant, operands, grad in tasks:
            wide = replace(variant, grad_dtype=variant.storage.compute_dtype)
            stores.append(Task(wide, operands, grad))
        self._lanes = state.lanes(stores)
        # With these, SGD's update replaces a master by its gradient.
        self._storing = with_coefficients(state.device, grad_factor=1, shrink=0, rate=-1)
        # Another rank's expert may have a gradient where ours has none.
        siblings = (slot for slot in state.slots if slot.split.sibling.of > 1)
        self._groups = {slot.group for slot in (*active, *siblings)}

    def adapt(self, task: Task) -> None:
        return None

    def run(self, step: Step) -> Step:
        """It waits for the device, since a foreign optimizer cannot skip a step there."""
        if step.inputs.skip:
            return step
        delegation, active = self._delegation, self._active
        given = dict(zip(self._owned, step.grads, strict=True))
        factors = Coefficients(*step.inputs.coefficients.unbind(dim=1)).grad_factor

        def gradient_of(slot: Slot) -> Tensor:
            flat = given[slot].as_strided((slot.part.length,), (1,))
            dtype = torch.promote_types(slot.dtype, torch.float32)
            return flat.to(slot.device, dtype, copy=True).mul_(factors[slot.index])

        wholes, groups = delegation.gather_masters(active), [rule.options for rule in step.rules]
        grads = delegation.keepers.gather(active, gradient_of)
        with torch.autocast(delegation.state.device.type, enabled=False):
            changes = delegation.foreign.step(list[Any](groups), wholes, grads, self._groups)
        delegation.require_same_changes(changes)
        results = delegation.keepers.scatter(active, wholes)
        step.update(self._lanes, [results[s] for s in self._owned], self._storing(step.inputs))
        delegation.has_stepped.update(active)
        delegation.state.store.public.update(delegation.foreign.loose_entries())
        return step


def _fits_json(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_fits_json, value))
    is_number = isinstance(value, int | float) and math.isfinite(value)
    return is_number or isinstance(value, str | None)
