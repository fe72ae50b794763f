"""Makes the shards of stage 3 honour `.data =`, and raise where they would pass for whole tensors.

DTensor's operations return plain DTensors, so a subclass would be lost at the first `.detach()` or
`.cpu()`. The mesh is not: DTensor's own methods are wrapped, and act on tensors of our mesh alone.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from sharded_optim._torch import fsdp_patches as fsdp
from sharded_optim._torch.tensors import local_of
from sharded_optim.integrations.whole_weights import own_part
from sharded_optim.quant.weight import QuantizedWeight

_MESH_NAMES = ("stage_3",)
_TORCHS_DATA: Any = Tensor.data


def make_mesh(device: torch.device) -> DeviceMesh:
    _wrap_dtensor()
    return init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=_MESH_NAMES)


@cache
def _wrap_dtensor() -> None:
    kind: Any = DTensor
    kind.data = property(_TORCHS_DATA.__get__, _on_our_mesh(_TORCHS_DATA.__set__, _set_data))
    kind.__reduce_ex__ = _on_our_mesh(kind.__reduce_ex__, _refuse_pickling)
    kind.backward = _on_our_mesh(kind.backward, _backward)
    for name in ("storage", "numpy", "tolist"):  # safetensors asks for the first.
        setattr(kind, name, _on_our_mesh(getattr(kind, name), partial(_refuse_reading, name)))


def _on_our_mesh(original: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def method(tensor: DTensor, *args: Any, **kwargs: Any) -> Any:
        is_ours = tensor.device_mesh.mesh_dim_names == _MESH_NAMES
        return (partial(ours, original) if is_ours else original)(tensor, *args, **kwargs)

    return method


@torch.no_grad()
def _set_data(_: Any, shard: DTensor, values: Tensor) -> None:
    """torch's own setter swaps only the wrapper, and leaves the local tensor as it was."""
    if (values.shape, values.dtype) != (shard.shape, shard.dtype):
        raise RuntimeError(
            f"a {shard.dtype} tensor of shape {tuple(shard.shape)} cannot become {values.dtype} "
            f"{tuple(values.shape)} at stage 3: cast or resize the model before it is sharded"
        )
    local = local_of(shard)
    if isinstance(values, DTensor):
        part = local_of(values.redistribute(shard.device_mesh, shard.placements))
    else:
        part = local_of(own_part(values, shard))
    if isinstance(local, QuantizedWeight):
        local.detach().copy_(part)
    elif part.device != local.device or not part.is_set_to(local):  # As after `.data += x`.
        # New memory, since the script may keep the former `.data` to put it back later.
        local.data = part.to(local.device, copy=True, memory_format=torch.contiguous_format)
        fsdp.follow_new_memory([shard])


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
