"""What the optimizer knows about one parameter."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor

from sharded_optim._torch_internals import local_of
from sharded_optim.layout.blocks import Blocks, Reach
from sharded_optim.layout.box import Box
from sharded_optim.layout.order import flatten, memory_order, unflatten
from sharded_optim.quant.weight import QuantizedWeight


@dataclass(eq=False)
class Slot:
    """A parameter is *placed* once it trains: `start:stop` of its local tensor is then ours.

    Shapes and elements are the local tensor's. `box` says where that is in the full one.
    """

    index: int
    group: int
    param: Tensor
    name: str | None
    grad_attribute: str = "grad"
    lr_ratio: float = 1.0
    decays: bool = True
    blocks: Blocks | None = None  # That share a second moment.
    is_offloaded: bool = False  # For good, and not just by offload_state().
    is_fsdp: bool = False
    # LoRA-Pro keeps moments for a product, which is only a shape, in place of its factors'.
    has_moments: bool = True
    has_weight: bool = True
    # False where torch keeps all replicas equal: the parameter then stays out of the buckets.
    is_ours_to_replicate: bool = True
    # Scripts complete such a gradient over the model's ranks, in place and leaving no trace.
    is_sent_in_step: bool = False
    is_cut: bool = False  # Among the replicas.
    start: int = 0
    stop: int = 0
    # The weight's `memory` as the kernels know it. None until the parameter is placed.
    home: Tensor | None = None
    address: int = 0
    shape: torch.Size = field(init=False)
    dtype: torch.dtype = field(init=False)
    device: torch.device = field(init=False)
    order: tuple[int, ...] = field(init=False)
    box: Box = field(init=False)
    is_quantized: bool = field(init=False)

    def __post_init__(self) -> None:
        self.shape, self.is_quantized = self.weight.shape, isinstance(self.weight, QuantizedWeight)
        self.box = Box.around(self.shape)
        self.describe()

    def describe(self) -> None:
        self.dtype, self.device = self.weight.dtype, self.weight.device
        # A shard with one row or none does not show the order of the others.
        is_split = self.mesh is not None or self.declares_split
        self.order = tuple(range(len(self.shape))) if is_split else memory_order(self.weight)

    @property
    def label(self) -> str:
        if self.name is not None:
            return f"parameter {self.name!r}"
        return f"parameter {self.index} (shape {tuple(self.box.whole)})"

    @property
    def weight(self) -> Tensor:
        return local_of(self.param)

    @property
    def quantized(self) -> QuantizedWeight:
        return cast(QuantizedWeight, self.weight)

    @property
    def memory(self) -> Tensor:
        """The plain tensor that holds the weight, `packing` of its elements in each of its own."""
        return self.quantized.codes if self.is_quantized else self.weight

    @property
    def packing(self) -> int:
        return self.quantized.quantizer.packing if self.is_quantized else 1

    @property
    def grad(self) -> Tensor | None:
        return getattr(self.param, self.grad_attribute, None)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        setattr(self.param, self.grad_attribute, grad)

    @property
    def mesh(self) -> Any:
        return getattr(self.param, "device_mesh", None)

    @property
    def declares_split(self) -> bool:
        return self.mesh is None and bool(getattr(self.param, "tensor_model_parallel", False))

    @property
    def is_tensor_parallel(self) -> bool:
        return self.box.parts > (self.mesh.size(0) if self.is_fsdp else 1)

    @property
    def is_partial(self) -> bool:
        """Whether other ranks hold state of this parameter that this one lacks."""
        return self.is_cut or self.box.parts > 1

    @property
    def plain_tensors(self) -> tuple[Tensor, ...]:
        """All that the weight consists of. None of them for a tensor type that is not ours."""
        if self.is_quantized:
            return self.quantized.contents
        is_plain = type(self.weight).__torch_dispatch__ is Tensor.__torch_dispatch__
        return (self.weight,) if is_plain else ()

    @property
    def placed(self) -> bool:
        return self.home is not None

    @property
    def numel(self) -> int:
        return self.shape.numel()

    @property
    def grad_dtype(self) -> torch.dtype:
        """In which its gradient is sent. One that is kept apart may have any."""
        if self.grad_attribute != "grad":
            return torch.promote_types(self.dtype, torch.float32)
        return getattr(self.param, "grad_dtype", None) or self.dtype

    def reach(self, span: tuple[int, int] | None = None) -> Reach:
        """The blocks that our fragment, or another `span` of the local tensor, belongs to."""
        assert self.blocks is not None
        return self.blocks.reach(self.box, self.order, *(span or (self.start, self.stop)))

    def flatten(self, tensor: Tensor) -> Tensor:
        return flatten(tensor, self.order)

    def unflatten(self, flat: Tensor) -> Tensor:
        return unflatten(flat, self.shape, self.order)

    def own_codes(self) -> Tensor:
        return self.memory.view(-1)[self.start // self.packing : self.stop // self.packing]

    def own_part(self, tensor: Tensor) -> Tensor:
        return self.flatten(tensor)[self.start : self.stop]
