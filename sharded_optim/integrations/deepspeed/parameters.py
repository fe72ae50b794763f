"""What code for DeepSpeed finds on our parameters."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from enum import Enum
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim._torch.subclasses import NO_TORCH_FUNCTION
from sharded_optim.integrations.deepspeed import marks
from sharded_optim.integrations.deepspeed.gathering import (
    THEIR_MODULE,
    extend_deepspeeds_block,
    open_blocks,
)
from sharded_optim.integrations.deepspeed.offloading import move_pieces
from sharded_optim.optimizers import full_values
from sharded_optim.options import Sharding
from sharded_optim.quant.weight import QuantizedWeight
from sharded_optim.sharding.slot import Slot
from sharded_optim.weights import DividedWeight


class ZeroParamStatus(Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def add_members(params: Iterable[Tensor], sharding: Sharding) -> None:
    """Gives them the members that DeepSpeed's have at this stage."""
    _define_members()
    extend_deepspeeds_block()
    for param in params:
        marks.give(param, sharding)


class _Piece(Tensor):
    """A read-only copy of what this rank keeps. Assigning it to `data` elsewhere moves that."""

    param: Tensor
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def of(cls, param: Tensor) -> _Piece:
        own = Slot.alone(param).own_memory()
        with torch.inference_mode():  # Writing to it then raises, where it would be lost.
            piece = own.clone().as_subclass(cls)
        piece.param = param
        return piece

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.dtype != self.dtype or not torch.equal(values.to(self.device), self):
            _refuse("writing to ds_tensor")
        move_pieces([self.param], to_host=values.device.type == "cpu")


class _Optimizer:
    """What real DeepSpeed's `safe_get_*` and `safe_set_*` call."""

    @staticmethod
    def get_full_hp_param(param: Tensor, optim_state_key: str | None = None) -> Tensor | None:
        if optim_state_key is None:
            return full_values.safe_get_full_fp32_param(param)
        return full_values.safe_get_full_optimizer_state(param, optim_state_key)

    get_fp32_grad_for_param = staticmethod(full_values.safe_get_full_grad)

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        return partial(_refuse, name)


def _refuse(what: str, *_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        f"this parameter is sharded_optim's, which has no {what}: read with safe_get_full_*, edit "
        "a weight in GatheredParameters and a gradient in .grad, and give state to load_state_dict"
    )


def _all_gather(param_list: Any = None, **_: Any) -> None:
    """DeepSpeed's linear layer calls it, needlessly. A list comes from an unextended block."""
    if param_list is not None:
        raise RuntimeError(
            "these parameters are sharded_optim's: use so.gathered, or import deepspeed before the "
            "model is given to sharded_optim and use its GatheredParameters"
        )


def _status(param: Tensor) -> Any:
    """Callers gather only what is not available, and an edit on one rank needs that block."""
    kinds = getattr(sys.modules.get(THEIR_MODULE), "ZeroParamStatus", ZeroParamStatus)
    return kinds.AVAILABLE if open_blocks[marks.of(param).number] else kinds.NOT_AVAILABLE


_AT_STAGE_3: dict[str, Callable[[Tensor], Any]] = {
    "ds_id": lambda param: marks.of(param).number,
    "ds_numel": lambda param: param.numel(),
    "ds_shape": lambda param: param.shape,
    "ds_status": _status,
    "ds_tensor": _Piece.of,
    "ds_active_sub_modules": lambda _: set(),
    "ds_process_group": lambda _: dist.group.WORLD,
    "all_gather": lambda _: _all_gather,
    "partition": lambda _: _all_gather,
    "_z3_optimizer": lambda _: _Optimizer(),
}
_AT_ANY_STAGE: dict[str, Callable[[Tensor], Any]] = {
    "_hp_mapping": lambda _: None,
    "_hp_grad": lambda _: True,  # Or `safe_get_full_grad` would return `.grad` as it is.
    "get_full_hp_param": lambda param: partial(_Optimizer.get_full_hp_param, param),
    "get_full_hp_grad": lambda param: partial(full_values.safe_get_full_grad, param),
    "set_full_hp_param": lambda _: partial(_refuse, "set_full_hp_param"),
    "set_full_hp_grad": lambda _: partial(_refuse, "set_full_hp_grad"),
}


class _Member(NamedTuple):
    """It lies on the class, so no file gets it, and a parameter's own attribute wins over it."""

    name: str
    value_for: Callable[[Tensor], Any]
    from_stage: int

    def __get__(self, param: Any, owner: Any = None) -> Any:
        if marks.has(param) and marks.of(param).stage >= self.from_stage:
            return self.value_for(param)
        raise AttributeError(f"this parameter has no attribute {self.name!r}")


@cache
def _define_members() -> None:
    for stage, members in ((3, _AT_STAGE_3), (0, _AT_ANY_STAGE)):
        for name, value_for in members.items():
            for kind in (nn.Parameter, DividedWeight, QuantizedWeight):
                setattr(kind, name, _Member(name, value_for, stage))
