"""The mark of a parameter that code for DeepSpeed may handle."""

from __future__ import annotations

from itertools import count
from typing import Any, NamedTuple

from torch import Tensor

from sharded_optim.options import Sharding

_KEY = "_for_deepspeed"  # On a parameter: its `Mark` as a plain tuple, since files may get it.
_numbers = count()


class Mark(NamedTuple):
    number: int
    stage: int
    is_everywhere: bool  # Whether all ranks are its replicas.


def give(param: Tensor, sharding: Sharding) -> None:
    number = of(param).number if has(param) else next(_numbers)
    vars(param)[_KEY] = number, sharding.stage, sharding.group is None


def has(param: Any) -> bool:
    return isinstance(param, Tensor) and _KEY in vars(param)


def of(param: Tensor) -> Mark:
    return Mark(*vars(param)[_KEY])
