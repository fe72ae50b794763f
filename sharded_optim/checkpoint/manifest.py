"""The file that describes a checkpoint. Putting it in place is what makes a save count."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import re
import zlib
from collections.abc import Iterable, Sequence, Set
from pathlib import Path
from typing import Any, TypedDict, cast

import torch

from sharded_optim import migrations

NAME = "manifest.json"
_DRAFT = f"{NAME}.draft"
VERSION = 6
DATA_FILE = re.compile(r"[0-9a-f]{12}-\d+\.data")

Extent = Sequence[int]  # Offsets or a shape.


class GroupRecord(TypedDict):
    params: list[str]
    options: dict[str, Any]  # Under the rule's names, for other programs. A load uses an object.


class OptimizerRecord(TypedDict):
    rule: str
    optimizer: str
    skipped_steps: int
    options: dict[str, Any]
    groups: list[GroupRecord]
    lr_ratios: dict[str, float]
    undecayed: list[str]
    state: list[str]


class StateRecord(TypedDict, total=False):
    step: int
    formats: dict[str, str]
    blocks: str | None
    order: Extent  # Blocks of scales run through each of the parts in this order of dimensions.
    parts: Sequence[Sequence[Extent]]


class TensorRecord(TypedDict):
    dtype: str
    shape: Extent
    chunks: list[tuple[Extent, Extent, str, int]]  # Offsets, shape, file and position.


class Manifest(TypedDict, total=False):
    """What a source holds. docs/formats.md explains the keys. In memory, `optimizers` lists even
    a single one, which the file describes at its top level."""

    sha256: str
    version: int
    world_size: int
    ranks: list[int]
    job_size: int
    stages: int
    holders: list[int]
    optimizers: list[OptimizerRecord]
    weights: list[str]
    aliases: dict[str, str]
    quantized: dict[str, dict[str, Any]]
    state: dict[str, StateRecord]
    tensors: dict[str, TensorRecord]
    objects: dict[str, tuple[str, int, int]]  # File, position and size.
    files: dict[str, dict[str, int]]


class MismatchError(ValueError):
    """The checkpoint is not damaged, but is of another model, rule or release."""


def weight_key(name: str) -> str:
    return f"model/{name}"


def quantized_keys(name: str) -> tuple[str, str]:
    """Of the codes and the scales."""
    return weight_key(name), f"scales/{name}"


def state_key(name: str, field: str) -> str:
    return f"state/{name}/{field}"


def scales_key(name: str, field: str, part: int) -> str:
    return f"{state_key(name, field)}/scales/{part}"


def whole_state_key(name: str) -> str:
    """Of the object with what an optimizer from `shard` keeps for that parameter."""
    return f"whole/{name}"


def groups_key(number: int, count: int) -> str:
    """The object with the group options of one of `count` optimizers has this key."""
    return "groups" if count == 1 else f"groups/{number}"


def parameter_names(optimizer: OptimizerRecord) -> list[str]:
    return [name for group in optimizer["groups"] for name in group["params"]]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is no dtype of this torch")
    return dtype


def _first_line(rest: bytes) -> bytes:
    return b'{"sha256": "%s",' % hashlib.sha256(rest).hexdigest().encode()


def commit(folder: Path, content: Manifest) -> None:
    """Atomic and durable. The first line holds the checksum of the others."""
    written: dict[str, Any] = dict(content)
    if len(content["optimizers"]) == 1:
        written = written.pop("optimizers")[0] | written
    items = {"format": "sharded_optim", "version": VERSION, **written}.items()
    rest = (",\n".join(f'"{key}": {json.dumps(value)}' for key, value in items) + "}\n").encode()
    draft = folder / _DRAFT
    try:
        with draft.open("wb") as file:
            file.write(_first_line(rest) + b"\n" + rest)
            file.flush()
            os.fsync(file.fileno())
        sync_folder(folder)  # The data files' names must be on disk before anything cites them.
        draft.replace(folder / NAME)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(folder)


def require_replaceable(folder: Path, content: Manifest, trained_elsewhere: Set[str]) -> None:
    """Raises rather than let a save destroy what is not an earlier one of the same kind."""
    try:
        earlier = read(folder)
    except FileNotFoundError:
        return
    except MismatchError as error:
        raise FileExistsError(f"a save would replace a checkpoint that is newer: {error}") from None
    except ValueError:
        if any(DATA_FILE.fullmatch(path.name) for path in folder.iterdir()):
            return
        raise FileExistsError(
            f"{folder / NAME} belongs to something else: use another folder"
        ) from None
    is_same_job = earlier["job_size"] == content["job_size"]
    if is_same_job and set(earlier["ranks"]).isdisjoint(content["ranks"]):
        raise FileExistsError(
            f"{folder} was saved by ranks {earlier['ranks']}, whose optimizer does not span ranks "
            f"{content['ranks']}. Give each a folder of its own. Under DDP, pass the optimizer "
            "sharding=Sharding(stage=0, reduce_grads=False)"
        )
    for names in map(parameter_names, earlier["optimizers"]):
        if names and (trained_elsewhere >= set(names) or not content["optimizers"]):
            raise FileExistsError(
                f"{folder} holds the state of another optimizer, the one that trains {names[0]!r}, "
                "and this save would erase it. Save them together with "
                "so.save(path, model, [opt_a, opt_b]), or give each a folder of its own"
            )


def remove(folder: Path) -> None:
    """Only the checkpoint's own files, and first the one that makes it look complete."""
    data_files = [path for path in folder.glob("*.data") if DATA_FILE.fullmatch(path.name)]
    if data_files:
        for path in (folder / NAME, folder / _DRAFT, *data_files):
            path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        folder.rmdir()


def sync_folder(folder: Path) -> None:
    handle = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def read(folder: Path) -> Manifest:
    path = folder / NAME
    try:
        raw = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"there is no complete checkpoint: {path} is missing") from None
    try:
        content = json.loads(raw)
        is_newer = content["format"] == "sharded_optim" and content["version"] > VERSION
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError(f"{path} is damaged, or is no manifest of a checkpoint") from None
    if is_newer:
        raise MismatchError(
            f"{path} has format version {content['version']}, and this release reads up to "
            f"{VERSION}: upgrade sharded_optim"
        )
    first, _, rest = raw.partition(b"\n")
    if first != _first_line(rest):
        raise ValueError(f"{path} was altered: its checksum does not match")
    try:
        check_layout(content)
        if "optimizers" not in content:
            only = {key: content[key] for key in OptimizerRecord.__annotations__}
            content["optimizers"] = [only | {"state": list(content["state"])}]
        return cast(Manifest, migrations.upgraded_manifest(content))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is inconsistent: {error}") from error


def check_layout(content: Manifest) -> None:
    """Every tensor is covered, by stretches that lie within files of the checkpoint's own."""
    files = content["files"]
    if strays := [name for name in files if not DATA_FILE.fullmatch(name)]:
        raise ValueError(f"{strays[0]!r} is no name of a data file")
    stretches = list(content["objects"].values())
    for key, tensor in content["tensors"].items():
        width = dtype_named(tensor["dtype"]).itemsize
        chunks = [(name, at, math.prod(shape) * width) for _, shape, name, at in tensor["chunks"]]
        if sum(nbytes for _, _, nbytes in chunks) != math.prod(tensor["shape"]) * width:
            raise ValueError(f"the optimizer's ranks do not hold exactly the whole of {key}")
        stretches += chunks
    for name, at, nbytes in stretches:
        if not 0 <= at <= at + nbytes <= files[name]["bytes"]:
            raise ValueError(f"it points outside {name}")


def data_file(folder: Path, name: str) -> Path:
    if not (path := folder / name).is_file():
        raise ValueError(f"{path} is missing from the checkpoint")
    return path


def verify(folder: Path, content: Manifest, names: Iterable[str]) -> None:
    buffer = memoryview(bytearray(1 << 20))
    for name in names:
        path, expected, checksum = data_file(folder, name), content["files"][name], 0
        if (size := path.stat().st_size) != expected["bytes"]:
            raise ValueError(f"{path} has {size:,} bytes, and was saved with {expected['bytes']:,}")
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                checksum = zlib.crc32(buffer[:count], checksum)
        if checksum != expected["crc32"]:
            raise ValueError(f"{path} was altered: its checksum does not match")
