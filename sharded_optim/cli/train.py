"""One rank's part of `sharded-optim train`."""

from __future__ import annotations

import math
import signal
from argparse import Namespace
from collections.abc import Callable
from contextlib import closing
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import sharded_optim as so
from sharded_optim import waits
from sharded_optim.cli import adapters, models, output, parallel, results, resuming
from sharded_optim.cli.data import corpus
from sharded_optim.cli.errors import UsageError, as_usage_errors, trying_to, warn
from sharded_optim.cli.preparing import prepare
from sharded_optim.cli.report import Memory, PhaseClock, StepLog, Summary, plain_state_bytes
from sharded_optim.cli.resuming import Checkpoints
from sharded_optim.cli.trainer import PreparedRun, Trainer, offload_of
from sharded_optim.cores import cores_per_rank
from sharded_optim.gpus import require_given_gpus
from sharded_optim.model import whole_weights
from sharded_optim.model.equalizing import communicator_of
from sharded_optim.optimizers.access import Access
from sharded_optim.quant.selection import Census
from sharded_optim.signals import noting_stops

_DEFAULT_INTERVAL = 100


def show_data(flags: Namespace) -> None:
    corpus.show(flags, models.load_tokenizer(flags.model), models.longest_sequence(flags.model))


def rehearse(flags: Namespace, world: int) -> None:
    """Make every check, and every download, that the ranks are about to."""
    with as_usage_errors(RuntimeError):
        require_given_gpus()
    with closing(output.Claim(flags.output)) as claim:
        claim.take_if_it_exists()
        prepare(flags, world, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
        claim.take()
    if flags.offload_dir is not None:
        output.make_folder(flags.offload_dir)


def run(flags: Namespace) -> int:
    """Returns the exit status."""
    with as_usage_errors(RuntimeError):
        require_given_gpus()
    with as_usage_errors(RuntimeError, prefix="cannot join the other ranks: "):
        device = so.init_distributed(timeout=flags.timeout and timedelta(seconds=flags.timeout))
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if world > 1:
        torch.set_num_threads(cores_per_rank())
        # The default is named after each rank's own clock.
        flags.output = _from_first_rank(lambda: flags.output)
    with closing(output.Claim(flags.output)) as claim:
        return _train(flags, device, parallel.Grid(rank, world, flags.tensor_parallel), claim)


def _from_first_rank(action: Callable[[], Any]) -> Any:
    """Rank 0 acts, and all ranks get its result or its refusal."""
    ranks = communicator_of(None, torch.device("cpu"))
    with ranks.failing_together(UsageError):
        result = action() if ranks.rank == 0 else None
    return ranks.from_first(result)


def _train(flags: Namespace, device: torch.device, grid: parallel.Grid, claim: output.Claim) -> int:
    rank, clock = grid.rank, PhaseClock(device)
    with clock("loading"):
        _from_first_rank(claim.take_if_it_exists)
        job = prepare(flags, grid.world, device)
        _from_first_rank(claim.take)
        trainer = Trainer(job, flags, device, clock, grid)
        checkpoints = Checkpoints(flags.output, flags.keep, trainer.loop)
        saved = checkpoints.resume()
        if saved is not None:
            trainer.load_state_dict(saved)
    if rank == 0:
        _announce(job, trainer, flags, f"{grid.world} {device.type} rank(s)")

    before = trainer.held_out_loss() if saved is None else saved["held_out_before"]
    with communicator_of(None, torch.device("cpu")).failing_together(UsageError):
        log = StepLog(flags, trainer.steps_done, before) if rank == 0 else None
    # From here on there is work to lose. A signal after the last step lets the model be written.
    with noting_stops() as stops:
        is_stopping, metrics = False, {}
        while trainer.steps_done < flags.steps and not is_stopping:
            metrics = trainer.step()
            if flags.eval_every and trainer.steps_done % flags.eval_every == 0:
                metrics["held_out_loss"] = trainer.held_out_loss()
            if log:
                log.add(metrics)
            checkpoints.finish_if_written(partial(grid.any, device=device))
            is_stopping = grid.any(bool(stops), device)
            if is_stopping or _is_due(trainer.steps_done, flags, is_resumed=saved is not None):
                # A run that offloads may have no room for the copy that the background needs.
                background = not is_stopping and offload_of(flags, job.config) is None
                with clock("saving"):
                    extra = {**trainer.state_dict(), "held_out_before": before}
                    checkpoints.save(trainer.steps_done, extra, background)
        with clock("saving"):
            checkpoints.finish()
        if is_stopping:
            if log:  # Now, since a launcher sends SIGTERM again once another rank has exited.
                log.close()
                done = trainer.steps_done
                print(f"stopped and saved after step {done}: run it again to resume", flush=True)
            return 128 + (stops[0] if stops else signal.SIGTERM)
        if (after := metrics.get("held_out_loss")) is None:
            after = trainer.held_out_loss()
            if log:
                log.add_held_out(trainer.steps_done, after)
        if log:
            log.close()
        _require_a_result(trainer, before, after)
        _write_results(job, trainer, flags, clock, log, (before, after))
    return 0


def _write_results(
    job: PreparedRun,
    trainer: Trainer,
    flags: Namespace,
    clock: PhaseClock,
    log: StepLog | None,
    held_out: tuple[float, float],
) -> None:
    """Collective. The rank that has the `log` writes the model and prints the summary."""
    optimizer, device = trainer.optimizer, trainer.loop.device
    with clock("saving"):
        weights = whole_weights.gather(job.model, log is not None, bool(flags.lora_rank))
    memory = communicator_of(None, torch.device("cpu")).gather_objects(
        Memory.measure(optimizer, device)
    )
    if dist.is_initialized():
        dist.destroy_process_group()
    if log is None:
        return
    with (
        clock("saving"),
        trying_to(f"write the results to {flags.output}", _recovery(flags)),
        results.drafting(flags.output) as draft,
    ):
        job.model.save_pretrained(draft, state_dict=weights)
        job.tokenizer.save_pretrained(draft)
        log.plot(draft / "loss.png")
    memory[0] = Memory.measure(optimizer, device)  # Writing may have raised the peak.
    plain, skipped = plain_state_bytes(job.model), optimizer.skipped_steps
    times = clock.seconds, waits.seconds
    summary = Summary(held_out, *times, optimizer.backend, memory, plain, skipped, flags.output)
    print(summary, flush=True)


def _require_a_result(trainer: Trainer, before: float, after: float) -> None:
    """Raises for a model that is untrained or ruined, before it is written as a success."""
    if trainer.optimizer.skipped_steps >= trainer.steps_done > 0:
        raise trainer.failure(f"all {trainer.steps_done} step(s) had gradients that are not finite")
    if math.isfinite(before) and not math.isfinite(after):
        raise trainer.failure(f"the held-out loss has gone from {before:.4f} to {after}")


def _announce(job: PreparedRun, trainer: Trainer, flags: Namespace, ranks: str) -> None:
    size = sum(param.numel() for param in job.model.parameters())
    split = f" with layers in {flags.tensor_parallel} parts" if flags.tensor_parallel > 1 else ""
    seen = trainer.sequences_in_all
    epochs = seen / len(job.corpus.train)
    lines = [
        f"{flags.model}: {size:,} parameters in {job.model.dtype}, {ranks} at stage {flags.stage}"
        f"{split}, {flags.optimizer}, {job.corpus.description}. "
        f"In {flags.steps:,} step(s) it sees {seen:,}, or {epochs:,.2f} epoch(s)"
    ]
    if flags.quantize:
        lines.append(str(Census.of(job.model)))
    if isinstance(trainer.optimizer, so.LoRAPro) and Access(trainer.optimizer).annexes:
        lines.append(adapters.note_on_full_moments(job.model, flags))
    if trainer.steps_done:
        lines.append(f"resuming after step {trainer.steps_done}")
    print(*lines, sep="\n", flush=True)
    for warning in job.corpus.warnings:
        warn(warning)


def _recovery(flags: Namespace) -> str:
    if saved := resuming.complete_checkpoints(flags.output / resuming.FOLDER):
        return f". Once that is put right, the same command resumes from {saved[-1]}"
    return ". The run wrote no checkpoint, so it must be repeated: see --save-every"


def _is_due(step: int, flags: Namespace, is_resumed: bool) -> bool:
    """By default a run that has no earlier checkpoint writes none at its end either."""
    if flags.save_every is None:
        has_one = is_resumed or step > _DEFAULT_INTERVAL
        return step % _DEFAULT_INTERVAL == 0 or (step == flags.steps and has_one)
    return flags.save_every > 0 and (step % flags.save_every == 0 or step == flags.steps)
