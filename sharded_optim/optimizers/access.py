"""All that checkpoints, loss scalers and integrations may know of an optimizer's insides."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from sharded_optim.engine.engine import Setup
from sharded_optim.engine.rule import Annex
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.formats.storage import Field
from sharded_optim.kernels.work import Status
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.sharding.communicator import Communicator


class Access:
    def __init__(self, optimizer: ShardedOptimizer) -> None:
        self._optimizer, self._engine = optimizer, optimizer._engine

    @property
    def setup(self) -> Setup:
        return self._engine.setup

    @property
    def ranks(self) -> Communicator:
        """All ranks that train this model."""
        return self._engine.everyone

    @property
    def rule_name(self) -> str:
        return self._optimizer._rule(self._optimizer.defaults).name

    @property
    def state(self) -> ShardedState:
        return self._engine.state

    @property
    def annexes(self) -> list[Annex]:
        return self._engine.annexes

    @property
    def was_skipped(self) -> Tensor:
        """Whether the last step was, as a flag on the device."""
        return self._engine.stepper.skips.status[Status.SKIP] > 0

    @contextmanager
    def unscaling(self, loss_scale: Tensor) -> Iterator[None]:
        """A step in this block divides its gradients by the scale, and is skipped on overflow."""
        self._optimizer._loss_scale = loss_scale
        try:
            yield
        finally:
            self._optimizer._loss_scale = None

    def checked_options(self) -> list[dict[str, object]]:
        """Each group's options as plain values."""
        return list(map(self._optimizer._check_group, self._optimizer.param_groups))

    def take_in_weights(self) -> None:
        """Raises if the optimizer was replaced, or a weight moved or cast."""
        self._engine.require_ownership()
        self._engine.partition.check_weights()

    def settle(self) -> None:
        """Collective. Takes in the script's edits, and checks that all ranks are in step."""
        engine = self._engine
        with self.ranks.failing_together(RuntimeError):
            self.take_in_weights()
            engine.take_in_edits()
        for state in engine.states:
            state.require_same_on_all_ranks()
        if any(self.ranks.gather_objects(engine.reconciler.sees_edits())):
            engine.reconciler.run()

    def loadable_groups(self, saved: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
        """The groups as they would be after loading these. Raises if they do not fit."""
        imported = self._optimizer._import({"state": {}, "param_groups": saved})
        return self._optimizer._loadable_groups(imported["param_groups"])

    @contextmanager
    def loading(self, groups: Sequence[dict[str, Any]], skipped_steps: int) -> Iterator[None]:
        """The block replaces weights and state. If it fails, the optimizer refuses to go on."""
        with self._engine.replacing_everything():
            yield
            self._optimizer._take_over(groups)
            self._engine.stepper.skips.restart_at(skipped_steps)

    def replace_state(
        self,
        state: ShardedState,
        fields: Mapping[int, Iterable[Field]],
        groups: Sequence[dict[str, Any]],
    ) -> None:
        """Leaves just these fields, zeroed, for `loading` to fill."""
        self._engine.replace_state(state, fields, self._optimizer._options(groups))

    def rebuilt(
        self,
        groups: list[dict[str, Any]],
        successors: Mapping[Tensor, Tensor],
        options: dict[str, Any],
    ) -> ShardedOptimizer:
        """A twin with all that its constructor worked out, but with other whole-optimizer options.

        `successors` maps the parameters that the model has replaced to the new ones.
        """
        old, built = self._optimizer, object.__new__(type(self._optimizer))
        bound = ("_engine", "step", "zero_grad")  # To the old object, by a scheduler or an engine.
        vars(built).update({key: value for key, value in vars(old).items() if key not in bound})
        built._follow_successors(successors)
        ratios = {successors.get(s.param, s.param): s.treatment.lr_ratio for s in self.state.slots}
        if ratio := old._lr_ratio:
            options = options | {"lr_ratio": lambda p: ratios[p] if p in ratios else ratio(p)}
        ShardedOptimizer.__init__(
            built, groups, old.defaults, decay_filter=old._decay_filter, **options
        )
        return built
