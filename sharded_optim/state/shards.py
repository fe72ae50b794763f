"""Keeps a state dict that is only a part, or only codes, from being saved as if it were whole."""

from __future__ import annotations

import atexit
import logging
from collections import OrderedDict
from typing import Any, NoReturn

from sharded_optim.state.keys import HEADER

REMEDY = (
    "use sharded_optim.save, or call consolidate_state_dict() on every rank before rank 0 saves"
)


class ShardWrites:
    """Whether this rank has serialised its shard since the last step."""

    has_written = False

    def note_write(self) -> None:
        self.has_written = True
        _writers.add(self)


_writers: set[ShardWrites] = set()


@atexit.register
def _warn_of_last_writes() -> None:
    """Ranks compare their writes in the next step, and after a run's last save there is none."""
    if any(writes.has_written for writes in _writers):
        logging.getLogger("sharded_optim").warning(
            "this rank saved the optimizer's state_dict() after the last step, and that is just "
            "its shard. Unless every rank saved its own, the run cannot be resumed from it: %s",
            REMEDY,
        )


def guard(state_dict: dict[str, Any], writes: ShardWrites) -> None:
    """Both guards are saved as plain containers."""
    state_dict["state"], header = _Entries(state_dict["state"]), state_dict[HEADER]
    if header["world_size"] > 1 or any(header["boxes"]) or "holder" in header:
        header["partial"] = _Partial(writes)


def _refuse() -> NoReturn:
    raise RuntimeError(
        "torch.distributed.checkpoint cannot hold this optimizer's state, which is a flat shard or "
        f"has codes and scales: {REMEDY}"
    )


class _Entries(OrderedDict[Any, Any]):
    """`get_optimizer_state_dict` renames the entries, and drops the header that explains them."""

    def __init__(self, *entries: Any) -> None:
        self._is_built = False
        super().__init__(*entries)
        self._is_built = True

    def __setitem__(self, key: Any, value: Any) -> None:
        if self._is_built and isinstance(key, str) and key not in self:
            _refuse()
        super().__setitem__(key, value)

    def __reduce__(self) -> Any:
        return OrderedDict, (), None, None, iter(self.items())


class _Partial(set[int]):
    def __init__(self, writes: ShardWrites) -> None:
        self._writes = writes

    def __create_write_items__(self, *_: Any) -> NoReturn:
        """torch's checkpoints would keep one rank's tensors, taking them for copies."""
        _refuse()

    def __deepcopy__(self, memo: Any) -> _Partial:
        return self

    def __reduce__(self) -> Any:
        self._writes.note_write()
        return set, ([],)
