"""Everything about a step that stays the same from one step to the next."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim._torch.tensors import LayoutGuard, locals_of
from sharded_optim.devices import Uploaded, addresses_of, is_capturing
from sharded_optim.engine.requantize import Requantizer
from sharded_optim.engine.rule import Phase, Rule
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.kernels.formulas import Correction, Decay, Formula, Settings, Trust
from sharded_optim.kernels.lanes import Lane, Meter
from sharded_optim.kernels.work import StepInputs, StepTables, Sums
from sharded_optim.sharding.homes import is_at_home
from sharded_optim.sharding.slot import Slot

_PLAIN_NUMBERS = {float, int, bool, Correction, Decay, Trust}


class Watch:
    """Kernels work through addresses. This tells cheaply whether those of the weights and the
    state, and their layouts, are still what they were when it was made."""

    def __init__(self, states: Sequence[ShardedState]) -> None:
        slots = [s for state in states for s in state.slots if s.placed and s.has_weight]
        self._divided = [slot for slot in slots if slot.part.is_divided]
        slots = [slot for slot in slots if not slot.part.is_divided]
        self._params = [slot.param for slot in slots]
        self._grouped = [slot.param for slot in slots if slot.group_size]
        self._are_plain = all(slot.memory is slot.param for slot in slots)
        memories = self._memories()
        self._guard, self._addresses = LayoutGuard(memories), addresses_of(memories)
        self._stores = [(state.store, state.store.watch()) for state in states]

    def is_intact(self) -> bool:
        memories = self._memories()
        return (
            self._guard.accepts(memories)
            and addresses_of(memories) == self._addresses
            and all(map(is_at_home, self._divided))
            and all(watch.is_intact(store.public) for store, watch in self._stores)
        )

    def _memories(self) -> list[Tensor]:
        """`Slot.memory` and the scales of groups, with no Python frame for each."""
        if self._are_plain:
            return self._params
        weights = locals_of(self._params)
        scales = map(getattr, locals_of(self._grouped), repeat("_scales"))
        return [*map(getattr, weights, repeat("_codes"), weights), *scales]


class PlanKey(NamedTuple):
    """What a plan depends on, besides what its `Watch` sees."""

    active: Sequence[int]
    formulas: list[Formula]
    averages: list[bool]
    maximizes: list[bool]
    terms: Sequence[float]  # Each parameter's gradient is so many times the average.
    grad_dtypes: list[torch.dtype]
    grads_away: Container[int] = ()


class GroupSettings:
    """All groups' `Settings` in one step, as far as the host knows them."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.values = [value for rule in rules for value in rule.settings()]
        self.on_device: dict[int, Tensor] = {}
        if not _PLAIN_NUMBERS.issuperset(map(type, self.values)):
            pairs = list(enumerate(self.values))
            self.on_device = {at: x for at, x in pairs if isinstance(x, Tensor) and not x.is_cpu}
            # No option is negative, so one that leaves the device counts as changed.
            self.values = [-1.0 if at in self.on_device else float(x) for at, x in pairs]


class SettingsTable:
    """The groups' settings on the device. They are sent only when they have changed."""

    def __init__(self, groups: int, device: torch.device) -> None:
        self.table = torch.empty(groups, len(Settings._fields), dtype=torch.float64, device=device)
        self._uploaded = Uploaded(self.table.view(-1))

    def write(self, settings: GroupSettings) -> None:
        self._uploaded.write(settings.values)
        for at, value in settings.on_device.items():
            self.table.view(-1)[at] = value.reshape(())


class OptionCheck:
    """Options that a script sets in mid-run get the constructor's checks, when they change."""

    def __init__(self) -> None:
        self._checked: list[float] = []

    def run(self, rules: Sequence[Rule], settings: GroupSettings) -> None:
        others, width = list(settings.values), len(Settings._fields)
        rates = others[::width]
        del others[::width]
        others += [rule.other_options() for rule in rules]
        for at in settings.on_device:
            if at % width == 0:
                rates[at // width] = 0.0
        if others == self._checked and all(0 <= rate < math.inf for rate in rates):
            return
        # Reading a number from the device would end the capture of a graph.
        captured = {at // width for at, x in settings.on_device.items() if is_capturing(x.device)}
        for number, rule in enumerate(rules):
            if number not in captured:
                _check(rule, number)
        self._checked = others


def _check(rule: Rule, group: int) -> None:
    try:
        rule.check()
    except ValueError as error:
        raise ValueError(f"in group {group}, {error}") from None


@dataclass(frozen=True)
class StepPlan:
    key: PlanKey
    watch: Watch | None
    active: list[Slot]  # The parameters that have a gradient on any rank.
    params: list[Tensor]  # The tensors of those.
    states: Sequence[ShardedState]  # Those that the step changes.
    owned: list[Slot]  # Those of which this rank updates a fragment.
    settings: SettingsTable
    tables: StepTables
    inputs: StepInputs
    shares: Tensor
    terms: Tensor  # Negative where the rule maximizes.
    weights: Tensor  # Of this rank's sums of squares, in the squared norm of the whole model.
    has_blocks: bool
    meter: Meter
    phases: list[Phase]
    lanes: list[Lane]
    lane_sums: list[Sums]
    resting: list[Lane]  # Of the fragments that have an average to move, and no gradient.
    average_gains: Uploaded | None
    requantizer: Requantizer | None
