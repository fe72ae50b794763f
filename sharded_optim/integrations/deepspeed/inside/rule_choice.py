"""Builds our optimizer from the config's, or from the one that the script has made."""

from __future__ import annotations

from typing import Any, cast

from torch import nn

from sharded_optim.integrations.deepspeed.arguments import require_one_scheduler
from sharded_optim.integrations.deepspeed.config import Config, ConfigError
from sharded_optim.integrations.deepspeed.config.optimizers import OptimizerSpec
from sharded_optim.integrations.deepspeed.inside.optimizer import PartitionOptimizer
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.catalogue import record_of, replacement_for
from sharded_optim.optimizers.detached import Detached, without_engine
from sharded_optim.optimizers.record import RuleRecord
from sharded_optim.quant.weight import QuantizedWeight
from sharded_optim.run.foreign_optimizer import become, counterpart_of, require_adoptable


def choose(
    config: Config, model: nn.Module, optimizer: Any, params: Any, scheduler: Any
) -> PartitionOptimizer:
    if callable(optimizer):
        optimizer = optimizer(list(model.parameters() if params is None else params))
    require_one_scheduler(config, optimizer, scheduler)
    if optimizer is None:
        if (spec := config.rule) is None:
            raise ConfigError(f'{config.name}: an "optimizer" section is needed to choose the rule')
        kind = spec.optimizer
        if objection := _objection(record_of(kind) if isinstance(kind, type) else None):
            raise ConfigError(f"{config.name}: {spec.name} {objection}")
        return _build(spec, config, model, params)

    name = type(optimizer).__name__
    if isinstance(optimizer, ShardedOptimizer) or name == "FusedLamb":
        raise TypeError(
            f"a {name} cannot be passed as optimizer= here: name its rule in the "
            'config\'s "optimizer" section, and pass its groups as model_parameters='
        )
    if objection := _objection(replacement_for(type(optimizer))):
        raise TypeError(f"{name} {objection}")
    require_adoptable(optimizer)
    spec = OptimizerSpec(name, *counterpart_of(optimizer))
    # It becomes ours itself, since the script and its scheduler go on using that object.
    become(optimizer, _build(spec, config, model, optimizer.param_groups))
    return optimizer


def _objection(rule: RuleRecord | None) -> str:
    """Says why DeepSpeed cannot step a rule, if it cannot. None stands for a class of torch's."""
    reason = "is run on whole tensors" if rule is None else rule.why_not_flat
    return reason and f"{reason}, and DeepSpeed steps flat partitions: use sharded_optim.initialize"


def _build(
    spec: OptimizerSpec, config: Config, model: nn.Module, params: Any
) -> PartitionOptimizer:
    if any(isinstance(param, QuantizedWeight) for param in model.parameters()):
        raise ValueError(
            "DeepSpeed cannot partition quantized weights: use sharded_optim.initialize"
        )
    options = config.optimizer_options()
    rule = spec._replace(optimizer=without_engine(cast(Any, spec.optimizer))).build(
        model, params, precision=options["precision"], backend=options["backend"]
    )
    assert isinstance(rule, Detached)
    return PartitionOptimizer(rule, model)
