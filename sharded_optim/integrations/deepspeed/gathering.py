"""DeepSpeed's `GatheredParameters`, for our parameters."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial, wraps
from typing import Any

from torch import Tensor

from sharded_optim.integrations.deepspeed import marks
from sharded_optim.model.equalizing import communicator_of
from sharded_optim.sharding.equalizing import broadcast
from sharded_optim.sharding.slot import Slot
from sharded_optim.weights import dividing, gathered

THEIR_MODULE = "deepspeed.runtime.zero.partition_parameters"
open_blocks = Counter[int]()  # By a parameter's number.


@contextmanager
def gathered_parameters(params: Any, modifier_rank: int | None) -> Iterator[None]:
    """Collective. `so.gathered` for DeepSpeed's callers, whose ranks may list them in any order."""
    given = dict.fromkeys(filter(_is_ours, _listed(params)))
    marked = sorted(filter(marks.has, given), key=marks.of)
    if modifier_rank is None:  # An outer block sees to those, so one rank may enter this alone.
        marked = [param for param in marked if not open_blocks[marks.of(param).number]]
    numbers = [marks.of(param).number for param in marked]
    open_blocks.update(numbers)
    try:
        with gathered([*marked, *(p for p in given if not marks.has(p))], modifier_rank):
            yield
    finally:
        open_blocks.subtract(numbers)
    whole = [p for p in marked if dividing.MARK not in vars(p) and marks.of(p).is_everywhere]
    if whole and modifier_rank is not None:
        replicas = communicator_of(None, whole[0].device)
        for param in whole:
            broadcast(Slot.alone(param), replicas, modifier_rank)


def extend_deepspeeds_block() -> None:
    """If real DeepSpeed is imported, has its `GatheredParameters` leave our parameters to us."""
    theirs = getattr(sys.modules.get(THEIR_MODULE), "GatheredParameters", None)
    if isinstance(theirs, type):  # The stand-in's is a function.
        _extend(theirs)


def _listed(params: Any) -> list[Any]:
    is_many = isinstance(params, Iterable) and not isinstance(params, Tensor)
    return list(params) if is_many else [params]


def _is_ours(param: Any) -> bool:
    return marks.has(param) or (isinstance(param, Tensor) and dividing.MARK in vars(param))


@cache
def _extend(theirs: Any) -> None:
    init, enter, leave = (vars(theirs)[name] for name in ("__init__", "__enter__", "__exit__"))

    @wraps(init)
    def __init__(
        self: Any,
        params: Any,
        modifier_rank: int | None = None,
        fwd_module: Any = None,
        enabled: bool = True,
    ) -> None:
        params = _listed(params) if enabled else []
        init(self, [p for p in params if not _is_ours(p)], modifier_rank, fwd_module, enabled)
        self.our_block = partial(gathered_parameters, params, modifier_rank)

    def __enter__(self: Any) -> None:
        with ExitStack() as stack:
            stack.enter_context(self.our_block())
            enter(self)
            stack.push(partial(leave, self))
            self.both_blocks = stack.pop_all()

    def __exit__(self: Any, *exception: Any) -> None:
        self.both_blocks.__exit__(*exception)

    for method in (__init__, __enter__, __exit__):
        setattr(theirs, method.__name__, method)
