"""Refuses unknown keys at the top that were meant to be applied.

DeepSpeed passes over such keys, and scripts keep their own there. So a key is refused only if the
run would be another one with the key where it belongs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from sharded_optim.config.interplay import reconsider
from sharded_optim.config.reading import visible
from sharded_optim.config.review import BUCKET_SIZES, Review, blocks_with
from sharded_optim.config.schema import Root
from sharded_optim.config.verdicts import Status

_SPEED_ONLY = (*BUCKET_SIZES, "zero_optimization.overlap_comm")
_SCRIPTS_WORDS = ("enabled", "type", "params")  # Several blocks have them, and scripts too.


def refuse_strays(review: Review, raw: Mapping[str, Any]) -> None:
    strays = {
        home: (key, corrected)
        for key in raw
        if key not in Root.model_fields and review.has(key, Status.NO_EFFECT)
        for home, corrected in _corrections(key, raw)
    }
    for home, (key, corrected) in strays.items():
        if home not in _SPEED_ONLY and _matters(home, review, {**raw, **corrected}):
            block = home.rpartition(".")[0]
            note = f"belongs in {block}: move it there" if block else review.verdicts[key].note
            review.rule(key, Status.REFUSED, note)


def _corrections(key: str, raw: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each free path that the key may stand for, with the entry that would put it there."""
    name = visible(key)
    if name not in raw and (name in Root.model_fields or name in Root.unsupported):
        yield name, {name: raw[key]}
    for block in blocks_with(Root, name) if name not in _SCRIPTS_WORDS else ():
        given = raw.get(block) or {}
        if isinstance(given, Mapping) and name not in given:
            yield f"{block}.{name}", {block: {**given, name: raw[key]}}


def _matters(home: str, review: Review, corrected: Mapping[str, Any]) -> bool:
    trial = Review(corrected)
    reconsider(trial)
    found = {v.status for key, v in trial.verdicts.items() if f"{key}.".startswith(f"{home}.")}
    if "." not in home and found & {Status.REFUSED, Status.TO_FILL}:
        return True  # The name alone shows that it is not the script's own.
    return Status.APPLIED in found and trial.values.model_dump() != review.values.model_dump()
