"""The tensors of a state dict whose values are fetched from other ranks when they are used."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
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
from sharded_optim.state.shelf import REMEDY, SHELF, StateShelf


class StateReader:
    """Reads all ranks' shares at the version that ours had when it was made."""

    def __init__(self, everyone: Communicator, shelf: StateShelf) -> None:
        self.everyone, self.shelf = everyone, shelf  # While we have `everyone`, the others wait.
        self.version, self.share = shelf.version, shelf.share
        self._holdings: list[Mapping[Hashable, Holding]] = []

    def ask_all(self, method: str) -> list[Any]:
        server = self.everyone.server
        return [server.ask(rank, SHELF, method, self.version) for rank in range(server.world)]

    def holdings_of(self, key: Hashable) -> list[Holding]:
        self._holdings = self._holdings or self.ask_all("holdings")
        return [theirs[key] for theirs in self._holdings]

    def fill(self, target: Tensor, rank: int, key: Hashable) -> None:
        read_into(target, self.everyone.server, rank, SHELF, self.version, key)

    def require_intact(self, key: Hashable) -> None:
        """Raises unless our own tensor still holds this version."""
        if key in self.share.tensors:
            self.shelf.read(self.version, key, 0, 0)

    def __deepcopy__(self, memo: Any) -> StateReader:
        twin = copy.copy(self)
        twin.share = self.shelf.new_copy(self.version, self.share, twin)
        return twin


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

    def fetch(self) -> Tensor:
        try:
            return self.fetch_with(self.reader)
        except RankGone as error:
            raise RuntimeError(
                f"the optimizer's state cannot be written whole, since {error}: {REMEDY}"
            ) from error

    def __deepcopy__(self, memo: Any) -> WholeSource:
        """Copies our part alone. It can be written whole if every rank has made its copy too."""
        reader, tensors = copy.deepcopy(self.reader, memo), self.reader.share.tensors
        for key in tensors.keys() & self.own_keys:
            try:
                self.reader.require_intact(key)
            except RuntimeError:  # The copy can still be loaded. Writing it will raise.
                continue
            reader.shelf.copy_into(reader.share, key, tensors[key], memo)
        return replace(self, reader=reader, local=copy.deepcopy(self.local, memo))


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
