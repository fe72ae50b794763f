"""Cuts the weights and the state that this rank is to write into regions of the full tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from sharded_optim.checkpoint import manifest
from sharded_optim.checkpoint.call import Call
from sharded_optim.checkpoint.inventory import Inventory, named_states, quantized_boxes
from sharded_optim.checkpoint.writer import Share
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.formats.floats import BLOCK
from sharded_optim.formats.storage import BLOCK_SECOND
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.layout.regions import Run
from sharded_optim.sharding.communicator import Communicator
from sharded_optim.sharding.holdings import Holding, gather_holdings, one_copy
from sharded_optim.sharding.slot import Slot
from sharded_optim.state.saving import formats_of
from sharded_optim.state.store import pieces


def add_tensors(share: Share, inventory: Inventory, call: Call) -> None:
    """Collective. Adds views of the weights and the state, each element on just one rank."""
    annexed: list[dict[str, Slot]] = []
    stateful: dict[str, tuple[ShardedState, int]] = {}  # With each one's step count.
    for access in call.stateful:
        for state, named in named_states(access, inventory):
            steps, fields = state.store.steps.tolist(), state.store.fields
            stateful |= {n: (state, steps[s.index]) for n, s in named.items() if s.index in fields}
            if state is not access.state:
                annexed.append(named)
    for slots in (inventory.slots, *annexed):
        _add_slots(share, slots, stateful, call.topology.everyone)


def _add_slots(
    share: Share,
    slots: Mapping[str, Slot],
    stateful: Mapping[str, tuple[ShardedState, int]],
    comm: Communicator,
) -> None:
    rank, every = comm.rank, gather_holdings(list(slots.values()), comm)
    for number, (name, slot) in enumerate(slots.items()):
        holdings = every[slot]
        # Copies take turns at writing. Buffers may differ among ranks, so rank 0 writes those.
        first = number % len(holdings) if isinstance(slot.param, nn.Parameter) else 0
        sources = one_copy(holdings, holdings[first].rank)
        own = next((holding for holding in sources if holding.rank == rank), None)
        run = Run(slot.split.box, slot.order, *(own.span if own else (0, 0)))
        if slot.is_quantized:
            _add_quantized(share, name, slot, own)
        elif slot.has_weight:
            weight = slot.run_of(slot.weight, run.start, run.stop)
            _add(share, manifest.weight_key(name), run, weight)
        if name in stateful:
            state, step = stateful[name]
            entry = _add_state(share, name, slot, run, sources, state)
            share.description["state"][name] = {"step": step, **entry}


def _add_quantized(share: Share, name: str, slot: Slot, own: Holding | None) -> None:
    """Of the ranks that have a scale, the one with the first code writes it."""
    weight = slot.quantized
    facts = {"scheme": weight.quantizer.name, "shape": slot.split.box.whole}
    share.description.setdefault("quantized", {})[name] = facts
    begins_rows = own is not None and own.span[0] == 0 and slot.split.box.offsets[1] == 0
    is_first, span = begins_rows and slot.split.box.offsets[0] == 0, own.span if own else (0, 0)
    of_rows = [0, len(weight.scales) * (begins_rows if weight.quantizer.per_row else is_first)]
    spans = (
        [end // slot.packing for end in span],
        [end // slot.group_size for end in span] if slot.group_size else of_rows,
    )
    keys, boxes = manifest.quantized_keys(name), quantized_boxes(slot)
    for key, box, tensor, (start, stop) in zip(keys, boxes, weight.contents, spans, strict=True):
        run = Run(box, slot.order[: tensor.ndim], start, stop)
        _add(share, key, run, slot.run_of(tensor, start, stop))


def _add_state(
    share: Share, name: str, slot: Slot, run: Run, sources: Sequence[Holding], state: ShardedState
) -> manifest.StateRecord:
    parts = sorted({holding.box for holding in sources}, key=lambda box: box.offsets)
    for field, (codes, scales) in state.store.fields[slot.index].items():
        key = manifest.state_key(name, field.name)
        if field.kind == BLOCK_SECOND:
            blocks = _own_blocks(slot, sources, state.everyone.rank)
            _add(share, key, blocks, codes[blocks.start - slot.reach().first :])
        else:
            _add(share, key, run, codes)
        if scales is not None:
            own = run.start // BLOCK, ceil_div(run.stop, BLOCK)
            for number, part in enumerate(parts):
                span = own if part == slot.split.box else (0, 0)
                vector = _vector(ceil_div(part.shape.numel(), BLOCK), *span)
                _add(share, manifest.scales_key(name, field.name, number), vector, scales)
    return {
        "formats": formats_of(slot.index, state.store),
        "blocks": slot.treatment.blocks.signature if slot.treatment.blocks else None,
        "order": slot.order,
        "parts": [(part.offsets, part.shape) for part in parts],
    }


def _own_blocks(slot: Slot, sources: Sequence[Holding], rank: int) -> Run:
    """A block that several ranks reach is written by the first."""
    every = slot.treatment.blocks
    assert every is not None
    reached = [(every.reach(h.box, slot.order, *h.span).blocks, h.rank) for h in sources]
    covered = 0
    for blocks, holder in sorted(reached, key=lambda pair: pair[0].start):
        if holder == rank:
            return _vector(every.count, max(covered, blocks.start), max(covered, blocks.stop))
        covered = max(covered, blocks.stop)
    return _vector(every.count, 0, 0)


def _vector(length: int, start: int, stop: int) -> Run:
    return Run.row_major(torch.Size([length]), start, stop)


def _add(share: Share, key: str, run: Run, flat: Tensor) -> None:
    """`flat` begins with the run's first element."""
    share.shapes[key] = run.box.whole, flat.dtype
    for begin, end in pieces(run.stop - run.start):
        piece = run._replace(start=run.start + begin, stop=run.start + end)
        share.regions += [(key, region) for region in piece.regions(flat[begin:end])]
