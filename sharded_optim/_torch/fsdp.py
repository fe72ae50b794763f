"""Finds the parameters that FSDP2 has sharded."""

from __future__ import annotations

from typing import Any

import torch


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
