"""Keeps the state where other ranks can read it, through every change."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sharded_optim.engine.rule import Extension
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.state.shelf import SHELF, Share, StateShelf, Version
from sharded_optim.state.whole_dict import share_of
from sharded_optim.state.whole_tensor import StateReader
from sharded_optim.streams.queues import Event

Block = AbstractContextManager[None]


class Lending:
    """Every change of the state happens in one of its blocks. With one rank they do nothing."""

    def __init__(self, state: ShardedState, extensions: Mapping[Any, Extension]) -> None:
        self._state, self._extensions = state, extensions
        self._shelf = StateShelf(state.device) if state.everyone.world > 1 else None
        self._has_keepers = False
        if self._shelf is not None:
            state.everyone.server.shelve(SHELF, self._shelf)

    def reader(self) -> StateReader | None:
        """Returns None if this rank has all of the state."""
        slots = (slot for state in self._states() for slot in state.slots)
        if self._shelf is None or not any(
            s.part.is_cut or s.distinct_parts > 1 or s.treatment.has_keeper for s in slots
        ):
            return None
        return StateReader(self._state.everyone, self._shelf)

    def stepping(self, is_steady: bool) -> Block:
        """A steady step changes the tensors in place. The class under `shard` may make new ones."""
        is_in_place = is_steady and not self._has_keepers
        return self._changing(_after_step, is_in_place)

    def note_update(self, update: Event | None) -> None:
        """Within a block: its change goes on until that event."""
        if self._shelf is not None:
            self._shelf.update = update

    def changing_together(self) -> Block:
        """For a change that no rank begins before all have met."""
        return self._changing(_after_step)

    def changing_alone(self) -> Block:
        """For a change that all ranks make, each in its own time. Offloaded state may be too large
        to keep meanwhile."""
        if self._shelf is not None:
            states = self._states()

            def is_resident(key: Any) -> bool:
                return not isinstance(key[0], int) or key[1] not in states[key[0]].store.away

            self._shelf.keep_until_next_step(is_resident)
        return self._changing(lambda version: version._replace(loads=version.loads + 1))

    def moving(self) -> Block:
        """For a change of the state's place, and not of its values."""
        return self._changing(lambda version: version)

    def let_go_of_dropped_state(self) -> None:
        with self.moving():
            pass

    def _changing(
        self, successor: Callable[[Version], Version], is_in_place: bool = False
    ) -> Block:
        if self._shelf is None:
            return nullcontext()
        return self._shelf.changing(successor(self._shelf.version), self._describe, is_in_place)

    def _describe(self) -> Share:
        kept = {s: x for each in self._extensions.values() for s, x in each.kept().items()}
        self._has_keepers = bool(kept)
        return share_of([(state.partition, state.store) for state in self._states()], kept)

    def _states(self) -> Sequence[ShardedState]:
        annexes = filter(None, (each.annex for each in self._extensions.values()))
        return [self._state, *(annex.state for annex in annexes)]


def _after_step(version: Version) -> Version:
    return Version(version.steps + 1)
