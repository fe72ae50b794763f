"""The types that an "optimizer" block can name, with DeepSpeed's defaults and meanings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

from torch import nn

from sharded_optim.config.fields import Amount, Beta, Count, Section, Unsupported, because
from sharded_optim.optimizers.adam.optimizer import Adam, AdamW
from sharded_optim.optimizers.adam_mini.optimizer import AdamMini
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.lamb.optimizer import Lamb
from sharded_optim.optimizers.lion.optimizer import Lion
from sharded_optim.optimizers.lora_pro.optimizer import LoRAPro
from sharded_optim.optimizers.sgd.optimizer import SGD

_COEFFICIENTS = {"max_coeff": "max_trust_ratio", "min_coeff": "min_trust_ratio"}


class Rule(NamedTuple):
    name: str  # Its key in OPTIMIZERS.
    optimizer: type[ShardedOptimizer]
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


def in_our_names(group: Mapping[str, Any]) -> dict[str, Any]:
    return {_COEFFICIENTS.get(key, key): value for key, value in group.items()}


class OptimizerParams(Section):
    lr: Amount = 1e-3
    weight_decay: Amount = 0.0

    unsupported: ClassVar = {
        "max_grad_norm": Unsupported("DeepSpeed refuses it too: use gradient_clipping"),
        "amsgrad": Unsupported("only Adam and AdamW have it"),
        "maximize": Unsupported("the loss is minimised: negate it"),
    }

    def rule(self, name: str) -> Rule:
        raise NotImplementedError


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

    def rule(self, name: str) -> Rule:
        keywords = self.model_dump(exclude={"adam_w_mode", "torch_adam"})
        is_decoupled = self.adam_w_mode or name == "adamw"
        if self.torch_adam and is_decoupled and "weight_decay" not in self.model_fields_set:
            keywords["weight_decay"] = 0.01  # DeepSpeed then builds torch's AdamW.
        return Rule(name, AdamW if is_decoupled else Adam, keywords)


class LambParams(TwoMomentParams):
    eps_inside_sqrt: bool = False
    max_coeff: Amount = 10.0
    min_coeff: Amount = 0.01

    def rule(self, name: str) -> Rule:
        return Rule(name, Lamb, {"variant": "deepspeed", **in_our_names(self.model_dump())})


class AdamMiniParams(TwoMomentParams):
    dim: Count | None = None
    n_heads: Count | None = None
    n_kv_heads: Count | None = None
    head_dim: Count | None = None
    blocks: dict[str, str] | None = None

    def rule(self, name: str) -> Rule:
        return Rule(name, AdamMini, self.model_dump(), takes_model=True)


class LoRAProParams(TwoMomentParams):
    x_mode: Literal["sylvester", "symmetry", "zero", "zero_in"] = "sylvester"
    moments: Literal["full", "factor"] = "full"

    def rule(self, name: str) -> Rule:
        return Rule(name, LoRAPro, self.model_dump(), takes_model=True)


class LionParams(OptimizerParams):
    betas: tuple[Beta, Beta] = (0.9, 0.999)  # DeepSpeed's, and not the paper's.

    no_effect = {  # noqa: RUF012
        "set_grad_none": "gradients are freed after each step",
        "fp32_optimizer_states": "sharded_optim.precision chooses the formats of the state",
    }

    def rule(self, name: str) -> Rule:
        return Rule(name, Lion, self.model_dump())


class SGDParams(OptimizerParams):
    momentum: Amount = 0.0
    dampening: Amount = 0.0
    nesterov: bool = False

    no_effect = because("the update is always fused", "foreach fused")

    def rule(self, name: str) -> Rule:
        return Rule(name, SGD, self.model_dump())


# By name in lower case, without "-", "_" and spaces.
OPTIMIZERS: dict[str, type[OptimizerParams]] = {
    "adam": AdamParams,
    "adamw": AdamParams,
    "lamb": LambParams,
    "adammini": AdamMiniParams,
    "lorapro": LoRAProParams,
    "lion": LionParams,
    "sgd": SGDParams,
}

_COMPRESSES = "it compresses what ranks send, which changes the update: use"
OTHER_OPTIMIZERS = {
    **because(f"{_COMPRESSES} Adam", "onebitadam zerooneadam"),
    "onebitlamb": f"{_COMPRESSES} Lamb",
    **because("DeepSpeed calls it Adam: use that", "fusedadam cpuadam deepspeedcpuadam"),
    **because("DeepSpeed calls it Lion: use that", "fusedlion cpulion deepspeedcpulion"),
    "fusedlamb": "DeepSpeed calls it Lamb: use that",
    **because("use AdamW, with the rates of muP in parameter groups", "muadam muadamw musgd"),
    **because(
        "this rule is not implemented: use AdamW, or AdamMini for less state",
        "muon adagrad adafactor rmsprop adamax nadam radam adadelta",
    ),
}
