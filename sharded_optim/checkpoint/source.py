"""What a load reads from: any run of any saved tensor, as a manifest lists them.

`Source` reads our own checkpoints. Its subclasses show other libraries' files in the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from io import BufferedReader
from itertools import product
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.packing import unpack
from sharded_optim.devices import bytes_of
from sharded_optim.formats.floats import BLOCK, Stored
from sharded_optim.formats.storage import MASTER_FIELD, MASTER_FIELDS, Field, codec_named
from sharded_optim.layout.box import overlap, window
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.layout.regions import Region, Run
from sharded_optim.quant import coding
from sharded_optim.quant.schemes import scheme_named
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.restore import SavedEntry, SavedField

# A process may often have only 1,024 files open.
_MAX_OPEN_FILES = 256

Slices = tuple[slice, ...]


class Chunk(NamedTuple):
    """A box of a tensor, and where its first element lies."""

    offsets: Sequence[int]
    sizes: Sequence[int]
    file: str
    position: int
    strides: Sequence[int]


class SavedWeight(NamedTuple):
    """A tensor of the model that has not been read yet."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Slices], Tensor]  # It takes a slice for each dimension, or none for the whole.


class Source:
    has_checksums = True
    caveat: str | None = None  # What a folder of another library's does not give.

    def __init__(self, folder: Path, content: manifest.Manifest) -> None:
        self.folder, self.manifest = folder, content
        self.format = f"format version {content.get('version')}"
        self._open_files: dict[str, BufferedReader] = {}
        self._last_chunks: dict[str, list[Chunk]] = {}

    def hold_files(self, held: ExitStack) -> None:
        """Where the file system has no locks, this keeps them readable if a save removes them."""
        for name in list(self.manifest["files"])[:_MAX_OPEN_FILES]:
            path = manifest.data_file(self.folder, name)
            self._open_files[name] = held.enter_context(path.open("rb"))

    def verify(self, rank: int = 0, world: int = 1) -> None:
        """Raises if a file was damaged. Each of `world` ranks checks its share of them."""
        manifest.verify(self.folder, self.manifest, list(self.manifest["files"])[rank::world])

    def firsts(self, of_model: Mapping[str, str]) -> dict[str, str]:
        """For each saved weight's name, the first name of that tensor. Files that do not record
        ties take those `of_model`."""
        return {name: name for name in self.manifest["weights"]} | self.manifest["aliases"]

    def counterpart(self, comm: Communicator) -> int:
        """The rank whose own objects we get: the same if as many ranks saved them, or else 0."""
        return comm.rank if comm.world == self.manifest["world_size"] else 0

    def complete_groups(self, slots: Mapping[str, Slot], count: int) -> None:
        """Adds what another library leaves out of an optimizer with `count` groups of `slots`."""

    def weights(self) -> dict[str, SavedWeight]:
        """Lists the model's tensors under all of their names. Quantized ones come as values."""

        def read(name: str, slices: Slices) -> Tensor:
            if self.scheme(name) is None:
                return self._sliced(manifest.weight_key(name), *slices)
            shape = self.weight_shape(name)
            run = Run.row_major(shape, 0, shape.numel())
            return self.entry(name).values(MASTER_FIELD, run).view(shape)[slices]

        found = {}
        for name, first in self.firsts({}).items():
            dtype = torch.float32 if self.scheme(first) else self.dtype(manifest.weight_key(first))
            found[name] = SavedWeight(self.weight_shape(first), dtype, partial(read, first))
        return found

    def entry(self, name: str, known: Iterable[Field] = MASTER_FIELDS) -> SavedEntry:
        """Describes those of the `known` fields that were saved for a tensor, and its weight."""
        record, key = self.manifest["state"].get(name, {}), manifest.weight_key(name)
        formats = record.get("formats", {})
        fields = {
            field: SavedField(formats[field.name], partial(self._stored, name, field))
            for field in known
            if field.name in formats
        }
        ties_away = formats.get(MASTER_FIELD.name, "").startswith("remainder")
        entry = SavedEntry(record.get("step", 0), fields, ties_away)
        if self.scheme(name) is not None:  # Its master does not depend on its codes.
            entry.weight = None if MASTER_FIELD in fields else partial(self._dequantized, name)
        elif key in self.manifest["tensors"]:
            entry.weight, entry.weight_dtype = partial(self.raw, key), self.dtype(key)
        return entry

    def shape(self, key: str) -> torch.Size:
        return torch.Size(self.manifest["tensors"][key]["shape"])

    def scheme(self, name: str) -> str | None:
        """Returns the weight's quantization scheme, or None."""
        return self.manifest.get("quantized", {}).get(name, {}).get("scheme")

    def weight_shape(self, name: str) -> torch.Size:
        if self.scheme(name) is None:
            return self.shape(manifest.weight_key(name))
        return torch.Size(self.manifest["quantized"][name]["shape"])

    def dtype(self, key: str) -> torch.dtype:
        return manifest.dtype_named(self.manifest["tensors"][key]["dtype"])

    def unpacked(self, key: str) -> Any:
        """Reads one of the manifest's objects. None if there is no such."""
        if key not in self.manifest["objects"]:
            return None
        name, at, nbytes = self.manifest["objects"][key]
        data = bytearray(nbytes)
        self._read(name, at, memoryview(data))
        return unpack(bytes(data))

    def group_options(self, number: int) -> list[dict[str, Any]]:
        """Returns the options in each group of that optimizer, as the script had them."""
        return self.unpacked(manifest.groups_key(number, len(self.manifest["optimizers"])))

    def raw(self, key: str, run: Run, flat: Tensor | None = None) -> Tensor:
        """Into `flat`, or into a new tensor of the saved type."""
        if flat is None:
            flat = torch.empty(run.stop - run.start, dtype=self.dtype(key), device="cpu")
        self.fill(key, run.regions(flat))
        return flat

    def fill(self, key: str, regions: Iterable[Region]) -> None:
        """Reads into each region from the chunks that overlap it."""
        if key not in self._last_chunks:
            self._last_chunks = {key: list(self._chunks(key))}
        dtype = self.dtype(key)
        for (corner, values), chunk in product(regions, self._last_chunks[key]):
            if (common := overlap((corner, values.shape), (chunk.offsets, chunk.sizes))) is None:
                continue
            target = window(values, common.in_first, common.shape)
            at = chunk.position + sum(map(mul, common.in_second, chunk.strides)) * dtype.itemsize
            # From the first element that is needed to the last, and straight into the target if
            # that is laid out alike.
            steps = list(zip(common.shape, chunk.strides, target.stride(), strict=True))
            is_direct = (
                target.is_cpu
                and target.is_contiguous()
                and target.dtype == dtype
                and all(length == 1 or theirs == ours for length, theirs, ours in steps)
            )
            span = 1 + sum((length - 1) * stride for length, stride, _ in steps)
            flat = target if is_direct else torch.empty(span, dtype=dtype, device="cpu")
            self._read(chunk.file, at, bytes_of(flat))
            if not is_direct:
                target.copy_(flat.as_strided(common.shape, chunk.strides))

    def _stored(self, name: str, field: Field, run: Run, into: Tensor | None) -> Stored:
        record = self.manifest["state"][name]
        codes = self.raw(manifest.state_key(name, field.name), run, into)
        if not codec_named(field.kind, record["formats"][field.name]).scaled:
            return Stored(codes)
        parts, order = record["parts"], record["order"]
        key = partial(manifest.scales_key, name, field.name)
        own = [list(run.box.offsets), list(run.box.shape)]
        if own in parts and list(run.order) == order and run.start % BLOCK == 0:
            blocks = slice(run.start // BLOCK, ceil_div(run.stop, BLOCK))
            return Stored(codes, self._sliced(key(parts.index(own)), blocks))
        scales = torch.empty(len(codes), dtype=torch.float32, device="cpu")
        for region, (number, part) in product(run.regions(scales), enumerate(parts)):
            self._spread_scales(key(number), part, order, region)
        return Stored(codes, scales)

    def _chunks(self, key: str) -> Iterator[Chunk]:
        for offsets, sizes, name, at in self.manifest["tensors"][key]["chunks"]:
            yield Chunk(offsets, sizes, name, at, row_major_strides(sizes))

    def _dequantized(self, name: str, run: Run) -> Tensor:
        """Decodes a run of a quantized weight that was saved without a master."""
        scheme, width = scheme_named(str(self.scheme(name))), run.box.whole[1]
        if scheme is None:
            raise ValueError(
                f"{name!r} has no master, and only the model can read the codes of "
                f"{self.scheme(name)!r}: load the checkpoint, and call dequantize_linears"
            )
        of_codes, of_scales = manifest.quantized_keys(name)
        first, end = run.start // width, ceil_div(run.stop, width)
        codes = self._sliced(of_codes, slice(first, end))
        scales = self._sliced(of_scales, slice(first, end) if scheme.per_row else slice(0, 1))
        rows = coding.decode(scheme, codes, scales).view(-1)
        return rows[run.start - first * width : run.stop - first * width]

    def _sliced(self, key: str, *slices: slice) -> Tensor:
        """Reads a tensor's part that has these slices along its first dimensions."""
        shape = torch.empty(self.shape(key), device="meta")[slices].shape
        values = torch.empty(shape, dtype=self.dtype(key), device="cpu")
        offsets = *(cut.start for cut in slices), *[0] * (len(shape) - len(slices))
        self.fill(key, [Region(offsets, values)])
        return values

    def _spread_scales(self, key: str, part: Any, order: Sequence[int], region: Region) -> None:
        """Where the region overlaps a saved part, whose blocks run through it in `order`."""
        (_, shape), (corner, values) = part, region
        if (common := overlap(part, (corner, values.shape))) is None:
            return
        places = torch.zeros((), dtype=torch.int64, device="cpu")
        for dim in order:
            along = torch.arange(common.shape[dim], device="cpu") + common.in_first[dim]
            places = places * shape[dim] + along.view(-1, *[1] * (len(shape) - dim - 1))
        blocks = places // BLOCK
        first, last = map(int, blocks.aminmax())
        scales = self._sliced(key, slice(first, last + 1))
        window(values, common.in_second, blocks.shape).copy_(scales[blocks - first])

    def _read(self, name: str, at: int, memory: memoryview) -> None:
        kept = self._open_files.get(name)
        with nullcontext(kept) if kept else (self.folder / name).open("rb") as file:
            file.seek(at)
            if file.readinto(memory) != len(memory):
                raise OSError(f"{file.name} was cut short while it was being read")


def row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
