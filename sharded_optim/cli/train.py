"""One rank's part of `sharded-optim train`."""

from __future__ import annotations

import math
import os
import tempfile
import time
from argparse import Namespace
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import sharded_optim as so
from sharded_optim.cli import data, models
from sharded_optim.cli.errors import UsageError, first_line
from sharded_optim.cli.report import PhaseClock, StepLog, Summary, plot_loss
from sharded_optim.devices import cores_per_rank
from sharded_optim.formats.storage import resolve_storage
from sharded_optim.kernels import select_backend

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Job(NamedTuple):
    model: Any
    tokenizer: Any
    corpus: data.Corpus
    batch_size: int


def rehearse(flags: Namespace, world: int) -> None:
    """Make every check, and every download, that the ranks are about to."""
    _prepare(flags, world, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    _make_output(flags)


def run(flags: Namespace) -> None:
    try:
        device = so.init_distributed()
    except RuntimeError as error:
        raise UsageError(f"cannot join the other ranks: {first_line(error)}") from error
    rank, world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    if world > 1:
        torch.set_num_threads(cores_per_rank())
    clock = PhaseClock(device)
    with clock("loading"):
        job = _prepare(flags, world, device)
        if rank == 0:
            _make_output(flags)
        trainer = Trainer(job, flags, device, clock, rank, world)
    size = sum(param.numel() for param in job.model.parameters())
    if rank == 0:
        sequences, length = job.corpus.train.shape
        print(
            f"{flags.model}: {size:,} parameters in {job.model.dtype}, {world} {device.type} "
            f"rank(s) at stage {flags.stage}, {sequences:,} sequences of {length} tokens",
            flush=True,
        )

    before = trainer.held_out_loss()
    log = StepLog(flags.output, flags.steps) if rank == 0 else None
    for step in range(1, flags.steps + 1):
        metrics = trainer.step()
        if log:
            log.add({"step": step, **metrics})
    if log:
        log.close()
    held_out = before, trainer.held_out_loss()

    optimizer = trainer.optimizer
    state_bytes = torch.zeros(world, dtype=torch.int64, device=device)
    state_bytes[rank] = optimizer.state_bytes()
    sizes = _sum_over_ranks(state_bytes).tolist()
    if dist.is_initialized():
        dist.destroy_process_group()
    if log:
        with clock("saving"):
            job.model.save_pretrained(flags.output)
            job.tokenizer.save_pretrained(flags.output)
            plot_loss(flags.output / "loss.png", log.losses, held_out)
        # Two fp32 moments, and an fp32 master under 16-bit weights.
        plain = size * (8 if job.model.dtype == torch.float32 else 12)
        backend, skipped = optimizer.backend, optimizer.skipped_steps
        print(Summary(held_out, clock.seconds, backend, sizes, plain, skipped, flags.output))


class Trainer:
    def __init__(
        self,
        job: Job,
        flags: Namespace,
        device: torch.device,
        clock: PhaseClock,
        rank: int,
        world: int,
    ) -> None:
        self._job, self._flags, self._device, self._clock = job, flags, device, clock
        self._rank, self._world = rank, world
        self._model = job.model.to(device)
        self._batches = data.batches(job.corpus.train, job.batch_size, flags.seed)
        matrices = {name for name, param in self._model.named_parameters() if param.ndim > 1}
        default_lr = 3e-3 if flags.model == models.TINY else 1e-4
        self.optimizer = so.AdamW(
            self._model.named_parameters(),
            lr=default_lr if flags.lr is None else flags.lr,
            betas=tuple(flags.betas),
            eps=flags.eps,
            weight_decay=flags.weight_decay,
            decay_filter=matrices.__contains__,
            max_grad_norm=flags.max_grad_norm or None,
            sharding=so.Sharding(stage=flags.stage, bucket_mb=flags.bucket_mb),
            precision=_precision(flags),
            backend=flags.backend,
        )
        self._scheduler = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, partial(rate_factor, flags)
        )
        self._scaler = so.GradScaler(device, enabled=self._model.dtype == torch.float16)
        torch.manual_seed(flags.seed + rank)  # Each rank has its own dropout.

    def step(self) -> dict[str, float]:
        start = time.perf_counter()
        batch = next(self._batches)
        share = batch[self._rank :: self._world].to(self._device)
        pieces = share.tensor_split(min(self._flags.grad_accum, len(share)))
        self._model.train()
        total = torch.zeros((), device=self._device)
        for piece in pieces:
            # At stage 2 sending each piece costs traffic, and keeping it would cost memory.
            keeps = piece is not pieces[-1] and self._flags.stage < 2
            with self.optimizer.no_sync() if keeps else nullcontext():
                with self._clock("forward"):
                    loss = self._loss(piece) * (len(piece) / len(batch))
                with self._clock("backward"):
                    self._scaler.scale(loss * self._world).backward()
            total += loss.detach()
        lr = self.optimizer.param_groups[0]["lr"]
        with self._clock("optimizer"):
            self._scaler.step(self.optimizer)
            self._scaler.update()
            self._scheduler.step()
            self.optimizer.zero_grad()
        return {
            "loss": _sum_over_ranks(total).item(),
            "grad_norm": self.optimizer.grad_norm.item(),
            "lr": lr,
            "tokens_per_s": batch.numel() / (time.perf_counter() - start),
        }

    @torch.no_grad()
    def held_out_loss(self) -> float:
        sequences, limit = self._job.corpus.held_out, self._flags.eval_sequences
        sequences = sequences[:: max(1, len(sequences) // limit)][:limit]
        share = sequences[self._rank :: self._world].to(self._device)
        at_once = math.ceil(self._job.batch_size / self._world / self._flags.grad_accum)
        self._model.eval()
        total = torch.zeros((), device=self._device)
        with self._clock("evaluation"):
            for piece in filter(len, share.split(at_once)):
                total += self._loss(piece) * len(piece)
        return _sum_over_ranks(total).item() / len(sequences)

    def _loss(self, tokens: Tensor) -> Tensor:
        return self._model(input_ids=tokens, labels=tokens, use_cache=False).loss.float()


def rate_factor(flags: Namespace, finished: int) -> float:
    warmup = flags.steps // 10 if flags.warmup_steps is None else flags.warmup_steps
    if finished < warmup:
        return (finished + 1) / warmup
    progress = (finished - warmup) / max(1, flags.steps - warmup)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return {"cosine": cosine, "linear": 1 - progress, "constant": 1.0}[flags.schedule]


def _sum_over_ranks(tensor: Tensor) -> Tensor:
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor


def _precision(flags: Namespace) -> so.Precision:
    return so.Precision(
        flags.exp_avg, flags.exp_avg_sq, flags.master, rounding=flags.rounding, seed=flags.seed
    )


def _prepare(flags: Namespace, world: int, device: torch.device) -> Job:
    batch_size = flags.batch_size or max(4, world)
    if batch_size < world:
        raise UsageError(f"--batch-size {batch_size} leaves some of the {world} ranks no sequence")
    if Path(flags.model).resolve() == flags.output.resolve() and flags.model != models.TINY:
        raise UsageError("--output is the --model folder, whose weights would be overwritten")
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = _DTYPES.get(flags.dtype, torch.bfloat16 if has_bf16 else torch.float32)
    try:
        resolve_storage(_precision(flags), dtype, "the model")
        if flags.backend != "auto":
            select_backend(flags.backend, device)
    except (ValueError, RuntimeError) as error:
        raise UsageError(first_line(error)) from error

    documents = data.read_documents(flags.data, flags.text_field)
    torch.manual_seed(flags.seed)
    model, tokenizer = models.load(flags.model, dtype)
    longest = getattr(model.config, "max_position_embeddings", None) or flags.seq_len
    if flags.seq_len > longest:
        raise UsageError(f"--seq-len {flags.seq_len} is over this model's limit of {longest}")
    corpus = data.tokenize(documents, tokenizer, flags.seq_len, flags.held_out)
    return Job(model, tokenizer, corpus, batch_size)


def _make_output(flags: Namespace) -> None:
    try:
        os.makedirs(flags.output, exist_ok=True)
        tempfile.TemporaryFile(dir=flags.output).close()
    except OSError as error:
        raise UsageError(f"cannot write to {flags.output}: {error.strerror}") from error
