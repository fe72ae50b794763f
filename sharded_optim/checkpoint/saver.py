"""Decides what each rank writes, and writes it now or in the background."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sharded_optim.checkpoint import foreign, manifest, writer
from sharded_optim.checkpoint.contents import Contents, Model, named_states, quantized_boxes, survey
from sharded_optim.checkpoint.description import describe
from sharded_optim.checkpoint.merging import merge_at_first
from sharded_optim.checkpoint.packing import pack, packed_or_none
from sharded_optim.checkpoint.replicas import describe_drift
from sharded_optim.checkpoint.writer import Share
from sharded_optim.engine.parameters import has_optimizer
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.formats.floats import BLOCK
from sharded_optim.formats.storage import BLOCK_SECOND
from sharded_optim.layout.box import Box
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.layout.regions import Region, Run
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.optimizers.saved_forms import options_of
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.holdings import Holding, gather_holdings, one_copy
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.store import pieces

_log = logging.getLogger("sharded_optim")
_unfinished: list[Future[None]] = []
_CALLER = 4  # The script's frame, counted from `save` through no_grad and the public function.


def wait_for_background() -> None:
    """A failure is not raised here: it was logged, and its future has it."""
    if _unfinished:
        _unfinished.pop().exception()


def begin_call(call: str, optimizers: Sequence[ShardedOptimizer]) -> list[Access]:
    """Collective. Every save and load starts here."""
    wait_for_background()
    accesses = list(map(Access, optimizers))
    for access in accesses:
        access.meet(call)
    return accesses


@torch.no_grad()
def save(
    folder: Path,
    model: Model,
    optimizers: Sequence[ShardedOptimizer],
    extra: Any,
    background: bool,
) -> Future[None] | None:
    accesses = begin_call("so.save()", optimizers)
    comm, topology = accesses[0].ranks, accesses[0].state.partition.topology
    comm.require_equal({"background": background}, "Pass the same on each")
    for access in accesses:
        access.settle()
    contents = survey(model, accesses)
    share = Share(describe(optimizers, contents), trained_elsewhere=_trained_elsewhere(contents))
    with comm.failing_together(TypeError, RuntimeWarning):
        share.objects = {f"extra/{comm.rank}": pack(extra, "extra")}
        common = _common(optimizers, contents) if topology.with_our_experts.rank == 0 else {}
        names = {slot: name for name, slot in contents.copies.items()} | contents.names()
        share.objects |= foreign.packed(accesses, names)
        for slot, entry in (x for each in accesses for x in each.whole_entries.items() if x[1]):
            key = manifest.whole_state_key(names[slot])
            share.objects[key] = pack(entry, f"the state of {names[slot]!r}")
    if drift := describe_drift(contents.slots, topology.everyone):
        warnings.warn(drift, RuntimeWarning, stacklevel=_CALLER)
    with ExitStack() as held:
        for access in accesses:
            held.enter_context(access.masters_following_weights())
        _add_everything(share, contents, accesses)
    merge_at_first(share, common, topology)
    if not background:
        writer.write(folder, share, comm)
        return None

    with comm.failing_together(RuntimeError, MemoryError):
        share.regions = [
            (key, Region(at, _snapshot(values))) for key, (at, values) in share.regions
        ]
    thread = ThreadPoolExecutor(1, thread_name_prefix="sharded_optim")
    _unfinished.append(thread.submit(_write_or_log, folder.absolute(), share, comm.in_background()))
    thread.shutdown(wait=False)
    return _unfinished[-1]


def _snapshot(values: Tensor) -> Tensor:
    return values.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _write_or_log(folder: Path, share: Share, comm: Communicator) -> None:
    try:
        writer.write(folder, share, comm)
    except Exception as error:
        _log.error("the checkpoint %s was not saved: %s", folder, error)
        raise
    finally:
        share.regions.clear()


def _trained_elsewhere(contents: Contents) -> frozenset[str]:
    slots = contents.slots.items()
    return frozenset(name for name, slot in slots if slot.index < 0 and has_optimizer(slot.param))


def _common(optimizers: Sequence[ShardedOptimizer], contents: Contents) -> dict[str, bytes]:
    loose = {name: entry.value for name, entry in contents.loose.items()}
    objects = {"model": pack(loose, "the model's extra state")}
    for number, optimizer in enumerate(optimizers):
        objects[manifest.groups_key(number, len(optimizers))] = _packed_groups(optimizer)
    return objects


def _packed_groups(optimizer: ShardedOptimizer) -> bytes:
    """An option that cannot be packed is left out, since it must not cost the checkpoint."""
    groups = list(map(options_of, optimizer.param_groups))
    if (data := packed_or_none(groups)) is not None:
        return data
    for number, options in enumerate(groups):
        for key in [key for key, value in options.items() if packed_or_none({key: value}) is None]:
            warnings.warn(
                f"option {key!r} of group {number} is not saved, since only code could restore a "
                f"{type(options.pop(key)).__name__}: a load keeps the optimizer's own value",
                RuntimeWarning,
                stacklevel=_CALLER + 2,
            )
    return pack(groups, "param_groups")


def _add_everything(share: Share, contents: Contents, accesses: Sequence[Access]) -> None:
    annexed: list[dict[str, Slot]] = []
    stateful: dict[str, tuple[ShardedState, int]] = {}  # With each one's step count.
    for access in accesses:
        for state, named in named_states(access, contents):
            steps, fields = state.store.steps.tolist(), state.store.fields
            stateful |= {n: (state, steps[s.index]) for n, s in named.items() if s.index in fields}
            if state is not access.state:
                annexed.append(named)
    for slots in (contents.slots, *annexed):
        _add_tensors(share, slots, stateful, accesses[0].state.everyone)


def _add_tensors(
    share: Share,
    slots: Mapping[str, Slot],
    stateful: Mapping[str, tuple[ShardedState, int]],
    comm: Communicator,
) -> None:
    rank, every = comm.rank, gather_holdings(list(slots.values()), comm)
    for number, ((name, slot), holdings) in enumerate(zip(slots.items(), every, strict=True)):
        # Copies take turns at writing. Buffers may differ among ranks, so rank 0 writes those.
        first = number % len(holdings) if isinstance(slot.param, nn.Parameter) else 0
        sources = one_copy(holdings, holdings[first].rank)
        own = next((holding for holding in sources if holding.rank == rank), None)
        run = Run(slot.split.box, slot.order, *(own.span if own else (0, 0)))
        if slot.is_quantized:
            _add_quantized(share, name, slot, own)
        elif slot.has_weight:
            weight = slot.flatten(slot.weight.detach())[run.start : run.stop]
            _add(share, manifest.weight_key(name), run, weight)
        if name in stateful:
            state, step = stateful[name]
            entry = _add_state(share, name, slot, run, sources, state)
            share.description["state"][name] = {"step": step, **entry}


def _add_quantized(share: Share, name: str, slot: Slot, own: Holding | None) -> None:
    """Of the ranks that have a scale or the statistics, the one with the first code writes them."""
    weight = slot.quantized
    facts: dict[str, Any] = {"scheme": weight.quantizer.name, "shape": slot.split.box.whole}
    if not weight.quantizer._has_statistics:
        facts["version"] = manifest.WITH_GROUPS
    share.description.setdefault("quantized", {})[name] = facts
    begins_rows = own is not None and own.span[0] == 0 and slot.split.box.offsets[1] == 0
    is_first, span = begins_rows and slot.split.box.offsets[0] == 0, own.span if own else (0, 0)
    of_rows = [0, len(weight.scales) * (begins_rows if weight.quantizer.per_row else is_first)]
    spans = (
        [end // slot.packing for end in span],
        [end // slot.group_size for end in span] if slot.group_size else of_rows,
        [0, len(weight.contents[2]) * is_first],
    )
    keys, boxes = manifest.quantized_keys(name), quantized_boxes(slot)
    for key, box, tensor, (start, stop) in zip(keys, boxes, weight.contents, spans, strict=True):
        run = Run(box, slot.order[: tensor.ndim], start, stop)
        _add(share, key, run, tensor.reshape(-1)[start:stop])


def _add_state(
    share: Share, name: str, slot: Slot, run: Run, sources: Sequence[Holding], state: ShardedState
) -> manifest.Manifest:
    fields, storage = state.store.fields[slot.index], state.store.storages[slot.index]
    parts = sorted({holding.box for holding in sources}, key=lambda box: box.offsets)
    for field, (codes, scales) in fields.items():
        if field.kind == BLOCK_SECOND:
            blocks = _own_blocks(slot, sources, state.everyone.rank)
            _add(
                share,
                manifest.state_key(name, field.name),
                blocks,
                codes[blocks.start - slot.reach().first :],
            )
            continue
        _add(share, manifest.state_key(name, field.name), run, codes)
        for number, part in enumerate(parts if scales is not None else ()):
            span = (
                (run.start // BLOCK, ceil_div(run.stop, BLOCK))
                if part == slot.split.box
                else (0, 0)
            )
            vector = _vector(ceil_div(part.shape.numel(), BLOCK), *span)
            assert scales is not None
            _add(share, manifest.scales_key(name, field.name, number), vector, scales)
    return {
        "formats": {field.name: storage.format_name(field.kind) for field in fields},
        "blocks": slot.treatment.blocks and slot.treatment.blocks.signature,
        "order": slot.order,
        "parts": [(part.offsets, part.shape) for part in parts],
    }


def _own_blocks(slot: Slot, sources: Sequence[Holding], rank: int) -> Run:
    """A block that several ranks reach is written by the first."""
    assert slot.treatment.blocks is not None
    reached = [
        (slot.treatment.blocks.reach(h.box, slot.order, *h.span).blocks, h.rank) for h in sources
    ]
    covered = 0
    for blocks, holder in sorted(reached, key=lambda pair: pair[0].start):
        if holder == rank:
            return _vector(
                slot.treatment.blocks.count, max(covered, blocks.start), max(covered, blocks.stop)
            )
        covered = max(covered, blocks.stop)
    return _vector(slot.treatment.blocks.count, 0, 0)


def _vector(length: int, start: int, stop: int) -> Run:
    return Run(Box.around(torch.Size([length])), (0,), start, stop)


def _add(share: Share, key: str, run: Run, flat: Tensor) -> None:
    """`flat` begins with the run's first element."""
    share.shapes[key] = run.box.whole, flat.dtype
    for begin, end in pieces(run.stop - run.start):
        piece = run._replace(start=run.start + begin, stop=run.start + end)
        share.regions += [(key, region) for region in piece.regions(flat[begin:end])]
