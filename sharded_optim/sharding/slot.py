"""What the optimizer knows about one parameter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from sharded_optim._torch.fsdp import FsdpUnit
from sharded_optim._torch.tensors import local_of
from sharded_optim.formats.storage import EMA_FIELD, MASTER_FIELDS, Field
from sharded_optim.layout.blocks import Blocks, Reach
from sharded_optim.layout.box import Box
from sharded_optim.layout.matrices import Matrices
from sharded_optim.layout.order import flatten, memory_order, unflatten
from sharded_optim.quant.protocol import Piece, pieces_of
from sharded_optim.quant.weight import QuantizedWeight
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.stand_in import StandIn


@dataclass(frozen=True)
class Treatment:
    """How the rule and the options treat a parameter. It is settled when that is admitted."""

    fields: tuple[Field, ...] = ()  # All its possible state, besides a master and an average.
    lr_ratio: float = 1.0
    decays: bool = True
    blocks: Blocks | None = None  # The groups of elements that share a second moment.
    is_offloaded: bool = False  # For good, and not just by offload_state().
    matrices: Matrices | None = None  # Those in it that are orthogonalised, each by itself.
    has_keeper: bool = False  # Whether one rank keeps more of its state, for the whole tensor.

    @property
    def known_fields(self) -> tuple[Field, ...]:
        return *MASTER_FIELDS, *self.fields, EMA_FIELD


class Sibling(NamedTuple):
    """Ranks that hold different plain experts have different parameters at one place in their
    lists. This is one `of` so many."""

    number: int = 0
    of: int = 1


ONLY_ONE = Sibling()


@dataclass(frozen=True)
class Split:
    """Which box of the full tensor this rank has, and which ranks have the same one."""

    box: Box
    # We average over these and cut state among them. None where torch keeps all copies equal.
    replicas: Communicator | None = None
    fsdp: FsdpUnit | None = None
    # Scripts complete such a gradient over the model's ranks, in place and leaving no trace.
    is_sent_in_step: bool = False
    is_expert: bool = False
    sibling: Sibling = ONLY_ONE
    batches: int = 1  # An expert's gradient on one rank comes from the tokens of so many.
    tie: str | None = None  # The key under which other stages of a pipeline list their copies.
    follows: bool = False  # Whether another stage trains it, and sends us the result.
    is_counted: bool = True  # In the norm. A copy that the script itself keeps tied is not.

    @property
    def is_fsdp(self) -> bool:
        return self.fsdp is not None


@dataclass(frozen=True, eq=False)
class Part:
    """This rank updates elements `start:stop` of its local tensor, which is its *fragment*."""

    start: int = 0
    stop: int = 0
    is_cut: bool = False  # Whether other replicas update the rest.
    home: Tensor | None = None  # The weight's memory as the kernels know it, once it trains.
    memory_range: tuple[int, int] = (0, 0)  # The addresses that `home` had then.
    scales_home: Tensor | None = None  # The same for the scales of a weight's groups.
    is_divided: bool = False  # Whether stage 3 keeps no more of the weight. `home` is then that.
    is_outside: bool = False  # Whether it cannot live in its bucket, as `homes.py` explains.
    left_behind: tuple[Tensor, ...] = ()  # Former homes in the bucket, which the script still uses.

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.stop

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(eq=False)
class Slot:
    """A parameter, and three records of it. Shapes and elements are those of the local tensor.

    State that belongs to no weight has a slot too, whose `param` is only a shape.
    """

    index: int
    group: int
    param: Tensor
    name: str | None
    treatment: Treatment = Treatment()
    grad_attribute: str = "grad"
    has_weight: bool = True
    split: Split = field(init=False)
    part: Part = field(init=False, default=Part())

    def __post_init__(self) -> None:
        self.shape, self.is_quantized = self.weight.shape, isinstance(self.weight, QuantizedWeight)
        self.split = Split(Box.around(self.shape))
        self.describe()

    @classmethod
    def alone(cls, param: Tensor, name: str | None = None) -> Slot:
        """For a tensor that need be in no optimizer, and so has no index or group."""
        return cls(-1, -1, param, name)

    def describe(self) -> None:
        """Read what may still change while the parameter is frozen."""
        self.dtype, self.device = self.weight.dtype, self.weight.device
        # A shard with one row or none does not show the order of the others.
        is_split = self.mesh is not None or self.declares_split
        self.order = tuple(range(len(self.shape))) if is_split else memory_order(self.weight)

    def treat(self, **changes: Any) -> None:
        self.treatment = replace(self.treatment, **changes)

    @property
    def label(self) -> str:
        if self.name is not None:
            return f"parameter {self.name!r}"
        return f"parameter {self.index} (shape {tuple(self.split.box.whole)})"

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
    def group_size(self) -> int:
        """The number of its elements that share a scale which their owner writes, or 0."""
        return self.quantized.quantizer._group_size if self.is_quantized else 0

    @property
    def plain_tensors(self) -> tuple[Tensor, ...]:
        """The tensors that the weight consists of. A tensor type that is not ours has none."""
        if self.is_quantized:
            return self.quantized.contents
        is_plain = type(self.weight).__torch_dispatch__ is Tensor.__torch_dispatch__
        return (self.weight,) if is_plain or isinstance(self.weight, StandIn) else ()

    @property
    def shard(self) -> Any:
        """What this rank keeps of its `memory`, if stage 3 has divided that, and else None."""
        return _shard_of(self.memory)

    @property
    def divided_tensors(self) -> list[Any]:
        return [tensor for tensor in self.plain_tensors if _shard_of(tensor)]

    @property
    def held_span(self) -> tuple[int, int]:
        """The elements that this rank answers for, also if it is frozen or has no optimizer."""
        if shard := self.shard:
            piece = shard.piece * self.packing
            return min(shard.rank * piece, self.numel), min((shard.rank + 1) * piece, self.numel)
        return self.part.span if self.part.is_cut else (0, self.numel)

    @property
    def grad(self) -> Tensor | None:
        return getattr(self.param, self.grad_attribute, None)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        setattr(self.param, self.grad_attribute, grad)

    @property
    def grad_dtype(self) -> torch.dtype:
        """The type in which its gradient is sent. One that is not kept in `.grad` may have any."""
        if self.grad_attribute != "grad":
            return torch.promote_types(self.dtype, torch.float32)
        return getattr(self.param, "grad_dtype", None) or self.dtype

    @property
    def mesh(self) -> Any:
        return getattr(self.param, "device_mesh", None)

    @property
    def declares_split(self) -> bool:
        return self.mesh is None and bool(getattr(self.param, "tensor_model_parallel", False))

    @property
    def is_tensor_parallel(self) -> bool:
        return self.split.box.parts > (self.mesh.size(0) if self.split.is_fsdp else 1)

    @property
    def replica_count(self) -> int:
        return 1 if self.split.replicas is None else self.split.replicas.world

    @property
    def distinct_parts(self) -> int:
        """How many ranks it takes to hold it and its siblings once."""
        return self.split.box.parts * self.split.sibling.of

    @property
    def batches_in_sum(self) -> int:
        """What makes the sum of its replicas' gradients an average."""
        return self.replica_count * self.split.batches

    @property
    def placed(self) -> bool:
        """Whether it has been given a part, which happens once it trains."""
        return self.part.home is not None

    @property
    def numel(self) -> int:
        return self.shape.numel()

    def reach(self, span: tuple[int, int] | None = None) -> Reach:
        """The blocks that our fragment, or another `span` of the local tensor, belongs to."""
        assert self.treatment.blocks is not None
        return self.treatment.blocks.reach(self.split.box, self.order, *(span or self.part.span))

    def flatten(self, tensor: Tensor) -> Tensor:
        return flatten(tensor, self.order)

    def unflatten(self, flat: Tensor) -> Tensor:
        return unflatten(flat, self.shape, self.order)

    def run_of(self, tensor: Tensor, start: int, stop: int) -> Tensor:
        """A flat view of these elements of one of its `plain_tensors`, as this rank stores them."""
        if shard := _shard_of(tensor):
            return shard.run(start, stop)
        return flatten(tensor.detach(), self.order[: tensor.ndim])[start:stop]

    def own_memory(self) -> Tensor:
        """A flat view of our fragment of the weight, or of its codes."""
        return self.run_of(self.memory, *(end // self.packing for end in self.held_span))

    def own_scales(self) -> Tensor:
        """A flat view of the scales of our fragment's groups."""
        return self.run_of(self.quantized.scales, *(e // self.group_size for e in self.held_span))

    def own_pieces(self, begin: int, end: int) -> Iterator[tuple[Piece, Tensor, Tensor]]:
        """`begin:end` of our fragment of a quantized weight, with views of codes and scales."""
        codes = self.own_memory()[begin // self.packing :]
        per_row = self.quantized.quantizer.per_row
        start, width, scales = self.part.start + begin, self.shape[1], self.quantized.scales
        if self.group_size:
            start, width, scales = begin, self.group_size, self.own_scales()
        for piece in pieces_of(start, end - begin, width):
            lines = piece.lines(scales, per_row)[:, None].to(codes.device)
            yield piece, piece.of(codes, self.packing), lines

    def own_part(self, tensor: Tensor) -> Tensor:
        return self.flatten(tensor)[self.part.start : self.part.stop]


def _shard_of(tensor: Any) -> Any:
    return tensor.shard if isinstance(tensor, StandIn) else None  # type: ignore[attr-defined]
