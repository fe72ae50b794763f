"""All that checkpoints and integrations may know of an optimizer's insides."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from numbers import Real
from typing import Any

from torch import Tensor

from sharded_optim.engine.rule import Annex
from sharded_optim.engine.setup import Setup
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.kernels.work import Status
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.saved_forms import merge_groups, options_of
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.restore import SavedOptimizer


class Access:
    def __init__(self, optimizer: ShardedOptimizer) -> None:
        self.optimizer, self._engine = optimizer, optimizer._engine

    @property
    def setup(self) -> Setup:
        return self._engine.setup

    @property
    def ranks(self) -> Communicator:
        """All ranks that train this model, on every stage of a pipeline."""
        return self._engine.partition.topology.job

    @property
    def rule_name(self) -> str:
        return self.optimizer._rule(self.optimizer.defaults).name

    @property
    def state(self) -> ShardedState:
        return self._engine.state

    @property
    def whole_entries(self) -> dict[Slot, dict[Any, Any]]:
        """The state that this rank keeps for whole tensors, with an entry for each of those."""
        extensions = self._engine.stepper.extensions.values()
        return {slot: entry for each in extensions for slot, entry in each.kept().items()}

    @property
    def annexes(self) -> list[Annex]:
        return self._engine.annexes

    @property
    def bytes_on_disk(self) -> int:
        """The size of this rank's scratch files."""
        return self.state.offloader.bytes_on_disk

    @property
    def was_skipped(self) -> Tensor:
        """Whether the last step was, as a flag on the device."""
        return self._engine.stepper.skips.status[Status.SKIP] > 0

    @contextmanager
    def unscaling(self, loss_scale: Tensor) -> Iterator[None]:
        """A step in this block divides its gradients by the scale, and is skipped on overflow."""
        self.optimizer._loss_scale = loss_scale
        try:
            yield
        finally:
            self.optimizer._loss_scale = None

    def meet(self, call: str) -> None:
        """Begins a collective call. If ranks are in different calls, it raises on all of them."""
        self._engine.meet(call, across_stages=True)
        self.optimizer._require_known_parameters()

    def plain_options(self) -> list[dict[str, object]]:
        """Each group's options as JSON's values, under the rule's names, valid or not."""
        described = []
        for rule in map(self.optimizer._rule, self.optimizer.param_groups):
            try:
                described.append(rule.check())
            except (ValueError, TypeError, KeyError):
                options = options_of(rule.options)
                described.append({str(key): _as_json(value) for key, value in options.items()})
        return described

    def require_weights_unchanged(self) -> None:
        """Raises if the optimizer was replaced, or a weight moved or cast."""
        self._engine.require_ownership()
        self._engine.partition.require_weights_unchanged()

    def take_in_weights(self) -> None:
        """A weight whose `.data` was replaced is copied to where the optimizer trains it."""
        self._engine.partition.take_in_weights()

    def settle(self) -> None:
        """Collective. Takes in edits of the state, and checks that all ranks are in step."""
        with self.ranks.failing_together(RuntimeError):
            self.require_weights_unchanged()
            self._engine.take_in_edits()
        with self.ranks.failing_together(ValueError):
            for state in self._engine.states:
                state.require_same_on_all_ranks()

    def masters_following_weights(self) -> AbstractContextManager[None]:
        return self._engine.reconciler.previewing(self.ranks)

    def loadable_groups(self, saved: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """The groups as they would be after loading these. Raises if their sizes do not fit.

        Their options are left for `step` to check, so that whatever was saved can be loaded.
        """
        imported = self.optimizer._import({"state": {}, "param_groups": saved})
        return merge_groups(
            self.optimizer.param_groups, imported["param_groups"], self.optimizer._group_counts
        )

    def loading(self) -> AbstractContextManager[None]:
        """The block replaces weights and state. If it fails, the optimizer refuses to go on."""
        return self._engine.replacing_everything()

    def restore(self, saved: SavedOptimizer) -> None:
        self.optimizer._restore(saved)

    def drop_state(self, groups: Sequence[dict[str, Any]]) -> None:
        """`groups` are those that will hold next."""
        self._engine.replace_state(self.state, {}, self.optimizer._options(groups))

    def rebuilt(self, groups: list[dict[str, Any]], options: dict[str, Any]) -> ShardedOptimizer:
        """A twin with all that its constructor worked out, and other whole-optimizer options."""
        old, built = self.optimizer, object.__new__(type(self.optimizer))
        bound = ("_engine", "step", "zero_grad")  # To the old object, by a scheduler or an engine.
        vars(built).update({key: value for key, value in vars(old).items() if key not in bound})
        built._forget_slots()
        ratios = {s.param: s.treatment.lr_ratio for s in self.state.slots}
        if ratio := old._lr_ratio:
            options = options | {"lr_ratio": lambda p: ratios[p] if p in ratios else ratio(p)}
        ShardedOptimizer.__init__(
            built, groups, old.defaults, decay_filter=old._decay_filter, **options
        )
        return built


def _as_json(value: Any) -> object:
    """What JSON cannot hold becomes a description in words."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    is_number = isinstance(value, Real) and math.isfinite(value)
    return float(value) if is_number else reprlib.repr(value)


def held_by(optimizer: Any) -> set[Tensor]:
    return {param for group in optimizer.param_groups for param in group["params"]}
