"""Rewrites a checkpoint in other libraries' formats, one bounded piece at a time."""

from __future__ import annotations

import json
import struct
import zipfile
from collections.abc import Callable
from functools import partial
from numbers import Real
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.atomic import replacing
from sharded_optim.checkpoint.deepspeed.archive import seek_data
from sharded_optim.checkpoint.source import Reader
from sharded_optim.devices import bytes_of
from sharded_optim.formats.storage import EMA_FIELD
from sharded_optim.layout.regions import Run
from sharded_optim.optimizers.adam.rule import AdamRule
from sharded_optim.state.store import pieces

RunReader = Callable[[Run], Tensor]

_SAFETENSORS_TYPES = {
    torch.float32: "F32",
    torch.complex64: "C64",
    torch.bool: "BOOL",
    torch.uint8: "U8",
    **{getattr(torch, f"int{bits}"): f"I{bits}" for bits in (8, 16, 32, 64)},
}
_TORCHS_OPTIONS = ("lr", "eps", "weight_decay", "amsgrad", "decoupled_weight_decay")
_AS_IN_TORCH = {"l2": 0, "bias_correction": True, "eps_mode": "corrected"}


def write_weights(reader: Reader, path: Path, averages: bool = False) -> None:
    """Writes safetensors piece by piece, since that library needs all tensors in memory at once.
    With `averages`, a weight that has an average is replaced by that."""
    saved = reader.manifest
    averaged = {n for n, its in saved["state"].items() if EMA_FIELD.name in its["formats"]}
    if averages and not averaged:
        raise ValueError(f"{reader.folder} holds no average of the weights: train with ema_decay")
    names = {name: name for name in saved["weights"]} | saved["aliases"]
    keys = {alias: manifest.weight_key(name) for alias, name in names.items()}
    dtypes = {
        alias: torch.float32
        if reader.dtype(key).is_floating_point or reader.scheme(names[alias])
        else reader.dtype(key)
        for alias, key in keys.items()
    }
    aliases = sorted(names, key=lambda alias: -dtypes[alias].itemsize)  # Keeps each one aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    at = 0
    for alias in aliases:
        shape, dtype = reader.weight_shape(names[alias]), dtypes[alias]
        if dtype not in _SAFETENSORS_TYPES:
            raise ValueError(f"{alias!r} is {dtype}, which cannot be exported")
        span = at, (at := at + shape.numel() * dtype.itemsize)
        header[alias] = {"dtype": _SAFETENSORS_TYPES[dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for alias in aliases:
            has_master = reader.master_format(names[alias]) != "none"
            source = (
                partial(reader.master, names[alias])
                if has_master or reader.scheme(names[alias])
                else partial(reader.raw, keys[alias])
            )
            if averages and names[alias] in averaged:
                source = partial(reader.moment, names[alias], EMA_FIELD)
            _stream(source, reader.weight_shape(names[alias]), dtypes[alias], file)


def torch_groups(reader: Reader, number: int) -> list[dict[str, Any]]:
    """Returns that optimizer's groups. Raises if torch's AdamW would not go on as ours would.

    torch has no `lr_ratio` or `decay_filter`, so a group is divided where they treat it unevenly.
    """
    saved, groups, count = manifest.optimizers(reader.manifest)[number], [], 0
    as_saved = reader.group_options(number)
    if saved["rule"] != AdamRule.name:
        raise ValueError(
            f"{reader.folder} holds the state of {saved['rule']}, which AdamW cannot use"
        )
    for index, own in enumerate(as_saved):
        group = saved["groups"][index]
        options = _checked(group["options"], f"group {index} in {reader.folder}")
        for key, value in _AS_IN_TORCH.items():
            if options[key] != value:
                raise ValueError(
                    f"{reader.folder} has {key}={options[key]!r}, which torch's AdamW lacks"
                )
        if options["weight_decay"] and not options["decoupled_weight_decay"]:
            raise ValueError(f"{reader.folder} has Adam's coupled decay, which torch's AdamW lacks")
        scheduled = {
            key: float(value)
            for key, value in own.items()
            if str(key).endswith(("_lr", "_momentum")) and isinstance(value, Real | Tensor)
        }
        common: dict[str, Any] = (
            torch.optim.AdamW([torch.zeros(1)]).defaults
            | {key: options[key] for key in _TORCHS_OPTIONS}
            | {"betas": tuple(options["betas"]), "maximize": bool(own.get("maximize")), **scheduled}
        )
        for decays, ratio, names in _alike(group["params"], saved, bool(common["weight_decay"])):
            rates = {k: x * ratio for k, x in common.items() if k == "lr" or k.endswith("_lr")}
            numbers = list(range(count, count := count + len(names)))
            groups.append(
                common
                | rates
                | {"weight_decay": common["weight_decay"] if decays else 0.0}
                | {"params": numbers, "param_names": names}
            )
    return groups


def _alike(
    names: list[str], saved: manifest.Manifest, has_decay: bool
) -> list[tuple[bool, float, list[str]]]:
    """Divides a group by decay, with those that have it first, and then by ratio."""
    undecayed = set(saved["undecayed"] if has_decay else ())
    parts: dict[tuple[bool, float], list[str]] = {}
    for name in sorted(names, key=undecayed.__contains__):
        traits = name not in undecayed, saved["lr_ratios"].get(name, 1.0)
        parts.setdefault(traits, []).append(name)
    return [(*traits, its) for traits, its in parts.items()] or [(True, 1.0, [])]


def _checked(options: dict[str, Any], where: str) -> dict[str, Any]:
    """A save takes any options. The rate may be negative, as at the end of some schedules."""
    rate, remedy = options.get("lr"), "Export without --optimizer, or correct it and save again"
    try:
        checked = AdamRule(options | {"lr": abs(rate) if isinstance(rate, float) else rate}).check()
    except KeyError as error:
        raise ValueError(f"{where} lacks the option {error}. {remedy}") from None
    except ValueError as error:
        raise ValueError(
            f"{where} has an option that AdamW cannot use: {error}. {remedy}"
        ) from None
    return checked | {"lr": rate}


def write_adamw_state(reader: Reader, groups: list[dict[str, Any]], path: Path) -> None:
    """torch writes the file's skeleton, and each tensor is then streamed into its gap."""
    entries = reader.manifest["state"]
    state: dict[int, dict[str, Tensor]] = {}
    sources: list[tuple[RunReader, torch.Size]] = []
    for number, name in enumerate(name for group in groups for name in group["param_names"]):
        if name in entries and entries[name]["formats"]:
            shape, step = reader.weight_shape(name), float(entries[name]["step"])
            fields = [field for field in AdamRule.fields if field.name in entries[name]["formats"]]
            # Memory that is never touched takes no room.
            state[number] = {
                "step": torch.empty(()),
                **{field.name: torch.empty(shape) for field in fields},
            }
            sources.append((partial(_constant, step), torch.Size()))
            sources += [(partial(reader.moment, name, field), shape) for field in fields]
    with replacing(path) as draft:
        with torch.serialization.skip_data():
            torch.save({"state": state, "param_groups": groups}, draft)
        with zipfile.ZipFile(draft) as archive:
            gaps = {info.filename.split("/", 1)[1]: info for info in archive.infolist()}
        with draft.open("r+b") as file:
            for number, (source, shape) in enumerate(sources):
                gap = gaps[f"data/{number}"]
                if gap.file_size != 4 * shape.numel():
                    raise ValueError(f"torch {torch.__version__} lays out its files in a new way")
                seek_data(gap, file)
                _stream(source, shape, torch.float32, file)


def _constant(value: float, _: Run) -> Tensor:
    return torch.tensor([value])


def _stream(source: RunReader, shape: torch.Size, dtype: torch.dtype, file: IO[bytes]) -> None:
    for span in pieces(shape.numel()):
        values = source(Run.row_major(shape, *span)).to(dtype)
        file.write(bytes_of(values))
