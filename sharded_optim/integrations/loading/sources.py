"""The files that weights can come from: safetensors, and checkpoints."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from sharded_optim.integrations.replicas import Replicas
from sharded_optim.layout.regions import Region, Run
from sharded_optim.sharding.communicator import Communicator

if TYPE_CHECKING:
    from sharded_optim.checkpoint.source import Reader

Slices = tuple[slice, ...]


class Saved(NamedTuple):
    """A tensor that has not been read yet."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Slices], Tensor]  # It takes a slice for each dimension, or none for the whole.


class InSafetensors(dict[str, Saved]):
    """The tensors of safetensors files. Other sources have the model's own names and layouts."""


WeightSource = str | os.PathLike[str] | Mapping[str, Saved]


@contextmanager
def opened(source: WeightSource, replicas: Replicas) -> Iterator[Mapping[str, Saved]]:
    """It does not communicate, but each replica checks only its share of a checkpoint's files."""
    from sharded_optim.checkpoint import sources  # It is slow to import.

    if isinstance(source, Mapping):
        yield source
        return
    path = Path(source)
    if sources.is_checkpoint(path):
        with sources.opened(path, Communicator()) as checkpoint:
            checkpoint.verify(list(checkpoint.manifest["files"])[replicas.rank :: replicas.world])
            yield _in_checkpoint(checkpoint)
    elif files := safetensors_files(path):
        yield InSafetensors(entry for file in files for entry in _in_safetensors(file))
    else:
        raise FileNotFoundError(
            f"{path} has no weights: give a .safetensors file, a folder with model.safetensors or "
            "its index, or a checkpoint"
        )


def stays_readable(source: str | os.PathLike[str]) -> bool:
    """Whether its tensors can be read after `opened` has ended. A checkpoint's cannot."""
    from sharded_optim.checkpoint import sources

    return not sources.is_checkpoint(Path(source))


def safetensors_files(path: Path) -> list[Path]:
    """Returns the file itself, or those of a folder that `save_pretrained` wrote."""
    if path.is_file():
        return [path]
    single, index = path / "model.safetensors", path / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        return []
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
        return [path / name for name in dict.fromkeys(names)]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"{index} is damaged: it has no weight_map") from None


def _in_safetensors(file: Path) -> list[tuple[str, Saved]]:
    import safetensors

    file = file.absolute()  # The script may change its directory before a read.

    def read(name: str, slices: Slices) -> Tensor:
        # The result is a view of the mapped file. Mapping it anew for each tensor lets go of the
        # pages that were read, which would otherwise add up to a second copy of the rank's share.
        with safetensors.safe_open(file, "pt") as content:
            return content.get_tensor(name)[slices]

    try:
        with safetensors.safe_open(file, "pt") as content:
            views = {name: content.get_tensor(name) for name in content.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{file} is damaged, or is no safetensors file: {error}") from None
    return [(name, Saved(t.shape, t.dtype, partial(read, name))) for name, t in views.items()]


def _in_checkpoint(reader: Reader) -> dict[str, Saved]:
    from sharded_optim.checkpoint.manifest import weight_key

    def read(name: str, slices: Slices) -> Tensor:
        shape = reader.weight_shape(name)
        if reader.scheme(name) is not None:
            run = Run.row_major(shape, 0, shape.numel())
            return reader.master(name, run).view(shape)[slices]
        part = torch.empty(shape, device="meta")[slices]
        values = torch.empty(part.shape, dtype=reader.dtype(weight_key(name)), device="cpu")
        offsets = tuple(cut.start for cut in slices) or (0,) * len(shape)
        reader.fill(weight_key(name), [Region(offsets, values)])
        return values

    firsts = {name: name for name in reader.manifest["weights"]} | reader.manifest["aliases"]
    return {
        name: Saved(
            reader.weight_shape(first),
            torch.float32 if reader.scheme(first) else reader.dtype(weight_key(first)),
            partial(read, first),
        )
        for name, first in firsts.items()
    }
