"""What a tensor subclass needs to be made, and to understand the operations that reach it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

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
