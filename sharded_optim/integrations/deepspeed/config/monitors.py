"""The blocks that say where the engine logs its loss and learning rate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError

from sharded_optim.integrations.deepspeed.config.fields import Section
from sharded_optim.integrations.deepspeed.config.review import Review
from sharded_optim.integrations.deepspeed.config.verdicts import Status

ENGINE_ONLY = "only the engine of initialize writes these logs"


class FolderLog(Section):
    enabled: bool = False
    output_path: str = ""
    job_name: str = "DeepSpeedJobName"


class WandbLog(Section):
    enabled: bool = False
    group: str | None = None
    team: str | None = None
    project: str = "deepspeed"


_BLOCKS: dict[str, type[FolderLog | WandbLog]] = {
    "tensorboard": FolderLog,
    "wandb": WandbLog,
    "csv_monitor": FolderLog,
}


def enabled_monitors(review: Review, raw: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the blocks that are on, by their keys. A faulty one does not stop the training."""
    enabled = {}
    for key, kind in _BLOCKS.items():
        try:
            block = kind.model_validate(raw.get(key) or {})
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join([key, *map(str, fault["loc"])])
            review.rule(key, Status.NO_EFFECT, f"nothing is logged: {place}: {fault['msg']}")
            continue
        if block.enabled:
            enabled[key] = block
            review.rule(key, Status.APPLIED, ENGINE_ONLY)
    return enabled
