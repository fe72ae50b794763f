"""The types that an "optimizer" block can name: the catalogue's rules, and some of torch's."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import create_model
from torch import nn

from sharded_optim.integrations.deepspeed.config.fields import (
    Amount,
    Beta,
    Count,
    Section,
    Unsupported,
    because,
)
from sharded_optim.optimizers.adam.optimizer import Adam, AdamW
from sharded_optim.optimizers.anatomy import KEYS, QUERIES, VALUES, role_of
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.catalogue import RULES
from sharded_optim.optimizers.lamb.optimizer import Lamb
from sharded_optim.optimizers.lamb.rule import in_our_names
from sharded_optim.optimizers.muon.optimizer import Muon
from sharded_optim.optimizers.wrapped.optimizer import shard

_TORCHS = "Adadelta", "Adafactor", "Adagrad", "Adamax", "NAdam", "RAdam", "RMSprop"
_TORCHS_HINTS = "foreach", "fused", "capturable", "differentiable"
_NO_KEYS = "params", "maximize", "eps_mode", *_TORCHS_HINTS


class OptimizerSpec(NamedTuple):
    name: str  # Its name in the catalogue, if it is there.
    optimizer: Callable[..., ShardedOptimizer]
    hyperparameters: dict[str, Any]  # Keywords of that class.
    takes_model: bool = False  # Then it takes its parameters as `params=`.

    def build(self, model: nn.Module, params: Any, **options: Any) -> ShardedOptimizer:
        params = list(model.named_parameters() if params is None else params)
        params = [in_our_names(entry) if isinstance(entry, dict) else entry for entry in params]
        keywords = self.hyperparameters | options
        construct: Any = self.optimizer
        if self.takes_model:
            return construct(model, params=params, **keywords)
        return construct(params, **keywords)


class OptimizerParams(Section):
    """A params block. Those that are written out here have DeepSpeed's defaults and meanings."""

    rule_name: ClassVar[str]

    lr: Amount = 1e-3
    weight_decay: Amount = 0.0

    unsupported: ClassVar = {
        "max_grad_norm": Unsupported("DeepSpeed refuses it too: use gradient_clipping"),
        "amsgrad": Unsupported("only Adam and AdamW have it"),
        "maximize": Unsupported("the loss is minimised: negate it"),
    }

    def rule(self, name: str) -> OptimizerSpec:
        rule = RULES[self.rule_name]
        return OptimizerSpec(rule.name, rule.optimizer, self.model_dump(), rule.takes_model)


class TwoMomentParams(OptimizerParams):
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Amount = 1e-8
    bias_correction: bool = True


class AdamParams(TwoMomentParams):
    amsgrad: bool = False
    adam_w_mode: bool = True
    torch_adam: bool = False

    no_effect = {  # noqa: RUF012
        **because("the update is always fused", "foreach fused set_grad_none"),
        "fp32_optimizer_states": "sharded_optim.precision chooses the formats of the state",
    }

    def rule(self, name: str) -> OptimizerSpec:
        keywords = self.model_dump(exclude={"adam_w_mode", "torch_adam"})
        is_decoupled = self.adam_w_mode or name == "adamw"
        if self.torch_adam and is_decoupled and "weight_decay" not in self.model_fields_set:
            keywords["weight_decay"] = 0.01  # DeepSpeed then builds torch's AdamW.
        kind = AdamW if is_decoupled else Adam
        return OptimizerSpec(kind.__name__.lower(), kind, keywords)


class LambParams(TwoMomentParams):
    eps_inside_sqrt: bool = False
    max_coeff: Amount = 10.0
    min_coeff: Amount = 0.01

    def rule(self, name: str) -> OptimizerSpec:
        return OptimizerSpec(
            name, Lamb, {"variant": "deepspeed", **in_our_names(self.model_dump())}
        )


class LionParams(OptimizerParams):
    rule_name = "lion"
    betas: tuple[Beta, Beta] = (0.9, 0.999)  # DeepSpeed's, and not the paper's.

    no_effect = {  # noqa: RUF012
        "set_grad_none": "gradients are freed after each step",
        "fp32_optimizer_states": "sharded_optim.precision chooses the formats of the state",
    }


class MuonParams(OptimizerParams):
    lr: Amount = 0.02
    muon_lr: Amount | None = None
    adam_lr: Amount | None = None
    momentum: Beta = 0.95
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: Amount = 1e-10
    per_head_muon: bool = False
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None

    no_effect = {  # noqa: RUF012
        "ns_method": "both of its forms compute the same, and the plain one is used",
        "torch_adam": "the update is always fused",
    }
    unsupported: ClassVar = OptimizerParams.unsupported | {
        "adam_w_mode": Unsupported("beside Muon the decay is decoupled", lambda value: not value)
    }

    def rule(self, name: str) -> OptimizerSpec:
        shared = self.lr if "lr" in self.model_fields_set else 3e-4
        adam_lr = shared if self.adam_lr is None else self.adam_lr
        keywords = self.model_dump(
            include={"momentum", "weight_decay", "per_head_muon", "adjust_lr_fn"}
        )
        keywords["lr"] = self.lr if self.muon_lr is None else self.muon_lr
        keywords["adamw"] = {"lr": adam_lr, "betas": self.betas, "eps": self.eps}
        return OptimizerSpec(name, _muon_as_in_deepspeed, keywords, takes_model=True)


def _muon_as_in_deepspeed(
    model: nn.Module, params: list[Any], per_head_muon: bool, **options: Any
) -> ShardedOptimizer:
    matrices = {name: param for name, param in model.named_parameters() if param.ndim == 2}
    by_head = [name for name in matrices if role_of(name) in QUERIES | KEYS | VALUES]
    if per_head_muon and (not by_head or "kv_b_proj" in map(role_of, matrices)):
        raise ValueError(
            "per_head_muon needs separate query, key and value projections: pass "
            "optimizer=sharded_optim.Muon(model, matrices=...) to divide this model's"
        )
    # A group's own options hold for both of its halves.
    groups = [
        {**entry, "adamw": {key: entry[key] for key in ("lr", "eps") if key in entry}}
        if isinstance(entry, dict) and "use_muon" not in entry
        else entry
        for entry in params
    ]
    cuts = dict.fromkeys(by_head if per_head_muon else (), "heads")
    return Muon(model, params=groups, matrices=cuts, **options)


class TorchsParams(OptimizerParams):
    """The params block of a class in `torch.optim` for which we have no rule."""

    def rule(self, name: str) -> OptimizerSpec:
        kind = getattr(torch.optim, self.rule_name)
        return OptimizerSpec(name, partial(shard, kind), self.model_dump())


def _keys_of(kind: type[torch.optim.Optimizer]) -> dict[str, Any]:
    """A key for each option of its constructor, of its default's type or else its annotation's."""
    types = {bool: bool, int: Amount, float: Amount, tuple: tuple[Amount | None, Amount]}
    _, *options = inspect.signature(kind, eval_str=True).parameters.values()
    keys = {}
    for option in options:
        if option.default is not option.empty and option.name not in _NO_KEYS:
            annotated = Count | None if option.annotation == int | None else option.annotation
            wanted = types.get(type(option.default), annotated)
            if option.name == "betas":
                wanted = tuple[Beta, Beta]
            keys[option.name] = wanted, option.default
    return keys


@cache
def _derived_params(name: str, kind: type[torch.optim.Optimizer]) -> type[OptimizerParams]:
    base = OptimizerParams if name in RULES else TorchsParams
    section: Any = create_model(f"{kind.__name__}Params", __base__=base, **_keys_of(kind))
    section.rule_name = name
    section.no_effect = dict.fromkeys(_TORCHS_HINTS, "it changes no result")
    return section


_DEEPSPEEDS: dict[str, type[OptimizerParams]] = {"adam": AdamParams, "adamw": AdamParams}
_DEEPSPEEDS |= {"lamb": LambParams, "lion": LionParams, "muon": MuonParams}


def optimizer_types() -> dict[str, type[OptimizerParams]]:
    """The params block of each type, by its name in lower case and without "-"."""
    kinds = {name: rule.optimizer for name, rule in RULES.items() if name not in _DEEPSPEEDS}
    kinds |= {name: getattr(torch.optim, name) for name in _TORCHS}
    derived = {name: _derived_params(name, kind) for name, kind in kinds.items()}
    return _DEEPSPEEDS | {name.lower().replace("-", ""): block for name, block in derived.items()}


_COMPRESSES = "it compresses what ranks send, which changes the update: use"
OTHER_OPTIMIZERS = {
    **because(f"{_COMPRESSES} Adam", "onebitadam zerooneadam"),
    "onebitlamb": f"{_COMPRESSES} Lamb",
    **because("DeepSpeed calls it Adam: use that", "fusedadam cpuadam deepspeedcpuadam"),
    **because("DeepSpeed calls it Lion: use that", "fusedlion cpulion deepspeedcpulion"),
    "fusedlamb": "DeepSpeed calls it Lamb: use that",
    **because("use AdamW, with the rates of muP in parameter groups", "muadam muadamw musgd"),
}
