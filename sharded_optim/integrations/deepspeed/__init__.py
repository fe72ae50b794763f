"""All that knows DeepSpeed's words. Only a call of this `initialize` imports DeepSpeed.

`config/` reads its configs, `engine/` is our engine for its scripts, `stand_in/` serves that under
DeepSpeed's name, and `inside/` runs our rules in its own engine. `import sharded_optim` comes
through here, so they load on first use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from sharded_optim import versions
from sharded_optim.integrations.deepspeed import stand_in
from sharded_optim.integrations.overriding import overriding
from sharded_optim.model import require_module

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
    if stand_in.is_active():
        raise RuntimeError(
            "this initialize needs DeepSpeed's own engine: start without `sharded-optim run`, or "
            "call deepspeed.initialize"
        )
    versions.require("deepspeed")
    import deepspeed

    from sharded_optim.integrations.deepspeed import arguments
    from sharded_optim.integrations.deepspeed.inside import limits, rule_choice

    model = require_module(model)
    parsed = arguments.usable_config(args, (config, config_params), auto, optimizer, _OUR_SECTIONS)
    limits.require_supported(parsed, model)
    ours = rule_choice.choose(parsed, model, optimizer, model_parameters, lr_scheduler)

    theirs = {key: value for key, value in parsed.raw.items() if key not in _OUR_SECTIONS}
    # The config in `args` is hidden. A copy would miss the `local_rank` that DeepSpeed writes.
    hidden = {name: None for name in arguments.CONFIG_ARGUMENTS if hasattr(args, name)}
    with overriding(args, **hidden):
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
        limits.require_data_parallel_only(zero)
        ours.attach(zero)
    except Exception:
        engine.destroy()  # Or its hooks would stay on the model.
        raise
    return engine, zero, loader, scheduler
