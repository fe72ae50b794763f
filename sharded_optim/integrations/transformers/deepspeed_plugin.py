"""Undoes what `TrainingArguments(deepspeed=...)` has set up for DeepSpeed's engine.

All that this uses of Accelerate's and Transformers' private state is in this file.
"""

from __future__ import annotations

import os
from typing import Any

from accelerate.utils import DistributedType
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from sharded_optim.integrations.deepspeed.config.settings import ConfigSource


def take_config(args: Any) -> ConfigSource | None:
    """Returns the config of `deepspeed=` or of `accelerate launch`, which then start no engine."""
    if (plugin := args.deepspeed_plugin) is not None:
        # Without the plugin, this is the only trace that a second trainer will find.
        args.deepspeed = args.deepspeed or _as_a_file_would_be(plugin.deepspeed_config)
        args.deepspeed_plugin = args.hf_deepspeed_config = None
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
        unset_hf_deepspeed_config()  # Or from_pretrained would go on partitioning models.
        if args.distributed_state.distributed_type == DistributedType.DEEPSPEED:
            source, args.deepspeed = args.deepspeed, None
            del args._setup_devices  # It is cached. The process group stays as it is.
            _ = args.device
            args.deepspeed = source
    return args.deepspeed or None


def _as_a_file_would_be(config: dict[str, Any]) -> dict[str, Any]:
    """Accelerate adds an infinite `steps_per_print`, and None for what it was not told."""
    return {
        key: _as_a_file_would_be(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value is not None and key != "steps_per_print"
    }
