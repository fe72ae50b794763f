"""Decides what each rank writes, and writes it now or in the background."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim.checkpoint import manifest, writer
from sharded_optim.checkpoint.contents import Contents, named_states, pack, quantized_boxes, survey
from sharded_optim.checkpoint.writer import Share
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.formats.floats import BLOCK
from sharded_optim.formats.storage import BLOCK_SECOND
from sharded_optim.layout.box import Box
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.layout.regions import Region, Run
from sharded_optim.optimizers.access import Access
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.holdings import Holding, gather_holdings, one_copy
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.store import pieces

_log = logging.getLogger("sharded_optim")
_unfinished: list[Future[None]] = []


def wait_for_background() -> None:
    """A failure is not raised here: it was logged, and its future has it."""
    if _unfinished:
        _unfinished.pop().exception()


@torch.no_grad()
def save(
    folder: Path, model: nn.Module, optimizer: ShardedOptimizer, extra: Any, background: bool
) -> Future[None] | None:
    wait_for_background()
    access = Access(optimizer)
    comm = access.ranks
    access.settle()
    with comm.failing_together(TypeError):
        objects = {f"extra/{comm.rank}": pack(extra, "extra")}
    comm.require_equal({"background": background}, "Pass the same on each")
    contents = survey(model, access.state)
    share = Share(_describe(optimizer, contents), objects=objects)
    with comm.failing_together(TypeError):
        if comm.rank == 0:
            options = [_options_of(group) for group in optimizer.param_groups]
            objects["groups"] = pack(options, "a parameter group")
            objects["model"] = pack(contents.loose, "the model's extra state")
    for state, slots in named_states(access, contents):
        _add_tensors(share, slots, state)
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


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _describe(optimizer: ShardedOptimizer, contents: Contents) -> manifest.Manifest:
    access, names = Access(optimizer), contents.names_by_index()
    setup, state = access.setup, access.state
    return {
        "rule": access.rule_name,
        "optimizer": type(optimizer).__name__,
        "world_size": state.everyone.world,
        "ranks": state.everyone.ranks,
        "job_size": dist.get_world_size() if dist.is_initialized() else 1,
        "skipped_steps": optimizer.skipped_steps,
        "options": {
            "max_grad_norm": setup.max_grad_norm and float(setup.max_grad_norm),
            "skip_nonfinite": setup.skip_nonfinite,
            "stage": setup.sharding and setup.sharding.stage,
            "precision": asdict(setup.precision),
        },
        "groups": [
            {
                "params": [names[slot.index] for slot in state.slots if slot.group == number],
                "options": options,
            }
            for number, options in enumerate(access.checked_options())
        ],
        "lr_ratios": {
            names[s.index]: s.treatment.lr_ratio for s in state.slots if s.treatment.lr_ratio != 1
        },
        "undecayed": [names[slot.index] for slot in state.slots if not slot.treatment.decays],
        "weights": list(contents.slots),
        "aliases": contents.aliases,
        "state": {},
    }


def _add_tensors(share: Share, slots: Mapping[str, Slot], state: ShardedState) -> None:
    steps, rank = state.store.steps.tolist(), state.everyone.rank
    every = gather_holdings(list(slots.values()), state.everyone)
    for number, ((name, slot), holdings) in enumerate(zip(slots.items(), every, strict=True)):
        # Copies take turns at writing. Buffers may differ among ranks, so rank 0 writes those.
        first = number % len(holdings) if isinstance(slot.param, nn.Parameter) else 0
        sources = one_copy(holdings, first)
        own = next((holding for holding in sources if holding.rank == rank), None)
        run = Run(slot.split.box, slot.order, *(own.span if own else (0, 0)))
        if slot.is_quantized:
            _add_quantized(share, name, slot, own)
        elif slot.has_weight:
            weight = slot.flatten(slot.weight.detach())[run.start : run.stop]
            _add(share, manifest.weight_key(name), run, weight)
        if slot.index in state.store.fields:
            entry = _add_state(share, name, slot, run, sources, state)
            share.description["state"][name] = {"step": steps[slot.index], **entry}


def _add_quantized(share: Share, name: str, slot: Slot, own: Holding | None) -> None:
    """Of the ranks that have a scale or the statistics, the one with the first code writes them."""
    weight = slot.quantized
    facts = {"scheme": weight.quantizer.name, "shape": slot.split.box.whole}
    share.description.setdefault("quantized", {})[name] = facts
    begins_rows = own is not None and own.span[0] == 0 and slot.split.box.offsets[1] == 0
    is_first = begins_rows and slot.split.box.offsets[0] == 0
    spans = (
        [end // slot.packing for end in (own.span if own else (0, 0))],
        [0, len(weight.scales) * (begins_rows if weight.quantizer.per_row else is_first)],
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
