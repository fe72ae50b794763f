"""The list of rules. A new one needs its folder, and its record here."""

from __future__ import annotations

from sharded_optim.optimizers.adam.optimizer import ADAMW
from sharded_optim.optimizers.adam_mini.optimizer import ADAM_MINI
from sharded_optim.optimizers.lamb.optimizer import LAMB
from sharded_optim.optimizers.lion.optimizer import LION
from sharded_optim.optimizers.lora_pro.optimizer import LORA_PRO
from sharded_optim.optimizers.muon.optimizer import MUON
from sharded_optim.optimizers.record import RuleRecord
from sharded_optim.optimizers.sgd.optimizer import PLAIN_SGD

RULES = {rule.name: rule for rule in (ADAMW, LAMB, ADAM_MINI, LION, PLAIN_SGD, MUON, LORA_PRO)}


def record_of(kind: type) -> RuleRecord:
    """The record of one of our classes, or of its base. Those without one are forms of Adam."""
    records = {rule.optimizer: rule for rule in RULES.values()}
    nearest = next((records[base] for base in kind.__mro__ if base in records), ADAMW)
    return nearest._replace(optimizer=kind)


def replacement_for(kind: type) -> RuleRecord | None:
    """The rule that computes another library's update. A subclass may have another, so has none."""
    name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
    return next((rule for rule in RULES.values() if name in rule.replaces), None)
