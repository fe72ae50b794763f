"""`sharded-optim plan`: what each set-up would need, from a model's shapes alone."""

from __future__ import annotations

import copy
import json
from argparse import Namespace
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch

from sharded_optim.cli import models
from sharded_optim.cli.errors import UsageError, first_line
from sharded_optim.config.fields import DTYPES
from sharded_optim.engine.sharded_state import storage_of
from sharded_optim.formats.storage import Field
from sharded_optim.layout.box import Box
from sharded_optim.layout.buckets import Candidate, bucket_bytes, ceil_div, fill_buckets, lay_out
from sharded_optim.optimizers.adam.rule import EXP_AVG, EXP_AVG_SQ
from sharded_optim.optimizers.adam_mini.block_choice import BlockChooser
from sharded_optim.optimizers.adam_mini.rule import BLOCK_EXP_AVG_SQ
from sharded_optim.optimizers.anatomy import Heads
from sharded_optim.optimizers.lion.rule import LionRule
from sharded_optim.optimizers.muon.choice import MatrixChooser
from sharded_optim.optimizers.muon.rule import MuonRule
from sharded_optim.optimizers.muon.schedule import WAVE_ELEMENTS
from sharded_optim.optimizers.sgd.rule import SGDRule
from sharded_optim.options import Offload, Precision, Sharding
from sharded_optim.sharding.slot import Part, Slot, Split, Treatment
from sharded_optim.state.store import requests_for, size_of

GB = 10**9
_FIELDS: dict[str, tuple[Field, ...]] = {
    **dict.fromkeys(("adamw", "lamb", "adam-mini", "muon"), (EXP_AVG, EXP_AVG_SQ)),
    "lion": LionRule.fields,
    "sgd": SGDRule.fields,
}
_PRECISIONS = {
    "fp32": Precision(),
    "bf16": Precision("bf16", "bf16"),
    "int8": Precision("int8", "int8"),
    "int8+remainder8": Precision("int8", "int8", "remainder8"),
}
# Each from the fastest to the slowest, by the bytes that a step sends or moves.
_STAGES = (1, 2, 0, 3)
_OFFLOADS = ("none", "cpu", "device", "disk")


class Row(NamedTuple):
    """Bytes on the rank that has the most."""

    stage: int
    precision: str
    offload: str
    state: int
    device: int
    host: int
    disk: int


class Share(NamedTuple):
    """Of one rank: its state, and how many elements it updates."""

    state: int
    elements: int


def run(flags: Namespace) -> None:
    model = models.shapes_only(flags.model, DTYPES[flags.dtype])
    treatment, named = Treatment(_FIELDS[flags.optimizer]), model.named_parameters()
    slots = [Slot(index, 0, param, name, treatment) for index, (name, param) in enumerate(named)]
    if flags.optimizer == "adam-mini":
        try:
            choices = BlockChooser(model, Heads(), {}).choose(slots, ())
        except ValueError as error:
            raise UsageError(first_line(error)) from error
        for slot in slots:
            if blocks := choices[slot.index].blocks:
                slot.treat(blocks=blocks, fields=(EXP_AVG, BLOCK_EXP_AVG_SQ))
    if flags.optimizer == "muon":
        chooser = MatrixChooser(model, Heads(), {})
        hidden = [slot for slot in slots if chooser.is_hidden(slot.param, slot.name)]
        for slot, matrices in chooser.choose(hidden, ()).items():
            slot.treat(matrices=matrices, fields=MuonRule.fields)
    rows = list(_rows(model, slots, flags.gpus))
    fitting = sorted((row for row in rows if _fits(row, flags)), key=_slowness)
    if flags.json:
        listed = [{**row._asdict(), "fits": row in fitting} for row in rows]
        print(
            json.dumps({"rows": listed, "recommended": fitting[0]._asdict() if fitting else None})
        )
        return
    size = sum(slot.numel for slot in slots)
    print(
        f"{flags.model}: {size:,} parameters in {flags.dtype}, {flags.optimizer}, "
        f"on {flags.gpus} x {flags.gpu_memory:g} GB"
    )
    _print_table(rows, fitting)
    print("\nActivations are extra, as are CUDA's own buffers: set room aside with --activations.")
    _recommend(fitting, flags)


def _rows(model: Any, slots: Sequence[Slot], gpus: int) -> Iterator[Row]:
    width, size = slots[0].dtype.itemsize, sum(slot.numel for slot in slots)
    staging = int(Offload().staging_mb * 2**20)
    for stage, (name, precision) in product(range(4), _PRECISIONS.items()):
        if precision.master != "auto" and slots[0].dtype != torch.bfloat16:
            continue
        state, elements = max(_shares(slots, stage, gpus, precision))
        sums = 4 * elements if gpus > 1 and stage < 3 else 0
        if stage == 3 and gpus > 1:
            base = 2 * width * (elements + _gathered(model))
        elif stage == 2 and gpus > 1:
            # The largest gradient, beside a bucket's fp32 buffer and gradients that wait for it.
            in_flight = max(s.numel for s in slots) * width + 4 * _bucket_bytes(slots, gpus)
            base = width * size + sums + min(in_flight, width * size)
        else:
            base = 2 * width * size + sums
        base += _muons_buffers(slots)
        window, gradients = min(staging, state), sums or width * elements
        yield Row(stage, name, "none", state, base + state, 0, 0)
        yield Row(stage, name, "cpu", state, base, state + gradients + window, 0)
        yield Row(stage, name, "device", state, base + window, state, 0)
        yield Row(stage, name, "disk", state, base + window, window, state)


def _muons_buffers(slots: Sequence[Slot]) -> int:
    """A wave in bf16: as fragments, as matrices, twice in each direction, and twice as products."""
    sizes = [slot.numel for slot in slots if slot.treatment.matrices]
    return 8 * 2 * min(sum(sizes), max([WAVE_ELEMENTS, *sizes]))


def _bucket_bytes(slots: Sequence[Slot], gpus: int) -> int:
    model_bytes = sum(slot.numel * slot.dtype.itemsize for slot in slots)
    return bucket_bytes(Sharding().bucket_mb, True, gpus, model_bytes)


def _shares(slots: Sequence[Slot], stage: int, gpus: int, precision: Precision) -> Iterator[Share]:
    """By the code that lays out and allocates real state."""
    by_rank: list[list[tuple[Slot, Box, int, int]]] = [[]]
    if stage in (1, 2) and gpus > 1:
        by_rank = [[] for _ in range(gpus)]
        candidates = (Candidate(s.index, s.dtype, s.numel * s.dtype.itemsize) for s in slots)
        for members in fill_buckets(candidates, _bucket_bytes(slots, gpus)):
            shards = lay_out([slots[index].numel for index in members], gpus).shards
            for held, shard in zip(by_rank, shards, strict=True):
                held += [
                    (slots[members[m]], slots[members[m]].split.box, a, b) for m, a, b, _ in shard
                ]
    else:
        for slot in slots:
            parts = gpus if stage == 3 and slot.shape else 1  # FSDP2's rank 0 has the most rows.
            shape = torch.Size([*(ceil_div(n, parts) for n in slot.shape[:1]), *slot.shape[1:]])
            by_rank[0].append((slot, slot.split.box._replace(shape=shape), 0, shape.numel()))
    for held in by_rank:
        yield Share(sum(_state(*part, precision) for part in held), sum(b - a for *_, a, b in held))


def _state(slot: Slot, box: Box, start: int, stop: int, precision: Precision) -> int:
    held = copy.copy(slot)
    held.split, held.part = Split(box), Part(start, stop)
    return size_of(requests_for(held, storage_of(slot, precision), slot.treatment.fields))


def _gathered(model: Any) -> int:
    """Elements that FSDP2 holds whole at once: two layers, and all that is outside the layers."""
    layers = [sum(p.numel() for p in layer.parameters()) for layer in models.layers(model)]
    return model.num_parameters() - sum(layers) + sum(sorted(layers)[-2:])


def _fits(row: Row, flags: Namespace) -> bool:
    has_host_memory = flags.host_memory is None or row.host <= flags.host_memory * GB
    return has_host_memory and row.device <= (flags.gpu_memory - flags.activations) * GB


def _slowness(row: Row) -> tuple[int, ...]:
    """On the device a format hardly changes the time, so the most exact one comes first."""
    exactness = list(_PRECISIONS).index(row.precision)
    return _OFFLOADS.index(row.offload), row.stage == 3, exactness, _STAGES.index(row.stage)


def _print_table(rows: Sequence[Row], fitting: Sequence[Row]) -> None:
    line = "{:<7}{:<17}{:<9}{:>17}{:>17}{:>17}{:>17}  {}".format
    print("\nBytes per rank\n" + line(*Row._fields, "fits"))
    for row in rows:
        print(line(*row[:3], *(f"{size:,}" for size in row[3:]), "yes" if row in fitting else "no"))


def _recommend(fitting: Sequence[Row], flags: Namespace) -> None:
    if not fitting:
        print("Recommended: nothing fits. Use more GPUs, or larger ones.")
        return
    exact = next((row for row in fitting if row.precision == "fp32"), fitting[0])
    choices = {"Recommended": fitting[0]}
    if exact != fitting[0]:
        choices["With fp32 moments"] = exact
    for title, row in choices.items():
        spare = flags.gpu_memory - row.device / GB
        print(f"{title}: {_train_flags(row)}, which leaves {spare:.1f} GB a GPU")


def _train_flags(row: Row) -> str:
    precision, words = _PRECISIONS[row.precision], [f"--stage {row.stage}"]
    if precision.exp_avg != "fp32":
        words.append(f"--exp-avg {precision.exp_avg} --exp-avg-sq {precision.exp_avg_sq}")
    if precision.master != "auto":
        words.append(f"--master {precision.master}")
    if row.offload != "none":
        words.append("--offload-dir DIR" if row.offload == "disk" else f"--offload {row.offload}")
    return " ".join(words)
