"""The foreign optimizer on this rank, over stand-ins for the tensors that it keeps.

Masters stay in fragments, as under any rule, so a stand-in holds values only while it is used.
Each group also has a tiny *witness*. That keeps whatever a class counts for a whole group the same
on all ranks, whichever of the group's tensors they keep. Its gradient differs from rank to rank, so
that whatever the class derives from its values differs too, and is noticed. A lone rank needs none.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from sharded_optim._torch.tensors import tree_leaves
from sharded_optim.optimizers.saved_forms import options_of
from sharded_optim.optimizers.wrapped.trial import Recipe, dressed_like
from sharded_optim.sharding.slot import Slot

ParamGroups = Sequence[dict[str, Any]]


class Witness(NamedTuple):
    param: Tensor
    used_state: Any  # What it has after some steps. It is not saved, so a load gives it this.


class _WithoutGradient(nn.Parameter):
    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise RuntimeError("under shard(), only step() is given the gradients")


class Foreign:
    def __init__(self, recipe: Recipe, rank: int, world: int) -> None:
        self._rank, self._world, self._noise = rank, world, torch.Generator().manual_seed(rank)
        self._recipe, self._witnesses = recipe, list[Witness]()
        self._stand_ins: dict[Slot, Tensor] = {}
        self.optimizer: Any = None

    def add_groups(
        self, groups: ParamGroups, witnesses: Sequence[Witness], wholes: Mapping[Slot, Tensor]
    ) -> None:
        """A constructor may look at the values, so it gets the `wholes` that train here."""
        first = len(self._witnesses)
        self._witnesses += witnesses
        new = {slot: dressed_like(slot.param, whole) for slot, whole in wholes.items()}
        self._stand_ins |= new
        own = [
            options_of(groups[number])
            | {"params": [*(p for s, p in new.items() if s.group == number), witness.param]}
            for number, witness in enumerate(witnesses, start=first)
        ]
        if self.optimizer is None:
            self.optimizer = self._recipe.build(own)
        else:
            self._take(groups)
            for group in own:
                self.optimizer.add_param_group(group)
        self._give(groups)
        self._empty()

    def step(
        self,
        groups: ParamGroups,
        wholes: dict[Slot, Tensor],
        grads: dict[Slot, Tensor],
        active_groups: Collection[int],
    ) -> dict[str, object]:
        """Replaces the `wholes` by their new values, and uses up the `grads`.

        Returns what the class has changed outside its tensors' own state.
        """
        with self._working(groups, wholes):
            while grads:
                slot, grad = grads.popitem()
                self._stand_ins[slot].grad = grad
            if self._world > 1:
                for number in active_groups:
                    witness = self._witnesses[number].param
                    witness.grad = self._gradient_for(witness)
            before = self._common_values()
            self.optimizer.step()
            return {key: x for key, x in self._common_values().items() if before.get(key) != x}

    def call(self, groups: ParamGroups, wholes: dict[Slot, Tensor], name: str, *args: Any) -> Any:
        """Calls a method that may change the `wholes`. `args` are its tuple and its dict."""
        with self._working(groups, wholes):
            params = [param for group in self.optimizer.param_groups for param in group["params"]]
            try:
                for param in params:
                    param.__class__ = _WithoutGradient
                return getattr(self.optimizer, name)(*args[0], **args[1])
            finally:
                for param in params:
                    param.__class__ = nn.Parameter

    def entry_of(self, slot: Slot) -> dict[Any, Any]:
        return self.optimizer.state.get(self._stand_ins.get(slot), {})

    def forget(self, slot: Slot) -> None:
        self.optimizer.state.pop(self._stand_ins.get(slot), None)

    def loose_entries(self) -> dict[Any, Any]:
        return {key: x for key, x in self.optimizer.state.items() if not isinstance(key, Tensor)}

    def load(
        self, groups: ParamGroups, entries: Mapping[Slot, Any], loose: Mapping[Any, Any]
    ) -> None:
        """Through the class's own `load_state_dict`, which knows the types of its state."""
        self._take(groups)
        by_param = {self._stand_in(slot): entry for slot, entry in entries.items()}
        by_param |= {witness.param: witness.used_state for witness in self._witnesses}
        saved = self.optimizer.state_dict()
        params = (param for group in self.optimizer.param_groups for param in group["params"])
        numbers = (number for group in saved["param_groups"] for number in group["params"])
        pairs = zip(numbers, params, strict=True)
        state = {number: by_param[param] for number, param in pairs if by_param.get(param)}
        self.optimizer.load_state_dict({**saved, "state": copy.deepcopy({**loose, **state})})

    def _gradient_for(self, witness: Tensor) -> Tensor:
        """Rank 0's is constant, so a class that waits for convergence shows it at once."""
        if self._rank == 0:
            return torch.ones_like(witness)
        return torch.randn(witness.shape, generator=self._noise, device="cpu").to(witness)

    def _common_values(self) -> dict[str, str]:
        """Describes what all of the class's tensors share: options, attributes and loose state."""
        attributes = vars(self.optimizer).items()
        values = {f"the attribute {k}": x for k, x in attributes if _is_scalar(x)}
        values |= {f"state[{key!r}]": x for key, x in self.loose_entries().items()}
        for number, group in enumerate(self.optimizer.param_groups):
            values |= {f"{key} of group {number}": x for key, x in options_of(group).items()}
        return {key: _described(value) for key, value in values.items()}

    def _stand_in(self, slot: Slot) -> Tensor:
        """A tensor that was frozen joins its group when it is first needed."""
        if slot not in self._stand_ins:
            dtype = torch.promote_types(slot.dtype, torch.float32)
            shape = torch.zeros((), dtype=dtype, device=slot.device).expand(slot.split.box.whole)
            self._stand_ins[slot] = dressed_like(slot.param, shape)
            self.optimizer.param_groups[slot.group]["params"].insert(-1, self._stand_ins[slot])
        return self._stand_ins[slot]

    @contextmanager
    def _working(self, groups: ParamGroups, wholes: dict[Slot, Tensor]) -> Iterator[None]:
        self._take(groups)
        for slot, whole in wholes.items():
            self._stand_in(slot).data = whole
        for witness in self._witnesses:
            witness.param.data = torch.ones_like(witness.param)
        try:
            yield
            wholes |= {slot: self._stand_ins[slot].data for slot in wholes}  # It may be a new one.
            self._give(groups)
        finally:
            self._empty()

    def _take(self, groups: ParamGroups) -> None:
        for own, group in zip(self.optimizer.param_groups, groups, strict=False):
            own.update(options_of(group))

    def _give(self, groups: ParamGroups) -> None:
        for own, group in zip(self.optimizer.param_groups, groups, strict=True):
            group.update(options_of(own))

    def _empty(self) -> None:
        for param in self._stand_ins.values():
            param.grad, param.data = None, param.new_zeros(()).expand(param.shape)
        for witness in self._witnesses:
            witness.param.grad = None


def _is_scalar(value: object) -> bool:
    return value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, int | float | str)


def _described(value: object) -> str:
    scalars = filter(_is_scalar, tree_leaves(value))
    return ", ".join(repr(x.item() if isinstance(x, Tensor) else x) for x in scalars)
