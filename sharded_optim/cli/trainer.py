"""The optimizer that the flags ask for, and a training step with it."""

from __future__ import annotations

import math
import time
import zlib
from argparse import Namespace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import sharded_optim as so
from sharded_optim.cli import adapters, configured, models, parallel, resuming
from sharded_optim.cli.data.corpus import Corpus
from sharded_optim.cli.data.sequences import batches, model_inputs
from sharded_optim.cli.data.tokenizing import TokenRow
from sharded_optim.cli.errors import UsageError, as_usage_errors
from sharded_optim.cli.hyperparameters import rate_factor, rule_of, rule_options
from sharded_optim.cli.loss import chunked_loss
from sharded_optim.cli.report import PhaseClock
from sharded_optim.integrations.deepspeed.config import Config
from sharded_optim.model import place
from sharded_optim.model.placement import Placement
from sharded_optim.optimizers.base import ShardedOptimizer
from sharded_optim.run.loop import Loop

# More than a loss scale needs to come down from any start that works.
_MOST_BAD_STEPS_IN_A_ROW = 100
_RECIPE = (
    "seed",
    "seq_len",
    "lr",
    "schedule",
    "warmup_steps",
    "betas",
    "eps",
    "weight_decay",
    "max_grad_norm",
)


class PreparedRun(NamedTuple):
    model: Any
    tokenizer: Any
    corpus: Corpus
    batch_size: int
    config: Config | None
    origin: dict[str, Any]  # The model's fingerprint as it was loaded.
    split: dict[str, bool]  # The layers for tensor parallelism: see `layers_to_split`.


class Trainer:
    def __init__(
        self,
        job: PreparedRun,
        flags: Namespace,
        device: torch.device,
        clock: PhaseClock,
        grid: parallel.Grid,
    ) -> None:
        self._job, self._flags, self._device, self._clock = job, flags, device, clock
        self._grid, self._model = grid, job.model
        self._batches = batches(job.corpus.train, job.batch_size, flags.seed)
        config = job.config
        self._config_recipe = config and configured.recipe(flags)
        sharding = so.Sharding(flags.stage, bucket_mb=flags.bucket_mb)
        offload = offload_of(flags, config)
        placement = (
            config.placement(device) if config else Placement(device, sharding, offload=offload)
        )
        if grid.tensor_parallel > 1:
            split = partial(parallel.split_layers, job.split, grid, device)
            placement = placement._replace(split_layers=split)
        with as_usage_errors(ValueError, OSError, MemoryError):
            place(self._model, placement, models.deferred_files(self._model))
            self.optimizer = _build_optimizer(self._model, flags, config, sharding)
            self._peak_rates = [group["lr"] for group in self.optimizer.param_groups]
            self._scheduler = config.build_scheduler(self.optimizer) if config else None
        self._first_iteration = self._scheduler.last_batch_iteration if self._scheduler else -1
        configured_scaler = config and config.loss_scaler()
        scaler = configured_scaler or so.GradScaler(
            device, enabled=self._model.dtype == torch.float16
        )
        self.loop = Loop(device, [self._model], [self.optimizer], scaler)
        self.steps_done = self._sequences_used = self._bad_steps_in_a_row = 0

    def state_dict(self) -> dict[str, Any]:
        """The rate and the random state follow from the step, at any world size."""
        position = {"step": self.steps_done, "sequences": self._sequences_used}
        return {
            **position,
            "scaler": self.loop.scaler.state_dict(),
            "recipe": self._recipe(),
            "origin": self._job.origin,
            "data_version": self._job.corpus.version,
            "settings": self._flags.settings,
            "defaults": self._flags.defaults,
            "model": models.lasting_name(self._flags.model),
            "adapter": adapters.description(self._model),
        }

    @property
    def sequences_in_all(self) -> int:
        """How many the run will have trained on at its end."""
        return self._sequences_used + (self._flags.steps - self.steps_done) * self._job.batch_size

    def load_state_dict(self, saved: Any) -> None:
        """Goes on from a checkpoint's `extra`. Raises if that is of another run."""
        refusal = partial(resuming.refusal, self._flags.output)
        if not resuming.is_progress(saved):
            raise refusal("another program saved it")
        if not models.is_same_origin(saved["origin"], self._job.origin):
            raise refusal("the run was started with another --model")
        for key, value in self._recipe().items():
            if saved["recipe"].get(key) != value:
                raise refusal(f"the run was started with another {key}")
        if saved["step"] > self._flags.steps:
            raise refusal(f"it is at step {saved['step']}, past --steps or --epochs")
        self.steps_done, self._sequences_used = saved["step"], saved["sequences"]
        job, seed = self._job, self._flags.seed
        self._batches = batches(job.corpus.train, job.batch_size, seed, self._sequences_used)
        if saved["scaler"]:
            self.loop.scaler.load_state_dict(saved["scaler"])

    def step(self) -> dict[str, float]:
        start = time.perf_counter()
        # Each replica has its own dropout.
        torch.manual_seed(
            zlib.crc32(b"%d %d %d" % (self._flags.seed, self.steps_done, self._grid.replica))
        )
        lr = self._set_rate()
        batch = next(self._batches)
        self.steps_done += 1
        self._sequences_used += len(batch)
        pieces = self._grid.pieces(batch, self._flags.grad_accum)
        self._model.train()
        total = torch.zeros((), device=self._device)
        for number, (piece, weight) in enumerate(pieces, start=1):
            with self.loop.micro_batch(is_last=number == len(pieces)):
                with self._clock("forward"):
                    loss = self._loss(piece) * weight
                with self._clock("backward"):
                    self.loop.backward(loss * self._grid.replicas)
            total += loss.detach()
        with self._clock("optimizer"), as_usage_errors(FloatingPointError):
            self.loop.step(self.optimizer)
            self.optimizer.zero_grad()
        norm = self.optimizer.grad_norm.item()
        self._bad_steps_in_a_row = 0 if math.isfinite(norm) else self._bad_steps_in_a_row + 1
        if self._bad_steps_in_a_row == _MOST_BAD_STEPS_IN_A_ROW:
            first = self.steps_done - self._bad_steps_in_a_row + 1
            raise self.failure(f"no step from {first} to {self.steps_done} had finite gradients")
        return {
            "step": self.steps_done,
            "loss": self._grid.sum_over_replicas(total),
            "grad_norm": norm,
            "lr": lr,
            "tokens_per_s": sum(map(len, batch)) / (time.perf_counter() - start),
        }

    def failure(self, finding: str) -> UsageError:
        """The error for a run whose numbers have stopped being finite."""
        remedy = "Check the model's weights, or lower the rate"
        if self._model.dtype == torch.float16:
            remedy = "Train in bf16 or fp32, or give the loss scale more steps to come down"
        return UsageError(f"{finding}, so no model was written. {remedy}")

    @torch.no_grad()
    def held_out_loss(self) -> float:
        rows = list(self._job.corpus.held_out)
        count = math.ceil(len(rows) * self._flags.grad_accum / self._job.batch_size)
        self._model.eval()
        total = torch.zeros((), device=self._device)
        with self._clock("evaluation"):
            for piece, weight in self._grid.pieces(rows, count):
                total += self._loss(piece) * weight
        return self._grid.sum_over_replicas(total)

    def _set_rate(self) -> float:
        groups = self.optimizer.param_groups
        if self._scheduler is None:
            for group, peak in zip(groups, self._peak_rates, strict=True):
                group["lr"] = peak * rate_factor(self._flags, self.steps_done)
        else:  # DeepSpeed's schedules do not count skipped steps.
            self._scheduler.step(
                self._first_iteration + self.steps_done - self.optimizer.skipped_steps
            )
        return groups[0]["lr"]

    def _recipe(self) -> dict[str, object]:
        """What a resumed run must not change, since it would silently be another."""
        flags = {f"--{name.replace('_', '-')}": repr(vars(self._flags)[name]) for name in _RECIPE}
        return {
            "optimizer, scheduler or clipping in --config": self._config_recipe,
            **flags,
            "--momentum": rule_options(self._flags).get("momentum"),
            "--lora-rank or --lora-alpha": adapters.recipe(self._flags),
            "text or tokenizer": self._job.corpus.fingerprint,
            "--eval-data": self._job.corpus.eval_fingerprint,
        }

    def _loss(self, rows: list[TokenRow]) -> Tensor:
        inputs = {name: tensor.to(self._device) for name, tensor in model_inputs(rows).items()}
        return chunked_loss(self._model, **inputs).float()


def _build_optimizer(
    model: Any, flags: Namespace, config: Config | None, sharding: so.Sharding
) -> ShardedOptimizer:
    if config is not None and config.rule is not None:
        return config.build_optimizer(model)
    matrices = {name for name, param in model.named_parameters() if param.ndim > 1}
    options: dict[str, Any] = {
        "decay_filter": matrices.__contains__,
        "max_grad_norm": flags.max_grad_norm or None,
        "sharding": sharding,
        "precision": precision_of(flags),
        "offload": offload_of(flags, config),
        "backend": flags.backend,
        **(config.optimizer_options() if config else {}),
    }
    return rule_of(flags).build(model, **rule_options(flags), **options)


def offload_of(flags: Namespace, config: Config | None) -> so.Offload | None:
    if config is not None:
        return config.optimizer_options()["offload"]
    choices = flags.offload, flags.offload_fraction, flags.offload_dir
    if choices == (None, None, None) and not flags.offload_params:
        return None
    return so.Offload(flags.offload or "device", *choices[1:], params=bool(flags.offload_params))


def precision_of(flags: Namespace) -> so.Precision:
    return so.Precision(
        flags.exp_avg, flags.exp_avg_sq, flags.master, rounding=flags.rounding, seed=flags.seed
    )
