"""Sizes every set-up of the job that the flags ask for and of smaller jobs, and chooses one."""

from __future__ import annotations

import math
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
import transformers

from sharded_optim import versions
from sharded_optim.cli import adapters, models
from sharded_optim.cli.errors import UsageError, as_usage_errors
from sharded_optim.cli.hyperparameters import default_batch_size, default_rule
from sharded_optim.cli.plan.activations import Trace, UntraceableError, trace
from sharded_optim.cli.plan.choices import OFFLOADS, PRECISIONS, Job, Rates, Strategy
from sharded_optim.cli.plan.memory import MemoryEstimate, estimate
from sharded_optim.cli.plan.parameters import Parameters
from sharded_optim.cli.plan.timing import StepCost, step_cost
from sharded_optim.optimizers.catalogue import RULES
from sharded_optim.options import DTYPES

GB = 10**9
_SEQ_LEN = 128  # As in `train`.
_LORA_RANK = 16
_CUDA_GB, _CUDA_AND_NCCL_GB = 1.5, 4.0
# So much longer may a step take, to keep a more exact format or job, and a simpler set-up.
_WORTH_EXACTNESS, _WORTH_SIMPLICITY = 2.0, 1.1


class Row(NamedTuple):
    job: Job
    setup: Strategy
    memory: MemoryEstimate
    cost: StepCost
    activations: int | None  # On the device. None if they cannot be estimated.
    peak: int  # On the device, with the activations and without CUDA's own memory.
    load: float  # The share that it needs of the device or of the host, whichever is fuller.

    @property
    def fits(self) -> bool:
        return self.load <= 1


class Plan(NamedTuple):
    flags: Namespace
    model: Any
    room: float  # The bytes of a GPU that CUDA leaves.
    rates: Rates
    rows: list[Row]  # Every set-up of the job that was asked for.
    alternatives: list[Row]  # The best set-up of each smaller job.
    chosen: Row
    untraceable: str | None  # Why the activations are not known.


def make_plan(flags: Namespace) -> Plan:
    sizer = Sizer(flags)
    with as_usage_errors(ValueError):
        rows = sizer.rows(sizer.job)
    alternatives = []
    for job in _smaller_jobs(sizer.job):
        with suppress(ValueError, UsageError):  # Not every model takes adapters, or quantizing.
            alternatives.append(best(sizer.rows(job)))
    chosen = best(rows)
    if chosen.activations is not None:  # One without its activations would only seem smaller.
        alternatives = [row for row in alternatives if row.activations is not None]
    if not chosen.fits:
        chosen = _near_fastest([chosen, *alternatives], _WORTH_EXACTNESS)[0]
    untraceable = sizer.untraceable if chosen.activations is None else None
    return Plan(
        flags, sizer.model, sizer.room, sizer.rates, rows, alternatives, chosen, untraceable
    )


def best(rows: Sequence[Row]) -> Row:
    """The fastest that fits, unless a more exact or a simpler one is nearly as fast."""
    close = _near_fastest(rows, _WORTH_EXACTNESS)
    precision = min((row.setup.precision for row in close), key=list(PRECISIONS).index)
    exact = [row for row in close if row.setup.precision == precision]
    return min(_near_fastest(exact, _WORTH_SIMPLICITY), key=lambda row: row.setup.intricacy())


def _near_fastest(rows: Sequence[Row], factor: float) -> list[Row]:
    """Among those that fit, or else among those that come nearest."""
    least = max(1, min(row.load for row in rows))
    fitting = [row for row in rows if row.load <= least]
    fastest = min(row.cost.seconds for row in fitting)
    return [row for row in fitting if row.cost.seconds <= factor * fastest]


def is_causal(model: Any) -> bool:
    return type(model.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


class Sizer:
    """Sizes the set-ups of jobs on one model, which it traces only as often as it must."""

    def __init__(self, flags: Namespace) -> None:
        self._flags = flags
        self._model_with, self._trace_of = cache(self._build), cache(self._trace)
        self.model = self._model_with(None)
        self.job = _job(flags, getattr(self.model.config, "max_position_embeddings", None))
        self.untraceable: str | None = None
        aside = flags.cuda_memory
        if aside is None:
            aside = _CUDA_GB if flags.gpus == 1 else _CUDA_AND_NCCL_GB
        self.room = (flags.gpu_memory - aside) * GB
        if self.room <= 0:
            raise UsageError(f"CUDA takes {aside:g} GB, which leaves nothing: lower --cuda-memory")
        bandwidths = (getattr(flags, f"{name}_bandwidth") * GB for name in Rates._fields[1:])
        self.rates = Rates(flags.tflops * 1e12, *bandwidths)
        if flags.activation_checkpointing and not self.model.supports_gradient_checkpointing:
            raise UsageError(f"{type(self.model).__name__} has no activation checkpointing")

    def rows(self, job: Job) -> list[Row]:
        """One for each stage, precision and offload, with the best way to run its batch."""
        params, rows = Parameters(self._model_with(job.lora_rank), job), []
        for stage, precision, offload in product(range(4), params.precisions(), OFFLOADS):
            setup = Strategy(stage, precision, offload)
            if stage == 3 or not setup.offloads_weights:
                rows.append(self._best_row(params, job, setup))
        return rows

    def _best_row(self, params: Parameters, job: Job, setup: Strategy) -> Row:
        """The fastest way that fits. Each micro-batch moves the weights again, so that has few."""
        ways = (
            setup._replace(grad_accum=pieces, activation_checkpointing=checkpointing)
            for checkpointing, pieces in self._ways_to_run(job)
        )
        costs, tried = {way: step_cost(params, job, way, self.rates) for way in ways}, []
        for way in sorted(costs, key=costs.__getitem__):
            tried.append(self._row(params, job, way, costs[way]))
            if tried[-1].fits:
                break
        return min(tried, key=lambda row: (row.activations is None, max(row.load, 1), row.peak))

    def _ways_to_run(self, job: Job) -> Iterator[tuple[bool, int]]:
        flags, sequences = self._flags, job.sequences_a_rank
        checkpointing = [flags.activation_checkpointing]
        if not checkpointing[0] and self.model.supports_gradient_checkpointing:
            checkpointing.append(True)
        divisors = [count for count in range(1, sequences + 1) if sequences % count == 0]
        return product(checkpointing, [flags.grad_accum] if flags.grad_accum else divisors)

    def _row(self, params: Parameters, job: Job, setup: Strategy, cost: StepCost) -> Row:
        flags, memory = self._flags, estimate(params, job, setup)
        activations, peak = None, memory.device
        if flags.activations is not None:
            activations = round(flags.activations * GB)
            peak += activations
        elif passes := self._trace_of(job.lora_rank, setup.activation_checkpointing):
            sequences = job.sequences_a_piece(setup.grad_accum)
            if setup.offloads_layer_inputs and (each := job.seq_len * params.layer_input_bytes):
                passes = passes.with_layer_inputs_away(each)
                pinned = 2 ** math.ceil(math.log2(each * sequences))  # As torch rounds it.
                memory = memory._replace(host=memory.host + params.layer_count * pinned)
            activations = int(passes.per_sequence.max()) * sequences
            peak = memory.peak(passes, sequences, accumulates=setup.grad_accum > 1)
        load = peak / self.room
        if flags.host_memory is not None:
            load = max(load, memory.host / max(1, flags.host_memory * GB))
        return Row(job, setup, memory, cost, activations, peak, load)

    def _build(self, lora_rank: int | None) -> Any:
        model = models.shapes_only(self._flags.model, DTYPES[self._flags.dtype])
        if lora_rank is None:
            return model
        if not is_causal(model):
            raise UsageError("--lora-rank needs a causal language model")
        if objection := versions.objection_to("peft"):
            raise UsageError(f"--lora-rank: {objection}")
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return adapters.add(model, adapters.new_config(lora_rank, None))

    def _trace(self, lora_rank: int | None, checkpointing: bool) -> Trace | None:
        try:
            sequences = self.job.sequences_a_piece(self._flags.grad_accum or 1)
            return trace(self._build(lora_rank), self.job.seq_len, checkpointing, sequences)
        except UntraceableError as error:
            self.untraceable = str(error)
            return None


def _job(flags: Namespace, longest: int | None) -> Job:
    """Refuses what `train` would."""
    optimizer = flags.optimizer or default_rule(flags.lora_moments)
    adapters.check(optimizer, flags.lora_rank, {"lora_moments"} if flags.lora_moments else set())
    if flags.group_size and not flags.quantize:
        raise UsageError("--group-size needs --quantize")
    batch_size = flags.batch_size or default_batch_size(flags.gpus)
    if batch_size < flags.gpus:
        raise UsageError(f"--batch-size {batch_size} leaves some of {flags.gpus} ranks nothing")
    if longest and (flags.seq_len or 0) > longest:
        raise UsageError(f"--seq-len {flags.seq_len} is over this model's limit of {longest}")
    job = Job(
        flags.model,
        flags.dtype,
        flags.gpus,
        batch_size,
        flags.seq_len or min(_SEQ_LEN, longest or _SEQ_LEN),
        optimizer,
        flags.lora_rank,
        flags.lora_moments or RULES[optimizer].defaults.get("moments"),
        flags.quantize,
        flags.group_size,
    )
    if (flags.grad_accum or 1) > job.sequences_a_rank:
        raise UsageError(
            f"--grad-accum {flags.grad_accum} is more than a rank's {job.sequences_a_rank} "
            "sequence(s): raise --batch-size"
        )
    return job


def _smaller_jobs(asked: Job) -> list[Job]:
    """LoRA with state for its factors alone, and then over ever smaller frozen weights."""
    moments = asked.lora_moments and "factor"
    jobs = [asked._replace(lora_rank=asked.lora_rank or _LORA_RANK, lora_moments=moments)]
    if asked.quantize is None:
        jobs.append(jobs[0]._replace(quantize="w8"))
    if not str(asked.quantize).endswith("w4"):
        jobs.append(jobs[0]._replace(quantize="w4"))
    return [job for job in jobs if job != asked]
