"""Between the groups and entries of a state dict, and those of a live optimizer."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from itertools import groupby
from numbers import Real
from operator import attrgetter
from typing import Any

from torch import Tensor

from sharded_optim.formats.storage import Field
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.keys import OWN_STEPS, codes_key

_MEMBERS = "params", "param_names"
# Where other libraries count the steps that we count for each parameter.
GROUP_COUNTS = "step", OWN_STEPS


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def list_params(group: dict[str, Any]) -> dict[str, Any]:
    """Makes its parameters a list that can be read twice. A tensor or a set is left to torch."""
    if not isinstance(group["params"], Tensor | set):
        group["params"] = list(group["params"])
    return group


def with_step_counts(state_dict: dict[str, Any], fields: Sequence[Field]) -> dict[str, Any]:
    """For a rule whose update does not depend on the count, which other libraries then omit."""
    entries = {k: e for k, e in state_dict["state"].items() if isinstance(e, dict)}
    keys = {str(key) for entry in entries.values() for key in entry}
    # An unneeded field is otherwise ignored, and here nothing would be missing to show the mistake.
    moments = {
        key.removesuffix("_codes").removesuffix("_scales") for key in keys if "exp_avg" in key
    }
    if foreign := sorted(moments - {field.name for field in fields}):
        raise ValueError(f"the state dict holds {foreign[0]!r}, which belongs to another rule")
    names = {name for field in fields for name in (field.name, codes_key(field))}
    counted = {key: {"step": 1, **entry} for key, entry in entries.items() if names & entry.keys()}
    return {**state_dict, "state": {**state_dict["state"], **counted}}


def bare_groups(slots: Sequence[Slot]) -> list[dict[str, Any]]:
    """The groups of an annex, which have no options of their own."""
    return [{"params": [s.index for s in its]} for _, its in groupby(slots, attrgetter("group"))]


def merge_groups(
    ours: Sequence[dict[str, Any]], saved: Sequence[dict[str, Any]], ignored: Sequence[str]
) -> list[dict[str, Any]]:
    """Saved options win. Those that the saving optimizer did not have keep our values."""
    sizes, saved_sizes = ([len(group["params"]) for group in groups] for groups in (ours, saved))
    if sizes != saved_sizes:
        raise ValueError(
            f"the state dict has groups of {saved_sizes} parameters, and the optimizer of {sizes}"
        )
    merged = []
    for group, theirs in zip(ours, saved, strict=True):
        options = {k: v for k, v in theirs.items() if k not in (*_MEMBERS, *ignored)}
        merged.append({**group, **copy.deepcopy(options)})
    return merged


def take_over(groups: Sequence[dict[str, Any]], loaded: Sequence[dict[str, Any]]) -> None:
    """The last part of a load. Scripts may hold on to the groups, and to tensors in them."""
    filled: dict[int, float] = {}

    def keeping_tensors(old: Any, new: Any) -> Any:
        if isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(old) == len(new):
            return tuple(map(keeping_tensors, old, new))
        if not (isinstance(old, Tensor) and isinstance(new, Real | Tensor)):
            return new
        if filled.setdefault(id(old), float(new)) != float(new):
            old = old.clone()  # Groups shared it, and now differ.
        return old.fill_(float(new))

    for group, its in zip(groups, loaded, strict=True):
        kept = {k: keeping_tensors(group[k], its[k]) for k in ("lr", "betas") if k in group}
        group.update(its, **kept)
