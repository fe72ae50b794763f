"""What a model's modules, config and names say of its parameters."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from sharded_optim.sharding.resharding import put_shards_back
from sharded_optim.sharding.slot import Slot

QUERIES = {"q", "q_proj", "q_proj_weight", "q_lin", "q_attn", "wq", "to_q", "query", "query_proj"}
KEYS = {"k", "k_proj", "k_proj_weight", "k_lin", "wk", "to_k", "key", "key_proj"}
VALUES = {"v", "v_proj", "v_proj_weight", "v_lin", "wv", "to_v", "value", "value_proj"}
STACKED = {"c_attn", "qkv_proj", "in_proj_weight"}
_CONV1D = {"c_attn", "q_attn", "c_proj", "c_fc"}
_WRAPPERS = {"weight", "base_layer", "_checkpoint_wrapped_module", "_orig_mod"}
_HEAD_DIM = ("qk_head_dim", "head_dim", "attention_head_size", "head_size", "d_kv")
_HEAD_COUNT_KEYS = ("num_attention_heads", "num_heads", "n_heads", "n_head")


class Heads(NamedTuple):
    """What the user said about attention. It overrides what the model says."""

    dim: int | None = None
    n_heads: int | None = None
    n_kv_heads: int | None = None
    head_dim: int | None = None


def module_and_params(given: Any, params: Any) -> tuple[nn.Module | None, Any]:
    """Sorts out the arguments of a rule that takes a model, or parameters in its place."""
    if isinstance(given, nn.Module):
        put_shards_back(given)
        return given, given.parameters() if params is None else params
    if params is not None:
        raise ValueError("params chooses among a module's parameters: pass the module")
    return None, given


class Anatomy:
    def __init__(self, model: nn.Module | None, heads: Heads, option: str) -> None:
        """`option` is the keyword in which the user chooses by name."""
        for key, value in heads._asdict().items():
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{key} must be a positive integer, not {value!r}")
        self._heads, self._option = heads, option
        self._modules = dict(model.named_modules()) if model is not None else {}
        self.shapes: dict[str, Sequence[int]] = {}
        if model is not None:
            # A parameter that DeepSpeed has cut is empty, and keeps its shape apart.
            named = model.named_parameters()
            self.shapes = {name: getattr(param, "ds_shape", param.shape) for name, param in named}
        self._names: set[str] = set()  # Also those on other stages, and of other ranks' experts.

    def add(self, slots: Sequence[Slot], all_names: Iterable[str], patterns: Iterable[str]) -> None:
        self.shapes |= {str(slot.name): slot.split.box.whole for slot in slots}
        self._names.update(self.shapes, all_names)
        self.require_matches(self._option, patterns)

    def require_matches(self, option: str, patterns: Iterable[str]) -> None:
        for pattern in patterns:
            if not any(matches(name, pattern) for name in self._names):
                raise ValueError(f"{option}[{pattern!r}] matches no parameter's name")

    def head_dim(self, slot: Slot, kind: str) -> int:
        name, (dim, n_heads, n_kv_heads, head_dim) = str(slot.name), self._heads
        if head_dim:
            return head_dim
        if not n_heads:
            if told := self._look_up(name, _HEAD_DIM):
                return told
            # Scripts divide a module's own count by the tensor-parallel size.
            n_heads = self._look_up(name, _HEAD_COUNT_KEYS, config_only=slot.is_tensor_parallel)
        if n_heads and kind != "head":
            if getattr(self.owner(name, up=2), "is_cross_attention", False):
                return divide(self._outputs(name), 2 * n_heads, slot, f"{n_heads} heads")
            count = n_heads + 2 * (n_kv_heads or self._key_heads(name) or n_heads)
            return divide(self._outputs(name), count, slot, f"{count} query, key and value heads")
        query = next(self._queries_beside(name), None)
        if n_heads and (query or dim):
            width = self._outputs(query) if query else int(dim or 0)
            return divide(width, n_heads, slot, f"{n_heads} heads")
        if n_kv_heads and role_of(name) in KEYS:
            return divide(self._outputs(name), n_kv_heads, slot, f"{n_kv_heads} key heads")
        if n_heads and role_of(name) not in KEYS:
            return divide(self._outputs(name), n_heads, slot, f"{n_heads} heads")
        raise ValueError(
            f"{slot.label} is part of attention, but its head size is not known: pass head_dim or "
            f"n_heads, or choose its {self._option} by name"
        )

    def count_heads(self, slot: Slot, heads: int) -> tuple[int, int]:
        """Of queries and of keys, in a fused projection with `heads` heads in all."""
        name = str(slot.name)
        if getattr(self.owner(name, up=2), "is_cross_attention", False):
            return 0, heads // 2  # GPT-2 then projects queries apart.
        queries = self._heads.n_heads or self._look_up(
            name, _HEAD_COUNT_KEYS, slot.is_tensor_parallel
        )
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
        sources = [*([] if config_only else above[:1]), self.config(name)]
        values = (getattr(source, key, None) for source in sources for key in keys)
        return next((value for value in values if type(value) is int and value > 0), None)

    def _above(self, name: str) -> list[Any]:
        path = _path(name)
        return [self._modules.get(".".join(path[:depth])) for depth in range(len(path), -1, -1)]

    def config(self, name: str) -> Any:
        return next(
            (module.config for module in self._above(name) if hasattr(module, "config")), None
        )

    def _queries_beside(self, name: str) -> Iterator[str]:
        for other, shape in self.shapes.items():
            if len(shape) == 2 and role_of(other) in QUERIES and _path(other) == _path(name):
                yield other

    def owner(self, name: str, up: int = 1) -> nn.Module | None:
        return self._modules.get(".".join(name.split(".")[:-up]))

    def _outputs(self, name: str) -> int:
        return self.shapes[name][self.output_dim(name)]

    def output_dim(self, name: str) -> int:
        """GPT-2's Conv1D stores [in, out]. Without modules, the shape of its QKV gives it away."""
        if (owner := self.owner(name)) is not None:
            return int(type(owner).__name__.endswith("Conv1D"))
        fused = (
            s for other, s in self.shapes.items() if role_of(other) == "c_attn" and len(s) == 2
        )
        return int(role_of(name) in _CONV1D and any(shape[1] > shape[0] for shape in fused))


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)


def parts_of(name: str) -> list[str]:
    return name.lower().split(".")


def role_of(name: str) -> str:
    """The part of the name that says what the matrix is for."""
    return next((part for part in reversed(parts_of(name)) if part not in _WRAPPERS), "")


def _path(name: str) -> list[str]:
    """Returns the path of the module that holds the projection."""
    parts = name.split(".")
    while parts and parts.pop().lower() in _WRAPPERS:
        pass
    return parts


def divide(outputs: int, divisor: int, slot: Slot, what: str) -> int:
    if outputs % divisor:
        raise ValueError(
            f"{slot.label} does not split into heads: {what} does not divide {outputs}. Pass the "
            "right head_dim, or choose for it by name"
        )
    return outputs // divisor
