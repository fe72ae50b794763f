"""One parameter's master, gradient or state as a whole tensor, under DeepSpeed's names."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from sharded_optim._torch.tensors import as_dtensor_like
from sharded_optim.engine.engine import Engine
from sharded_optim.engine.parameters import owner_of
from sharded_optim.formats.storage import BLOCK_SECOND, MASTER_FIELD, Field
from sharded_optim.gradients.grad_view import AveragedGradient
from sharded_optim.sharding.slot import Slot


@torch.no_grad()
def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """Return a copy of the weight with all the precision that the optimizer keeps for it.

    Call it on every rank. It returns None if no optimizer of ours has the parameter.
    """
    if (found := _find(param)) is None:
        return None
    engine, slot = found
    engine.require_no_ema_shown()
    if MASTER_FIELD in engine.state.store.fields.get(slot.index, ()):
        with engine.reconciler.previewing(engine.everyone) if slot.is_quantized else nullcontext():
            return _gathered(engine, slot, MASTER_FIELD)
    weight = slot.quantized.dequantize() if slot.is_quantized else slot.weight.detach()
    return _across_boxes(weight.to(_wide(slot), copy=True), slot.param)


@torch.no_grad()
def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    """Return a decoded copy of one field of the parameter's state, such as "exp_avg".

    Call it on every rank. It returns None if the parameter has no such state yet.
    """
    if (found := _find(param)) is None:
        return None
    engine, slot = found
    fields = {field.name: field for field in slot.treatment.fields if field.kind != BLOCK_SECOND}
    if optim_state_key not in fields:
        raise ValueError(
            f"{slot.label} has {sorted(fields) or 'no state'} for each element, and not "
            f"{optim_state_key!r}: consolidate_state_dict() gives the rest of the state"
        )
    is_kept = fields[optim_state_key] in engine.state.store.fields.get(slot.index, ())
    return _gathered(engine, slot, fields[optim_state_key]) if is_kept else None


@torch.no_grad()
def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Return a copy of the gradient, averaged over the ranks and not yet unscaled or clipped.

    Call it on every rank, between backward and the step. It returns None if no rank has one.
    """
    if (found := _find(param)) is None:
        return None
    engine, slot = found
    gradients, grad = engine.gradients, slot.grad
    local = grad.to_local() if hasattr(grad, "device_mesh") else grad  # type: ignore[union-attr]
    like = slot.param if grad is None else grad
    if isinstance(local, AveragedGradient):
        return _across_boxes(slot.unflatten(local.source.gather(_wide(slot))), like)
    if not gradients.reduces(slot):
        terms = gradients.terms[slot.index]  # More than 1 for an expert.
        return None if local is None else _across_boxes(local.to(_wide(slot)) / terms, like)
    # The last two elements count the ranks with a gradient, and with one that is only a part.
    sums = torch.zeros(slot.numel + 2, dtype=_wide(slot), device=engine.device)
    if local is not None:
        sums[:-2], sums[-2] = slot.flatten(local), 1
        sums[-1] = gradients.holds_gradients()
    assert slot.split.replicas is not None
    slot.split.replicas.sum(sums)
    if sums[-1]:
        raise RuntimeError(
            f"only a part of the gradient of {slot.label} has been averaged: ask for it after a "
            "backward pass outside no_sync()"
        )
    return (
        _across_boxes(slot.unflatten(sums[:-2] / slot.batches_in_sum), like) if sums[-2] else None
    )


def _find(param: Tensor) -> tuple[Engine, Slot] | None:
    if not isinstance(engine := owner_of(param), Engine):
        return None
    slot = next(slot for slot in engine.slots if slot.param is param)
    engine.meet("safe_get_full_*()")
    engine.take_in_edits()
    return engine, slot


def _wide(slot: Slot) -> torch.dtype:
    return torch.promote_types(slot.dtype, torch.float32)


def _gathered(engine: Engine, slot: Slot, field: Field) -> Tensor:
    flat = torch.zeros(slot.numel, dtype=_wide(slot), device=engine.device)
    flat[slice(*slot.part.span)] = engine.state.store.decode(slot, field)
    if slot.part.is_cut:
        assert slot.split.replicas is not None
        slot.split.replicas.sum(flat)
    return _across_boxes(slot.unflatten(flat), slot.param)


def _across_boxes(local: Tensor, like: Any) -> Tensor:
    """Gathers it if `like` is a DTensor."""
    if not hasattr(like, "device_mesh"):
        return local

    # An offloaded shard is on the host, where NCCL cannot reach it.
    local = local.to(like.device_mesh.device_type).contiguous()
    return as_dtensor_like(local, like).full_tensor()
