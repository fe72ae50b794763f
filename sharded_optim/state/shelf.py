"""This rank's state as other ranks may read it, when one of them writes a state dict.

A read names a version. The reader waits for a rank that is behind. One that is ahead answers from a
deep copy, or from what its last load replaced, and otherwise the read raises.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim._torch.tensors import version_of, versions_of
from sharded_optim.sharding.holdings import Holding
from sharded_optim.sharding.read_server import NotYet
from sharded_optim.sharding.staging import Staging
from sharded_optim.streams.queues import Event

SHELF = "state"
REMEDY = "use sharded_optim.save, or first call consolidate_state_dict() on every rank"
EDITED = (
    "the script has edited the optimizer's state since the last step, so one rank cannot tell "
    f"whether the others' parts belong with its own: {REMEDY}. local_state_dict() also works"
)


class Version(NamedTuple):
    """Ranks that have the same one hold parts of the same state."""

    steps: int = 0  # And other changes that all ranks make together.
    loads: int = 0  # Since then. Each rank makes those in its own time.


class Share(NamedTuple):
    """A rank's part of the state, as plain tensors and values."""

    tensors: dict[Hashable, Tensor]
    holdings: Mapping[Hashable, Holding]
    # Under `shard`: the entries that this rank keeps, with a `Kept` in the place of each tensor.
    outlines: Mapping[int, Any]


@dataclass(eq=False)
class Edition:
    """A share at one version."""

    version: Version
    share: Share
    written: Event | None = None  # On a GPU: the point from which the tensors hold it.
    # The live tensors' version counters, which show a script's edit. A copy has none.
    marks: list[int] = field(default_factory=list)
    user: weakref.ref[Any] | None = None  # What keeps a copy in use on this rank.


class StateShelf:
    """The methods from `has_copy` to `read` are for the thread that answers other ranks."""

    def __init__(self, device: torch.device) -> None:
        self.version, self._staging = Version(), Staging(device)
        self._live: Edition | None = Edition(self.version, Share({}, {}, {}))  # None in a change.
        self.update: Event | None = None  # The end of the last step, if a thread does that.
        self._copies: list[Edition] = []
        self._watched: list[Tensor] = []
        self._place_of: dict[Hashable, int] = {}

    @property
    def share(self) -> Share:
        if self._live is None:
            raise RuntimeError("the optimizer's state cannot be read while it changes")
        return self._live.share

    @contextmanager
    def changing(
        self, version: Version, describe: Callable[[], Share], is_in_place: bool
    ) -> Iterator[None]:
        """Nothing is read during the block. With the same `version`, it must change no value.

        Unless it `is_in_place`, we let go of the tensors first, so that the block can free them.
        """
        share, is_sound = self.share, not (version == self.version and self.is_edited())
        if version.steps != self.version.steps and self._copies:  # All ranks are past their reads.
            self._copies = [edition for edition in self._copies if _is_in_use(edition)]
        self._live, self.version = None, version
        if not is_in_place:
            share = self._watch(share._replace(tensors={}))
        try:
            yield
            if is_sound and not is_in_place:
                share = self._watch(describe())
        except BaseException:
            share = self._watch(share._replace(tensors={}))
            raise
        finally:
            self._live = Edition(version, share, self._staging.mark(), versions_of(self._watched))

    def keep_until_next_step(self, is_kept: Callable[[Hashable], bool]) -> None:
        """A load is about to replace these tensors, which another rank may still be reading."""
        self._copies = [edition for edition in self._copies if _is_in_use(edition)]
        if self.share.tensors and not self.is_edited():
            tensors = {key: t.cpu() for key, t in self.share.tensors.items() if is_kept(key)}
            self._copies.append(Edition(self.version, self.share._replace(tensors=tensors)))

    def new_copy(self, version: Version, like: Share, user: object) -> Share:
        """Returns an empty share, for `copy_into` to fill. It is kept while `user` lives."""
        kept = (e for e in self._copies if e.user is None or _is_in_use(e))
        edition = Edition(version, like._replace(tensors={}), user=weakref.ref(user))
        self._copies = [*kept, edition]
        return edition.share

    def copy_into(self, share: Share, key: Hashable, tensor: Tensor, memo: Any) -> None:
        edition = next(edition for edition in self._copies if edition.share is share)
        copied = copy.deepcopy(tensor, memo)
        edition.written = self._staging.mark()
        share.tensors[key] = copied

    def has_copy(self, version: Version) -> bool:
        return any(each.user is not None and each.version == version for each in self._copies)

    def holdings(self, version: Version) -> Mapping[Hashable, Holding]:
        return self._find(version, None).share.holdings

    def outlines(self, version: Version) -> Mapping[int, Any]:
        return self._find(version, None).share.outlines

    def read(self, version: Version, key: Hashable, begin: int, end: int) -> Tensor:
        edition = self._find(version, key)
        tensor = edition.share.tensors[key]
        if (update := self.update) is not None:
            update.synchronize()
        piece = self._staging.copy(tensor, begin, end, edition.written)
        if edition not in self._copies:
            place = self._place_of.get(key)
            if edition is not self._live:
                raise NotYet  # It is asked for again, and may by then be among the copies.
            if place is not None and version_of(tensor) != edition.marks[place]:
                raise RuntimeError(EDITED)
        return piece

    def _find(self, version: Version, key: Hashable | None) -> Edition:
        live = self._live
        for edition in filter(None, [*self._copies, live]):
            share = edition.share
            if edition.version == version and (key is None or key in share.tensors):
                return edition
        if live is None or version > live.version:
            raise NotYet
        raise RuntimeError(
            "this state dict is from before a step, a load or an edit, and another rank no longer "
            "has its part of it. Write a state dict before the optimizer changes, or "
            f"copy.deepcopy() it first, or {REMEDY}"
        )

    def _watch(self, share: Share) -> Share:
        counted = {key: t for key, t in share.tensors.items() if not t.is_inference()}
        self._watched = list(counted.values())
        self._place_of = {key: at for at, key in enumerate(counted)}
        return share

    def is_edited(self) -> bool:
        return self._live is not None and versions_of(self._watched) != self._live.marks


def _is_in_use(edition: Edition) -> bool:
    return edition.user is not None and edition.user() is not None
