"""The scenarios, and the interface through which each front end runs them.

A driver is a module with `run(job) -> Result`, which is called on every rank. It is
written as a user would write it, with only the names that the user docs show.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

STEPS_IN_AN_EPOCH, EPOCHS = 3, 2  # The checkpoint is that of the first epoch's end.
STEPS = STEPS_IN_AN_EPOCH * EPOCHS
BATCH = 12  # Over all ranks. It divides among 1, 2 or 3 of them, also in two micro-batches.
EPS = 1e-4  # Adam magnifies the rounding of small gradients by 1 / eps.
WEIGHT_DECAY = 0.1  # Of matrices only, which is what `Trainer` and `train` do.
SCALE_POWER = 8  # The first loss scale is 2 to this power, at which nothing overflows by itself.


@dataclass(frozen=True)
class Scenario:
    """A run of AdamW on the tiny Llama."""

    name: str
    rate: float = 0.01
    micro_batches: int = 1
    clip: float | None = None
    has_schedule: bool = False  # The rate then falls in a line, to reach 0 after the last step.
    dtype: torch.dtype = torch.float32  # fp16 comes with a loss scale.
    bad_steps: tuple[int, ...] = ()  # Counted from 0. One rank's gradient is not finite in these.
    starts_on_meta: bool = False
    frozen: tuple[str, ...] = ()  # Parts of parameters' names.
    adapter_rank: int | None = None
    has_weights_in_files: bool = False  # At stage 3 alone.

    def rate_factor(self, step):
        return 1 - step / STEPS if self.has_schedule else 1.0


# No scenario has both a schedule and a skip, since only some frameworks' schedules wait for one.
SCENARIOS = [
    Scenario("plain"),
    Scenario("accumulation", micro_batches=2),
    Scenario("clip", micro_batches=2, clip=0.1),
    Scenario("schedule", micro_batches=2, has_schedule=True),
    # At this rate a step is smaller than the gap between most bf16 weights, so it needs masters.
    Scenario("bf16", dtype=torch.bfloat16, rate=2e-4),
    Scenario("not_finite", micro_batches=2, bad_steps=(1, 4)),
    Scenario("loss_scale", micro_batches=2, bad_steps=(1, 4), dtype=torch.float16, clip=0.1),
    Scenario("meta", starts_on_meta=True),
    Scenario("frozen", frozen=("embed_tokens", "layers.1.mlp")),
    Scenario("adapter", adapter_rank=4),
    Scenario("files", micro_batches=2, clip=0.1, starts_on_meta=True, has_weights_in_files=True),
]


@dataclass(frozen=True)
class Job:
    """A scenario from its start, with a save on the way, or else from that save to its end."""

    scenario: Scenario
    stage: int
    model_folder: Path
    output: Path
    resumes: bool = False

    @property
    def first_step(self):
        return STEPS_IN_AN_EPOCH if self.resumes else 0

    @property
    def scratch(self):
        return self.output / "scratch" if self.scenario.has_weights_in_files else None

    @property
    def micro_batch(self):
        return BATCH // self.scenario.micro_batches // torch.distributed.get_world_size()


class Step(NamedTuple):
    """What a front end reports of a step."""

    loss: float  # This rank's, or the mean over the ranks.
    norm: float  # Before clipping.
    rate: float


class Result(NamedTuple):
    steps: list[Step]
    weights: dict[str, torch.Tensor]  # Whole, and in the model's type.
    masters: dict[str, torch.Tensor] | None = None  # Of 16-bit weights.
    drawn: dict[str, torch.Tensor] | None = None  # Starting values that the front end chose.
