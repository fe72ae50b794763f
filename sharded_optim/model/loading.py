"""Matches saved tensors with a model's, and gives each rank its part once the model is split."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor, nn

from sharded_optim import versions
from sharded_optim._torch.autograd import move_hooks
from sharded_optim.checkpoint.loader import open_source
from sharded_optim.checkpoint.names import warn_of_unmatched
from sharded_optim.checkpoint.safetensors_source import SafetensorsSource, safetensors_files
from sharded_optim.checkpoint.source import SavedWeight
from sharded_optim.checkpoint.tags import is_checkpoint
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.model import pretrained
from sharded_optim.model.equalizing import communicator_of
from sharded_optim.options import FLOAT_DTYPES
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.splits import dtensor_box
from sharded_optim.streams.files import let_go
from sharded_optim.weights import changes, slots_of

WeightSource = str | os.PathLike[str]


@contextmanager
def opened(source: WeightSource, replicas: Communicator) -> Iterator[Mapping[str, SavedWeight]]:
    """Yields the source's tensors, unread. Each replica verifies its share of the files."""
    path = Path(source)
    if not (is_checkpoint(path) or safetensors_files(path)):
        raise FileNotFoundError(
            f"{path} has no weights: give a .safetensors file, a folder with model.safetensors or "
            "its index, or a checkpoint"
        )
    with open_source(path, Communicator(), weights_suffice=True) as files:
        files.verify(replicas.rank, replicas.world)
        weights = files.weights()
        yield pretrained.InSafetensors(weights) if isinstance(files, SafetensorsSource) else weights


def stays_readable(source: str | os.PathLike[str]) -> bool:
    """Whether its tensors can be read after `opened` has ended. A checkpoint's cannot."""
    return not is_checkpoint(Path(source))


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Returns parameters and buffers under each of their names."""
    params = model.named_parameters(remove_duplicate=False)
    return dict(chain(params, model.named_buffers(remove_duplicate=False)))


def is_on_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in _tensors_of(model).values())


def require_values(model: nn.Module) -> None:
    for name, tensor in _tensors_of(model).items():
        if tensor.is_meta:
            raise ValueError(
                f"{name!r} is a meta tensor, which has no values: pass weights= to so.prepare, "
                "so.initialize or ShardedTrainer, with the path of safetensors files or of a "
                "checkpoint"
            )


@contextmanager
def matched(
    model: nn.Module, source: WeightSource | None, replicas: Communicator | None = None
) -> Iterator[dict[str, SavedWeight]]:
    """Collective. Yields what `fill` is to load, by the model's names. All ranks are `replicas`
    by default.

    Meta tensors that a new model makes for itself, such as rotary frequencies, get their values
    now. If a rank finds that the files do not fit, all raise, and nothing has been loaded.
    """
    if source is None:
        require_values(model)
        yield {}
        return
    versions.require_makers_of(model)
    replicas = replicas or communicator_of(None, torch.device("cpu"))
    with ExitStack() as stack:
        with replicas.failing_together(OSError, ValueError):
            saved = stack.enter_context(opened(source, replicas))
            found = _match(model, saved, source, warns=replicas.rank == 0)
        yield found


def _match(
    model: nn.Module, saved: Mapping[str, SavedWeight], source: WeightSource, warns: bool
) -> dict[str, SavedWeight]:
    label = str(source)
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
    if trained := pretrained.lost_adapters(model, empty):
        raise ValueError(
            f"{trained[0]!r} is of a saved adapter, whose values were lost on the meta device: add "
            "a new one with get_peft_model and a LoraConfig, and call load_adapter once the model "
            "is sharded"
        )
    valued = [name for name in absent if name in stored and name not in empty]
    _require_meant_to_be_new(model, valued, {n: t for t, n in names.items()}, label)
    for name in pretrained.make_values(model, empty):
        raise ValueError(
            f"{label} lacks {name!r}, which is on the meta device and so has no values. If it is "
            "tied, tie it first. If it is not meant to be in the files, build it on the CPU"
        )
    new_adapters = {name for name in absent if pretrained.is_adapter(name)}.difference(empty)
    if warns:
        missing = [name for name in absent if name in stored and name not in new_adapters]
        warn_of_unmatched(label, missing, [name for name in saved if name not in tensors])
    return {name: saved[name] for name in names.values()}


def _require_meant_to_be_new(
    model: nn.Module, names: list[str], found: Mapping[str, Tensor], label: str
) -> None:
    """These have values and are not in the files, so they would keep what they started with.

    In a model on the meta device, a tensor with values was built apart on purpose. The exception
    is a buffer beside a loaded weight, since `init_empty_weights` gives all buffers values.
    """
    is_built_empty = any(tensor.is_meta for tensor in found.values())
    loaded_layers = {name.rpartition(".")[0] for name in found}
    params = dict(model.named_parameters(remove_duplicate=False))
    for name in names:
        layer, _, last = name.rpartition(".")
        is_apart = is_built_empty and (name in params or layer not in loaded_layers)
        is_optional = last == "num_batches_tracked" or pretrained.is_left_out(model, name)
        if not (is_apart or is_optional):
            raise ValueError(
                f"{label} lacks {name!r}, which would keep the values that it started with. If it "
                "is meant to be new, build its layer as usual and the rest of the model on the "
                "meta device"
            )


@torch.no_grad()
def fill(model: nn.Module, found: Mapping[str, SavedWeight], device: torch.device) -> None:
    """Collective if the model is divided. Meta tensors get memory on `device`.

    Each tensor remains the object that it was, so ties and optimizers still hold it.
    """
    named = _tensors_of(model)
    # All at once, since memory that stays would pin the freed buffers of the reads around it.
    for tensor in (named[name] for name in found if named[name].is_meta):
        pretrained.materialize(tensor, torch.empty_like(tensor, device=device))
        move_hooks(tensor, tensor)  # Autograd kept them with the meta tensor.
    slots = dict(zip(found, slots_of({name: named[name] for name in found}), strict=True))
    plain = {name: slot for name, slot in slots.items() if not slot.is_quantized}
    with changes.replacing(list(plain.values()), "loading weights"):
        for name, slot in plain.items():
            _read_own_part(found[name], slot)
    for name in (name for name in slots if name not in plain):  # A part does not show its scales.
        model.load_state_dict({name: found[name].read(())}, strict=False)


def _read_own_part(saved: SavedWeight, slot: Slot) -> None:
    """At stage 3 it reads only the rows that our piece reaches."""
    box = slot.split.box if slot.mesh is None else dtensor_box(slot)
    slices = [slice(at, at + size) for at, size in zip(box.offsets, box.shape, strict=True)]
    start, stop = slot.held_span
    if not slot.shard:
        slot.weight.detach().copy_(saved.read((*slices,)))
    elif start < stop:
        skipped = 0
        for dim in slot.order[:1]:
            width, offset = slot.numel // box.shape[dim], box.offsets[dim]
            slices[dim] = slice(offset + start // width, offset + ceil_div(stop, width))
            skipped = start // width * width
        own = slot.own_memory()
        own.copy_(slot.flatten(saved.read((*slices,)))[start - skipped : stop - skipped])
        let_go(own)
    torch.autograd.graph.increment_version(slot.param)
