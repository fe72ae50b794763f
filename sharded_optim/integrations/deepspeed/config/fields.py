"""The kinds of value in a config, and the base class of its blocks."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from sharded_optim.model.casting import as_pattern

_DTYPE_SPELLINGS = {
    **dict.fromkeys(("float32", "float"), "fp32"),
    **dict.fromkeys(("bfloat16", "bfp16"), "bf16"),
    **dict.fromkeys(("float16", "half"), "fp16"),
}


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _dtype_name(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = value.lower().removeprefix("torch.")
    return _DTYPE_SPELLINGS.get(name, name)


def _names_or_auto(value: Any) -> Any:
    if _lower(value) == "auto":
        return "auto"
    try:
        if isinstance(value, list) and all(re.compile(as_pattern(entry)) for entry in value):
            return value
    except (re.error, AttributeError):
        pass
    raise ValueError('should be "auto" or a list of patterns')


AnyCase = BeforeValidator(_lower)
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Amount = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Fraction = Annotated[Number, Field(ge=0, le=1)]
Beta = Annotated[Number, Field(ge=0, lt=1)]
Whole = Annotated[int, BeforeValidator(_not_a_flag)]
Natural = Annotated[Whole, Field(ge=0, lt=2**63)]
Count = Annotated[Whole, Field(ge=1, lt=2**63)]
# Scripts compute sizes as 0.9 * hidden * hidden.
Size = Annotated[Number, Field(ge=1), AfterValidator(int)]
Elements = Annotated[Number, Field(ge=0, le=2**63), AfterValidator(int)]
Text = Annotated[str, Field(min_length=1)]
Patterns = Annotated[Literal["auto"] | list[str], BeforeValidator(_names_or_auto)]
DtypeName = Annotated[Literal["fp32", "bf16", "fp16"], BeforeValidator(_dtype_name)]


def is_switched_on(value: Any) -> bool:
    """A block is on by its own "enabled", else by those within it, else by having content."""
    if not isinstance(value, Mapping):
        return bool(value) and _lower(value) != "false"
    if "enabled" in value:
        return is_switched_on(value["enabled"])
    blocks = [item for item in value.values() if isinstance(item, Mapping)]
    return any(map(is_switched_on, blocks)) if blocks else bool(value)


class Unsupported(NamedTuple):
    """A feature that changes the training. It is refused unless it is off."""

    reason: str  # With the closest alternative.
    is_on: Callable[[Any], bool] = is_switched_on


def because(reason: str, keys: str) -> dict[str, str]:
    return dict.fromkeys(keys.split(), reason)


class Section(BaseModel):
    """Fields are the keys that are applied. Each has a default, so a bad key hides no other."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    no_effect: ClassVar[dict[str, str]] = {}
    unsupported: ClassVar[dict[str, Unsupported]] = {}
    required: ClassVar[tuple[str, ...]] = ()
    # Fields that cannot change the training, so a wrong value or spelling only has no effect.
    lenient: ClassVar[tuple[str, ...]] = ()

    def given(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}
