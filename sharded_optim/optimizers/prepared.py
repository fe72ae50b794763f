"""What `so.prepare` has settled for a model, which optimizers on its parameters take over."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sharded_optim.options import Offload, Sharding
from sharded_optim.sharding.communicator import Communicator

# By model, since torch cannot convert a parameter to which there is a weak reference.
_records = WeakIdKeyDictionary()


class Prepared(NamedTuple):
    sharding: Sharding | None = None
    offload: Offload | None = None
    before_step: Callable[[Communicator], None] | None = None  # A collective check of stage 3's.

    def sharding_of_optimizer(self, asked: Sharding | None, is_empty: bool) -> Sharding | None:
        """At stage 3, the optimizer divides only what FSDP2 has left whole, and does so at 2."""
        if asked is None or asked.stage < 3:
            return asked
        if not (is_empty or (self.sharding and self.sharding.stage == 3)):
            raise ValueError(
                "stage 3 divides the model's weights, which an optimizer cannot do: call "
                "so.prepare(model, sharding) first, and build the optimizer on the parameters "
                "that the model has then"
            )
        return replace(asked, stage=2, reduce_dtype=None)


def note(model: nn.Module, **fields: Any) -> None:
    _records[model] = _records.pop(model, Prepared())._replace(**fields)


def record_of(params: Iterable[Tensor]) -> Prepared:
    """Returns that of the model that was prepared last, among those with any of these."""
    given = set(params)
    for model, record in reversed(list(_records.items())):
        if not given.isdisjoint(model.parameters()):
            return record
    return Prepared()
