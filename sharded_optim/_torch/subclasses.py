"""What a tensor subclass needs to be made, and to understand the operations that reach it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from sharded_optim._torch.autograd import move_hooks
from sharded_optim._torch.tensors import as_dtensor_like

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
as_plain_tensors = torch._C.DisableTorchFunctionSubclass
make_wrapper: Any = torch.Tensor._make_wrapper_subclass
TO_COPY, READ_SCALAR = torch.ops.aten._to_copy.default, torch.ops.aten._local_scalar_dense.default


def name_of(operation: Any) -> str:
    return operation._opname


def schema_of(operation: Any) -> Any:
    return operation._schema


def written_by(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operation writes to. Collectives do so without saying it."""
    if operation.namespace == "c10d":
        return tree_leaves(args)
    arguments = operation._schema.arguments
    given = dict(zip((a.name for a in arguments), args, strict=False)) | kwargs
    return tree_leaves(
        [given.get(a.name) for a in arguments if a.alias_info and a.alias_info.is_write]
    )


def allow_foreach(kind: Any) -> None:
    """torch's clipping otherwise calls a tensor subclass once for each gradient."""
    from torch.utils._foreach_utils import _foreach_supported_types

    _foreach_supported_types.append(kind)


def is_one_call_a_tensor(foreach: Any, args: Sequence[Any]) -> bool:
    """Some foreach operations begin with a number, or take their scalars as one tensor."""
    return isinstance(args[0], list | tuple) and not any(
        argument.name == "scalars" and isinstance(given, torch.Tensor)
        for argument, given in zip(foreach._schema.arguments, args, strict=False)
    )


def forbid_raw_pointers(wrapper: Any) -> Any:
    """An extension that asks for its address then raises, where it would get a null pointer."""
    torch._C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def become(param: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Makes the very object `param` the tensor `other`, with its own marks, hooks and gradient.

    Returns what it was, which earlier graphs still refer to. Unlike `torch.utils.swap_tensors`, it
    allows weak references.
    """
    is_parameter, grad = isinstance(param, torch.nn.Parameter), param.grad
    grad_dtype, requires_grad = param.grad_dtype, param.requires_grad
    vars(param).update(vars(other), _is_param=is_parameter)
    torch._C._swap_tensor_impl(param, other)
    param.__class__, other.__class__ = type(other), torch.Tensor
    other.grad = None
    param.requires_grad_(requires_grad)
    if grad_dtype != param.dtype:
        param.grad_dtype = grad_dtype
    param.grad = grad if grad is None else grad.to(param.device)
    move_hooks(param, param)  # Autograd has kept them with the former tensor.
    return other


def replace_local(dtensor: Any, local: torch.Tensor) -> None:
    """Gives a DTensor another part for this rank. One on the meta device gets the part's device."""
    if dtensor.device != local.device:
        moved = as_dtensor_like(local, dtensor).detach().requires_grad_(dtensor.requires_grad)
        torch._C._swap_tensor_impl(dtensor, moved)
        move_hooks(dtensor, dtensor)
    dtensor._local_tensor = local
