"""Refuses to let one copy stand for replicas that no longer have the same weights."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from sharded_optim.engine.parameters import has_optimizer
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.drift import drifted
from sharded_optim.sharding.slot import Slot
from sharded_optim.weights import changes


def require_no_drift(slots: Mapping[str, Slot], comm: Communicator) -> None:
    """Collective. Raises if trainable weights differ among replicas, with the likely cause."""
    own = {at for at, slot in enumerate(slots.values()) if slot.param.requires_grad or slot.placed}
    trainable = set().union(*comm.gather_objects(own))
    frozen = (slot for at, slot in enumerate(slots.values()) if at not in trainable)
    changes.settle(frozen, "so.save()", winner=0)
    with comm.failing_together(RuntimeError):
        changes.settle(slots.values(), "so.save()")
    names = {
        _as_real(slot): name for at, (name, slot) in enumerate(slots.items()) if at in trainable
    }
    if not (found := [names[slot] for slot in drifted(list(names), comm)]):
        return
    if has_optimizer(slots[found[0]].param):
        cause = (
            "Most likely something wrote to it on some ranks only, as Embedding(max_norm=...) "
            "does, or its gradient was not averaged under reduce_grads=False. Make the same edits "
            "on every rank, and average every gradient"
        )
    else:
        cause = (
            "It is in no optimizer of sharded_optim's, so most likely nothing averages its "
            "gradient, or the ranks started it from different values. Build its optimizer with "
            "so.shard(its class, ...) or so.Muon, or wrap its module in DistributedDataParallel. "
            "If each rank is meant to have its own, keep it out of the model and pass it in extra"
        )
    others = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
    raise RuntimeError(
        f"the weight {found[0]!r}{others} differs among replicas, and a checkpoint holds only one "
        f"copy, so nothing was written. {cause}"
    )


def _as_real(slot: Slot) -> Slot:
    """A fingerprint holds extremes, which complex numbers lack."""
    if not slot.weight.is_complex():
        return slot
    real = Slot.alone(torch.view_as_real(slot.weight.detach().resolve_conj()), slot.name)
    real.split = slot.split
    return real
