"""Every use of the private API of FSDP2 and DTensor that stage 3 makes, checked at import."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial, wraps
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

for _owner, _names in (
    (FSDPState, "_lazy_init _pre_forward _post_forward _pre_backward"),
    (FSDPParamGroup, "lazy_init unshard wait_for_unshard pre_forward"),
    (FSDPParam, "reset_sharded_param _init_extensions"),
    (torch._C, "_swap_tensor_impl"),
    (dist.distributed_c10d, "_get_default_store"),
):
    for _name in _names.split():
        if not hasattr(_owner, _name):
            raise ImportError(
                f"stage 3 needs {_owner.__name__}.{_name}, which torch {torch.__version__} lacks"
            )


def _state_of(unit: Any) -> Any:
    return unit._get_fsdp_state()


def _groups_of(state: Any) -> list[Any]:
    groups = vars(state).get("_fsdp_param_groups")  # Older releases have only one.
    return list(filter(None, [state._fsdp_param_group])) if groups is None else groups


def _all_groups() -> Iterator[Any]:
    """FSDP2 leaves no mark on its parameters, so they are found through all of its modules."""
    states = dict.fromkeys(reference() for reference in list(_module_state_mapping.values()))
    return (group for s in states if isinstance(s, FSDPState) for group in _groups_of(s))


def shards_of(unit: nn.Module) -> list[Tensor]:
    return [p.sharded_param for group in _groups_of(_state_of(unit)) for p in group.fsdp_params]


def fsdp_only_ids() -> set[int]:
    """Returns the ids of the shards that tensor parallelism has not split as well."""
    params = (param for group in _all_groups() for param in group.fsdp_params)
    return {id(param.sharded_param) for param in params if not param.is_dtensor}


def own_slices(shard: Any) -> tuple[slice, ...]:
    """Returns where this rank's part of a DTensor lies in the whole."""
    shape, offsets = compute_local_shape_and_global_offset(
        shard.shape, shard.device_mesh, shard.placements
    )
    return tuple(slice(at, at + size) for at, size in zip(offsets, shape, strict=True))


def follow_new_memory(shards: Collection[Tensor]) -> None:
    """Make FSDP2 gather from the local tensors that these have now. It may pad and pin them."""
    ids = set(map(id, shards))
    with torch.no_grad():
        for group in _all_groups():
            for param in group.fsdp_params:
                if id(param.sharded_param) in ids:
                    param.reset_sharded_param()


@torch.no_grad()
def follow_modules(model: nn.Module) -> None:
    """Make FSDP2 gather from the parameters that were put into the modules after it split them.

    It has an entry for each end of a tie that was made then, and pads uneven rows anew for each.
    All but the last would go on gathering the values that they started with.
    """
    states = dict.fromkeys(_state_of(m) for m in model.modules() if isinstance(m, FSDPModule))
    params = [p for state in states for group in _groups_of(state) for p in group.fsdp_params]
    for param in params:
        param.reset_sharded_param()
    memory = {id(param.sharded_param): param._sharded_param_data for param in params}
    for param in params:
        param._sharded_param_data = memory[id(param.sharded_param)]


def start_through(unit: nn.Module, root: nn.Module) -> None:
    """FSDP2 otherwise takes the first unit that runs for the root, and then refuses the model."""
    _state_of(unit)._lazy_init = _state_of(root)._lazy_init


@torch.compiler.disable
def begin_forward(unit: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return _state_of(unit)._pre_forward(unit, args, kwargs)


@torch.compiler.disable
def end_forward(unit: nn.Module, args: Any, output: Any) -> Any:
    return _state_of(unit)._post_forward(unit, args, output)


def gather_outside_inference_mode(unit: nn.Module) -> None:
    """FSDP2 keeps the tensors of its first gather, and autograd refuses those made in that mode."""

    def outside(method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not torch.is_inference_mode_enabled():
            return method(*args, **kwargs)
        with torch.inference_mode(False), torch.no_grad():
            return method(*args, **kwargs)

    for group in _groups_of(_state_of(unit)):
        for name in ("lazy_init", "unshard", "wait_for_unshard"):
            setattr(group, name, partial(outside, getattr(group, name)))


def before_backward(unit: nn.Module, callback: Callable[[], None]) -> None:
    """Have `callback` run whenever a gradient reaches an output of the unit."""
    state = _state_of(unit)
    original = state._pre_backward

    @torch.compiler.disable
    @wraps(original)
    def pre_backward(grad: Tensor) -> Tensor:
        callback()
        return original(grad)

    state._pre_backward = pre_backward


def accept_direct_gradients(shard: Tensor) -> None:
    """A term of the shard itself in a loss may give a gradient in any placement, and FSDP2 adds
    its own part to that one's local tensor unchecked."""
    if shard.is_floating_point():
        is_trained = shard.requires_grad
        shard.requires_grad_().register_hook(_split_by_rows)
        shard.requires_grad_(is_trained)


@torch.utils.hooks.unserializable_hook
def _split_by_rows(grad: DTensor) -> Tensor:
    return grad.redistribute(placements=[Shard(0)])


def pass_on_gradient_hooks(unit: nn.Module) -> None:
    """Backward computes the gradient of a gathered copy, so the shard's hooks must run on that."""

    def scripts_hooks(param: Any) -> list[Callable[[Tensor], Tensor | None]]:
        hooks = param.sharded_param._backward_hooks or {}
        return [hook for hook in hooks.values() if hook is not _split_by_rows]

    def run_hooks(param: Any, grad: Tensor) -> Tensor:
        for hook in scripts_hooks(param):
            result = hook(grad)
            grad = grad if result is None else result
        return grad

    for group in _groups_of(_state_of(unit)):
        for param in group.fsdp_params:
            is_due = not hasattr(param, "passes_on_hooks") and scripts_hooks(param)
            if is_due and param.unsharded_param.requires_grad:
                param.passes_on_hooks = True
                param.unsharded_param.register_hook(partial(run_hooks, param))


def skip_idle_conversions(module: nn.Module) -> None:
    """`to()` swaps each DTensor for another, even if nothing changes. That drops its gradient
    hooks, and fails once an optimizer holds it."""
    vars(module)["_apply"] = partial(_convert, module)


def _convert(module: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    with torch.no_grad():
        if all(convert(t) is t for t in chain(module.parameters(recurse), module.buffers(recurse))):
            return module
    try:
        return type(module)._apply(module, convert, recurse)
    except RuntimeError as error:
        error.add_note("Types and devices are fixed at stage 3: cast the model before sharding.")
        raise


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def move_hooks(old: Tensor, new: Tensor) -> None:
    """The very dicts move, so that the hooks' handles still remove them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(old, name):
            setattr(new, name, hooks)


class WholeParameter(Tensor):
    """A plain tensor whose Python object has a DTensor's layout, so that one can become it."""

    __slots__ = DTensor.__slots__
    stands_for_a_shard = True  # Checkpoints look for this.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))


@contextmanager
def standing_for(shard: Any, whole: Tensor) -> Iterator[None]:
    """In the block, the very object `shard` is the plain tensor `whole`, and `whole` is unusable.

    Modules, ties and the script's own references therefore all see it. Afterwards `whole` has the
    memory that the block left.
    """
    kind, slots = type(shard), {name: getattr(shard, name) for name in DTensor.__slots__}
    torch._C._swap_tensor_impl(shard, whole)
    shard.__class__ = WholeParameter
    for name in slots:
        delattr(shard, name)
    try:
        yield
    finally:
        torch._C._swap_tensor_impl(shard, whole)
        shard.__class__ = kind
        for name, value in slots.items():
            setattr(shard, name, value)


@contextmanager
def leaving_alone(shards: Collection[Tensor], refuse: Callable[[], None]) -> Iterator[None]:
    """In the block FSDP2 does not touch these, and their units run on what the modules hold.

    A unit that runs while it still has other shards calls `refuse`.
    """

    def unshard(group: Any, *_: Any, **__: Any) -> None:
        if any(isinstance(param.sharded_param, DTensor) for param in group.fsdp_params):
            refuse()

    def pre_forward(group: Any, _: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
        unshard(group)  # FSDP2's own would go on to read what it has not gathered.
        return args, kwargs

    ids = set(map(id, shards))
    with ExitStack() as stack:
        for group in _all_groups():
            members = [param for param in group.fsdp_params if id(param.sharded_param) in ids]
            for param in members:
                for name in ("reset_sharded_param", "_init_extensions"):
                    stack.enter_context(_replaced(param, name, lambda: None))
            if members:
                stack.enter_context(_replaced(group, "unshard", partial(unshard, group)))
                stack.enter_context(_replaced(group, "pre_forward", partial(pre_forward, group)))
        yield


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    former = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, former)


def store_barrier(key: str, patience: timedelta, on_delay: Callable[[], None]) -> None:
    """Wait for all ranks in the store, where no other collective can be mistaken for this one."""
    store = dist.distributed_c10d._get_default_store()
    if store.add(key, 1) == dist.get_world_size():
        store.set(f"{key}/complete", "")
    try:
        store.wait([f"{key}/complete"], patience)
    except RuntimeError:  # The kind of a timeout depends on the store.
        on_delay()
        store.wait([f"{key}/complete"])
