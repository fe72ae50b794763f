"""Decides when whole tensors are fetched and dropped, together with the other ranks if possible."""

from __future__ import annotations

import threading
import zlib
from collections import deque
from collections.abc import Sequence
from itertools import islice
from typing import Protocol
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor

from sharded_optim._torch.autograd import current_backward_id
from sharded_optim.checksums import fingerprint
from sharded_optim.devices import is_capturing
from sharded_optim.layout.buckets import bucket_bytes
from sharded_optim.sharding.activity import nccl_groups
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.signals import DeferredSignals
from sharded_optim.streams.queues import Event
from sharded_optim.waits import waiting_for
from sharded_optim.weights.forecast import Forecast, Key
from sharded_optim.weights.meetings import Agenda, Meetings
from sharded_optim.weights.shard import Shard, WeightShelf
from sharded_optim.weights.transport import Fetch, Transport, Want

_CASTS = None, torch.bfloat16, torch.float16
# A rank waits for the others about as long as it would take to read alone.
_PATIENCE_SECONDS, _LONE_BYTES_A_SECOND = 0.25, 0.5e9
_PATIENCE_AFTER_BACKWARD = 5.0
_MEETINGS_AHEAD = 3  # Of the device.
_MOST_EDITS = 64  # In one agenda.


class OpenRound(Protocol):
    """A backward pass's buckets of gradients. They leave at meetings, and so in one order with the
    gathers on all ranks."""

    ready: int

    def launch(self, count: int) -> None: ...


def batch_bytes(prefetch_mb: float | None, is_nccl: bool, ranks: int, model_bytes: int) -> int:
    """So much is fetched at once, and twice as much is at hand ahead of its use. On NCCL a
    meeting takes the host as long as a few buckets take the device."""
    if prefetch_mb is not None:
        return int(prefetch_mb * 2**19)
    return (4 if is_nccl else 1) * bucket_bytes(None, True, ranks if is_nccl else 1, model_bytes)


class Fetcher:
    def __init__(
        self, replicas: Communicator, node: Communicator, shelf: WeightShelf, device: torch.device
    ) -> None:
        self.batch_bytes = 0
        self.leases = WeakValueDictionary[int, object]()  # Of the shards that this rank uses.
        self.rounds = WeakValueDictionary[tuple[int, int], OpenRound]()
        self.transport = Transport(replicas, node, device)
        self._replicas, self._shelf, self._device = replicas, shelf, device
        self._meetings = Meetings(replicas.server) if replicas.world > 1 else None
        self._forecast = Forecast(self._bytes_of)
        self._fetched: dict[Key, Fetch] = {}
        self._offers = WeakKeyDictionary[Shard, int]()  # Edits, each with its fingerprint.
        self._on_device = deque[Event]()  # The compute stream's places at the last meetings.
        self._lock = threading.RLock()
        self.rest()

    def read(self, shard: Shard, dtype: torch.dtype) -> Tensor:
        """The whole tensor, flat and padded. It lives as long as anything uses it."""
        if (whole := shard.whole) is not None:
            return whole.to(dtype)
        key = shard.number, 0 if dtype == shard.rows.dtype else _CASTS.index(dtype)
        with self._lock:
            is_news = self._forecast.note(key, current_backward_id() >= 0, 2 * self.batch_bytes)
            if is_news:
                self._drop(self._forecast.unwanted(self._fetched.keys()))
            if key not in self._fetched or (is_news and self._is_running_low()):
                self._fetch(key)
            return self._fetched[key].values()

    def take(self, shard: Shard, needs_values: bool = True) -> Tensor:
        """Returns a whole tensor that the caller may edit, and then gives to `note_edit`."""
        shard.part_from_copies()
        with self._lock:
            if needs_values or shard.whole is not None:
                whole = self.read(shard, shard.rows.dtype)
            else:
                with torch.inference_mode(False):
                    whole = shard.rows.new_zeros(shard.size, device=self._device)
            self._forget(shard)
            return whole

    def note_edit(self, shard: Shard, whole: Tensor) -> None:
        """The edit is this rank's own, until a meeting shows that all have made it."""
        with self._lock:
            shard.whole, shard.is_edited = whole, True
            self._forget(shard)  # Reading another operand may have fetched it again.
            if shard.exposed_as is not None:
                return
            if self._meetings is None:
                return self.commit(shard)
            self._offers[shard] = fingerprint(whole)
            if sum(each.size * each.rows.itemsize for each in self._offers) >= self.batch_bytes:
                self.meet()

    def commit(self, shard: Shard) -> None:
        """All replicas have met, and have the same `whole`."""
        assert shard.whole is not None
        self._forget(shard)
        self.transport.stage(())
        shard.keep_own_rows(shard.whole)
        shard.written, shard.loadable = self._shelf.staging.mark(), None
        shard.version, shard.is_edited = shard.version + 1, False
        if shard.exposed_as is None:
            shard.whole = None
        else:
            shard.exposed_as = fingerprint(shard.whole)

    def withdraw_edit(self, shard: Shard) -> None:
        self._offers.pop(shard, None)
        shard.whole, shard.is_edited = None, False

    def meet(self) -> bool:
        """Lets buckets of gradients leave, and edits take effect. Returns whether all came."""
        with self._lock:
            return self._meet(self._lacking()) is not None

    def serve_until_all_are_done(self) -> None:
        """At the end of a backward pass, since another rank's may reach more weights."""
        assert self._meetings is not None
        with self._lock:
            self._drop(list(self._fetched))
            self._forecast.start_over()
            self._meetings.expect_others()
            while (agreed := self._meet([], is_done=True)) and not agreed.is_done:
                pass

    def drop_fetched(self) -> None:
        """Frees what is at hand. Any rank may call it alone."""
        with self._lock:
            self._drop(list(self._fetched))
            self.transport.stage(())

    def rest(self) -> None:
        """All replicas have met. Nothing that was fetched is used again."""
        with self._lock:
            self._drop(list(self._fetched))
            self._forecast.start_over()
            self.transport.rest()
            if self._meetings is not None:
                self._meetings.expect_others()

    def _fetch(self, needed: Key) -> None:
        if is_capturing(self._device):
            raise RuntimeError("a CUDA graph cannot capture the use of a weight at stage 3")
        if self._meetings is None:
            return self._start(self._lacking(needed))
        while (lacking := self._lacking(needed)) and self._meet(lacking):
            pass
        if needed not in self._fetched:
            self._fetched[needed] = self.transport.read_alone(*self._want(needed))

    def _meet(self, wanted: list[Key], is_done: bool = False) -> Agenda | None:
        """Returns None if the others cannot be of help now."""
        assert self._meetings is not None
        # What we name stays in use until the meeting is over, or other ranks could free it.
        named = *(number for number, _ in wanted), *(shard.number for shard in self._offers)
        held = {number: lease for number in named if (lease := self.leases.get(number))}
        wanted = [key for key in wanted if key[0] in held]
        offers = ((s.number, mark) for s, mark in list(self._offers.items()) if s.number in held)
        is_backward = current_backward_id() >= 0
        launches, rounds = self._launches(), dict(self.rounds)
        progress = wanted and (is_backward, -wanted[0][0] if is_backward else wanted[0][0])
        agenda = Agenda(
            (progress, wanted) if progress else None,
            {group: (count, count) for group, count in launches.items()},
            {key: round_.ready for key, round_ in rounds.items()},
            dict(islice(offers, _MOST_EDITS)),
            is_done,
        )
        patience = _PATIENCE_SECONDS + sum(map(self._bytes_of, wanted)) / _LONE_BYTES_A_SECOND
        with DeferredSignals():  # The others count on what was agreed.
            with waiting_for("other ranks"):
                patience = _PATIENCE_AFTER_BACKWARD if is_done else patience
                if (agreed := self._meetings.attend(agenda, patience)) is None:
                    return None
            # NCCL needs one order of launches, across groups. Who is ahead waits for the others.
            if any(fewest < most for fewest, most in agreed.launches.values()):
                is_ahead = all(count == agreed.launches[g][1] for g, count in launches.items())
                return agreed if is_ahead else None
            for number in sorted(agreed.edits):
                self.commit(self._shelf.shards[number])
            if agreed.wanted is not None:
                self._start(agreed.wanted[1], own=wanted)
            for key, count in sorted(agreed.ready.items()):
                rounds[key].launch(count)
        self._keep_pace()
        return agreed

    def _start(self, keys: Sequence[Key], own: Sequence[Key] | None = None) -> None:
        """Of what was gathered for other ranks, we keep only what we want ourselves."""
        fetches = self.transport.start(list(map(self._want, keys)))
        wanted = set(keys if own is None else own)
        for key, fetch in zip(keys, fetches, strict=True):
            if key in wanted:
                self._fetched[key] = fetch
            else:
                self.transport.drop(fetch)
        if own and self._shelf.shards[own[0][0]].residence is not None:
            coming = self._forecast.beyond(2 * self.batch_bytes)
            self.transport.stage(self._shelf.shards[number] for number, _ in coming)

    def _lacking(self, *needed: Key) -> list[Key]:
        keys = dict.fromkeys((*needed, *self._forecast.expected))
        lacking = (key for key in keys if key not in self._fetched and self._bytes_of(key))
        return [key for key in lacking if self._shelf.shards[key[0]].whole is None]

    def _is_running_low(self) -> bool:
        return not self._fetched.keys() >= set(self._forecast.soon(self.batch_bytes))

    def _forget(self, shard: Shard) -> None:
        self._drop([key for key in self._fetched if key[0] == shard.number])
        self._offers.pop(shard, None)

    def _drop(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self.transport.drop(self._fetched.pop(key))

    def _want(self, key: Key) -> Want:
        shard = self._shelf.shards[key[0]]
        return shard, _CASTS[key[1]] or shard.rows.dtype

    def _bytes_of(self, key: Key) -> int:
        if key[0] not in self.leases:
            return 0
        shard, dtype = self._want(key)
        return shard.size * dtype.itemsize if not key[1] or shard.rows.is_floating_point() else 0

    def _launches(self) -> dict[int, int]:
        """Our NCCL collectives so far, in each group that we share with another replica."""
        if self._replicas.link is None:
            return {}
        replicas = set(self._replicas.ranks)
        return {
            zlib.crc32(f"{name} {min(use.ranks)}".encode()): use.launches
            for name, use in nccl_groups().items()
            if len(replicas.intersection(use.ranks)) > 1
        }

    def _keep_pace(self) -> None:
        """Gradients that a side stream uses are freed only once the device has come that far, so a
        host that ran far ahead would take memory for all of them."""
        if (link := self._replicas.link) is not None:
            self._on_device.append(link.compute.record())
            if len(self._on_device) > _MEETINGS_AHEAD:
                self._on_device.popleft().synchronize()
