"""Chooses each parameter's Adam-mini blocks, from its module, shape and name."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from sharded_optim.layout.blocks import Blocks
from sharded_optim.options import require_choice
from sharded_optim.sharding.slot import Slot

KINDS = ("element", "tensor", "row", "column", "head", "qkv", "qkv_interleaved")

_QUERIES = {"q", "q_proj", "q_proj_weight", "q_lin", "q_attn", "wq", "to_q", "query", "query_proj"}
_KEYS = {"k", "k_proj", "k_proj_weight", "k_lin", "wk", "to_k", "key", "key_proj"}
_STACKED = {"c_attn", "qkv_proj", "in_proj_weight"}
_LORA = {"lora_a", "lora_b", "lora_embedding_a", "lora_embedding_b"}
_CONV1D = {"c_attn", "q_attn", "c_proj", "c_fc"}
_WRAPPERS = {"weight", "base_layer", "_checkpoint_wrapped_module", "_orig_mod"}
_ATTENTION = {"attn", "attention", "self_attn", "self_attention", "selfattention"}

_HEAD_DIM = ("qk_head_dim", "head_dim", "attention_head_size", "head_size", "d_kv")
_HEADS = ("num_attention_heads", "num_heads", "n_heads", "n_head")


class Heads(NamedTuple):
    """What the user said about attention. It overrides what the model says."""

    dim: int | None = None
    n_heads: int | None = None
    n_kv_heads: int | None = None
    head_dim: int | None = None


class Choice(NamedTuple):
    kind: str
    blocks: Blocks | None  # None keeps a second moment for each element.
    decays: bool


class BlockChooser:
    def __init__(self, model: nn.Module | None, heads: Heads, rules: Mapping[str, str]) -> None:
        for option, value in heads._asdict().items():
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{option} must be a positive integer, not {value!r}")
        for pattern, kind in rules.items():
            require_choice(f"blocks[{pattern!r}]", kind, KINDS)
        self._heads, self._rules = heads, dict(rules)
        self._modules = dict(model.named_modules()) if model is not None else {}
        self._shapes: dict[str, Sequence[int]] = {}
        if model is not None:
            # A parameter that DeepSpeed has cut is empty, and keeps its shape apart.
            named = model.named_parameters()
            self._shapes = {name: getattr(param, "ds_shape", param.shape) for name, param in named}
        self._names: set[str] = set()  # Also those on other stages, and of other ranks' experts.
        self._unknown_order: list[str] = []

    def choose(self, slots: Sequence[Slot], all_names: Iterable[str]) -> dict[int, Choice]:
        self._shapes |= {str(slot.name): slot.split.box.whole for slot in slots}
        self._names.update(self._shapes, all_names)
        for pattern in self._rules:
            if not any(_matches(name, pattern) for name in self._names):
                raise ValueError(f"blocks[{pattern!r}] matches no parameter's name")
        self._unknown_order = []
        choices = {slot.index: self._choose(slot) for slot in slots}
        self._warn_of_guesses(slots, choices)
        return choices

    def _choose(self, slot: Slot) -> Choice:
        name, shape = str(slot.name), slot.split.box.whole
        is_bias = any(part == "bias" or part.endswith("_bias") for part in _parts(name))
        is_norm = len(shape) <= 1 or "norm" in type(self._owner(name)).__name__.lower()
        kind = next((kind for glob, kind in self._rules.items() if _matches(name, glob)), None)
        if kind is None:
            is_matrix = len(shape) == 2 and not is_norm
            kind = "element" if is_bias else self._kind_of_matrix(slot) if is_matrix else "tensor"
        return Choice(kind, self._blocks(slot, kind), not (is_bias or is_norm))

    def _kind_of_matrix(self, slot: Slot) -> str:
        name = str(slot.name)
        if _LORA.intersection(_parts(name)) or isinstance(self._owner(name), nn.Embedding):
            return "row"
        role = _role(name)
        if role in _QUERIES | _KEYS:
            return "head"
        config = self._config(name)
        family = getattr(config, "model_type", None)
        if role == "c_attn" and family == "gpt_bigcode" and not config.multi_query:
            return "qkv_interleaved"
        # A layer that splits itself stacks each rank's own heads, and CodeGen is laid out like one.
        if role in _STACKED and not slot.declares_split and family != "codegen":
            return "qkv"
        # With fewer key heads, models differ in their order.
        if role == "query_key_value" and slot.split.box.whole[0] == 3 * slot.split.box.whole[1]:
            return "qkv_interleaved"
        if "qkv" in role or role in {"query_key_value", "w_pack", *_STACKED}:
            self._unknown_order.append(name)
        return ("row", "column")[self._output_dim(name)]

    def _blocks(self, slot: Slot, kind: str) -> Blocks | None:
        if kind in ("element", "tensor"):
            return None if kind == "element" else Blocks()
        if len(slot.split.box.whole) != 2:
            raise ValueError(f"{slot.label} is no matrix, so it cannot have {kind!r} blocks")
        if kind in ("row", "column"):
            dim = int(kind == "column")
            return Blocks(dim, ((slot.split.box.whole[dim], 1),))
        dim = self._output_dim(str(slot.name))
        outputs, size = slot.split.box.whole[dim], self._head_dim(slot, kind)
        heads = _divide(outputs, size, slot, f"a head size of {size}")
        if kind == "head":
            return Blocks(dim, ((heads, size),))
        queries, keys = self._count_heads(slot, heads)
        if kind == "qkv":
            return Blocks(dim, ((queries + keys, size), (keys * size, 1)))
        group = _divide(queries, keys, slot, f"{keys} key heads")
        return Blocks(dim, ((group + 1, size), (size, 1)) * keys)

    def _head_dim(self, slot: Slot, kind: str) -> int:
        name, (dim, n_heads, n_kv_heads, head_dim) = str(slot.name), self._heads
        if head_dim:
            return head_dim
        if not n_heads:
            if told := self._look_up(name, _HEAD_DIM):
                return told
            # Scripts divide a module's own count by the tensor-parallel size.
            n_heads = self._look_up(name, _HEADS, config_only=slot.is_tensor_parallel)
        if n_heads and kind != "head":
            if getattr(self._owner(name, up=2), "is_cross_attention", False):
                return _divide(self._outputs(name), 2 * n_heads, slot, f"{n_heads} heads")
            count = n_heads + 2 * (n_kv_heads or self._key_heads(name) or n_heads)
            return _divide(self._outputs(name), count, slot, f"{count} query, key and value heads")
        query = next(self._queries_beside(name), None)
        if n_heads and (query or dim):
            width = self._outputs(query) if query else int(dim or 0)
            return _divide(width, n_heads, slot, f"{n_heads} heads")
        if n_kv_heads and _role(name) in _KEYS:
            return _divide(self._outputs(name), n_kv_heads, slot, f"{n_kv_heads} key heads")
        if n_heads and _role(name) not in _KEYS:
            return _divide(self._outputs(name), n_heads, slot, f"{n_heads} heads")
        raise ValueError(
            f"{slot.label} is part of attention, but its head size is not known: pass head_dim or "
            "n_heads, or choose its blocks by name"
        )

    def _count_heads(self, slot: Slot, heads: int) -> tuple[int, int]:
        """Of queries and of keys, in a fused projection with `heads` heads in all."""
        name = str(slot.name)
        if getattr(self._owner(name, up=2), "is_cross_attention", False):
            return 0, heads // 2  # GPT-2 then projects queries apart.
        queries = self._heads.n_heads or self._look_up(name, _HEADS, slot.is_tensor_parallel)
        keys = self._heads.n_kv_heads or ((heads - queries) // 2 if queries else heads // 3)
        queries = queries or (heads - 2 * keys if self._heads.n_kv_heads else keys)
        if min(queries, keys) < 1 or queries + 2 * keys != heads:
            raise ValueError(
                f"{slot.label} has {heads} heads, which are not {queries} for queries and {keys} "
                "each for keys and values: pass n_heads, n_kv_heads and head_dim"
            )
        return queries, keys

    def _key_heads(self, name: str) -> int | None:
        return self._look_up(name, ("num_key_value_heads", "n_kv_heads"), config_only=True)

    def _look_up(self, name: str, keys: Sequence[str], config_only: bool = False) -> int | None:
        """In the attention module, or else in the nearest config above it."""
        above = self._above(name)
        sources = [*([] if config_only else above[:1]), self._config(name)]
        values = (getattr(source, key, None) for source in sources for key in keys)
        return next((value for value in values if type(value) is int and value > 0), None)

    def _above(self, name: str) -> list[Any]:
        path = _path(name)
        return [self._modules.get(".".join(path[:depth])) for depth in range(len(path), -1, -1)]

    def _config(self, name: str) -> Any:
        return next(
            (module.config for module in self._above(name) if hasattr(module, "config")), None
        )

    def _queries_beside(self, name: str) -> Iterator[str]:
        for other, shape in self._shapes.items():
            if len(shape) == 2 and _role(other) in _QUERIES and _path(other) == _path(name):
                yield other

    def _owner(self, name: str, up: int = 1) -> nn.Module | None:
        return self._modules.get(".".join(name.split(".")[:-up]))

    def _outputs(self, name: str) -> int:
        return self._shapes[name][self._output_dim(name)]

    def _output_dim(self, name: str) -> int:
        """GPT-2's Conv1D stores [in, out]. Without modules, the shape of its QKV gives it away."""
        if (owner := self._owner(name)) is not None:
            return int(type(owner).__name__.removeprefix("FSDP") == "Conv1D")
        fused = (s for other, s in self._shapes.items() if _role(other) == "c_attn" and len(s) == 2)
        return int(_role(name) in _CONV1D and any(shape[1] > shape[0] for shape in fused))

    def _warn_of_guesses(self, slots: Sequence[Slot], choices: Mapping[int, Choice]) -> None:
        if self._unknown_order:
            _warn(
                f"{self._unknown_order[0]!r} looks like a fused QKV projection of unknown order, "
                "so it and those like it get a block for each neuron: choose 'qkv' or "
                "'qkv_interleaved' for them in blocks="
            )
            return
        known = _QUERIES | _KEYS | _STACKED | {"query_key_value"}
        if self._rules or any(_role(name) in known for name in self._shapes):
            return
        for slot in slots:
            parts = _parts(str(slot.name))
            owner = type(self._owner(str(slot.name), up=2)).__name__.lower()
            is_attention = _ATTENTION.intersection(parts) or "attention" in owner
            if is_attention and choices[slot.index].decays and not _LORA.intersection(parts):
                _warn(
                    f"{slot.name!r} seems to belong to attention, but no query or key projection "
                    "was recognised: choose 'head' for them in blocks="
                )
                return


def _warn(message: str) -> None:
    warnings.warn(f"AdamMini: {message}", stacklevel=2)


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def _parts(name: str) -> list[str]:
    return name.lower().split(".")


def _role(name: str) -> str:
    """The part of the name that says what the matrix is for."""
    return next((part for part in reversed(_parts(name)) if part not in _WRAPPERS), "")


def _path(name: str) -> list[str]:
    """Of the module that holds the projection."""
    parts = name.split(".")
    while parts and parts.pop().lower() in _WRAPPERS:
        pass
    return parts


def _divide(outputs: int, divisor: int, slot: Slot, what: str) -> int:
    if outputs % divisor:
        raise ValueError(
            f"{slot.label} does not split into heads: {what} does not divide {outputs}. Pass the "
            "right head_dim, or choose its blocks by name"
        )
    return outputs // divisor
