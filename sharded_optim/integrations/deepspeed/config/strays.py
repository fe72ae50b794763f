"""Refuses unknown keys at the top that were meant to be applied.

DeepSpeed passes over such keys, and scripts keep their own there. So a key is refused only if the
run would be another one with the key where it belongs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from sharded_optim.integrations.deepspeed.config.interplay import reconsider
from sharded_optim.integrations.deepspeed.config.reading import visible
from sharded_optim.integrations.deepspeed.config.review import (
    MISSPELT,
    TUNING_SIZES,
    Review,
    blocks_in,
    blocks_with,
    is_comment,
    nearest,
)
from sharded_optim.integrations.deepspeed.config.schema import Root
from sharded_optim.integrations.deepspeed.config.verdicts import Status

_SPEED_ONLY = (*TUNING_SIZES, "zero_optimization.overlap_comm")
_SCRIPTS_WORDS = ("enabled", "type", "params")  # Several blocks have them, and scripts too.


def refuse_strays(review: Review, raw: Mapping[str, Any]) -> None:
    strays = {
        home: (key, corrected)
        for key in raw
        if _is_unknown(key) and review.has(key, Status.NO_EFFECT)
        for home, corrected in _corrections(key, raw)
    }
    for home, (key, corrected) in strays.items():
        if home not in _SPEED_ONLY and _matters(home, key, review, {**raw, **corrected}):
            block, _, name = home.rpartition(".")
            if name != visible(key):
                note = f"unknown key: did you mean {home!r}? If it is the script's, call it _{key}"
            else:
                note = f"belongs in {block}: move it there" if block else review.verdicts[key].note
            review.rule(key, Status.REFUSED, note)


def _is_unknown(key: str) -> bool:
    is_known = key in Root.model_fields or key in Root.no_effect or key in Root.unsupported
    return not is_known and not is_comment(key)


def _corrections(key: str, raw: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each free path that the key may stand for, with the entry that would put it there."""
    name = visible(key)
    for known in (*Root.model_fields, *Root.unsupported):
        if known not in raw and (known == name or _abbreviates(name, known)):
            yield known, {known: raw[key]}
    inner_keys = {inner for block in blocks_in(Root).values() for inner in block.model_fields}
    name = nearest(name.removeprefix("zero_"), inner_keys, MISSPELT) or name
    if name in _SCRIPTS_WORDS:
        return
    for block in blocks_with(Root, name):
        given = raw.get(block) or {}
        if isinstance(given, Mapping) and name not in given:
            yield f"{block}.{name}", {block: {**given, name: raw[key]}}


def _abbreviates(short: str, known: str) -> bool:
    """As "grad_clip" and "zero" do: the first words of a known key, or their beginnings."""
    words, whole = short.lower().split("_"), known.split("_")
    return len(words) <= len(whole) <= 2 * len(words) and all(map(str.startswith, whole, words))


def _matters(home: str, key: str, review: Review, corrected: Mapping[str, Any]) -> bool:
    trial = Review(corrected)
    reconsider(trial)
    found = {v.status for at, v in trial.verdicts.items() if f"{at}.".startswith(f"{home}.")}
    if home == visible(key) and found & {Status.REFUSED, Status.TO_FILL}:
        return True  # The name alone shows that it is not the script's own.
    return Status.APPLIED in found and trial.values.model_dump() != review.values.model_dump()
