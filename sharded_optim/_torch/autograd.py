"""What a hook can learn of the backward pass that is running."""

from __future__ import annotations

from collections.abc import Callable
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


def is_in_custom_function() -> bool:
    """Whether this is a backward pass, or the forward method of an autograd function."""
    is_in_forward = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_in_forward or current_backward_id() >= 0


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()  # type: ignore[attr-defined]


def move_hooks(old: torch.Tensor, new: torch.Tensor) -> None:
    """The very dicts move, so that the hooks' handles still remove them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(old, name)) is not None:  # Later hooks go into an empty one too.
            setattr(new, name, hooks)
