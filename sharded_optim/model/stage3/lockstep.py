"""Notices when the ranks of stage 3 have not run the same layers."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import nn

from sharded_optim.model.whole_weights import is_split
from sharded_optim.sharding.communicator import Communicator


class Lockstep:
    """FSDP2 pairs collectives by their order alone. If one rank runs a layer and another rank a
    different one of the same size, their weights and gradients are mixed, and nothing fails.
    """

    def __init__(self, model: nn.Module) -> None:
        layers = [module for module in model.modules() if hasattr(module, "unshard")]
        self._params, self._trace = list(model.parameters()) if layers else [], 0
        for number, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(self._record, number), prepend=True)

    def check(self, comm: Communicator) -> None:
        """Collective. Raises unless all ranks have run the same layers since the last check."""
        if self._params:
            trace, self._trace = self._trace, 0
            used = tuple(param.grad is not None for param in self._params)
            comm.require_equal(
                {"the checksum of the layers that ran": hash((trace, used))},
                "At stage 3 all ranks must run the same layers in the same order: use stage 2",
            )

    def _record(self, number: int, layer: nn.Module, *_: Any) -> None:
        if is_split(layer):  # Within so.gathered it sends nothing, so one rank may run it alone.
            self._trace = hash((self._trace, number))
