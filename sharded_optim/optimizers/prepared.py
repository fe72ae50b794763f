"""What `so.prepare` has settled for a model, which optimizers on its parameters take over."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from sharded_optim.options import Offload, Sharding
from sharded_optim.weights import lease_of

# By model, since torch cannot convert a parameter to which there is a weak reference.
_records = WeakIdKeyDictionary()


class Prepared(NamedTuple):
    sharding: Sharding | None = None
    offload: Offload | None = None


def note(model: nn.Module, record: Prepared) -> None:
    _records.pop(model, None)
    _records[model] = record


def options_for(
    params: Iterable[Tensor], sharding: Sharding | None = None, offload: Offload | None = None
) -> Prepared:
    """Completes them from the model that was prepared last, among those with any of `params`.

    Weights that are divided already, or are to be offloaded, make it stage 3.
    """
    given = dict.fromkeys(params)
    lease, records = lease_of(given), reversed(list(_records.items()))
    earlier = next(
        (record for model, record in records if not given.keys().isdisjoint(model.parameters())),
        Prepared(lease.sharding, lease.offload) if lease else Prepared(),
    )
    sharding, offload = sharding or earlier.sharding, offload or earlier.offload
    streams = offload is not None and offload.params
    if streams and sharding is not None and sharding.stage < 3 and not lease:
        raise ValueError(f"Offload(params=True) needs stage 3, not {sharding.stage}")
    return Prepared(
        replace(sharding or Sharding(), stage=3) if lease or streams else sharding, offload
    )
