"""How code for DeepSpeed moves divided weights off the device, and takes its hooks off."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from sharded_optim.engine.engine import Engine
from sharded_optim.engine.parameters import owner_of
from sharded_optim.offload import queues
from sharded_optim.offload.residence import Residence
from sharded_optim.sharding.slot import Slot
from sharded_optim.weights import dividing


def move_pieces(params: Iterable[Tensor], to_host: bool) -> None:
    """Moves this rank's pieces between the device and the host. Those in files stay there."""
    every = (Slot.alone(param) for param in params)
    slots = [
        s for s in every if s.shard and not (s.shard.residence and s.shard.residence.directory)
    ]
    if slots and (link := queues.link_to(slots[0].device)) is not None:
        dividing.keep_in(Residence(None, link) if to_host else None, slots)
        for owner in {owner_of(slot.param) for slot in slots}:
            if isinstance(owner, Engine):
                owner.follow_moved_weights()


class ParameterOffload:
    """TRL takes DeepSpeed's hooks off the model through this while it generates. We have none.

    As in DeepSpeed, it is also the `optimizer` of an engine that has none. It is therefore false.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.forward_hooks, self.backward_hooks = module, list[Any](), list[Any]()
        vars(module)["ds_external_parameters"] = tuple

    def _register_deepspeed_module(self, module: nn.Module) -> None:
        pass

    def __bool__(self) -> bool:
        return False
