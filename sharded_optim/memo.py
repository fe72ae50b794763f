"""Lets a step skip the work for each tensor that would only repeat the last step's."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, Generic, TypeVar

from torch import Tensor

T = TypeVar("T")


class Memo(Generic[T]):
    """Keeps the value for the last key. Keys are compared, not hashed, so lists will do."""

    def __init__(self) -> None:
        self._kept: tuple[object, T] | None = None

    def get(self, key: object, make: Callable[[], T]) -> T:
        if self._kept is None or self._kept[0] != key:
            self._kept = key, make()
        return self._kept[1]


def each(name: str, items: Iterable[object]) -> list[Any]:
    """That attribute of each item, with no Python frame in the loop."""
    return list(map(attrgetter(name), items))


def addresses_of(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))
