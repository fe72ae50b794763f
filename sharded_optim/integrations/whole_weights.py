"""Lets code that knows only whole weights save and load a model made of DTensors."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from sharded_optim.quant.weight import QuantizedWeight


def is_split(model: nn.Module) -> bool:
    return any(hasattr(param, "device_mesh") for param in model.parameters())


def gather(model: nn.Module, keep: bool, only_trained: bool = False) -> dict[str, Tensor]:
    """Collective. Ranks that `keep` them get them in host memory, with tied weights still tied.

    Quantized weights come as their values.
    """
    gathered: dict[int, Tensor] = {}
    entries = model.state_dict(keep_vars=True)
    entries = {name: t for name, t in entries.items() if not only_trained or t.requires_grad}
    for key, tensor in {id(tensor): tensor for tensor in entries.values()}.items():
        whole = tensor.detach()
        if hasattr(whole, "device_mesh"):
            # An offloaded shard is on the host, where NCCL cannot reach it.
            whole = whole.to(whole.device_mesh.device_type).full_tensor()
        if keep and isinstance(whole, QuantizedWeight):
            whole = whole.dequantize().to(whole.dtype)
        if keep:
            gathered[key] = whole.cpu()
    return {name: gathered[id(tensor)] for name, tensor in entries.items()} if keep else {}


def accept_on_load(model: nn.Module) -> None:
    """Make `load_state_dict` take this rank's part of each whole tensor. It sends nothing."""
    model.register_load_state_dict_pre_hook(_take_own_parts)


def _take_own_parts(model: nn.Module, entries: dict[str, Any], prefix: str, *_: Any) -> None:
    from torch.distributed.tensor import DTensor, distribute_tensor

    for name, param in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        whole = entries.get(name)
        if isinstance(param, DTensor) and whole is not None and not isinstance(whole, DTensor):
            part = distribute_tensor(whole, param.device_mesh, param.placements, src_data_rank=None)
            entries[name] = part.to(param.device)
