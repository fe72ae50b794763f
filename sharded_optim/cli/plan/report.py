"""A plan as a short table for people, or as JSON with every row."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any

from sharded_optim.cli.plan import recipes
from sharded_optim.cli.plan.choices import OFFLOADS, Job
from sharded_optim.cli.plan.search import GB, Plan, Row, best, is_causal

_WORDS = "", "training", "stage", "precision", "offload", "accum", "ckpt"
_FIGURES = "state", "activations", "GPU", "host", "disk", "fits", "seconds", "written"
_GPUS_A_NODE = 8
_SECONDS_A_DAY = 24 * 3600


def as_json(plan: Plan) -> str:
    """`rows` and `recommended` are only ever about the job that was asked for."""

    def with_job(row: Row) -> dict[str, Any]:
        return {**recipes.job_flags(row.job), **_figures(row), "fits": row.fits}

    recommended = best(plan.rows)
    return json.dumps(
        {
            "rows": [{**_figures(row), "fits": row.fits} for row in plan.rows],
            "recommended": _figures(recommended) if recommended.fits else None,
            "alternatives": list(map(with_job, plan.alternatives)),
            "chosen": with_job(plan.chosen),
            "rates": plan.rates._asdict(),
            **_recipes(plan),
        }
    )


def as_text(plan: Plan) -> str:
    flags, job, ways = plan.flags, plan.rows[0].job, _recipes(plan)
    host = "" if flags.host_memory is None else f", each with {flags.host_memory:g} GB on the host"
    paragraphs = [
        f"{job.model}: {plan.model.num_parameters():,} parameters in {job.dtype}, {job.optimizer}, "
        f"{job.batch_size} x {job.seq_len} tokens a step\n"
        f"GB on the fullest of {job.gpus} x {flags.gpu_memory:g} GB{host}:",
        _table(_shown(plan), plan.chosen),
        "\n".join([*_verdict(plan), *_caveats(plan)]),
    ]
    if ways["command"]:
        paragraphs += ["The command, to which you add --data and --output:", ways["command"]]
        launch = f", under torchrun on {job.gpus} ranks" if job.gpus > 1 else ""
        paragraphs += [f"In Python{launch}:", ways["python"]]
    return "\n\n".join(paragraphs)


def _figures(row: Row) -> dict[str, Any]:
    sizes = {name: getattr(row.memory, name) for name in ("state", "device", "host", "disk")}
    sizes |= {"activations": row.activations, "peak": row.peak}
    return {**row.setup._asdict(), **sizes, **row.cost._asdict()}


def _recipes(plan: Plan) -> dict[str, Any]:
    if not is_causal(plan.model):
        return {"command": None, "python": None}
    job, setup = plan.chosen.job, plan.chosen.setup
    return {"command": recipes.command(job, setup), "python": recipes.python(job, setup)}


def _shown(plan: Plan) -> list[Row]:
    """The best of each offload and with fp32 moments, from the fastest. Then other jobs."""
    kinds = [[row for row in plan.rows if row.setup.offload == offload] for offload in OFFLOADS]
    exact = [row for row in plan.rows if row.setup.precision == "fp32"]
    shown = dict.fromkeys(map(best, [*kinds, exact, plan.rows]))
    return sorted(shown, key=lambda row: (not row.fits, row.cost.seconds)) + plan.alternatives


def _table(rows: Sequence[Row], chosen: Row) -> str:
    lines: list[tuple[str, ...]] = [(*_WORDS, *_FIGURES)]
    for row in rows:
        stage, precision, offload, pieces, checkpointing = row.setup
        words = ">" * (row is chosen), _name(row.job), str(stage), precision, offload, str(pieces)
        sizes = row.memory.state, row.activations, row.peak, row.memory.host, row.memory.disk
        cost = _seconds(row.cost.seconds), _gb(row.cost.written)
        lines.append((*words, _yes(checkpointing), *map(_gb, sizes), _yes(row.fits), *cost))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    pads = [str.ljust] * len(_WORDS) + [str.rjust] * len(_FIGURES)
    return "\n".join(
        "  ".join(pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True))
        for line in lines
    )


def _verdict(plan: Plan) -> Iterator[str]:
    flags, row, asked = plan.flags, plan.chosen, plan.rows[0].job
    spare = plan.room - row.peak
    if not row.fits:
        limit = math.inf if flags.host_memory is None else flags.host_memory * GB
        excesses = {"a GPU": -spare, "on the host": row.memory.host - limit}
        lacks = [f"{_gb(size)} GB {place}" for place, size in excesses.items() if size > 0]
        yield f"Nothing fits. The marked line comes nearest, and lacks {' and '.join(lacks)}."
        yield "Use more GPUs or larger ones, or a shorter --seq-len."
        return
    if row.job != asked:
        yield "What you asked for does not fit, but a smaller job does."
    aside = _gb(flags.gpu_memory * GB - plan.room)
    yield f"Recommended: the marked line, which leaves {_gb(spare)} GB a GPU, and {aside} for CUDA."
    seconds, written = row.cost
    tokens = asked.batch_size * asked.seq_len / seconds
    yield f"A step takes about {_seconds(seconds)} s, which is {tokens:,.0f} tokens a second."
    if written:
        wear = written / seconds * _SECONDS_A_DAY / 1e12
        yield f"Each rank writes {wear:,.0f} TB a day: compare that with the disk's endurance."
    faster = [other for other in plan.alternatives if other.fits and other.setup.offload == "none"]
    if faster and row.setup.offload != "none":
        words = recipes.as_words(recipes.job_flags(faster[0].job))
        yield f"{_name(faster[0].job)} needs no offload: plan it with {words}."


def _caveats(plan: Plan) -> Iterator[str]:
    row, job = plan.chosen, plan.chosen.job
    if not is_causal(plan.model):
        yield "There is no command, since train takes only causal language models."
    if plan.untraceable is not None:
        yield f"Activations are extra, since this model cannot be traced: {plan.untraceable}."
        yield "Set room aside for them with --activations."
    flops, *bandwidths = plan.rates._asdict().items()
    rates = ", ".join(f"{name} {rate / GB:g}" for name, rate in bandwidths)
    yield f"Times assume {flops[1] / 1e12:g} TFLOP/s, and in GB/s: {rates}. Flags set those."
    yield "Not counted: the host memory of Python itself, and that for loading and saving weights."
    limit, copy = plan.flags.host_memory, row.memory.checkpoint
    if limit is not None and copy > limit * GB:
        yield f"Without offload, saving in the background takes {_gb(copy)} GB on the host."
    if job.gpus > _GPUS_A_NODE:
        yield "On several machines, start the command with torchrun and leave out --nproc."


def _name(job: Job) -> str:
    training = f"LoRA {job.lora_rank}" if job.lora_rank else "full"
    return " ".join(filter(None, [training, job.lora_moments, job.quantize]))


def _gb(size: float | None) -> str:
    if size is None:
        return "?"
    if 0 < size < GB / 100:
        return "<0.01"
    return f"{size / GB:.{2 if size < GB else 1}f}" if size else "0"


def _seconds(seconds: float) -> str:
    return "<0.01" if seconds < 0.01 else f"{seconds:.{2 if seconds < 10 else 0}f}"


def _yes(truth: bool) -> str:
    return "yes" if truth else "no"
