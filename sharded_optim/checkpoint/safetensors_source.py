"""Shows a safetensors file, or a folder that `save_pretrained` wrote, as a source of weights."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

from torch import Tensor

from sharded_optim.checkpoint.manifest import dtype_name, weight_key
from sharded_optim.checkpoint.source import SavedWeight, Slices, Source
from sharded_optim.layout.box import window
from sharded_optim.layout.regions import Region


class SafetensorsSource(Source):
    """It keeps no file open, so its `weights` can still be read later."""

    def __init__(self, path: Path) -> None:
        self._weights = dict(each for file in safetensors_files(path) for each in _listed(file))
        super().__init__(path, {"world_size": 1, "optimizers": [], "state": {}, "objects": {}})
        self.manifest |= {"weights": list(self._weights), "aliases": {}, "files": {}}
        tensors = self.manifest["tensors"] = {
            weight_key(name): {"dtype": dtype_name(dtype), "shape": shape, "chunks": []}
            for name, (shape, dtype, _) in self._weights.items()
        }
        self.manifest["sha256"] = hashlib.sha256(repr(tensors).encode()).hexdigest()

    def firsts(self, of_model: Mapping[str, str]) -> dict[str, str]:
        """The files hold a tied weight under any one of its names, or under several."""
        saved_as = {first: name for name, first in of_model.items() if name in self._weights}
        tied = {name: saved_as[first] for name, first in of_model.items() if first in saved_as}
        return super().firsts(of_model) | tied

    def weights(self) -> dict[str, SavedWeight]:
        return self._weights

    def fill(self, key: str, regions: Iterable[Region]) -> None:
        mapped = self._weights[key.removeprefix(weight_key(""))].read(())
        for offsets, values in regions:
            values.copy_(window(mapped, offsets, values.shape))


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


def _listed(file: Path) -> list[tuple[str, SavedWeight]]:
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
    return [(name, SavedWeight(t.shape, t.dtype, partial(read, name))) for name, t in views.items()]
