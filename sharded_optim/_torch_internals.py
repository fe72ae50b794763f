"""torch's private API, apart from what groups, tensor subclasses, GradScaler and stage 3 need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

for _path in (
    "_C._current_graph_task_id",
    "_C._current_autograd_node",
    "_C._will_engine_execute_node",
    "_C._dynamo.guards.TensorGuards",
    "_C._len_torch_dispatch_stack",
    "cpu._is_vnni_supported",
    "autograd._profiler_enabled",
    "_C._storage_Use_Count",
    "nn.parallel.DistributedDataParallel._pre_forward",
    "_int_mm",
    "_scaled_mm",
    "autograd.Variable._execution_engine.queue_callback",
    "distributed.distributed_c10d._world.pg_names",
    "distributed.distributed_c10d._new_process_group_helper",
    "distributed.ProcessGroup._register_backend",
):
    try:
        attrgetter(_path)(torch)
    except AttributeError as _error:
        raise ImportError(
            f"sharded_optim needs torch.{_path}, which torch {torch.__version__} lacks"
        ) from _error

# torch 2.13 renamed both.
reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

int_mm, scaled_mm = torch._int_mm, torch._scaled_mm


@cache
def cpu_has_int8_dot_product() -> bool:
    """Without VNNI, `int_mm` is a plain loop, and far slower than an fp32 product."""
    return bool(torch.cpu._is_vnni_supported())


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


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    return list(map(attrgetter("_version"), tensors))


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use it. Its Python object counts as a user too."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def can_swap_memory() -> bool:
    return hasattr(torch.UntypedStorage, "_swap_data_ptr_")


def swap_memory(first: torch.UntypedStorage, second: torch.UntypedStorage) -> None:
    """Every tensor on either storage then sees the other's memory."""
    first._swap_data_ptr_(second)  # type: ignore[attr-defined]


def allow_foreach(kind: Any) -> None:
    """torch's clipping otherwise calls a tensor subclass once for each gradient."""
    from torch.utils._foreach_utils import _foreach_supported_types

    _foreach_supported_types.append(kind)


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


class LayoutGuard:
    """Tells in one call whether tensors have the types, shapes, strides and devices that these had.

    It may also say no because a mode such as autocast has changed.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        self._guards = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._count = len(tensors)

    def accepts(self, tensors: Sequence[torch.Tensor]) -> bool:
        return len(tensors) == self._count and self._guards.check(*tensors)


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """The very tensor that a DTensor wraps, and any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def locals_of(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def strided_split_factor(placement: object) -> int | None:
    """Of the placement that FSDP2 gives a dimension that tensor parallelism has split already."""
    return getattr(placement, "split_factor", None)


class FsdpUnit:
    """The parameters that FSDP2 gathers and reduces together."""

    def __init__(self, group: Any) -> None:
        self._group = group

    @property
    def ranks(self) -> set[int]:
        """Returns the ranks over which the unit sums gradients."""
        return set(self._group.mesh_info.mesh.mesh.flatten().tolist())

    @property
    def divisor(self) -> float:
        """Returns the number by which the unit divides the sum of its ranks' gradients."""
        return self._group.gradient_divide_factor or self._group.mesh_info.mesh.size()

    def reshard(self) -> None:
        self._group.reshard()


def fsdp_units() -> dict[int, FsdpUnit]:
    """By the ids of their parameters, on which FSDP2 leaves no mark."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    units: dict[int, FsdpUnit] = {}
    for reference in list(_module_state_mapping.values()):
        state: Any = reference()
        if not isinstance(state, FSDPState):
            continue
        try:  # Older releases have only one group.
            groups = vars(state).get("_fsdp_param_groups", None)
            for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
                params = [param.sharded_param for param in group.fsdp_params]
                # Loading may have replaced them, which FSDP2 learns at the first forward pass.
                places = (param._module_info for param in group.fsdp_params)
                params += [getattr(place.module, place.param_name) for place in places]
                units |= dict.fromkeys(map(id, params), FsdpUnit(group))
        except AttributeError as error:
            raise RuntimeError(
                f"sharded_optim cannot find FSDP2's parameters in torch {torch.__version__}"
            ) from error
    return units


def is_step_observed(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a step hook or a profiler is there to see it."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    hooks = own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    return bool(hooks) or torch.autograd._profiler_enabled()  # type: ignore[attr-defined]


def state_dict_hooks(optimizer: torch.optim.Optimizer, kind: str) -> list[Callable[..., Any]]:
    """`kind` is "state_dict_pre", "load_state_dict_post" and so on."""
    return list(getattr(optimizer, f"_optimizer_{kind}_hooks").values())


def as_dtensor_like(local: torch.Tensor, like: Any) -> Any:
    """Wraps this rank's part of a tensor that is split as the DTensor `like` is."""
    from torch.distributed.tensor import DTensor  # It is slow to import.

    mesh, placements = like.device_mesh, like.placements
    return DTensor.from_local(local, mesh, placements, shape=like.shape, stride=like.stride())
