"""Makes the shards of stage 3 honour `.data =`, and raise where they would pass for whole tensors.

DTensor's operations return plain DTensors, so a subclass would be lost at the first `.detach()` or
`.cpu()`. The mesh is not: DTensor's own methods are wrapped, and act on tensors of our mesh alone.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NoReturn

from torch import Tensor
from torch.distributed.tensor import DTensor

_TORCHS_DATA: Any = Tensor.data


@cache
def patch_dtensors(dim_name: str, set_data: Callable[[DTensor, Tensor], None]) -> None:
    """Acts on the DTensors of meshes whose one dimension has that name."""
    kind: Any = DTensor
    on_ours = partial(_on_mesh, dim_name)
    setter = on_ours(_TORCHS_DATA.__set__, lambda _, shard, values: set_data(shard, values))
    kind.data = property(_TORCHS_DATA.__get__, setter)
    kind.__reduce_ex__ = on_ours(kind.__reduce_ex__, _refuse_pickling)
    kind.backward = on_ours(kind.backward, _backward)
    for name in ("storage", "numpy", "tolist"):  # safetensors asks for the first.
        setattr(kind, name, on_ours(getattr(kind, name), partial(_refuse_reading, name)))


def _on_mesh(
    dim_name: str, original: Callable[..., Any], ours: Callable[..., Any]
) -> Callable[..., Any]:
    @wraps(original)
    def method(tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
        is_ours = tensor.device_mesh.mesh_dim_names == (dim_name,)
        return (partial(ours, original) if is_ours else original)(tensor, *args, **kwargs)

    return method


def _refuse_pickling(*_: Any) -> NoReturn:
    raise RuntimeError(
        "at stage 3 the file would get only this rank's part of each tensor: save the model inside "
        "`with so.gathered(model):`, or call save_16bit_model, save_checkpoint or so.save on every "
        "rank. For the part itself, save the tensor's to_local()"
    )


def _backward(original: Callable[..., Any], loss: DTensor, *args: Any, **kwargs: Any) -> None:
    """A loss is a DTensor if it has a term of shards. Alone, such a term has the right gradient."""
    if _has_plain_leaf(loss):
        raise RuntimeError(
            "the loss has a term that was computed from the shards of stage 3: call full_tensor() "
            "on that term, on every rank, before adding it to the loss"
        )
    original(loss, *args, **kwargs)


def _has_plain_leaf(loss: Tensor) -> bool:
    seen, waiting = set[Any](), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            if not isinstance(getattr(node, "variable", loss), DTensor):
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


def _refuse_reading(name: str, *_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        f"at stage 3 a rank has only a part of this tensor, so it has no {name}(): read or save "
        "the weights inside `with so.gathered(model):`, or call full_tensor() on every rank"
    )
