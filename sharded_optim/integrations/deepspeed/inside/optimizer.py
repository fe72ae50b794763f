"""The optimizer that DeepSpeed's ZeRO wraps, and steps once for each of its flat partitions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sharded_optim.engine import parameters
from sharded_optim.integrations.deepspeed.inside import state as saved_state
from sharded_optim.integrations.deepspeed.inside.boundaries import require_true_boundaries
from sharded_optim.integrations.deepspeed.inside.fragments import Fragments
from sharded_optim.integrations.deepspeed.inside.zero import full_shape, recover_layouts
from sharded_optim.offload.offloader import Offloader
from sharded_optim.optimizers.detached import Detached
from sharded_optim.optimizers.lamb.rule import TrustRatios
from sharded_optim.options import Sharding
from sharded_optim.sharding.topology import Topology


class PartitionOptimizer(torch.optim.Optimizer):
    """It is built on the model's parameters. DeepSpeed then swaps them for flat partitions, and
    around each call leaves in `param_groups` only those that the call is about."""

    backend: str  # The one in use: "triton", "cpu" or "reference".

    def __init__(self, rule: Detached, model: nn.Module) -> None:
        self._rule, self._facts = rule, rule.facts()
        self._wholes = rule.describe(
            {param: name for name, param in model.named_parameters()}, full_shape
        )
        self._fragments: dict[Tensor, Fragments] = {}
        for group in rule.param_groups:
            group.pop("param_names", None)  # They would not be those of the partitions.
        super().__init__(rule.param_groups, rule.defaults)

    def attach(self, zero: Any) -> None:
        """Collective. Find our parameters in the partitions of DeepSpeed's optimizer."""
        layouts, setup = recover_layouts(zero), self._rule.setup
        device = layouts[0].flat.device
        # Under DeepSpeed's offload this makes gloo groups, whatever backend its own group has.
        topology = Topology(Sharding(group=zero.dp_process_group), [], device)
        described = {f"parameter {s.index}": parameters.describe(s) for s in self._wholes.values()}
        topology.everyone.require_equal(
            self._facts | described, "Give each the same model and config"
        )
        trained = {
            param: str(slot.name)
            for param, slot in self._wholes.items()
            if param.requires_grad and full_shape(param).numel()
        }
        require_true_boundaries(layouts, trained, topology.everyone)

        offloader = Offloader(None, setup.backend, device)
        self.backend, rule = offloader.backend.name, self._rule.rule_of(self.defaults)
        for layout in layouts:
            members = [self._wholes[piece.param] for piece in layout.pieces]
            self._fragments[layout.flat] = Fragments(
                layout, members, rule, setup.precision, offloader, topology
            )

    def state_bytes(self) -> int:
        """The size of this rank's moments and scales. The fp32 weights are DeepSpeed's."""
        return sum(part.store.nbytes(part.store.fields) for part in self._fragments.values())

    def trust_ratios(self) -> dict[str, float]:
        """Under LAMB, the ratio that each parameter's last update used. It does not communicate."""
        return {
            str(name): ratio
            for part in self._fragments.values()
            for extension in part.stepper.extensions.values()
            if isinstance(extension, TrustRatios)
            for name, ratio in extension.by_parameter().items()
        }

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> None:
        if closure is not None:
            raise ValueError("DeepSpeed's ZeRO takes no closure")
        for group, flat in self._partitions():
            if self.state.get(flat):
                raise RuntimeError(
                    f"{sorted(self.state[flat])} was written into the optimizer's `state`, where "
                    "sharded_optim keeps nothing: load state with engine.load_checkpoint, from a "
                    "checkpoint that is neither elastic nor universal"
                )
            self._fragments[flat].step(self._rule.rule_of(group))

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._fragments:
            raise RuntimeError("DeepSpeed has cut its partitions: give initialize all the groups")
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """This rank's state as it is stored, for each partition. Never communicates."""
        flats = [flat for _, flat in self._partitions()]
        state = {i: saved_state.describe(self._fragments[flat]) for i, flat in enumerate(flats)}
        return {"state": state, "param_groups": super().state_dict()["param_groups"]}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Ours, or that of DeepSpeed's or torch's Adam. It changes nothing if it raises."""
        groups = self._rule.loadable_groups(self.param_groups, state_dict)
        saved = [(group, key) for group in state_dict["param_groups"] for key in group["params"]]
        parts = [self._fragments[flat] for _, flat in self._partitions()]
        entries = [
            saved_state.read(state_dict["state"].get(key, {}), group, part)
            for (group, key), part in zip(saved, parts, strict=True)
        ]
        for its_entries, part in zip(entries, parts, strict=True):
            part.restore(its_entries)
        self._rule.take_over(groups)
        self.state.clear()

    def _partitions(self) -> list[tuple[dict[str, Any], Tensor]]:
        return [(group, flat) for group in self.param_groups for flat in group["params"]]
