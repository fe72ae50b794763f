"""What can become of a key."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class ConfigError(ValueError):
    """Its message gives the key's path or the line."""


class Status(StrEnum):
    APPLIED = "applied"
    NO_EFFECT = "no effect"
    TO_FILL = "to be filled"
    REFUSED = "refused"


class Verdict(NamedTuple):
    key: str  # A dotted path.
    status: Status
    note: str = ""
