"""The stand-in's names that have to do with divided weights, at stage 3."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from sharded_optim import bootstrap
from sharded_optim.integrations.deepspeed.batches import Batches, is_new
from sharded_optim.integrations.deepspeed.config import Config
from sharded_optim.integrations.deepspeed.engine import groups_of
from sharded_optim.integrations.deepspeed.gathering import gathered_parameters
from sharded_optim.integrations.deepspeed.stand_in.runtime import init_distributed
from sharded_optim.model.equalizing import communicator_of
from sharded_optim.model.placement import Placement
from sharded_optim.options import Offload
from sharded_optim.weights import changes, slots_of

_building: list[Batches] = []  # Those of the outermost `Init` that is open.


class Init(ContextDecorator):
    """Divides `module`, or the modules that are built in this block, with the first rank's values.

    Only `dtype` casts them. The config's type is left to `initialize`, which can tell by their
    names which weights stay in fp32. Options that only tune DeepSpeed are passed over.
    """

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        **tuning: Any,
    ) -> None:
        self._placement, self._blocks = None, list[ExitStack]()
        settings = Config(config or config_dict_or_path or {"zero_optimization": {"stage": 3}})
        if not enabled or settings.stage < 3:
            return
        init_distributed()
        asked = settings.placement(bootstrap.init_distributed())
        groups = {"group": data_parallel_group} if mpu is None else groups_of(mpu)
        sharding, offload = replace(asked.sharding, **groups), asked.offload
        if remote_device == "cpu" and not settings.offloads_parameters:
            sharding, offload = replace(sharding, weight_ranks=None), Offload("cpu", params=True)
        self._placement = Placement(asked.device, sharding, dtype, offload=offload)
        if module is not None:
            (batches := Batches(self._placement)).add_tree(module)
            batches.place_waiting()

    def __enter__(self) -> None:
        block = ExitStack()
        if self._placement is not None and not _building:
            block.enter_context(_dividing_new_modules(self._placement))
        self._blocks.append(block)

    def __exit__(self, *exception: Any) -> None:
        self._blocks.pop().__exit__(*exception)


@contextmanager
def _dividing_new_modules(placement: Placement) -> Iterator[None]:
    batches = Batches(placement)

    def on_parameter(module: nn.Module, name: str, param: Tensor) -> None:
        if is_new(param):
            batches.add(module, param.nbytes)

    def on_child(module: nn.Module, name: str, child: nn.Module | None) -> None:
        if child is not None:  # A deep copy has registered no parameters.
            batches.add_tree(child)

    with ExitStack() as stack:
        stack.enter_context(_drawing_alike(placement))
        stack.enter_context(register_module_parameter_registration_hook(on_parameter))
        stack.enter_context(register_module_module_registration_hook(on_child))
        _building.append(batches)
        stack.callback(_building.clear)
        yield
    batches.place_waiting()
    changes.settle(slots_of(batches.placed), "zero.Init", winner=0)


@contextmanager
def _drawing_alike(placement: Placement) -> Iterator[None]:
    """Replicas draw the first one's random numbers. A divided weight that a constructor fills with
    others on each rank would stay whole there."""
    device, generators = placement.device, [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    own = [generator.get_state() for generator in generators]
    first = communicator_of(placement.sharding.group, device).gather_objects(own)[0]
    with ExitStack() as stack:
        for generator, ours, theirs in zip(generators, own, first, strict=True):
            if not torch.equal(ours, theirs):
                generator.set_state(theirs)
                stack.callback(generator.set_state, ours)
        yield


def GatheredParameters(
    params: Tensor | Iterable[Tensor] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> AbstractContextManager[None]:
    """In this block the parameters are whole. Without `modifier_rank`, any rank's edit is kept."""
    if enabled and modifier_rank and _building:  # Those that wait would get the first rank's.
        _building[0].place_waiting()
    return gathered_parameters(params if enabled else (), modifier_rank)


def register_external_parameter(module: nn.Module, parameter: Tensor) -> None:
    """Has nothing to do, since any module may use any weight."""


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Returns the modules of those classes. Ranks may run different ones without a mark."""
    kinds = set(leaf_module_classes)
    return [module for module in model.modules() if {type(module), type(module).__name__} & kinds]


def _unwrapped(constructor: Callable[..., Tensor], *_: Any, **__: Any) -> Callable[..., Tensor]:
    return constructor


# Transformers borrows these, to keep `Init` from changing the type that `torch.arange` gives.
CONSTRUCTOR_WRAPPERS = {
    "_orig_torch_arange": torch.arange,
    "zero_wrapper_for_fp_tensor_constructor": _unwrapped,
}
