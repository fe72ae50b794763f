"""Changes an object's attributes for the length of a block."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def overriding(target: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(target, name) for name in attributes}
    for name, value in attributes.items():
        setattr(target, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(target, name, value)


@contextmanager
def shadowing(target: Any, **attributes: Any) -> Iterator[None]:
    """For methods, and for attributes that the object may lack. It leaves no trace of them."""
    before = {name: vars(target)[name] for name in attributes.keys() & vars(target).keys()}
    vars(target).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(target)[name]
        vars(target).update(before)
