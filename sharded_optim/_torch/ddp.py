"""Patches that follow DDP and `Join`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch


def before_ddp_forward(callback: Callable[[Any], None]) -> None:
    """Have every DDP wrapper pass itself to `callback`, whenever it was or will be built."""
    kind: Any = torch.nn.parallel.DistributedDataParallel
    original = kind._pre_forward

    @wraps(original)
    def pre_forward(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        untraced(wrapper)
        return original(wrapper, *args, **kwargs)

    untraced, kind._pre_forward = torch.compiler.disable(callback), pre_forward


def parameters_of_ddp(wrapper: Any) -> list[torch.Tensor]:
    """Those that it averages: the ones that required a gradient when it was built."""
    params = [param for param in wrapper._module_parameters if param.requires_grad]
    if len(params) > wrapper._get_ddp_logging_data()["num_parameter_tensors"]:
        raise RuntimeError(
            "a parameter was unfrozen after the DDP wrapper was built, so DDP will not average its "
            "gradient: unfreeze it first"
        )
    return params


def around_join(
    on_enter: Callable[[Sequence[Any]], Callable[[], None] | None], on_exit: Callable[[], None]
) -> None:
    """`on_enter` gets the members of each enabled `Join`, and may return a function. A rank that
    has run out of inputs calls that at once, and after each iteration that it shadows."""
    from torch.distributed.algorithms.join import Join, JoinHook

    kind: Any = Join
    enter, leave = kind.__enter__, kind.__exit__

    def entering(join: Any) -> Any:
        join._follow_steps = on_enter(join._joinables) if join._enable else None
        return enter(join)

    def leaving(join: Any, error: Any, *details: Any) -> Any:
        hooks, follow = list(join._join_hooks), getattr(join, "_follow_steps", None)
        try:
            if follow is not None and error is None:
                join._join_hooks.append(
                    type("Steps", (JoinHook,), {"main_hook": lambda _: follow()})()
                )
                follow()
            return leave(join, error, *details)
        finally:
            join._join_hooks = hooks
            if follow is not None:
                on_exit()

    kind.__enter__, kind.__exit__ = entering, leaving
