"""Muon, with AdamW for the tensors that it does not take."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from sharded_optim.engine import parameters
from sharded_optim.engine.rule import Group, Rule
from sharded_optim.optimizers.adam.rule import ADAMS_DEFAULTS, AdamRule
from sharded_optim.optimizers.anatomy import Heads, module_and_params
from sharded_optim.optimizers.base import Footprint, ShardedOptimizer
from sharded_optim.optimizers.muon.choice import Cut, MatrixChooser, module_behind
from sharded_optim.optimizers.muon.newton_schulz import Triple
from sharded_optim.optimizers.muon.rule import MuonRule
from sharded_optim.optimizers.muon.schedule import WAVE_ELEMENTS
from sharded_optim.optimizers.record import Rates, RuleRecord
from sharded_optim.optimizers.saved_forms import with_step_counts
from sharded_optim.options import FLOAT_DTYPES, require_choice
from sharded_optim.sharding.slot import Slot

_log = logging.getLogger("sharded_optim")
_AS_ADAMW = {
    **{"amsgrad": False, "l2": 0.0, "bias_correction": True},
    **{"eps_mode": "corrected", "decoupled_weight_decay": True},
}


class RuleDescription(NamedTuple):
    rule: str  # "muon" or "adamw".
    matrices: list[tuple[int, int]]  # The outputs and inputs of each.


class Muon(ShardedOptimizer):
    """Muon (Jordan et al., 2024) for hidden matrices, and AdamW for the rest.

    >>> import torch, sharded_optim as so
    >>> model = torch.nn.TransformerEncoderLayer(32, nhead=4)
    >>> opt = so.Muon(model, lr=0.02, adamw_for=[], matrices={"*in_proj_weight": "qkv"})
    >>> opt.describe_rules()["self_attn.in_proj_weight"]
    RuleDescription(rule='muon', matrices=[(32, 32), (32, 32), (32, 32)])

    The arguments up to `adjust_lr_fn` are `torch.optim.Muon`'s. A group may set `use_muon`.
    One that does not is divided into a group for each rule, and may have an `adamw` of its own.

    Args:
        model_or_params: a module's embeddings, output head and routers get AdamW, as do all
            tensors with under two dimensions. If it cannot be told what a matrix is, it raises.
        ns_coefficients: three numbers, or a list with a triple for each step.
        ns_dtype: of the products. The default is bf16 on a GPU and fp32 on a CPU.
        adamw: its `lr`, `betas`, `eps` and `weight_decay`. The rate and the decay default to
            Muon's, and the others to torch's.
        params: with a module, the parameters or groups to train. The default is all.
        adamw_for: the names, which may hold `*`, of all embeddings and heads that are not found
            otherwise. With it, even if it is empty, the remaining matrices count as hidden.
        matrices: maps names, which may hold `*`, to how their outputs are divided: "qkv",
            "heads", a number of equal parts, a list of sizes, or "whole". The first match wins.
        n_heads, n_kv_heads, head_dim: for attention that the model does not describe.

    The other keywords are `AdamW`'s from `max_grad_norm` on. `Precision`'s `exp_avg` is also the
    format of the momentum.
    """

    def __init__(
        self,
        model_or_params: nn.Module | ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Triple | Sequence[Triple] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        ns_dtype: torch.dtype | None = None,
        adamw: Mapping[str, Any] | None = None,
        *,
        params: ParamsT | None = None,
        adamw_for: Sequence[str] | None = None,
        matrices: Mapping[str, Cut] | None = None,
        n_heads: int | None = None,
        n_kv_heads: int | None = None,
        head_dim: int | None = None,
        **options: Any,
    ) -> None:
        require_choice("ns_dtype", ns_dtype, (None, *FLOAT_DTYPES))
        for key in adamw or ():
            require_choice("a key of adamw", key, ("lr", "betas", "eps", "weight_decay"))
        if params is None and (module := module_behind(model_or_params)) is not None:
            model_or_params, params = module, cast(ParamsT, model_or_params)
        self._module, params = module_and_params(model_or_params, params)
        self._ns_dtype, self._adamw = ns_dtype, ADAMS_DEFAULTS | dict(adamw or {})
        heads = Heads(None, n_heads, n_kv_heads, head_dim)
        self._chooser = MatrixChooser(self._module, heads, matrices or {}, adamw_for)
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        defaults |= {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "eps": eps}
        defaults |= {"ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        self._check_group(defaults | self._adamw | {"use_muon": False})
        super().__init__(params, defaults, **options)

    def describe_rules(self) -> dict[str | int, RuleDescription]:
        """For each parameter, by name or else by number: its rule, and the matrices in it."""
        described: dict[str | int, RuleDescription] = {}
        for slot in self._engine.slots:
            layout, whole = slot.treatment.matrices, slot.split.box.whole
            shapes = list(map(layout.shape_of, layout.boxes(whole))) if layout else []
            described[slot.name or slot.index] = RuleDescription(
                "muon" if layout else "adamw", shapes
            )
        return described

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for group in self._by_rule(param_group):
            super().add_param_group(group)

    def _by_rule(self, group: dict[str, Any]) -> list[dict[str, Any]]:
        if "use_muon" in group or isinstance(group["params"], set):  # torch refuses a set.
            return [group if group.get("use_muon", True) else self._adamw | group]
        group = dict(group)
        own = group.pop("adamw", {})
        entries = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        if self._module is not None:
            entries = parameters.named_by(self._module, entries)
        hidden, others, names = list[Any](), list[Any](), list[str | None]()
        for entry in entries:
            name, param = entry if isinstance(entry, tuple) else (None, entry)
            is_hidden = not isinstance(param, Tensor) or self._chooser.is_hidden(param, name)
            (hidden if is_hidden else others).append(entry)
            if is_hidden and isinstance(param, Tensor):
                names.append(name)
        self._chooser.require_no_guess(names)
        groups = []
        if hidden or not others:
            groups.append(group | {"params": hidden, "use_muon": True})
        if others:  # The group's rate and eps are meant for Muon, and its decay for both.
            shared = {key: group[key] for key in ("weight_decay", "betas") if key in group}
            rest = group | self._adamw | shared | own
            groups.append(rest | {"params": others, "use_muon": False})
        return groups

    def _rule(self, group: Group) -> Rule:
        if group.get("use_muon", True):
            return MuonRule(group, self._ns_dtype)
        return AdamRule({**group, **_AS_ADAMW})

    def _characterize(self, slots: Sequence[Slot]) -> None:
        names = self._from_all_ranks([str(slot.name) for slot in slots])
        taken = [slot for slot in slots if self.param_groups[slot.group]["use_muon"]]
        for slot, matrices in self._chooser.choose(taken, chain.from_iterable(names)).items():
            slot.treat(matrices=matrices)
        _log.info("Muon takes %d tensors, and AdamW %d", len(taken), len(slots) - len(taken))

    def _footprint(self, slots: Sequence[Slot]) -> Footprint:
        """A wave in bf16: as fragments, as matrices, twice each way, and twice as products."""
        self._characterize(slots)
        sizes = [slot.numel for slot in slots if slot.treatment.matrices]
        return Footprint(on_each_device=8 * 2 * min(sum(sizes), max([WAVE_ELEMENTS, *sizes])))

    def _import(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        pairs = zip(self.param_groups, state_dict["param_groups"], strict=False)
        for number, (ours, theirs) in enumerate(pairs):
            if theirs.get("use_muon", ours["use_muon"]) != ours["use_muon"]:
                raise ValueError(f"group {number} was saved with use_muon={theirs['use_muon']}")
        return with_step_counts(state_dict, (*MuonRule.fields, *AdamRule.fields))


def _keywords_for(betas: Any, eps: float, **options: Any) -> dict[str, Any]:
    """A trainer has one rate, so Muon's steps get the size of AdamW's."""
    adamw = {"betas": betas, "eps": eps, **(options.get("adamw") or {})}
    return {"adjust_lr_fn": "match_rms_adamw", **options, "adamw": adamw}


MUON = RuleRecord(
    "muon",
    Muon,
    Rates(1e-4, 3e-3, 1e-2),
    ADAMS_DEFAULTS | {"momentum": 0.95, "adamw_for": []},  # A language model names its head.
    takes_model=True,
    replaces=("torch.Muon",),
    why_not_flat="is run on whole tensors",
    keywords_for=_keywords_for,
)
