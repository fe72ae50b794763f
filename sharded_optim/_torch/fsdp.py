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


def _groups_of(state: Any) -> list[Any]:
    groups = vars(state).get("_fsdp_param_groups")  # Older releases have only one.
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def fsdp_units() -> dict[int, FsdpUnit]:
    """By the ids of their parameters, on which FSDP2 leaves no mark."""
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    units: dict[int, FsdpUnit] = {}
    for reference in list(_module_state_mapping.values()):
        if not isinstance(state := reference(), FSDPState):
            continue
        try:
            for group in _groups_of(state):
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


@torch.no_grad()
def follow_modules(model: torch.nn.Module) -> None:
    """Makes FSDP2 gather from the parameters that were put into the modules after it split them.

    It has an entry for each end of a tie that was made then, and pads uneven rows anew for each.
    All but the last would go on gathering the values that they started with.
    """
    units: Any = (module for module in model.modules() if hasattr(module, "_get_fsdp_state"))
    states = dict.fromkeys(unit._get_fsdp_state() for unit in units)
    params = [p for state in states for group in _groups_of(state) for p in group.fsdp_params]
    for param in params:
        param.reset_sharded_param()
    memory = {id(param.sharded_param): param._sharded_param_data for param in params}
    for param in params:
        param._sharded_param_data = memory[id(param.sharded_param)]
