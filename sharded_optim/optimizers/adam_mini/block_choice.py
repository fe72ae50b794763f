"""Chooses each parameter's Adam-mini blocks, from its module, shape and name."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from sharded_optim.layout.blocks import Blocks
from sharded_optim.optimizers.anatomy import (
    KEYS,
    QUERIES,
    STACKED,
    Anatomy,
    Heads,
    divide,
    matches,
    parts_of,
    role_of,
)
from sharded_optim.options import require_choice
from sharded_optim.sharding.slot import Slot

KINDS = ("element", "tensor", "row", "column", "head", "qkv", "qkv_interleaved")

_LORA = {"lora_a", "lora_b", "lora_embedding_a", "lora_embedding_b"}


class BlockChoice(NamedTuple):
    kind: str
    blocks: Blocks | None  # None keeps a second moment for each element.
    decays: bool


class BlockChooser:
    def __init__(self, model: nn.Module | None, heads: Heads, rules: Mapping[str, str]) -> None:
        for pattern, kind in rules.items():
            require_choice(f"blocks[{pattern!r}]", kind, KINDS)
        self._model, self._rules = Anatomy(model, heads, "blocks"), dict(rules)

    def choose(self, slots: Sequence[Slot], all_names: Iterable[str]) -> dict[int, BlockChoice]:
        self._model.add(slots, all_names, self._rules)
        return {slot.index: self._choose(slot) for slot in slots}

    def _choose(self, slot: Slot) -> BlockChoice:
        name, shape = str(slot.name), slot.split.box.whole
        is_bias = any(part == "bias" or part.endswith("_bias") for part in parts_of(name))
        is_norm = len(shape) <= 1 or "norm" in type(self._model.owner(name)).__name__.lower()
        kind = next((kind for glob, kind in self._rules.items() if matches(name, glob)), None)
        if kind is None:
            is_matrix = len(shape) == 2 and not is_norm
            kind = "element" if is_bias else self._kind_of_matrix(slot) if is_matrix else "tensor"
        return BlockChoice(kind, self._blocks(slot, kind), not (is_bias or is_norm))

    def _kind_of_matrix(self, slot: Slot) -> str:
        name = str(slot.name)
        if _LORA.intersection(parts_of(name)) or isinstance(self._model.owner(name), nn.Embedding):
            return "row"
        role = role_of(name)
        if role in QUERIES | KEYS:
            return "head"
        config = self._model.config(name)
        family = getattr(config, "model_type", None)
        if role == "c_attn" and family == "gpt_bigcode" and not config.multi_query:
            return "qkv_interleaved"
        if role in STACKED and family != "codegen":  # CodeGen's order is its own.
            if slot.declares_split:
                raise ValueError(
                    f"{slot.label} declares a split, so each rank may have stacked its own heads: "
                    "choose its kind in blocks=, such as 'row' for a block for each neuron"
                )
            return "qkv"
        # With fewer key heads, models differ in their order.
        if role == "query_key_value" and slot.split.box.whole[0] == 3 * slot.split.box.whole[1]:
            return "qkv_interleaved"
        # In any order of heads, a neuron lies within one, so this never joins what should be apart.
        return ("row", "column")[self._model.output_dim(name)]

    def _blocks(self, slot: Slot, kind: str) -> Blocks | None:
        if kind in ("element", "tensor"):
            return None if kind == "element" else Blocks()
        if len(slot.split.box.whole) != 2:
            raise ValueError(f"{slot.label} is no matrix, so it cannot have {kind!r} blocks")
        if kind in ("row", "column"):
            dim = int(kind == "column")
            return Blocks(dim, ((slot.split.box.whole[dim], 1),))
        dim = self._model.output_dim(str(slot.name))
        outputs, size = slot.split.box.whole[dim], self._model.head_dim(slot, kind)
        heads = divide(outputs, size, slot, f"a head size of {size}")
        if kind == "head":
            return Blocks(dim, ((heads, size),))
        queries, keys = self._model.count_heads(slot, heads)
        if kind == "qkv":
            return Blocks(dim, ((queries + keys, size), (keys * size, 1)))
        group = divide(queries, keys, slot, f"{keys} key heads")
        return Blocks(dim, ((group + 1, size), (size, 1)) * keys)
