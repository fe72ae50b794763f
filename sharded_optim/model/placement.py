"""The record of all that can be asked of a model's types and place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from sharded_optim.options import Sharding


class Placement(NamedTuple):
    """`so.prepare`'s arguments, and the finer choices that some front ends have words for."""

    device: torch.device
    sharding: Sharding = Sharding()
    dtype: torch.dtype | None = None  # None casts nothing, whatever the next three say.
    buffer_dtype: torch.dtype | None = None
    keep_in_fp32: Sequence[str] | None = None  # Patterns of names. None asks the model.
    sums_in_fp32: bool = False  # Whether 16-bit weights get fp32 gradients.
    offloads_weights: bool = False  # At stage 3, shards then stay on the host.
    pins_weights: bool = True
    moves: bool = True  # False if a framework moves the model, or has spread it over devices.
    # Applies tensor parallelism, and returns the mesh of the replicas, along `STAGE_3_DIM`.
    split_layers: Callable[[nn.Module], Any] | None = None
