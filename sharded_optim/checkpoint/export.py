"""Rewrites a checkpoint in other libraries' formats, one bounded piece at a time."""

from __future__ import annotations

import json
import struct
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from numbers import Real
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.atomic import replacing
from sharded_optim.checkpoint.deepspeed.archive import seek_data
from sharded_optim.checkpoint.source import Source
from sharded_optim.devices import bytes_of
from sharded_optim.formats.storage import EMA_FIELD, MASTER_FIELD, MASTER_FIELDS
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


class Streamed(NamedTuple):
    """A tensor that is read a piece at a time."""

    shape: torch.Size
    dtype: torch.dtype
    read: RunReader

    def whole(self) -> Tensor:
        flat = self.read(Run.row_major(self.shape, 0, self.shape.numel()))
        return flat.to(self.dtype).view(self.shape)


def fp32_weights(source: Source, averages: bool = False) -> dict[str, Streamed]:
    """Lists the masters, or else the weights. With `averages`, those replace what has one."""
    state, firsts = source.manifest["state"], source.firsts({})
    if averages and not any(EMA_FIELD.name in record["formats"] for record in state.values()):
        raise ValueError(f"{source.folder} holds no average of the weights: train with ema_decay")
    weights = {}
    for alias, (shape, dtype, _) in source.weights().items():
        entry = source.entry(firsts[alias], (*MASTER_FIELDS, EMA_FIELD))
        field = EMA_FIELD if averages and EMA_FIELD in entry.fields else MASTER_FIELD
        read: RunReader = partial(entry.values, field)
        if field not in entry.fields and not source.scheme(firsts[alias]):
            read = partial(source.raw, manifest.weight_key(firsts[alias]))
        weights[alias] = Streamed(shape, torch.float32 if dtype.is_floating_point else dtype, read)
    return weights


def write_safetensors(tensors: Mapping[str, Streamed], path: Path) -> None:
    """Writes them piece by piece, since that library needs all tensors in memory at once."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # Keeps each aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    at = 0
    for name in names:
        shape, dtype, _ = tensors[name]
        if dtype not in _SAFETENSORS_TYPES:
            raise ValueError(f"{name!r} is {dtype}, which cannot be exported")
        span = at, (at := at + shape.numel() * dtype.itemsize)
        header[name] = {"dtype": _SAFETENSORS_TYPES[dtype], "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with replacing(path) as draft, draft.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name in names:
            shape, dtype, read = tensors[name]
            _stream(read, shape, dtype, file)


def write_state_dict(path: Path, weights: dict[str, Any]) -> None:
    """Writes a file for `torch.load`. Left alone, torch would save each weight's whole bucket."""
    copies = {
        id(value): value.clone()
        for value in weights.values()
        if isinstance(value, Tensor) and value.untyped_storage().nbytes() > value.nbytes
    }
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save({name: copies.get(id(value), value) for name, value in weights.items()}, file)


def torch_groups(source: Source, number: int) -> list[dict[str, Any]]:
    """Returns that optimizer's groups. Raises if torch's AdamW would not go on as ours would.

    torch has no `lr_ratio` or `decay_filter`, so a group is divided where they treat it unevenly.
    """
    saved, groups, count = source.manifest["optimizers"][number], [], 0
    as_saved = source.group_options(number)
    if saved["rule"] != AdamRule.name:
        raise ValueError(
            f"{source.folder} holds the state of {saved['rule']}, which AdamW cannot use"
        )
    for index, own in enumerate(as_saved):
        group = saved["groups"][index]
        options = _checked(group["options"], f"group {index} in {source.folder}")
        for key, value in _AS_IN_TORCH.items():
            if options[key] != value:
                raise ValueError(
                    f"{source.folder} has {key}={options[key]!r}, which torch's AdamW lacks"
                )
        if options["weight_decay"] and not options["decoupled_weight_decay"]:
            raise ValueError(f"{source.folder} has Adam's coupled decay, which torch's AdamW lacks")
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
    names: list[str], saved: manifest.OptimizerRecord, has_decay: bool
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


def write_adamw_state(source: Source, groups: list[dict[str, Any]], path: Path) -> None:
    """torch writes the file's skeleton, and each tensor is then streamed into its gap."""
    state: dict[int, dict[str, Tensor]] = {}
    readers: list[tuple[RunReader, torch.Size]] = []
    for number, name in enumerate(name for group in groups for name in group["param_names"]):
        entry, shape = source.entry(name, AdamRule.fields), source.weight_shape(name)
        if entry.fields:
            # Memory that is never touched takes no room.
            moments = {field.name: torch.empty(shape) for field in entry.fields}
            state[number] = {"step": torch.empty(()), **moments}
            readers.append((partial(_constant, float(entry.step)), torch.Size()))
            readers += [(partial(entry.values, field), shape) for field in entry.fields]
    with replacing(path) as draft:
        with torch.serialization.skip_data():
            torch.save({"state": state, "param_groups": groups}, draft)
        with zipfile.ZipFile(draft) as archive:
            gaps = {info.filename.split("/", 1)[1]: info for info in archive.infolist()}
        with draft.open("r+b") as file:
            for number, (read, shape) in enumerate(readers):
                gap = gaps[f"data/{number}"]
                if gap.file_size != 4 * shape.numel():
                    raise ValueError(f"torch {torch.__version__} lays out its files in a new way")
                seek_data(gap, file)
                _stream(read, shape, torch.float32, file)


def _constant(value: float, _: Run) -> Tensor:
    return torch.tensor([value])


def _stream(read: RunReader, shape: torch.Size, dtype: torch.dtype, file: IO[bytes]) -> None:
    for span in pieces(shape.numel()):
        values = read(Run.row_major(shape, *span)).to(dtype)
        file.write(bytes_of(values))
