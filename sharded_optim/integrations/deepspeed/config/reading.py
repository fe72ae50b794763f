"""Turns a file or a dict into plain values, within limits on size and depth."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import hjson

from sharded_optim.integrations.deepspeed.config.verdicts import ConfigError

MAX_BYTES = 2**20
MAX_DEPTH = 32


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value.lower() == "auto"


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def invisible_characters(key: str) -> list[str]:
    """Text that is pasted from the web brings them along."""
    return [c for c in key if not c.isprintable()]


def visible(key: str) -> str:
    """Returns the key as it looks. After an invisible character, Hjson keeps the quotes in it."""
    hidden = set(invisible_characters(key))
    return "".join(c for c in key if c not in hidden).strip("\"'") if hidden else key


def read_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot be read: {error.strerror}") from error
    if len(data) > MAX_BYTES:
        raise ConfigError("is larger than 1 MiB, which no config needs")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise ConfigError(f"line {line}: not valid {error.encoding}: save it as UTF-8") from error
    parsed = _Decoder().parse(text)
    if not isinstance(parsed, dict) or not (parsed or "{" in text):  # hjson reads nothing as {}.
        raise ConfigError("line 1: a config is one object of keys and values, in { }")
    return parsed


def filled(value: Any, auto: Mapping[str, Any], path: str = "", depth: int = 1) -> Any:
    """A copy, in which "auto" is replaced wherever `auto` has a value for that path."""
    if is_auto(value) and auto.get(path) is not None:
        value = auto[path]
    if not isinstance(value, Mapping | list | tuple):
        return value
    if depth > MAX_DEPTH:
        raise ConfigError(f"{path}: nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return {str(k): filled(v, auto, join(path, k), depth + 1) for k, v in value.items()}
    return [filled(item, auto, join(path, n), depth + 1) for n, item in enumerate(value)]


class _Decoder(hjson.HjsonDecoder):
    """hjson has no limit on depth, keeps the last of equal keys, and gives some faults no line."""

    parse_object: Callable[..., Any]
    parse_array: Callable[..., Any]
    parse_tfnns: Callable[..., Any]

    def __init__(self) -> None:
        super().__init__(object_pairs_hook=self._without_repeats)
        self._text, self._starts = "", list[int]()
        self.parse_object = partial(self._nested, self.parse_object)
        self.parse_array = partial(self._nested, self.parse_array)
        self.parse_tfnns = partial(self._unquoted, self.parse_tfnns)
        self.scan_once, self.scan_object_once = hjson.decoder.make_scanner(self)

    def parse(self, text: str) -> Any:
        self._text = text
        try:
            return self.decode(text)
        except hjson.HjsonDecodeError as error:
            raise self._error(error.pos, error.msg.removesuffix(" at")) from error
        except IndexError as error:
            raise self._error(len(text), "the file ends inside a comment or string") from error

    def _nested(self, parse: Callable[..., Any], state: tuple[str, int], *rest: Any) -> Any:
        if len(self._starts) == MAX_DEPTH:
            raise self._error(state[1], f"nested more than {MAX_DEPTH} deep")
        self._starts.append(state[1])
        try:
            return parse(state, *rest)
        finally:
            self._starts.pop()

    def _unquoted(self, parse: Callable[..., Any], context: Any, text: str, start: int) -> Any:
        try:
            return parse(context, text, start)
        except hjson.HjsonDecodeError:
            raise
        except (OverflowError, ValueError) as error:
            raise self._error(start, "this number is too large") from error

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if key in result:
                raise self._error(self._starts[-1], f"the block that opens here has {key!r} twice")
            result[key] = value
        return result

    def _error(self, position: int, message: str) -> ConfigError:
        line = self._text.count("\n", 0, position) + 1
        return ConfigError(f"line {line}: {message}")
