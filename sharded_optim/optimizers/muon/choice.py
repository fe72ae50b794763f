"""Chooses the tensors that Muon takes, and the matrices in each."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from types import GeneratorType

from torch import Tensor, nn

from sharded_optim.layout.matrices import Matrices
from sharded_optim.optimizers.anatomy import (
    STACKED,
    Anatomy,
    Heads,
    divide,
    matches,
    parts_of,
    role_of,
)
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.splits import declared_dim

Cut = str | int | Sequence[int]

_CUTS = "whole", "qkv", "heads"
_EMBEDDINGS = {"wte", "wpe", "shared", "cls_token", "mask_token", "relative_attention_bias"}
_HEADS = {"lm_head", "head", "classifier", "score", "output_layer", "qa_outputs"}
# Layers have parts with these names too, so only one directly under the model counts.
_OUTERMOST_HEADS = {"output", "fc"}
_WORDS_FOR_HEADS = {"head", "heads", "classifier"}
_ROUTERS = {"router", "wg", "shared_expert_gate"}
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED_CONVOLUTIONS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


def module_behind(params: object) -> nn.Module | None:
    """Returns the module whose `parameters()` or `named_parameters()` this is, if it is one."""
    listers = nn.Module.parameters.__code__, nn.Module.named_parameters.__code__
    if not (isinstance(params, GeneratorType) and params.gi_code in listers):
        return None
    arguments = inspect.getgeneratorlocals(params)
    return None if arguments.get("prefix") else arguments.get("self")


class MatrixChooser:
    def __init__(
        self,
        model: nn.Module | None,
        heads: Heads,
        cuts: Mapping[str, Cut],
        adamw_for: Sequence[str] | None = None,
    ) -> None:
        is_list = isinstance(adamw_for, list | tuple) and all(type(x) is str for x in adamw_for)
        if not (is_list or adamw_for is None):
            raise ValueError(f"adamw_for must be a list of names, not {adamw_for!r}")
        for pattern, cut in cuts.items():
            counts = cut if isinstance(cut, list | tuple) else [cut]
            if cut not in _CUTS and not (counts and all(type(n) is int and n > 0 for n in counts)):
                raise ValueError(
                    f"matrices[{pattern!r}] must be 'whole', 'qkv', 'heads', a number of equal "
                    f"parts or a list of their sizes, not {cut!r}"
                )
        self._model, self._cuts = Anatomy(model, heads, "matrices"), dict(cuts)
        self._adamw_for = adamw_for
        named = list(model.named_modules()) if model is not None else []
        asked = (getattr(m, "get_output_embeddings", None) for _, m in named)
        outputs = {get() for get in asked if get} - {None}
        tables = [m for _, m in named if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
        ends = [m for m in (*outputs, *tables) if isinstance(m, nn.Module)]
        weights = {id(p) for m in ends for p in m.parameters()}
        self._ends = (
            {n for n, p in model.named_parameters() if id(p) in weights} if model else set()
        )
        self._names = [name for name, _ in named]
        self._matrices = {n: shape for n, shape in self._model.shapes.items() if len(shape) > 1}
        self._has_head = bool(outputs) or any(map(_is_named_as_head, self._matrices))
        self._embedding_widths = {table.embedding_dim for table in tables}

    def is_hidden(self, param: Tensor, name: str | None) -> bool:
        """Whether it is a matrix that is not known to be an embedding, head, router or norm."""
        if param.ndim < 2 or name is None:
            return param.ndim >= 2
        if name in self._ends or any(matches(name, glob) for glob in self._adamw_for or ()):
            return False
        parts, role, owner = parts_of(name), role_of(name), self._model.owner(name)
        kind = type(owner).__name__.lower()
        is_embedding = role in _EMBEDDINGS or any("embed" in part for part in parts[-3:])
        is_router = (
            "router" in kind
            or role in _ROUTERS
            or (role == "gate" and self._is_beside_experts(name))
        )
        return not (is_embedding or _is_named_as_head(name) or is_router or "norm" in kind)

    def require_no_guess(self, names: Sequence[str | None]) -> None:
        """Raises if one of these supposedly hidden matrices may be an embedding or a head."""
        if self._adamw_for is not None:
            return
        if any(name not in self._matrices for name in names):
            raise ValueError(
                "Muon cannot tell embeddings and output heads from hidden matrices without their "
                "model. Pass it, as in Muon(model, params=...), or set use_muon in each group. If "
                "every one of these matrices is hidden, pass adamw_for=[]"
            )
        if doubtful := [name for name in map(str, names) if self._may_be_an_end(name)]:
            raise ValueError(
                f"Muon cannot tell whether {doubtful} are hidden matrices. List the embeddings "
                f"and output heads among them, as in adamw_for={doubtful[-1:]}, or pass "
                "adamw_for=[] if there are none. A group's use_muon also settles it"
            )

    def choose(self, slots: Sequence[Slot], all_names: Iterable[str]) -> dict[Slot, Matrices]:
        self._model.add(slots, all_names, self._cuts)
        self._model.require_matches("adamw_for", self._adamw_for or ())
        return {slot: self._choose(slot) for slot in slots}

    def _may_be_an_end(self, name: str) -> bool:
        """Hidden matrices lie in numbered blocks, or in layers whose outputs the model takes in."""
        parts, owner = parts_of(name), self._model.owner(name)
        above_blocks = list(takewhile(lambda part: not part.isdigit(), parts))
        if _WORDS_FOR_HEADS.intersection("_".join(above_blocks).split("_")):
            return True
        is_in_block, is_last = above_blocks != parts, name == next(reversed(self._matrices))
        is_table = "embed" in type(owner).__name__.lower() or not name.endswith("weight")
        if is_table and not is_in_block:
            return True
        outputs = self._width(name, of_outputs=True)
        if not self._has_head:
            return (is_last or not is_in_block) and outputs not in self._embedding_widths
        others = (other for other in self._matrices if other != name)
        return not is_in_block and all(self._width(other) != outputs for other in others)

    def _width(self, name: str, of_outputs: bool = False) -> int:
        is_transposed = isinstance(self._model.owner(name), _TRANSPOSED_CONVOLUTIONS)
        output_dim = 1 if is_transposed else self._model.output_dim(name)
        return self._matrices[name][output_dim if of_outputs else 1 - output_dim]

    def _is_beside_experts(self, name: str) -> bool:
        """A gated layer's own projection may be called `gate` too."""
        block = name[: name.lower().rindex("gate")]
        beside = [other[len(block) :] for other in self._names if other.startswith(block)]
        return not beside or any("expert" in other for other in beside)

    def _choose(self, slot: Slot) -> Matrices:
        name, whole = slot.name or "", slot.split.box.whole
        if len(whole) < 2:
            raise ValueError(f"{slot.label} is no matrix: put it in a group with use_muon=False")
        cut = next((cut for glob, cut in self._cuts.items() if matches(name, glob)), None)
        owner = self._model.owner(name) if slot.name else None
        if isinstance(owner, _TRANSPOSED_CONVOLUTIONS):
            layout = Matrices(output_dim=1)
        elif len(whole) == 3 and cut != "whole" and not isinstance(owner, _CONVOLUTIONS):
            is_llama_4 = type(owner).__name__.endswith("Llama4TextExperts")
            layout = Matrices(2 if getattr(owner, "is_transposed", is_llama_4) else 1, True)
        else:
            layout = Matrices(self._model.output_dim(name) if slot.name else 0)
        if cut in (None, "whole"):
            return layout
        if slot.declares_split and declared_dim(slot) == layout.output_dim and cut != "heads":
            raise ValueError(
                f"{slot.label} declares a split of its outputs, so each rank may have stacked its "
                "own parts: choose 'heads' or 'whole' for it"
            )
        return layout._replace(parts=tuple(self._sizes(slot, cut, whole[layout.output_dim])))

    def _sizes(self, slot: Slot, cut: Cut, outputs: int) -> Sequence[int]:
        role = role_of(str(slot.name))
        if isinstance(cut, int):
            return [divide(outputs, cut, slot, f"{cut} parts")] * cut
        if not isinstance(cut, str):
            if sum(cut) != outputs:
                raise ValueError(f"{slot.label} has {outputs} outputs, and its parts {sum(cut)}")
            return cut
        if cut == "qkv" and role == "query_key_value":
            raise ValueError(f"{slot.label} interleaves its heads: choose 'heads' for it")
        is_fused = cut == "qkv" or role in STACKED or role == "query_key_value"
        size = self._model.head_dim(slot, "qkv" if is_fused else "head")
        heads = divide(outputs, size, slot, f"a head size of {size}")
        if cut == "heads":
            return [size] * heads
        queries, keys = self._model.count_heads(slot, heads)
        return [count * size for count in (queries, keys, keys) if count]


def _is_named_as_head(name: str) -> bool:
    path = [part for part in parts_of(name) if part not in ("module", "_orig_mod")]
    is_outermost = len(path) - (path[0].isdigit()) == 2 and path[-1] == "weight"
    return role_of(name) in _HEADS or (role_of(name) in _OUTERMOST_HEADS and is_outermost)
