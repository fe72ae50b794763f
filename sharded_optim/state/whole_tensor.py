"""The tensors of a state dict whose values are fetched from other ranks when they are used."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from sharded_optim._torch.subclasses import TO_COPY, written_by
from sharded_optim._torch.tensors import tree_map_only
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.holdings import Holding
from sharded_optim.sharding.read_server import RankGone
from sharded_optim.sharding.staging import read_into
from sharded_optim.sharding.stand_in import StandIn
from sharded_optim.state.shelf import EDITED, REMEDY, SHELF, StateShelf

_PATIENCE_SECONDS = 1.0


class StateReader:
    """Reads all ranks' shares at the version that ours had when it was made."""

    def __init__(self, everyone: Communicator, shelf: StateShelf) -> None:
        self.everyone, self.shelf = everyone, shelf  # While we have `everyone`, the others wait.
        self.version, self.share, self.is_copy = shelf.version, shelf.share, False
        self._holdings: list[Mapping[Hashable, Holding]] = []

    def require_all_parts(self) -> None:
        """Raises now what can be known now: `torch.save` empties its file before it reads."""
        self.require_unedited()
        with _needing_all_ranks():
            self.ask_all("has_copy")

    @cached_property
    def do_all_copy(self) -> bool:
        """Whether the other ranks have also copied their parts, or do so within a second."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not all(self.ask_all("has_copy")):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.002)
        return True

    def ask_all(self, method: str) -> list[Any]:
        server = self.everyone.server
        return [server.ask(rank, SHELF, method, self.version) for rank in range(server.world)]

    def holdings_of(self, key: Hashable) -> list[Holding]:
        self._holdings = self._holdings or self.ask_all("holdings")
        return [theirs[key] for theirs in self._holdings]

    def fill(self, target: Tensor, rank: int, key: Hashable) -> None:
        read_into(target, self.everyone.server, rank, SHELF, self.version, key)

    def require_unedited(self) -> None:
        if not self.is_copy and self.shelf.version == self.version and self.shelf.is_edited():
            raise RuntimeError(EDITED)

    def __deepcopy__(self, memo: Any) -> StateReader:
        twin = copy.copy(self)
        twin.share, twin.is_copy = self.shelf.new_copy(self.version, self.share, twin), True
        return twin


@contextmanager
def _needing_all_ranks() -> Iterator[None]:
    try:
        yield
    except RankGone as error:
        raise RuntimeError(
            f"the optimizer's state cannot be had whole, since {error}. local_state_dict() gives "
            "this rank's part"
        ) from error


@dataclass(eq=False)
class WholeSource:
    """One tensor of a whole state dict."""

    reader: StateReader
    device: torch.device
    numel: int
    fetch_with: Callable[[StateReader], Tensor]  # It returns the flat values, on the host.
    own_keys: Sequence[Hashable]  # Of the tensors in our share that it is made from.
    place: Hashable  # Where in the state dict it was put.
    local: dict[str, Tensor]  # What `local_state_dict()` has there.
    local_header: Mapping[str, Any] | None = None  # And what it takes to read that.
    values: Tensor | None = None  # Of a copy that only some ranks have made.

    def fetch(self) -> Tensor:
        if self.values is not None:
            return self.values.clone()
        self.reader.require_unedited()
        with _needing_all_ranks():
            return self.fetch_with(self.reader)

    def __deepcopy__(self, memo: Any) -> WholeSource:
        """Copies our part, and fetches the others' only if they do not keep copies of theirs."""
        original, reader = self.reader, copy.deepcopy(self.reader, memo)
        twin = replace(self, reader=reader, local=copy.deepcopy(self.local, memo))
        # What cannot be had whole can still be loaded. Writing it will raise.
        with suppress(RuntimeError, ValueError):
            original.require_unedited()
            for key in original.share.tensors.keys() & self.own_keys:
                original.shelf.read(original.version, key, 0, 0)  # Raises if it is out of date.
                reader.shelf.copy_into(reader.share, key, original.share.tensors[key], memo)
            if self.values is None and not original.do_all_copy:
                twin.values = self.fetch()
        return twin


class WholeTensor(StandIn):
    source: WholeSource
    subject = "a sharded optimizer's state_dict() tensor"
    is_view = False

    @classmethod
    def run(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if any(isinstance(x, WholeTensor) for x in written_by(func, args, kwargs)):
            raise RuntimeError(
                f"{cls.subject} stands for parts on all ranks, and cannot be edited: replace it by "
                "a clone, or edit this rank's part in optimizer.state"
            )
        if func is TO_COPY:  # `.cpu()` must not pass through the device.
            return func(args[0].on_host(), **{"device": args[0].device} | kwargs)
        args, kwargs = tree_map_only(cls, lambda x: x.on_host().to(x.device), (args, kwargs))
        return func(*args, **kwargs)

    def viewed_as(self, like: Tensor) -> WholeTensor:
        view = WholeTensor(self.source, like)
        view.is_view = self.is_view or (like.shape, like.stride()) != (self.shape, self.stride())
        return view

    def on_host(self) -> Tensor:
        return self.within(self.source.fetch())

    def __deepcopy__(self, memo: Any) -> Tensor:
        twin = self.viewed_as(self.as_meta())
        twin.source = copy.deepcopy(self.source, memo)
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.on_host().__reduce_ex__(protocol)

    def __create_write_items__(self, *_: Any) -> NoReturn:
        """torch's checkpoints could save it, but not load into it."""
        refuse_torchs_checkpoint()


def refuse_torchs_checkpoint() -> NoReturn:
    raise RuntimeError(
        "torch.distributed.checkpoint cannot hold this optimizer's state, which is cut into flat "
        f"shards or has codes and scales: {REMEDY}"
    )
