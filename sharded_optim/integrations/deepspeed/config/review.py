"""Gives each key a verdict of its own, and keeps the values that are valid."""

from __future__ import annotations

import difflib
import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from sharded_optim.integrations.deepspeed.config.fields import Section
from sharded_optim.integrations.deepspeed.config.optimizers import OTHER_OPTIMIZERS, optimizer_types
from sharded_optim.integrations.deepspeed.config.reading import (
    invisible_characters,
    is_auto,
    join,
    visible,
)
from sharded_optim.integrations.deepspeed.config.schedules import SCHEDULES
from sharded_optim.integrations.deepspeed.config.schema import STAGE_3_KEYS, Choice, Root
from sharded_optim.integrations.deepspeed.config.verdicts import Status, Verdict

S = TypeVar("S", bound=Section)

BUCKET_SIZES = ("zero_optimization.reduce_bucket_size", "zero_optimization.allgather_bucket_size")
# Our defaults serve as well as the values that Transformers puts for their "auto".
TUNING_SIZES = *BUCKET_SIZES, *(f"zero_optimization.{key}" for key in STAGE_3_KEYS)
MISSPELT = 0.8  # A key that is this similar to a known one is taken for it.
_COMMENT = re.compile(r"[_#$/]|comment", re.IGNORECASE)


def is_comment(key: str) -> bool:
    return _COMMENT.match(key) is not None


def type_name(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def nearest(word: str, known: Iterable[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(word[:100].lower(), list(known), 1, cutoff)), None)


def blocks_in(kind: type[Section]) -> dict[str, type[Section]]:
    """Returns the blocks directly within `kind`, by their keys."""
    defaults = {key: field.default for key, field in kind.model_fields.items()}
    return {key: type(block) for key, block in defaults.items() if isinstance(block, Section)}


def blocks_with(kind: type[Section], key: str) -> list[str]:
    """Returns the names of the blocks directly within `kind` that apply this key."""
    return [name for name, block in blocks_in(kind).items() if key in block.model_fields]


class Review:
    def __init__(self, raw: Mapping[str, Any]) -> None:
        self.verdicts: dict[str, Verdict] = {}
        self.may_stay_auto = set(TUNING_SIZES)
        if isinstance(flag := raw.get("zero_optimization"), bool):  # The oldest spelling.
            raw = {**raw, "zero_optimization": {"stage": int(flag)}}
        self.values = self._section(Root, raw, "")

    def rule(self, key: str, status: Status, note: str = "") -> None:
        self.verdicts[key] = Verdict(key, status, note)

    def has(self, key: str, status: Status) -> bool:
        return key in self.verdicts and self.verdicts[key].status is status

    def _section(self, kind: type[S], block: Any, path: str) -> S:
        if not isinstance(block, Mapping):
            self.rule(path, Status.REFUSED, f"should be a block in {{ }}, not {_shown(block)}")
            return kind()
        kept: dict[str, Any] = {}
        for key, value in block.items():
            here = join(path, key)
            if key not in kind.model_fields:
                self.rule(here, *_judge_other(kind, key, block))
            elif value is None:
                self.rule(here, Status.NO_EFFECT, "null stands for the default")
            elif inner := blocks_in(kind).get(key):
                read = self._choice if inner is Choice else self._section
                kept[key] = read(inner, value, here)  # type: ignore[arg-type]
            elif is_auto(value) and not is_auto(kind.model_fields[key].default):
                default = ", or else left at the default" if here in TUNING_SIZES else ""
                self.rule(here, Status.TO_FILL, f'"auto": to be given by the caller{default}')
            elif here in BUCKET_SIZES and (value is True or value == 0):
                self.rule(here, Status.NO_EFFECT, "this is not a size, so the default is used")
            else:
                self.rule(here, Status.APPLIED)
                kept[key] = value
        for key in kind.required:
            if block.get(key) is None:
                self.rule(join(path, key), Status.REFUSED, "is missing, and has no default")
        return self._validated(kind, kept, path)

    def _validated(self, kind: type[S], kept: dict[str, Any], path: str) -> S:
        try:
            return kind.model_validate(kept)
        except ValidationError as error:
            for fault in error.errors():
                if (key := str(fault["loc"][0])) in kept:
                    status = Status.NO_EFFECT if key in kind.lenient else Status.REFUSED
                    self.rule(join(path, key), status, _explain(fault, kept.pop(key)))
        return kind.model_validate(kept)

    def _choice(self, kind: type[Choice], block: Any, path: str) -> Choice:
        choice = self._section(kind, block, path)
        has_params = self.verdicts.pop(f"{path}.params", None) is not None
        if choice.type is None:
            if has_params:
                if block["params"] and block.get("type") is None:
                    self.rule(f"{path}.type", Status.REFUSED, "is missing, and has no default")
                self.rule(f"{path}.params", Status.NO_EFFECT, "they are read once there is a type")
            return Choice()
        name = type_name(choice.type)
        types = optimizer_types() if path == "optimizer" else SCHEDULES
        if name in types:
            params = {} if block.get("params") is None else block["params"]
            return Choice(type=name, params=self._section(types[name], params, f"{path}.params"))
        reason = OTHER_OPTIMIZERS.get(name) if path == "optimizer" else None
        if reason is None:
            near = nearest(name, types, 0)
            others = ", ".join(other for other in types if other != near)
            reason = f"the nearest type is {near}. Use it or one of {others}"
        if path == "scheduler":
            reason += ", or pass a scheduler of your own as lr_scheduler="
        self.rule(
            f"{path}.type", Status.REFUSED, f"{_shown(choice.type)} is not supported: {reason}"
        )
        if choice.params:
            self.rule(f"{path}.params", Status.NO_EFFECT, "they belong to a refused type")
        return Choice(type=name)


def _judge_other(kind: type[Section], key: str, block: Mapping[str, Any]) -> tuple[Status, str]:
    """A key that is not applied."""
    if key in kind.no_effect:
        return Status.NO_EFFECT, kind.no_effect[key]
    if feature := kind.unsupported.get(key):
        if block[key] is not None and feature.is_on(block[key]):
            return Status.REFUSED, feature.reason
        return Status.NO_EFFECT, "the feature is off"
    if is_comment(key):
        return Status.NO_EFFECT, "a comment"

    known = [*kind.model_fields, *kind.no_effect, *kind.unsupported]
    meant = nearest(key, known, MISSPELT)
    homes = [f"{name}.{key}" for name in blocks_with(kind, key)]
    near = meant or next(iter(homes), None) or nearest(key, known, 0.6)
    note = f"unknown key: did you mean {near!r}?" if near else "unknown key"
    # Scripts keep keys of their own at the top, where DeepSpeed passes over what it does not know.
    # `refuse_strays` takes a closer look at those.
    is_a_scripts_own = kind is Root and (meant is None or meant in block)
    if is_a_scripts_own:
        note = f"unknown key, beside {meant!r}" if meant else "unknown key"
    if hidden := invisible_characters(key):
        note = f"has the invisible character U+{ord(hidden[0]):04X}: type {visible(key)!r} anew"
    is_harmless = meant in (*kind.no_effect, *kind.lenient) or is_a_scripts_own
    return Status.NO_EFFECT if is_harmless else Status.REFUSED, note


def _explain(fault: Mapping[str, Any], value: Any) -> str:
    if isinstance(value, str) and re.fullmatch(r"[A-Z][A-Z_]{3,},?|\$.*|\{\{.*|<.*>,?", value):
        return f"{value.rstrip(',')} looks like a template's placeholder: put a value in its place"
    if fault["type"] == "missing":
        return f"should be a pair, not {_shown(value)}"
    wanted = re.sub(r"^(Input|Value error,) |, unable to .*|, got .*", "", fault["msg"])
    return f"{wanted}, not {_shown(value)}"


def _shown(value: Any) -> str:
    """Hjson reads what is not valid JSON as text up to the end of the line, comma included."""
    if isinstance(value, str) and value.endswith(","):
        return f'{reprlib.repr(value.rstrip(", "))} (JSON is written as in 0.5, true or "text")'
    return reprlib.repr(value)
