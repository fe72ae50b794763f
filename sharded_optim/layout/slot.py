"""What the optimizer knows about one parameter."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from sharded_optim.layout.order import flatten, memory_order, unflatten


@dataclass(eq=False)
class Slot:
    """A parameter is *placed* once it trains: it then has a bucket, and `start:stop` is ours."""

    index: int
    group: int
    param: Tensor
    name: str | None
    lr_ratio: float = 1.0
    decays: bool = True
    start: int = 0
    stop: int = 0
    # The weight's memory as the kernels know it. None until the parameter is placed.
    home: Tensor | None = None
    shape: torch.Size = field(init=False)
    dtype: torch.dtype = field(init=False)
    device: torch.device = field(init=False)
    order: tuple[int, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.describe()

    def describe(self) -> None:
        self.shape, self.dtype, self.device = self.param.shape, self.param.dtype, self.param.device
        self.order = memory_order(self.param)

    @property
    def label(self) -> str:
        if self.name is not None:
            return f"parameter {self.name!r}"
        return f"parameter {self.index} (shape {tuple(self.shape)})"

    @property
    def placed(self) -> bool:
        return self.home is not None

    @property
    def numel(self) -> int:
        return self.shape.numel()

    @property
    def grad_dtype(self) -> torch.dtype:
        return getattr(self.param, "grad_dtype", None) or self.dtype

    def flatten(self, tensor: Tensor) -> Tensor:
        return flatten(tensor, self.order)

    def unflatten(self, flat: Tensor) -> Tensor:
        return unflatten(flat, self.shape, self.order)

    def own_part(self, tensor: Tensor) -> Tensor:
        return self.flatten(tensor)[self.start : self.stop]
