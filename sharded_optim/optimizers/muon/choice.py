"""Chooses the tensors that Muon takes, and the matrices in each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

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
_ROUTERS = {"router", "wg", "shared_expert_gate"}
_CONVOLUTIONS = nn.Conv1d, nn.Conv2d, nn.Conv3d
_TRANSPOSED_CONVOLUTIONS = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


class MatrixChooser:
    def __init__(self, model: nn.Module | None, heads: Heads, cuts: Mapping[str, Cut]) -> None:
        for pattern, cut in cuts.items():
            counts = cut if isinstance(cut, list | tuple) else [cut]
            if cut not in _CUTS and not (counts and all(type(n) is int and n > 0 for n in counts)):
                raise ValueError(
                    f"matrices[{pattern!r}] must be 'whole', 'qkv', 'heads', a number of equal "
                    f"parts or a list of their sizes, not {cut!r}"
                )
        self._model, self._cuts = Anatomy(model, heads, "matrices"), dict(cuts)
        named = list(model.named_modules()) if model is not None else []
        asked = (getattr(m, "get_output_embeddings", None) for _, m in named)
        ends = {get() for get in asked if get} | {
            m for _, m in named if isinstance(m, nn.Embedding)
        }
        weights = {id(p) for m in ends if isinstance(m, nn.Module) for p in m.parameters()}
        self._ends = (
            {n for n, p in model.named_parameters() if id(p) in weights} if model else set()
        )
        self._names = [name for name, _ in named]

    def is_hidden(self, param: Tensor, name: str | None) -> bool:
        """Whether it is a matrix, and no embedding, output head, router or norm."""
        if param.ndim < 2 or name is None:
            return param.ndim >= 2
        parts, role, owner = parts_of(name), role_of(name), self._model.owner(name)
        kind = type(owner).__name__.lower()
        is_embedding = role in _EMBEDDINGS or any("embed" in part for part in parts[-3:])
        path = [part for part in parts if part not in ("module", "_orig_mod")]
        is_outermost = len(path) - (path[0].isdigit()) == 2 and path[-1] == "weight"
        is_head = role in _HEADS or (role in _OUTERMOST_HEADS and is_outermost)
        is_router = (
            "router" in kind
            or role in _ROUTERS
            or (role == "gate" and self._is_beside_experts(name))
        )
        return not (name in self._ends or is_embedding or is_head or is_router or "norm" in kind)

    def choose(self, slots: Sequence[Slot], all_names: Iterable[str]) -> dict[Slot, Matrices]:
        self._model.add(slots, all_names, self._cuts)
        return {slot: self._choose(slot) for slot in slots}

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
