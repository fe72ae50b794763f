"""Dispatch modes, and the compiler's callbacks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

F = TypeVar("F", bound=Callable[..., Any])


def unobserved() -> AbstractContextManager[object]:
    """For work that a repeated pass does differently, which selective checkpointing refuses."""
    return _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()


class refusing_collectives(TorchDispatchMode):
    """A block in which any collective raises, before it has sent anything."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError(f"it communicates by itself, with {func}")
        return func(*args, **(kwargs or {}))


def was_compiled(param: torch.Tensor) -> bool:
    """Whether torch.compile has met this parameter."""
    return "_dynamo_static_input_type" in vars(param)


def before_compiling(callback: Callable[[Any], None]) -> None:
    """`torch.compiler.reset()` forgets callbacks, so call this whenever one is needed."""
    from torch._dynamo.callback import callback_handler

    if callback not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(callback)


def never_compiled(function: F) -> F:
    """Has the compiler pass over it and all that it calls. Unlike `torch.compiler.disable`, this
    adds nothing to a call, which counts in a hook that runs for every parameter."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_compiler_at_work() -> bool:
    """Unlike `torch.compiler.is_compiling`, it also tells code that the compiler merely calls."""
    return torch._guards.CompileContext.try_get() is not None


def is_in_autocast() -> bool:
    """Autocast counts as off while its own casts run, so this asks for the depth of its blocks."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0
