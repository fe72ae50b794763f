"""Reads a pickle of `torch.save` without importing or calling anything that it names.

torch's `weights_only` refuses a whole file for one object of DeepSpeed's or of the script's, and
does not say where in the file a tensor lies.
"""

from __future__ import annotations

import argparse
import math
import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn

import torch
from torch import Tensor

from sharded_optim._torch.tensors import tree_leaves
from sharded_optim.devices import bytes_of


@dataclass(eq=False)
class StorageOnDisk:
    """A storage in a file. Its position is known once the whole pickle has been read."""

    path: Path
    dtype: torch.dtype
    nbytes: int
    position: int = 0


@dataclass(frozen=True)
class TensorOnDisk:
    """A tensor that is still in its file. Those of tied weights are equal."""

    storage: StorageOnDisk
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype

    @property
    def position(self) -> int:
        return self.storage.position + self.offset * self.dtype.itemsize

    @property
    def span(self) -> int:
        """The number of elements from its first to its last."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.shape.numel() and 1 + sum((size - 1) * stride for size, stride in steps)

    def read(self) -> Tensor:
        values = torch.empty(self.span, dtype=self.dtype, device="cpu")
        with self.storage.path.open("rb") as file:
            file.seek(self.position)
            if file.readinto(bytes_of(values)) != values.nbytes:
                raise OSError(f"{file.name} was cut short while it was being read")
        return values.as_strided(self.shape, self.strides)


class Inert:
    """Stands for any other object, and keeps what the pickle would have built it from."""

    name = ""
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> Inert:
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __call__(self, *_: Any) -> Inert:
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, *_: Any) -> None:
        """The items of a subclass of dict or list are state, of no use without that class."""
        self.state = self.state or True

    append = extend = __setitem__


def _tensor_on_disk(
    storage: StorageOnDisk, offset: int, shape: Any, strides: Any, *rest: Any
) -> TensorOnDisk:
    dtype = next((item for item in rest if isinstance(item, torch.dtype)), storage.dtype)
    on_disk = TensorOnDisk(storage, offset, torch.Size(shape), tuple(strides), dtype)
    is_outside = on_disk.span and (offset + on_disk.span) * dtype.itemsize > storage.nbytes
    if is_outside or min(offset, *shape, *strides, math.inf) < 0:
        raise ValueError("a tensor lies outside its storage")
    return on_disk


_NUMPY_FORMATS = {"f8": "d", "f4": "f", "f2": "e", "i8": "q", "i4": "i", "b1": "?"}


def _numpy_scalar(dtype: Inert, data: Any) -> Any:
    """Schedules and metrics that were computed with NumPy leave these behind."""
    code = _NUMPY_FORMATS.get(dtype.arguments[0])
    return dtype if code is None else struct.unpack(f"<{code}", data)[0]


_BUILDERS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor_v2": _tensor_on_disk,
    "torch._utils._rebuild_tensor_v3": _tensor_on_disk,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
    "torch.Size": torch.Size,
    "torch.device": torch.device,
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "collections.defaultdict": lambda *_: {},
    "__builtin__.set": set,
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # Protocol 2 has no bytes.
    "numpy.core.multiarray.scalar": _numpy_scalar,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}


class Unpickler(pickle.Unpickler):
    """Gives plain values, a `TensorOnDisk` for each tensor, and an `Inert` for all else."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self._path = path
        self.storages: dict[str, StorageOnDisk] = {}

    def find_class(self, module: str, name: str) -> Any:
        if builder := _BUILDERS.get(f"{module}.{name}"):
            return partial(builder)  # A pickle can set attributes on what it is given.
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module == "torch":
            with suppress(KeyError):
                return torch.serialization.StorageType(name).dtype
        return type(name, (Inert,), {"name": f"{module}.{name}"})

    def persistent_load(self, saved: Any) -> StorageOnDisk:
        _, kind, key, _, count, *_ = saved
        dtype = kind if isinstance(kind, torch.dtype) else torch.uint8
        return self.storages.setdefault(
            key, StorageOnDisk(self._path, dtype, count * dtype.itemsize)
        )


class Unrestored:
    """Stands in a loaded entry for an object that only code could restore. Using it raises."""

    def __init__(self, where: str, kind: str) -> None:
        self._where, self._kind = where, kind

    def __repr__(self) -> str:
        return f"<{self._kind}, not restored>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # Libraries probe for such names.
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"{self._where} is a {self._kind}, which only code could restore. If you trust the "
            "checkpoint, read it from its *model_states.pt with torch.load(weights_only=False)"
        )

    __bool__ = __call__ = __eq__ = __getitem__ = __iter__ = __len__ = __str__ = _refuse
    __hash__ = object.__hash__


def restored(value: Any, what: str) -> Any:
    """Returns a copy with its tensors read, and an `Unrestored` for each object that needs code."""
    if isinstance(value, TensorOnDisk):
        return value.read()
    if isinstance(value, dict):
        entries: Any = {restored(k, what): restored(x, f"{what}[{k!r}]") for k, x in value.items()}
        return type(value)(entries)
    if type(value) in (list, tuple, set):
        return type(value)(restored(item, f"{what}[{n}]") for n, item in enumerate(value))
    if isinstance(value, Inert) and value.name == "argparse.Namespace":
        return argparse.Namespace(**restored(value.state or {}, what))
    if isinstance(value, Inert | StorageOnDisk) or callable(value):
        return Unrestored(what, getattr(value, "name", type(value).__name__))
    return value


def needs_code(value: Any) -> bool:
    """Whether a restored value holds an `Unrestored`."""
    return any(isinstance(leaf, Unrestored) for leaf in tree_leaves(value))


def stateful_objects(value: Any) -> list[str]:
    """Names the objects in an unpickled value that have state, as functions and classes do not."""
    return [leaf.name for leaf in tree_leaves(value) if isinstance(leaf, Inert) and leaf.state]


def without_code(value: Any) -> Any:
    """Drops the innermost entries that need code from a restored value, so the script's stay."""
    if type(value) in (list, tuple):
        return type(value)(map(without_code, value))
    if not isinstance(value, dict):
        return value
    pruned = ((key, without_code(item)) for key, item in value.items())
    return type(value)({key: item for key, item in pruned if not needs_code((key, item))})
