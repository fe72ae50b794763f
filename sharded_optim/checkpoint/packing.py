"""Packs the values that are not sharded, in a form that is read without running code."""

from __future__ import annotations

import copy
import io
import pickle
from collections import Counter, OrderedDict
from typing import Any

import torch

_DICTS = dict, OrderedDict, Counter
_PLAIN_FORMS: dict[type, Any] = {str: str.__str__, int: int.__int__, float: float.__float__}


def pack(value: Any, what: str) -> bytes:
    """Whatever could not be read back safely is refused now, and not after a crash."""
    if (data := packed_or_none(value)) is not None:
        return data
    path, culprit = _find_unpackable(value)
    raise TypeError(
        f"{what}{path} holds an object that only code could restore, of type "
        f"{type(culprit).__name__}: use tensors, numbers, strings, lists, tuples and dicts"
    )


def packed_or_none(value: Any) -> bytes | None:
    file = io.BytesIO()
    try:
        torch.save(_plain(value), file)
        unpack(file.getvalue())
    except (pickle.PickleError, TypeError, AttributeError, ValueError, RecursionError):
        return None
    return file.getvalue()


def unpack(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("the checkpoint holds an object that only code could restore") from error


def _find_unpackable(value: Any, outer: tuple[int, ...] = ()) -> tuple[str, Any]:
    """Returns the subscripts that lead to the first such object, and the object."""
    if type(value) not in (*_DICTS, list, tuple) or id(value) in outer:
        return "", value
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if packed_or_none(key) is None:
            return f"[{key!r}]", key
        if packed_or_none(item) is None:
            path, culprit = _find_unpackable(item, (*outer, id(value)))
            return f"[{key!r}]{path}", culprit
    return "", value


def _plain(value: Any) -> Any:
    """NumPy's numbers and subclasses of str, int and float become Python's own values."""
    if type(value) in _DICTS:
        result = copy.copy(value)  # A module's state dict keeps its versions in an attribute.
        result.clear()
        for key, item in value.items():
            result[_plain(key)] = _plain(item)
        return result
    if type(value) in (list, tuple, set):
        return type(value)(map(_plain, value))
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    for kind, plain_form in _PLAIN_FORMS.items():
        if isinstance(value, kind) and not isinstance(value, bool):
            return plain_form(value)
    return value
