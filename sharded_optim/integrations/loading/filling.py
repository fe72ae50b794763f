"""Matches saved tensors with a model's, and gives each rank its part once the model is split."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim._torch_internals import local_of
from sharded_optim.integrations.loading import pretrained, sources
from sharded_optim.integrations.loading.sources import Saved, WeightSource
from sharded_optim.integrations.replicas import Replicas
from sharded_optim.options import FLOAT_DTYPES
from sharded_optim.quant.weight import QuantizedWeight

_log = logging.getLogger("sharded_optim")


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Returns parameters and buffers under each of their names."""
    return dict(
        chain(
            model.named_parameters(remove_duplicate=False),
            model.named_buffers(remove_duplicate=False),
        )
    )


def is_on_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in _tensors_of(model).values())


@contextmanager
def matched(
    model: nn.Module, source: WeightSource | None, replicas: Replicas
) -> Iterator[dict[str, Saved]]:
    """Collective. Yields what `fill` is to load, by the model's names.

    Meta tensors that a new model makes for itself, such as rotary frequencies, get their values
    now. If a rank finds that the files do not fit, all raise, and nothing has been loaded.
    """
    if source is None:
        for name, tensor in _tensors_of(model).items():
            if tensor.is_meta:
                raise ValueError(
                    f"{name!r} is a meta tensor, which has no values: pass weights=, with the path "
                    "of safetensors files or of a checkpoint"
                )
        yield {}
        return
    with ExitStack() as stack:
        error: Exception | None = None
        try:
            saved = stack.enter_context(sources.opened(source, replicas))
            label = "the source" if isinstance(source, Mapping) else str(source)
            found = _match(model, saved, label, warns=replicas.rank == 0)
        except (OSError, ValueError) as own:
            error = own
        errors = [error] * replicas.world
        if replicas.world > 1:
            dist.all_gather_object(errors, error, replicas.group)
        for first in filter(None, (error, *errors)):
            raise first
        yield found


def _match(
    model: nn.Module, saved: Mapping[str, Saved], label: str, warns: bool
) -> dict[str, Saved]:
    tensors, saved = _tensors_of(model), pretrained.in_models_names(model, saved)
    stored = model.state_dict(keep_vars=True).keys()
    names = {tensors[name]: name for name in tensors if name in saved and name in stored}
    if not names:
        raise ValueError(f"{label} has none of the model's tensors: it is of another model")
    for tensor, name in names.items():
        shape, dtype, _ = saved[name]
        converts = dtype == tensor.dtype or {dtype, tensor.dtype} <= {*FLOAT_DTYPES}
        if shape != tensor.shape or not converts:
            raise ValueError(
                f"{name!r} is {tensor.dtype} {tuple(tensor.shape)} in the model, and {dtype} "
                f"{tuple(shape)} in {label}"
            )
    absent = {name: tensor for name, tensor in tensors.items() if tensor not in names}
    empty = [name for name, tensor in absent.items() if tensor.is_meta]
    for name in pretrained.make_values(model, empty):
        raise ValueError(
            f"{label} lacks {name!r}, which is on the meta device and so has no values. If it is "
            "tied, tie it first. If it is not meant to be in the files, build it on the CPU"
        )
    # Adapters with values are meant to be new. One on meta may have been trained, and is lost.
    new_adapters = {name for name in absent if pretrained.is_adapter(name)}.difference(empty)
    for has, lacks, others in (
        ("the model", label, [n for n in absent if n in stored and n not in new_adapters]),
        (label, "the model", [name for name in saved if name not in tensors]),
    ):
        if others and warns:
            _log.warning(
                "%s lacks %d tensors of %s, such as %r", lacks, len(others), has, others[0]
            )
    return {name: saved[name] for name in names.values()}


@torch.no_grad()
def fill(
    model: nn.Module, found: Mapping[str, Saved], device: torch.device, offloads: bool = False
) -> None:
    """It does not communicate. Meta tensors get memory on `device`, or offloaded shards the host's.

    Each tensor remains the object that it was, so ties and optimizers still hold it.
    """
    named = _tensors_of(model)
    tensors = {name: named[name] for name in found}
    # All at once, since memory that stays would pin the freed buffers of the reads around it.
    _allocate([tensor for tensor in tensors.values() if tensor.is_meta], device, offloads)
    for name, tensor in tensors.items():
        if isinstance(local_of(tensor), QuantizedWeight):  # A part does not show its scales.
            model.load_state_dict({name: found[name].read(())}, strict=False)
        else:
            slices = _fsdp().own_slices(tensor) if hasattr(tensor, "device_mesh") else ()
            local_of(tensor).detach().copy_(found[name].read(slices))
            torch.autograd.graph.increment_version(tensor)


def _allocate(tensors: list[Tensor], device: torch.device, offloads: bool) -> None:
    for tensor in tensors:
        home = "cpu" if offloads and hasattr(tensor, "device_mesh") else device
        pretrained.materialize(tensor, torch.empty_like(tensor, device=home))
        _fsdp().move_hooks(tensor, tensor)  # Autograd kept them with the meta tensor.
    if tensors:
        _fsdp().follow_new_memory(tensors)


def _fsdp() -> Any:
    from sharded_optim.integrations.stage3 import _fsdp_internals  # It is slow to import.

    return _fsdp_internals
