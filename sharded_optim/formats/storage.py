"""Resolves a `Precision` into the codecs of one parameter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sharded_optim.formats.floats import Stored
from sharded_optim.formats.masters import MASTER_CODECS, MasterCodec, encode_under
from sharded_optim.formats.moments import FIRST_MOMENT_CODECS, SECOND_MOMENT_CODECS, MomentCodec
from sharded_optim.options import Precision

FIRST = "exp_avg"
SECOND = "exp_avg_sq"
SECOND_MAX = "max_exp_avg_sq"
MASTER = "master_param"
FIELDS = (MASTER, FIRST, SECOND, SECOND_MAX)  # Those with a value for each element.
BLOCK_SECOND = "block_exp_avg_sq"


def _moment_codecs(field: str) -> Mapping[str, MomentCodec]:
    return FIRST_MOMENT_CODECS if field == FIRST else SECOND_MOMENT_CODECS


def codec_named(field: str, name: str) -> Any:
    """None if this release has no such format for the field."""
    return (MASTER_CODECS if field == MASTER else _moment_codecs(field)).get(name)


def decode_alone(field: str, name: str, stored: Stored) -> Tensor:
    """Of a format that needs no weight. Such a master reads as a second moment does."""
    return _moment_codecs(field)[name].decode(stored)


@dataclass(frozen=True)
class Storage:
    """The weight's dtype, and the name of the format of each thing kept for it."""

    weight: torch.dtype
    first: str
    second: str
    master: str

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.promote_types(self.weight, torch.float32)

    @property
    def master_codec(self) -> MasterCodec:
        return MASTER_CODECS[self.master]

    def moment_codec(self, field: str) -> MomentCodec:
        return _moment_codecs(field)[self.first if field == FIRST else self.second]

    def codec(self, field: str) -> MasterCodec | MomentCodec:
        return self.master_codec if field == MASTER else self.moment_codec(field)

    def format_name(self, field: str) -> str:
        return {MASTER: self.master, FIRST: self.first}.get(field, self.second)

    def encode(self, field: str, values: Tensor, ties_away: bool) -> Stored:
        """Loaded values, to nearest. `ties_away` tells how a master was rounded to its weight."""
        if field == MASTER:
            return encode_under(self.master_codec, values.float(), self.weight, ties_away)
        return self.moment_codec(field).encode(values.to(self.compute_dtype), None)

    @property
    def first_is_coarser(self) -> bool:
        """Than the second moment. One in int8 has a floor that is above the first's codes."""
        return self.first in ("fp8", "int8") and self.second != "int8"

    @property
    def uses_noise(self) -> bool:
        return (
            self.first in ("fp8", "int8")
            or self.second not in ("fp32", "fp64")
            or (self.weight.itemsize == 2 and self.master in ("fp16", "remainder8", "none"))
        )


def resolve_storage(
    precision: Precision, weight: torch.dtype, label: str, has_blocks: bool = False
) -> Storage:
    """One second moment for a whole block is too little to be worth a narrow format."""
    first, master = precision.exp_avg, precision.master
    second = "fp32" if has_blocks else precision.exp_avg_sq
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
