"""The record of all that can be asked of a model's types and place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from sharded_optim.options import Offload, Sharding


class Placement(NamedTuple):
    """`so.prepare`'s arguments, and the finer choices that some front ends have words for."""

    device: torch.device
    sharding: Sharding = Sharding()
    dtype: torch.dtype | None = None  # None casts nothing, whatever the next three say.
    buffer_dtype: torch.dtype | None = None
    keep_in_fp32: Sequence[str] | None = None  # Patterns of names. None asks the model.
    sums_in_fp32: bool = False  # Whether 16-bit weights get fp32 gradients.
    offload: Offload | None = None  # With `params`, it says where stage 3 keeps the weights.
    moves: bool = True  # False if a framework moves the model, or has spread it over devices.
    split_layers: Callable[[nn.Module], Any] | None = None  # Applies tensor parallelism.
