"""DeepSpeed's own engine and ZeRO, with our rules, kernels and state formats inside."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from sharded_optim import versions
from sharded_optim.config import Config
from sharded_optim.integrations import calling
from sharded_optim.integrations.deepspeed import _choosing, _limits
from sharded_optim.integrations.deepspeed._optimizer import PartitionOptimizer

__all__ = ["initialize"]

_OUR_SECTIONS = ("optimizer", "sharded_optim")
# DeepSpeed asks for both of any optimizer that is not its own.
_CONSENT = {"zero_allow_untested_optimizer": True, "zero_force_ds_cpu_optimizer": False}


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[..., Any] | None = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
    *,
    auto: Mapping[str, Any] | None = None,
) -> tuple[Any, Any, Any, Any]:
    """`deepspeed.initialize` at ZeRO stages 1 to 3, with the update made by sharded_optim.

    The config's "optimizer" and "sharded_optim" sections choose the rule and its state, as in
    `sharded_optim.initialize`. An Adam, AdamW, Lion or SGD of torch's or DeepSpeed's, given as
    `optimizer`, overrides the first and becomes ours in place. All other keys and arguments go to
    DeepSpeed. `auto` maps dotted paths to the values that replace "auto" there.

    Returns DeepSpeed's engine, its ZeRO optimizer, the data loader and the scheduler.
    """
    versions.require("deepspeed")
    import deepspeed

    model = calling.require_module(model)
    parsed = calling.usable_config(args, (config, config_params), auto, optimizer, _OUR_SECTIONS)
    _limits.require_supported(parsed, model)
    ours = _choose_optimizer(parsed, model, optimizer, model_parameters, lr_scheduler)

    theirs = {key: value for key, value in parsed.raw.items() if key not in _OUR_SECTIONS}
    with _without_config(args):
        engine, zero, loader, scheduler = deepspeed.initialize(
            args=args,
            model=model,
            optimizer=ours,
            training_data=training_data,
            lr_scheduler=lr_scheduler,
            distributed_port=distributed_port,
            mpu=mpu,
            dist_init_required=dist_init_required,
            collate_fn=collate_fn,
            config=theirs | _CONSENT,
            mesh_param=mesh_param,
        )
    try:
        _limits.require_data_parallel_only(zero)
        ours.attach(zero)
    except Exception:
        engine.destroy()  # Or its hooks would stay on the model.
        raise
    return engine, zero, loader, scheduler


def _choose_optimizer(
    config: Config, model: nn.Module, optimizer: Any, params: Any, scheduler: Any
) -> PartitionOptimizer:
    if callable(optimizer):
        optimizer = optimizer(list(model.parameters() if params is None else params))
    calling.require_one_scheduler(config, optimizer, scheduler)
    if optimizer is None:
        return _choosing.from_config(config, model, params)
    return _choosing.from_script(config, model, optimizer)


@contextmanager
def _without_config(args: Any) -> Iterator[None]:
    """DeepSpeed takes one config only. A copy of `args` would miss the `local_rank` it writes."""
    hidden = {name: getattr(args, name) for name in calling.CONFIG_ARGUMENTS if hasattr(args, name)}
    for name in hidden:
        setattr(args, name, None)
    try:
        yield
    finally:
        for name, value in hidden.items():
            setattr(args, name, value)
