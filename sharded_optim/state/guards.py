"""Containers that keep a state dict from being saved as something that it is not.

All of them are written as plain containers.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from typing import Any, NoReturn

from torch import Tensor

from sharded_optim.state.keys import HEADER
from sharded_optim.state.whole_tensor import WholeTensor, refuse_torchs_checkpoint


def guard(state_dict: dict[str, Any], is_whole: bool) -> None:
    """Keeps `torch.distributed.checkpoint` from taking what it could not load again."""
    entries, header = state_dict["state"], state_dict.get(HEADER)
    items = (x for entry in entries.values() if isinstance(entry, dict) for x in entry.values())
    if header is None and not (is_whole and any(isinstance(x, WholeTensor) for x in items)):
        return
    state_dict["state"] = Entries(entries)
    state_dict["state"].refuses_names = True
    if header and (header["world_size"] > 1 or any(header["boxes"]) or "holder" in header):
        header["partial"] = _Partial()


class Entries(OrderedDict[Any, Any]):
    """A state dict's "state"."""

    # `get_optimizer_state_dict` renames the entries, and drops the header that explains them.
    refuses_names = False

    def __init__(self, *entries: Any) -> None:
        super().__init__(*entries)
        self._substitutes: list[tuple[Tensor, Tensor]] = []

    def write_as(self, shown: Tensor, written: Tensor) -> None:
        """A DTensor would be written as this rank's part of it."""
        self._substitutes.append((shown, written))

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.refuses_names and isinstance(key, str) and key not in self:
            refuse_torchs_checkpoint()
        super().__setitem__(key, value)

    def __copy__(self) -> Entries:
        twin = Entries(self)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: Any) -> Entries:
        twin = Entries(copy.deepcopy(dict(self), memo))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce__(self) -> Any:
        written = {id(shown): whole for shown, whole in self._substitutes}

        def as_written(entry: Any) -> Any:
            if not (written and isinstance(entry, dict)):
                return entry
            return {key: written.get(id(value), value) for key, value in entry.items()}

        return OrderedDict, (), None, None, ((key, as_written(x)) for key, x in self.items())


class _Partial(set[int]):
    def __create_write_items__(self, *_: Any) -> NoReturn:
        """torch's checkpoints would keep one rank's tensors, taking them for copies."""
        refuse_torchs_checkpoint()

    def __deepcopy__(self, memo: Any) -> _Partial:
        return self

    def __reduce__(self) -> Any:
        return set, ([],)
