"""Gives code that writes files whole weights on the host, where all of them fit."""

from __future__ import annotations

import copy
import sys
from collections.abc import Hashable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from sharded_optim.streams import files
from sharded_optim.weights.tensor import DividedWeight


@torch.no_grad()
def on_host(entries: dict[str, Any]) -> dict[str, Any]:
    """Returns them with plain copies for the divided ones, and with tied ones still tied.

    Those of weights that live in files lie in a file too. Any rank may call it alone.
    """
    divided = {name: t for name, t in entries.items() if isinstance(t, DividedWeight)}
    distinct = {view_key(tensor): tensor for tensor in divided.values()}
    homes = (t.source.shard.residence for t in divided.values() if t.source.shard is not None)
    residence = next((home for home in homes if home and home.directory), None)
    requests = [(tensor.numel(), tensor.dtype) for tensor in distinct.values()]
    rooms = iter(residence.allocate(requests) if residence else ())
    copies: dict[Hashable, Tensor] = {}
    for key, tensor in distinct.items():
        room = next(rooms) if residence else torch.empty(tensor.numel(), dtype=tensor.dtype)
        copies[key] = room.view(tensor.shape).copy_(tensor)
        files.let_go(room)
    whole = copy.copy(entries)  # A state dict keeps its type, and its modules' versions.
    whole.update({name: copies[view_key(tensor)] for name, tensor in divided.items()})
    return whole


def view_key(tensor: DividedWeight) -> Hashable:
    """Equal for the ends of a tie, which a state dict has as separate tensors."""
    return tensor.source, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def have_transformers_save_whole_weights() -> None:
    """`save_pretrained` asks for every weight's address, which would bring all to the device."""
    modeling: Any = sys.modules.get("transformers.modeling_utils")
    if modeling is None or hasattr(save := modeling.PreTrainedModel.save_pretrained, "gathers"):
        return

    @wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        is_divided = any(isinstance(param, DividedWeight) for param in model.parameters())
        if is_divided and len(args) < 3 and not getattr(model, "_hf_peft_config_loaded", False):
            is_main = args[1] if len(args) > 1 else kwargs.get("is_main_process", True)
            writes = getattr(model, "should_save_on_this_rank", bool)(is_main)
            if (entries := kwargs.get("state_dict")) is None:
                entries = model.state_dict()
            kwargs["state_dict"] = on_host(entries) if writes else {}
        return save(model, *args, **kwargs)

    vars(save_pretrained)["gathers"] = True
    modeling.PreTrainedModel.save_pretrained = save_pretrained
