"""DeepSpeed's JSON configs. Private, and it imports hjson and pydantic: import it on first use.

    config = Config(path_or_dict, auto={"optimizer.params.lr": 1e-4})
    config.require_usable()       # or only some sections: ("optimizer", "sharded_optim")
    sizes = config.batch_sizes(replicas)                   # .total, .micro, .accumulation
    place(model, config.placement(device))
    optimizer = config.build_optimizer(model)              # or (model, groups, **overrides)
    scheduler = config.build_scheduler(optimizer)          # None if the config has none

`auto` maps dotted paths to the values that replace "auto" there; other entries are passed over.
`Config` raises only for a file that cannot be parsed, and `require_usable` for all that is
refused or still "auto". Both raise `ConfigError`, a `ValueError`. `raw` is the filled dict,
`values` its validated form, and `verdicts` says what becomes of each key.
"""

from sharded_optim.integrations.deepspeed.config.settings import BatchSizes, Config
from sharded_optim.integrations.deepspeed.config.verdicts import ConfigError, Status, Verdict

__all__ = ["BatchSizes", "Config", "ConfigError", "Status", "Verdict"]
