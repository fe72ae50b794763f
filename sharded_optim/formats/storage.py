"""Resolves a `Precision` into the codecs of one parameter."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim.formats.floats import Stored
from sharded_optim.formats.masters import (
    MASTER_CODECS,
    PLAIN_NAMES,
    STORED_MASTERS,
    MasterCodec,
    encode_under,
)
from sharded_optim.formats.moments import FIRST_MOMENT_CODECS, SECOND_MOMENT_CODECS, MomentCodec
from sharded_optim.options import Precision


class Kind(Enum):
    """What a piece of state holds, which decides its formats and its place in a kernel."""

    MASTER = auto()  # What a 16-bit or quantized weight lacks of its fp32 value.
    FIRST = auto()  # A signed value for each element, such as a first moment.
    SECOND = auto()  # A non-negative value for each element.
    SECOND_MAX = auto()  # Another of those.
    BLOCK_SECOND = auto()  # A non-negative value for each block of elements.
    AVERAGE = auto()  # Of the master over the steps. It is always as wide as the arithmetic.
    REMAINDER = auto()  # The last 8 bits of a quantized weight's 24-bit master.


MASTER, FIRST, SECOND, SECOND_MAX, BLOCK_SECOND, AVERAGE, REMAINDER = Kind
ELEMENTWISE = (MASTER, FIRST, SECOND, SECOND_MAX, AVERAGE)


class Field(NamedTuple):
    """A piece of state that a rule declares, under its name in state dicts and checkpoints."""

    name: str
    kind: Kind
    option: str | None = None  # It is needed only while this option of the group is true.
    # The rule treats its first step apart. So the step count restarts if it is added later.
    restarts_count: bool = False


MASTER_FIELD = Field("master_param", MASTER)
REMAINDER_FIELD = Field("master_remainder", REMAINDER)
MASTER_FIELDS = MASTER_FIELD, REMAINDER_FIELD
EMA_FIELD = Field("ema_param", AVERAGE, option="ema_decay")


def _moment_codecs(kind: Kind) -> Mapping[str, MomentCodec]:
    return FIRST_MOMENT_CODECS if kind in (FIRST, AVERAGE) else SECOND_MOMENT_CODECS


def codec_named(kind: Kind, name: str) -> Any:
    """Returns None if this release has no such format for that kind of state."""
    return (STORED_MASTERS if kind in (MASTER, REMAINDER) else _moment_codecs(kind)).get(name)


def decode_alone(kind: Kind, name: str, stored: Stored) -> Tensor:
    """Decodes a format that needs no weight. Such a master reads as a second moment does."""
    return _moment_codecs(kind)[name].decode(stored)


@dataclass(frozen=True)
class Storage:
    """The weight's dtype, and the name of the format of each thing kept for it.

    A quantized weight's master stands in for it: `weight` is then that master's dtype, and `master`
    the format of its remainder.
    """

    weight: torch.dtype
    first: str
    second: str
    master: str
    is_quantized: bool = False

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(self.weight, torch.float32)

    @property
    def master_codec(self) -> MasterCodec:
        return MASTER_CODECS[self.master]

    def moment_codec(self, kind: Kind) -> MomentCodec:
        return _moment_codecs(kind)[self.format_name(kind)]

    def codec(self, kind: Kind) -> MasterCodec | MomentCodec:
        return codec_named(kind, self.format_name(kind))

    def format_name(self, kind: Kind) -> str:
        wide = "fp64" if self.weight == torch.float64 else "fp32"
        masters = (
            (PLAIN_NAMES[self.weight], self.master) if self.is_quantized else (self.master, "none")
        )
        names = {MASTER: masters[0], REMAINDER: masters[1], FIRST: self.first, AVERAGE: wide}
        return names.get(kind, self.second)

    def encode(self, kind: Kind, values: Tensor, ties_away: bool) -> Stored:
        """Loaded values, to nearest. `ties_away` tells how a master was rounded to its weight."""
        if kind not in (MASTER, REMAINDER):
            return self.moment_codec(kind).encode(values.to(self.compute_dtype), None)
        if not self.is_quantized:
            return encode_under(self.master_codec, values.float(), self.weight, ties_away)
        plain, remainder = self.master_codec.encode(values.float(), self.weight, None)
        return remainder if kind == REMAINDER and remainder else Stored(plain)

    @property
    def first_is_coarser(self) -> bool:
        """Whether the first moment's smallest code can be large beside the second moment.

        A second moment in int8 has a floor that rules this out.
        """
        return self.first in ("fp8", "int8") and self.second != "int8"

    @property
    def uses_noise(self) -> bool:
        return (
            self.first in ("fp8", "int8")
            or self.second not in ("fp32", "fp64")
            or (self.weight.itemsize == 2 and self.master in ("fp16", "remainder8", "none"))
        )


def resolve_storage(
    precision: Precision, weight: torch.dtype, label: str, kinds: Container[Kind] = ELEMENTWISE
) -> Storage:
    """`kinds` are those of the state that is kept. A value for each block always stays wide."""
    first = precision.exp_avg if FIRST in kinds else "fp32"
    second, master = precision.exp_avg_sq if SECOND in kinds else "fp32", precision.master
    if weight == torch.float64:
        if (first, second) != ("fp32", "fp32"):
            raise ValueError(
                f"{label} is float64, which keeps float64 moments and cannot be combined with "
                f"exp_avg={first!r}, exp_avg_sq={second!r}: cast it to float32"
            )
        return Storage(weight, "fp64", "fp64", "none")
    if weight == torch.float32:
        return Storage(weight, first, second, "none")
    if master == "auto":
        master = "remainder" if weight == torch.bfloat16 else "fp32"
    if master.startswith("remainder") and weight != torch.bfloat16:
        raise ValueError(
            f"master={master!r} needs bfloat16 weights, but {label} is float16: "
            'use master="auto" or "fp32"'
        )
    return Storage(weight, first, second, master)


def quantized_storage(wide: Storage, master: str) -> Storage:
    """`wide` is that of an fp32 weight. The master gets the bits that `master` gives any other."""
    if master == "remainder8":
        return replace(wide, weight=torch.bfloat16, master=master, is_quantized=True)
    dtype = torch.float16 if master in ("fp16", "none") else torch.float32
    return replace(wide, weight=dtype, is_quantized=True)
