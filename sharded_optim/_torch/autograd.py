"""What a hook can learn of the backward pass that is running."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge


def current_backward_id() -> int:
    return torch._C._current_graph_task_id()


def will_get_gradient(param: torch.Tensor) -> bool:
    """Whether the running backward pass will reach it. It cannot see the passes that reentrant
    checkpoints start."""
    return torch._C._will_engine_execute_node(get_gradient_edge(param).node)  # type: ignore[attr-defined]


def after_outermost_backward(callback: Callable[[], None], on_nesting: Callable[[], None]) -> None:
    """From inside a backward pass, have `callback` run when the outermost one ends.

    `on_nesting` is called first if this pass is not that one.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def at_end_of_pass() -> None:
        enclosing: Any = torch._C._current_autograd_node()
        if enclosing is None:
            callback()
            return

        # This pass ran inside a node of another, as reentrant checkpointing does.
        def climb(*_: object) -> None:
            handle.remove()
            queue(at_end_of_pass)

        on_nesting()
        handle = enclosing.register_hook(climb)

    queue(at_end_of_pass)


def kept_by_running_function() -> list[Any] | None:
    """A list that lasts until the running method of an autograd function returns, if any runs."""
    frame = sys._getframe()
    while (caller := frame.f_back) is not None:
        if caller.f_globals is vars(torch.autograd.function) or _is_forward_with_context(frame):
            return frame.f_locals.setdefault("kept by sharded_optim", [])
        frame = caller
    return None


def _is_forward_with_context(frame: FrameType) -> bool:
    """From torch 2.14 on, C++ calls it. Reading a module's locals would keep them alive."""
    code = frame.f_code
    if code.co_name != "forward" or not code.co_argcount or code.co_varnames[0] == "self":
        return False
    return isinstance(frame.f_locals.get(code.co_varnames[0]), torch.autograd.function.FunctionCtx)


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()  # type: ignore[attr-defined]


def move_hooks(old: torch.Tensor, new: torch.Tensor) -> None:
    """The very dicts move, so that the hooks' handles still remove them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(old, name)) is not None:  # Later hooks go into an empty one too.
            setattr(new, name, hooks)
