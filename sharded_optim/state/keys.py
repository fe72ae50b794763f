"""The keys of a state dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from sharded_optim.formats.storage import Field
from sharded_optim.sharding.slot import Slot

FORMAT_VERSION = 3
VERSION_WITHOUT_STAGE_3 = 2  # Only a rank's share at stage 3 needs more.
HEADER = "sharded_optim"
# In a group that counts steps for all of its members: their own counts, where they differ.
OWN_STEPS = "param_steps"
# In a saved entry: the weight is this fp32 master with ties rounded away from zero, not to even.
TIES_AWAY = "master_ties_away"
# In a saved entry: the blocks that its second moments belong to.
BLOCKS = "blocks"


def codes_key(field: Field) -> str:
    """Codes get a name of their own, so that no other optimizer takes them for values."""
    return f"{field.name}_codes"


def scales_key(field: Field) -> str:
    return f"{field.name}_scales"


def foreign_part(entry: Mapping[Any, Any], slot: Slot) -> dict[Any, Any]:
    """The items of a parameter's state that are not the optimizer's own."""
    ours = {"step", TIES_AWAY, BLOCKS}
    for field in slot.treatment.known_fields:
        ours |= {field.name, codes_key(field), scales_key(field)}
    return {key: value for key, value in entry.items() if key not in ours}
