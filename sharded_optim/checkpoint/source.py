"""Reads any run of any saved tensor, as it was stored or decoded."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from io import BufferedReader
from operator import mul
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.inventory import Contents
from sharded_optim.checkpoint.locks import locked
from sharded_optim.checkpoint.packing import unpack
from sharded_optim.devices import bytes_of
from sharded_optim.formats.floats import BLOCK, Stored
from sharded_optim.formats.masters import MASTER_CODECS, joined
from sharded_optim.formats.storage import MASTER_FIELD, REMAINDER_FIELD, Field, codec_named
from sharded_optim.layout.box import overlap, window
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.layout.regions import Region, Run
from sharded_optim.optimizers.access import Access
from sharded_optim.quant import coding
from sharded_optim.quant.schemes import scheme_named
from sharded_optim.sharding.communicator import Communicator

# A process may often have only 1,024 files open.
_MAX_OPEN_FILES = 256


@contextmanager
def opened(folder: Path, comm: Communicator) -> Iterator[Reader]:
    """Collective. No save takes the checkpoint away while rank 0 is in the block.

    Where the file system has no locks, holding the files open keeps them readable.
    """
    with ExitStack() as held:
        if comm.rank == 0:
            held.enter_context(locked(folder, exclusive=False))
        comm.gather_objects(None)  # No rank reads before rank 0 has the lock.
        with comm.failing_together(OSError, ValueError):
            content = manifest.read(folder)
            files = {
                name: held.enter_context(manifest.data_file(folder, name).open("rb"))
                for name in list(content["files"])[:_MAX_OPEN_FILES]
            }
        comm.require_equal({"the checkpoint": content["sha256"]}, "Load the same one on each")
        yield Reader(folder, content, files)


class Chunk(NamedTuple):
    """A box of a tensor, and where its first element lies."""

    offsets: Sequence[int]
    sizes: Sequence[int]
    file: str
    position: int
    strides: Sequence[int]


class Reader:
    has_checksums = True

    def __init__(
        self, folder: Path, content: manifest.Manifest, open_files: Mapping[str, BufferedReader]
    ) -> None:
        self.folder, self.manifest, self._open_files = folder, content, open_files
        self._plans: dict[str, tuple[list[Chunk], dcp.TensorStorageMetadata]] = {}

    @property
    def format(self) -> str:
        return f"format version {self.manifest['version']}"

    @property
    def caveat(self) -> str | None:
        """Says what a folder of another library's does not give."""
        return None

    def verify(self, names: Iterable[str]) -> None:
        """Raises if one of these files was damaged."""
        manifest.verify(self.folder, self.manifest, names)

    def adapt(self, contents: Contents, accesses: Sequence[Access]) -> None:
        """Another library's files leave open some things that only their model can tell.

        `accesses` are the optimizers whose state is to be loaded.
        """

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
        name, at, nbytes = self.manifest["objects"][key]
        data = bytearray(nbytes)
        self._read(name, at, memoryview(data))
        return unpack(bytes(data))

    def group_options(self, number: int) -> list[dict[str, Any]]:
        """Returns the options in each group of that optimizer, as the script had them."""
        return self.unpacked(manifest.groups_key(number, len(manifest.optimizers(self.manifest))))

    def raw(self, key: str, run: Run, flat: Tensor | None = None) -> Tensor:
        """Into `flat`, or into a new tensor of the saved type."""
        if flat is None:
            flat = torch.empty(run.stop - run.start, dtype=self.dtype(key), device="cpu")
        self.fill(key, run.regions(flat))
        return flat

    def stored(self, name: str, field: Field, run: Run) -> Stored:
        """Where the run's blocks are not the saved ones, it has a scale for each element."""
        entry, codes = (
            self.manifest["state"][name],
            self.raw(manifest.state_key(name, field.name), run),
        )
        if not codec_named(field.kind, entry["formats"][field.name]).scaled:
            return Stored(codes)
        own = [list(run.box.offsets), list(run.box.shape)]
        if own in entry["parts"] and list(run.order) == entry["order"] and run.start % BLOCK == 0:
            key = manifest.scales_key(name, field.name, entry["parts"].index(own))
            return Stored(codes, self._stretch(key, run.start // BLOCK, ceil_div(run.stop, BLOCK)))
        scales = torch.empty(len(codes), dtype=torch.float32, device="cpu")
        for region in run.regions(scales):
            for number, part in enumerate(entry["parts"]):
                self._spread_scales(
                    manifest.scales_key(name, field.name, number), part, entry["order"], region
                )
        return Stored(codes, scales)

    def moment(self, name: str, field: Field, run: Run) -> Tensor:
        codec = codec_named(field.kind, self.manifest["state"][name]["formats"][field.name])
        return codec.decode(self.stored(name, field, run))

    def master_format(self, name: str) -> str:
        return (
            self.manifest["state"].get(name, {}).get("formats", {}).get(MASTER_FIELD.name, "none")
        )

    def master(self, name: str, run: Run) -> Tensor:
        """The weight with all the precision that was saved, in fp32 or wider."""
        kind = self.master_format(name)
        stored = None if kind == "none" else self.stored(name, MASTER_FIELD, run)
        if self.scheme(name) is None:
            return MASTER_CODECS[kind].decode(self.raw(manifest.weight_key(name), run), stored)
        if stored is None:
            return self._dequantized(name, run)
        key = manifest.state_key(name, REMAINDER_FIELD.name)
        return joined(stored.codes, self.raw(key, run) if key in self.manifest["tensors"] else None)

    def fill(self, key: str, regions: list[Region]) -> None:
        dtype = self.dtype(key)
        if key not in self._plans:
            saved = list(self._chunks(key))
            boxes = [_chunk(chunk.offsets, chunk.sizes) for chunk in saved]
            metadata = dcp.TensorStorageMetadata(TensorProperties(dtype), self.shape(key), boxes)
            self._plans = {key: (saved, metadata)}
        saved, metadata = self._plans[key]
        regions = [region for region in regions if region.values.numel()]
        wanted = [_chunk(offsets, values.shape) for offsets, values in regions]
        for item in create_read_items_for_chunk_list(key, metadata, wanted):
            assert item.dest_index.index is not None and item.storage_index.index is not None
            target = window(regions[item.dest_index.index].values, item.dest_offsets, item.lengths)
            _, _, name, at, strides = saved[item.storage_index.index]
            at += sum(map(mul, item.storage_offsets, strides)) * dtype.itemsize
            # From the first element that is needed to the last, and straight into the target if
            # that is laid out alike.
            steps = list(zip(item.lengths, strides, target.stride(), strict=True))
            is_direct = (
                target.is_cpu
                and target.is_contiguous()
                and target.dtype == dtype
                and all(length == 1 or theirs == ours for length, theirs, ours in steps)
            )
            span = 1 + sum((length - 1) * stride for length, stride, _ in steps)
            flat = target if is_direct else torch.empty(span, dtype=dtype, device="cpu")
            self._read(name, at, bytes_of(flat))
            if not is_direct:
                target.copy_(flat.as_strided(item.lengths, strides))

    def _chunks(self, key: str) -> Iterator[Chunk]:
        for offsets, sizes, name, at in self.manifest["tensors"][key]["chunks"]:
            yield Chunk(
                offsets, sizes, name, at, [math.prod(sizes[d + 1 :]) for d in range(len(sizes))]
            )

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
        codes = self._stretch(of_codes, first, end)
        scales = self._stretch(of_scales, *((first, end) if scheme.per_row else (0, 1)))
        rows = coding.decode(scheme, codes, scales).view(-1)
        return rows[run.start - first * width : run.stop - first * width]

    def _stretch(self, key: str, start: int, stop: int) -> Tensor:
        """Reads elements `start:stop` of a vector, or those rows of a matrix."""
        rest = self.shape(key)[1:]
        values = torch.empty(stop - start, *rest, dtype=self.dtype(key), device="cpu")
        self.fill(key, [Region((start, *[0] * len(rest)), values)])
        return values

    def _spread_scales(self, key: str, part: Any, order: list[int], region: Region) -> None:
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
        window(values, common.in_second, blocks.shape).copy_(
            self._stretch(key, first, last + 1)[blocks - first]
        )

    def _read(self, name: str, at: int, memory: memoryview) -> None:
        kept = self._open_files.get(name)
        with nullcontext(kept) if kept else (self.folder / name).open("rb") as file:
            file.seek(at)
            if file.readinto(memory) != len(memory):
                raise OSError(f"{file.name} was cut short while it was being read")


def _chunk(offsets: Any, sizes: Any) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
