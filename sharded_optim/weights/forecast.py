"""Learns in which order weights are used, and tells which come next.

A wrong forecast costs time or memory, and never changes a result.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Callable, Iterator, Set
from itertools import accumulate, islice

Key = tuple[int, int]  # A shard's number, and which type it is wanted in.
_Use = tuple[Key, bool]  # With whether it is in a backward pass.

# Experts take turns between two or three tensors, and a quantized weight consists of two.
_RECENT = 3
_MOST_AHEAD = 256
_REUSED_WITHIN = 24  # Uses. A checkpointed layer's weights are used twice in backward.


class Forecast:
    """A use is foretold by the two before it. One would not do: under activation checkpointing,
    backward passes a layer's weights in both directions."""

    def __init__(self, bytes_of: Callable[[Key], int]) -> None:
        """`bytes_of` gives 0 for a tensor that does not exist."""
        self.expected = Counter[Key]()  # In the order of their first uses.
        self._bytes_of = bytes_of
        self._recent = deque[_Use](maxlen=_RECENT)
        self._ahead = deque[_Use]()
        self._sizes: dict[Key, int] = {}  # Of the expected ones, in their order.
        self._bytes_ahead = 0
        self._follows: dict[object, _Use | None] = {}

    def note(self, key: Key, is_backward: bool, room: int) -> bool:
        """Looks `room` bytes ahead from this use. Returns False if it only repeats a recent one."""
        if (use := (key, is_backward)) in self._recent:
            return False
        # A step may come between a backward and a forward pass, and outdate what was fetched.
        self._learn(None if self._was_backward() and not is_backward else use)
        self._recent.append(use)
        if self._ahead and self._ahead[0] == use:
            self._pass_first()
        else:
            self._forget_ahead()
        while self._bytes_ahead < room and len(self._ahead) < _MOST_AHEAD:
            if (coming := self._after(self._last_two())) is None:
                break
            self._expect(coming)
        return True

    def soon(self, room: int) -> Iterator[Key]:
        """The expected ones that begin within `room` bytes. They are at most half as many as can be
        expected, so that small tensors too are fetched many at a time."""
        starts = list(accumulate(islice(self._sizes.values(), _MOST_AHEAD // 2 - 1), initial=0))
        return islice(self._sizes, bisect_left(starts, room))

    def unwanted(self, at_hand: Set[Key]) -> list[Key]:
        """Those that need not stay."""
        keys = at_hand - self.expected.keys() - {key for key, _ in self._recent}
        if keys and self._was_backward():
            keys -= set(self.beyond(math.inf, _REUSED_WITHIN))
        return sorted(keys)

    def beyond(self, room: float, most: int = _MOST_AHEAD) -> list[Key]:
        """Those that come after the expected ones."""
        keys, last = list[Key](), self._last_two()
        while room > 0 and len(keys) < most and (coming := self._after(last)):
            keys.append(coming[0])
            room, last = room - self._bytes_of(coming[0]), (last[-1], coming)
        return keys

    def start_over(self) -> None:
        """Nothing is at hand any more. What was learnt stays."""
        if self._was_backward():
            self._learn(None)
        self._recent.clear()
        self._forget_ahead()

    def _was_backward(self) -> bool:
        return bool(self._recent) and self._recent[-1][1]

    def _learn(self, following: _Use | None) -> None:
        if last := tuple(self._recent)[-2:]:
            self._follows[last] = self._follows[last[-1]] = following

    def _last_two(self) -> tuple[_Use, ...]:
        if len(self._ahead) > 1:
            return self._ahead[-2], self._ahead[-1]
        return (*self._recent, *self._ahead)[-2:]

    def _after(self, last: tuple[_Use, ...]) -> _Use | None:
        """Until it is learnt, the order is the model's own, and backward the other way round."""
        (number, kind), is_backward = last[-1]
        neighbour = (number - 1 if is_backward else number + 1, kind), is_backward
        coming = self._follows.get(last, self._follows.get(last[-1], neighbour))
        return coming if coming and self._bytes_of(coming[0]) else None

    def _expect(self, use: _Use) -> None:
        self._ahead.append(use)
        if (key := use[0]) not in self.expected:
            self._sizes[key] = self._bytes_of(key)
            self._bytes_ahead += self._sizes[key]
        self.expected[key] += 1

    def _pass_first(self) -> None:
        key, _ = self._ahead.popleft()
        self.expected[key] -= 1
        if not self.expected[key]:
            del self.expected[key]
            self._bytes_ahead -= self._sizes.pop(key)

    def _forget_ahead(self) -> None:
        self._ahead.clear()
        self.expected.clear()
        self._sizes.clear()
        self._bytes_ahead = 0
