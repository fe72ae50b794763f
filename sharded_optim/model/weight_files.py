"""The files that weights can come from: safetensors, and checkpoints."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sharded_optim.checkpoint.loader import open_source
from sharded_optim.checkpoint.safetensors_source import SafetensorsSource, safetensors_files
from sharded_optim.checkpoint.source import SavedWeight as Saved
from sharded_optim.checkpoint.tags import is_checkpoint
from sharded_optim.integrations.replicas import Replicas
from sharded_optim.sharding.communicator import Communicator


class InSafetensors(dict[str, Saved]):
    """The tensors of safetensors files. Other sources have the model's own names and layouts."""


WeightSource = str | os.PathLike[str] | Mapping[str, Saved]


@contextmanager
def opened(source: WeightSource, replicas: Replicas) -> Iterator[Mapping[str, Saved]]:
    """It does not communicate, but each replica checks only its share of a checkpoint's files."""
    if isinstance(source, Mapping):
        yield source
        return
    path = Path(source)
    if not (is_checkpoint(path) or safetensors_files(path)):
        raise FileNotFoundError(
            f"{path} has no weights: give a .safetensors file, a folder with model.safetensors or "
            "its index, or a checkpoint"
        )
    with open_source(path, Communicator(), weights_suffice=True) as files:
        files.verify(replicas.rank, replicas.world)
        weights = files.weights()
        yield InSafetensors(weights) if isinstance(files, SafetensorsSource) else weights


def stays_readable(source: str | os.PathLike[str]) -> bool:
    """Whether its tensors can be read after `opened` has ended. A checkpoint's cannot."""
    return not is_checkpoint(Path(source))
