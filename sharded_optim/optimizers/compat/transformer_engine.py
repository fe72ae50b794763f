"""Transformer Engine's FusedAdam."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sharded_optim.engine.rule import Betas, Group, Rule
from sharded_optim.formats.floats import bits_of
from sharded_optim.formats.storage import MASTER_FIELD, Field
from sharded_optim.optimizers.adam.rule import AdamRule
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.scaler import loss_scaled_by
from sharded_optim.options import Precision, require_choice
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.keys import HEADER, OWN_STEPS, TIES_AWAY
from sharded_optim.state.restore import restore_entry
from sharded_optim.state.state_dict_reader import read_own_part
from sharded_optim.state.whole_tensor import StateReader

_MASTERS = {torch.float32: "fp32", torch.float16: "fp16"}
_MOMENTS = {**_MASTERS, torch.bfloat16: "bf16", torch.uint8: "fp8"}


class FusedAdam(ShardedOptimizer):
    """Takes Transformer Engine's arguments, `rounding` as in `Precision`, and `AdamW`'s options
    for the whole optimizer.

    Moments are fp32, bf16, fp16, or `torch.uint8` for fp8, with a scale for each 256 elements and
    not for each tensor. `capturable` only keeps `lr` on the device, and works with every format.
    `use_decoupled_grad` reads and clears `param.decoupled_grad`, of any float type. Unless it is a
    shard, the state dict has decoded values and one `step` a group, the largest of its members'.
    Where they differ, `param_steps` keeps their own counts.
    """

    _shards_by_default = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
        rounding: str = "stochastic",
        **options: Any,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam has no amsgrad: use sharded_optim.AdamW")
        if "precision" in options:
            raise ValueError("FusedAdam takes its precision from exp_avg_dtype and the like")
        require_choice("master_weight_dtype", master_weight_dtype, list(_MASTERS))
        require_choice("exp_avg_dtype", exp_avg_dtype, list(_MOMENTS))
        require_choice("exp_avg_sq_dtype", exp_avg_sq_dtype, list(_MOMENTS))
        master = _MASTERS[master_weight_dtype] if master_weights else "none"
        if store_param_remainders and master == "fp32":
            master = "auto"
        moments = _MOMENTS[exp_avg_dtype], _MOMENTS[exp_avg_sq_dtype]

        self.adam_w_mode, self.capturable = adam_w_mode, capturable
        self.master_weights, self.store_param_remainders = master_weights, master == "auto"
        self.use_decoupled_grad, self.set_grad_none = use_decoupled_grad, set_grad_none
        self._grad_attribute = "decoupled_grad" if use_decoupled_grad else "grad"
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults["bias_correction"] = bias_correction
        precision = Precision(*moments, master, rounding=rounding)
        super().__init__(params, defaults, precision=precision, **options)
        self._keep_rates_on_device()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._is_built:
            self._keep_rates_on_device()

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> Any:
        """With `grad_scaler`, unscale in the update and tell the scaler of an overflow."""
        loss = self._evaluate(closure)
        if grad_scaler is None or not grad_scaler.is_enabled():
            self._step()
        else:
            with loss_scaled_by(grad_scaler, self):
                self._step()
        return loss

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        given = {choice for choice in (set_to_none, self.set_grad_none) if choice is not None}
        if len(given) > 1:
            raise ValueError(
                f"zero_grad(set_to_none={set_to_none}) contradicts "
                f"set_grad_none={self.set_grad_none}"
            )
        super().zero_grad(all(given))

    def get_unscaled_state(self, param: Tensor, state_name: str) -> Tensor:
        """A copy of this rank's part, where it lives: fp32, or an int16 remainder."""
        slot, field = self._find_state(param, state_name)
        stored = self._engine.state.store.fields[slot.index][field].codes
        values = (
            stored if stored.dtype == torch.int16 else self._engine.state.store.decode(slot, field)
        )
        values = values.to(stored.device, copy=True)
        return values if slot.part.is_cut else slot.unflatten(values)

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Store what `get_unscaled_state` returns. A master holds where it rounds to the weight."""
        slot, field = self._find_state(param, state_name)
        store = self._engine.state.store
        step, ties_away = store.steps[slot.index], store.storages[slot.index].master == "remainder"
        restore_entry(read_own_part(unscaled_state, field, slot, int(step), ties_away), slot, store)
        self._engine.state.consolidated = None

    def _find_state(self, param: Tensor, name: str) -> tuple[Slot, Field]:
        (slot,), state = self._engine.slots_of([param]), self._engine.state
        self._engine.take_in_edits()
        if slot.placed and slot.index not in state.store.fields:
            with self._engine.lending.moving():
                state.allocate([slot], self._options(self.param_groups))
        for field in state.store.fields.get(slot.index, ()):
            if field.name == name:
                return slot, field
        raise KeyError(f"{slot.label} has no state named {name!r}")

    def _keep_rates_on_device(self) -> None:
        if self.capturable:
            for group in self.param_groups:
                group["lr"] = torch.as_tensor(
                    group["lr"], dtype=torch.float32, device=self._engine.device
                )

    def _rule(self, group: Group) -> Rule:
        fixed = {"amsgrad": False, "l2": 0.0, "eps_mode": "corrected"}
        return AdamRule({**fixed, **group, "decoupled_weight_decay": self.adam_w_mode})

    def _export(
        self, state_dict: dict[str, Any], is_consolidated: bool, reader: StateReader | None
    ) -> dict[str, Any]:
        state = state_dict["state"]
        is_partial = any(s.part.is_cut or s.split.box.parts > 1 for s in self._engine.slots)
        if not (is_consolidated or is_partial):
            state_dict.pop(HEADER, None)
            for index, entry in state.items():
                param = self._engine.slots[index].param
                decoded = {
                    f.name: self.get_unscaled_state(param, f.name)
                    for f in self._engine.state.store.fields[index]
                }
                state[index] = {"step": entry["step"], **decoded}
        for entry in state.values():
            if entry.pop(TIES_AWAY, False):
                entry[MASTER_FIELD.name] = bits_of(entry[MASTER_FIELD.name]).short()
        for group in state_dict["param_groups"]:
            steps = [int(state[key].pop("step")) if key in state else 0 for key in group["params"]]
            group["step"] = max(steps, default=0)
            if len(set(steps)) > 1:
                group[OWN_STEPS] = steps
        return state_dict
