"""What code for DeepSpeed finds on our parameters, and its `GatheredParameters` for them."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from functools import cache, partial, wraps
from itertools import count
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim._torch.subclasses import NO_TORCH_FUNCTION
from sharded_optim.engine.engine import Engine
from sharded_optim.engine.parameters import owner_of
from sharded_optim.model.equalizing import communicator_of
from sharded_optim.offload import queues
from sharded_optim.offload.residence import Residence
from sharded_optim.optimizers import full_values
from sharded_optim.options import Sharding
from sharded_optim.quant.weight import QuantizedWeight
from sharded_optim.sharding.equalizing import broadcast
from sharded_optim.sharding.slot import Slot
from sharded_optim.weights import DividedWeight, dividing, gathered

_KEY = "_for_deepspeed"  # On a parameter: its `_Mark` as a plain tuple, since files may get it.
_THEIR_MODULE = "deepspeed.runtime.zero.partition_parameters"
_numbers = count()
_open_blocks = Counter[int]()  # By a parameter's number.


class ZeroParamStatus(Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


class _Mark(NamedTuple):
    number: int
    stage: int
    is_everywhere: bool  # Whether all ranks are its replicas.


def add_members(params: Iterable[Tensor], sharding: Sharding) -> None:
    """Gives them the members that DeepSpeed's have at this stage."""
    _define_members()
    if theirs := getattr(sys.modules.get(_THEIR_MODULE), "GatheredParameters", None):
        _extend(theirs)
    for param in params:
        number = _mark_of(param).number if has_members(param) else next(_numbers)
        vars(param)[_KEY] = number, sharding.stage, sharding.group is None


def has_members(param: Any) -> bool:
    return isinstance(param, Tensor) and _KEY in vars(param)


@contextmanager
def gathered_parameters(params: Any, modifier_rank: int | None) -> Iterator[None]:
    """Collective. `so.gathered` for DeepSpeed's callers, whose ranks may list them in any order."""
    given = dict.fromkeys(filter(_is_ours, _listed(params)))
    marked = sorted(filter(has_members, given), key=_mark_of)
    if modifier_rank is None:  # An outer block sees to those, so one rank may enter this alone.
        marked = [param for param in marked if not _open_blocks[_mark_of(param).number]]
    numbers = [_mark_of(param).number for param in marked]
    _open_blocks.update(numbers)
    try:
        with gathered([*marked, *(p for p in given if not has_members(p))], modifier_rank):
            yield
    finally:
        _open_blocks.subtract(numbers)
    whole = [p for p in marked if dividing.MARK not in vars(p) and _mark_of(p).is_everywhere]
    if whole and modifier_rank is not None:
        replicas = communicator_of(None, whole[0].device)
        for param in whole:
            broadcast(_slot_of(param), replicas, modifier_rank)


def move_pieces(params: Iterable[Tensor], to_host: bool) -> None:
    """Moves this rank's pieces between the device and the host. Those in files stay there."""
    divided = (slot for slot in map(_slot_of, params) if slot.shard)
    slots = [s for s in divided if not (s.shard.residence and s.shard.residence.directory)]
    if slots and (link := queues.link_to(slots[0].device)) is not None:
        dividing.keep_in(Residence(None, link) if to_host else None, slots)
        for owner in {owner_of(slot.param) for slot in slots}:
            if isinstance(owner, Engine):
                owner.follow_moved_weights()


class ParameterOffload:
    """TRL takes DeepSpeed's hooks off the model through this while it generates. We have none.

    As in DeepSpeed, it is also the `optimizer` of an engine that has none. It is therefore false.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.forward_hooks, self.backward_hooks = module, list[Any](), list[Any]()
        vars(module)["ds_external_parameters"] = tuple

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        pass

    def __bool__(self) -> bool:
        return False


def _listed(params: Any) -> list[Any]:
    is_many = isinstance(params, Iterable) and not isinstance(params, Tensor)
    return list(params) if is_many else [params]


def _is_ours(param: Any) -> bool:
    return has_members(param) or (isinstance(param, Tensor) and dividing.MARK in vars(param))


def _mark_of(param: Tensor) -> _Mark:
    return _Mark(*vars(param)[_KEY])


def _slot_of(param: Tensor) -> Slot:
    return Slot(-1, -1, param, None)


@cache
def _extend(theirs: Any) -> None:
    """Has real DeepSpeed's `GatheredParameters` leave our parameters to us."""
    if not isinstance(theirs, type):  # It is the stand-in's.
        return
    init, enter, leave = (vars(theirs)[name] for name in ("__init__", "__enter__", "__exit__"))

    @wraps(init)
    def __init__(
        self: Any,
        params: Any,
        modifier_rank: int | None = None,
        fwd_module: Any = None,
        enabled: bool = True,
    ) -> None:
        params = _listed(params) if enabled else []
        init(self, [p for p in params if not _is_ours(p)], modifier_rank, fwd_module, enabled)
        self.our_block = partial(gathered_parameters, params, modifier_rank)

    def __enter__(self: Any) -> None:
        with ExitStack() as stack:
            stack.enter_context(self.our_block())
            enter(self)
            stack.push(partial(leave, self))
            self.both_blocks = stack.pop_all()

    def __exit__(self: Any, *exception: Any) -> None:
        self.both_blocks.__exit__(*exception)

    for method in (__init__, __enter__, __exit__):
        setattr(theirs, method.__name__, method)


class _Piece(Tensor):
    """A read-only copy of what this rank keeps. Assigning it to `data` elsewhere moves that."""

    param: Tensor
    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def of(cls, param: Tensor) -> _Piece:
        own = _slot_of(param).own_memory()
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
    kinds = getattr(sys.modules.get(_THEIR_MODULE), "ZeroParamStatus", ZeroParamStatus)
    return kinds.AVAILABLE if _open_blocks[_mark_of(param).number] else kinds.NOT_AVAILABLE


_AT_STAGE_3: dict[str, Callable[[Tensor], Any]] = {
    "ds_id": lambda param: _mark_of(param).number,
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
        if has_members(param) and _mark_of(param).stage >= self.from_stage:
            return self.value_for(param)
        raise AttributeError(f"this parameter has no attribute {self.name!r}")


@cache
def _define_members() -> None:
    for stage, members in ((3, _AT_STAGE_3), (0, _AT_ANY_STAGE)):
        for name, value_for in members.items():
            for kind in (nn.Parameter, DividedWeight, QuantizedWeight):
                setattr(kind, name, _Member(name, value_for, stage))
