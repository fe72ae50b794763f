"""LoRA-Pro."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from sharded_optim.hyperparameters import Betas, Group
from sharded_optim.layout.slot import Slot
from sharded_optim.lora import pairs
from sharded_optim.lora.products import Products
from sharded_optim.lora.updater import FactorUpdater, FullUpdater
from sharded_optim.optimizer import ShardedOptimizer
from sharded_optim.options import require_choice
from sharded_optim.rules.lora_pro import X_MODES
from sharded_optim.sharding.gathered import put_shards_back

# In a state dict: that of the products' moments.
_PRODUCTS = "lora_products"


class LoRAPro(ShardedOptimizer):
    """LoRA-Pro (Wang et al., 2025): LoRA's factors move so that their product follows AdamW.

    >>> import torch, sharded_optim as so
    >>> a, b = torch.nn.Parameter(torch.randn(2, 16)), torch.nn.Parameter(torch.zeros(24, 2))
    >>> opt = so.LoRAPro([(a, b, 2.0)], lr=1e-4)
    >>> (b @ a).sum().backward()
    >>> opt.step(); opt.state_bytes() == 2 * 4 * 24 * 16
    True

    Args:
        model: a PEFT model, or `(A, B, scale)` triples with A `[rank, in]` and B `[out, rank]`.
        params: the parameters or groups to train. The default is all of the model's, or the
            factors. Those that are in no pair get AdamW.
        x_mode: how a change is divided between the factors: "sylvester", "symmetry", "zero" or
            "zero_in".
        moments: "full" keeps Adam's moments for each product, which takes as much state as full
            fine-tuning. "factor" runs AdamW on the factors' adjusted gradients.

    The other keywords are `AdamW`'s, without `l2` and `amsgrad`.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[tuple[Tensor, Tensor, float]],
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        params: ParamsT | None = None,
        x_mode: str = "sylvester",
        moments: str = "full",
        bias_correction: bool = True,
        eps_mode: str = "corrected",
        **options: Any,
    ) -> None:
        require_choice("x_mode", x_mode, X_MODES)
        require_choice("moments", moments, ("full", "factor"))
        self._x_mode = x_mode
        self._updater_type = FullUpdater if moments == "full" else FactorUpdater
        every: list[Tensor]
        if isinstance(model, nn.Module):
            put_shards_back(model)
            self._module, self._listed, every = model, [], list(model.parameters())
        else:
            self._listed = pairs.as_listed(model)
            every = list(dict.fromkeys(factor for a, b, *_ in self._listed for factor in (a, b)))
        defaults: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "bias_correction": bias_correction}
        defaults |= {"eps_mode": eps_mode, "l2": options.pop("l2", 0.0)}
        defaults |= {"amsgrad": options.pop("amsgrad", False)}
        super().__init__([{"params": every}] if params is None else params, defaults, **options)

    def state_bytes(self) -> int:
        return super().state_bytes() + sum(annex.state_bytes() for annex in self._annexes())

    def preinitialize(self) -> None:
        super().preinitialize()
        for annex in self._annexes():
            annex.preinitialize()

    def offload_state(self, params: Tensor | Iterable[Tensor] | None = None) -> None:
        """As `AdamW`'s. A product's moments go with its B."""
        self._move_state(params, away=True)

    def reload_state(self, params: Tensor | Iterable[Tensor] | None = None) -> None:
        self._move_state(params, away=False)

    def consolidate_state_dict(self, to: int = 0) -> None:
        super().consolidate_state_dict(to)
        for annex in self._annexes():
            annex.consolidate_state_dict(to)

    def _move_state(self, params: Tensor | Iterable[Tensor] | None, away: bool) -> None:
        slots = self._engine.slots_of(params)
        for annex in self._annexes():
            own = [annex.slot_of[slot] for slot in slots if slot in annex.slot_of]
            annex._engine.move_state(own, away)
        self._engine.move_state(slots, away)

    def _annexes(self) -> list[Products]:
        updater = self._engine.updater
        return [updater.products] if isinstance(updater, FullUpdater) else []

    def _rule_options(self, group: Group) -> Group:
        if group["l2"] or group["amsgrad"]:
            raise ValueError("LoRAPro has neither l2 nor amsgrad: use weight_decay, or AdamW")
        if {"x_mode", "moments"} & group.keys():
            raise ValueError("x_mode and moments cannot be set for a group: pass them to LoRAPro")
        return {**group, "decoupled_weight_decay": True}

    def _characterize(self, slots: Sequence[Slot]) -> None:
        engine, updater = self._engine, cast(FactorUpdater, self._engine.updater)
        triples = self._listed if self._module is None else pairs.in_model(self._module)
        with engine.everyone.failing_together(ValueError):
            self._new_pairs = found = pairs.among(slots, triples)
            if not (updater.pairs or any(pair.b.param.requires_grad for pair in found)):
                raise ValueError(
                    "LoRAPro found no pair of trainable LoRA factors among the parameters: pass a "
                    "PEFT model with an active LoRA adapter, or (A, B, scale) triples"
                )
            facts: dict[str, object] = {"x_mode": self._x_mode, "moments": updater.rule}
            facts |= {f"the pair of {p.b.label}": (p.a.index, p.scale()) for p in found}
        engine.everyone.require_equal(facts, "Build the same model and optimizer on each")
        for a, b, _ in found:
            a.has_moments = b.has_moments = not isinstance(updater, FullUpdater)

    def _admit(self, first_group: int) -> None:
        super()._admit(first_group)
        updater, found = cast(FactorUpdater, self._engine.updater), self._new_pairs
        if not updater.pairs:
            has_fp64 = any(pair.b.dtype == torch.float64 for pair in found)
            updater.x_mode = self._x_mode
            updater.dtype = torch.float64 if has_fp64 else torch.float32
            if isinstance(updater, FullUpdater):
                updater.products = Products(self._engine, found, updater.dtype)
        elif found and isinstance(updater, FullUpdater):
            updater.products.add_pairs(found)
        updater.pairs = [*updater.pairs, *found]

    def _export(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        for annex in self._annexes():
            state_dict[_PRODUCTS] = annex.state_dict()
        return state_dict

    def _read_state_dict(self, state_dict: dict[str, Any]) -> Callable[[], None]:
        if (_PRODUCTS in state_dict) != bool(self._annexes()):
            saved = "with" if _PRODUCTS in state_dict else "without"
            raise ValueError(
                f'this state dict was saved {saved} moments="full": load it into an optimizer '
                "with the moments that saved it"
            )
        loads = [super()._read_state_dict(state_dict)]
        loads += [annex._read_state_dict(state_dict[_PRODUCTS]) for annex in self._annexes()]

        def load_all() -> None:
            for load in loads:
                load()

        return load_all
