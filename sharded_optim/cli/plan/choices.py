"""What a plan chooses among: a *job* says what is trained, and a *set-up* how it uses memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from sharded_optim.cli.hyperparameters import default_rate
from sharded_optim.cli.models import can_offload_layer_inputs
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.optimizers.catalogue import RULES
from sharded_optim.options import Precision

# From the most exact to the smallest.
PRECISIONS = {
    "fp32": Precision(),
    "bf16": Precision("bf16", "bf16"),
    "int8": Precision("int8", "int8"),
    "int8+remainder8": Precision("int8", "int8", "remainder8"),
    "int8+fp16": Precision("int8", "int8", "fp16"),
}
# Each in the order of preference at about equal speed. Stage 2 is the smallest below stage 3.
STAGES = (2, 1, 0, 3)
OFFLOADS = ("none", "cpu", "device", "cpu+disk", "disk", "param", "param+disk")


class Job(NamedTuple):
    """The fields are the flags of `train` with those names."""

    model: str
    dtype: str
    gpus: int
    batch_size: int
    seq_len: int
    optimizer: str
    lora_rank: int | None
    lora_moments: str | None
    quantize: str | None
    group_size: int | None

    @property
    def rule_options(self) -> dict[str, Any]:
        """The options that `train` would give its rule."""
        rule = RULES[self.optimizer]
        rate = default_rate(rule, self.model, self.lora_rank, self.lora_moments)
        options = {"lr": rate, "weight_decay": 0.01, **rule.defaults}
        return options | {"moments": self.lora_moments} if self.lora_moments else options

    @property
    def sequences_a_rank(self) -> int:
        return ceil_div(self.batch_size, self.gpus)

    def sequences_a_piece(self, grad_accum: int) -> int:
        return ceil_div(self.sequences_a_rank, grad_accum)


class Rates(NamedTuple):
    """What is assumed of one rank's hardware, in operations or bytes a second."""

    flops: float
    gpu: float
    peer: float
    bus: float
    host: float
    disk: float


class Strategy(NamedTuple):
    stage: int
    precision: str
    offload: str
    grad_accum: int = 1
    activation_checkpointing: bool = False

    @property
    def offloads_weights(self) -> bool:
        return self.offload.startswith("param")

    @property
    def uses_disk(self) -> bool:
        return self.offload.endswith("disk")

    @property
    def updates_on_host(self) -> bool:
        return self.offload.startswith(("cpu", "param"))

    @property
    def sends_gradients_away(self) -> bool:
        """Whether they leave the device during backward."""
        return self.updates_on_host and self.stage >= 2

    @property
    def offloads_layer_inputs(self) -> bool:
        """As `train` does."""
        wants = self.activation_checkpointing and self.offload != "none"
        return wants and can_offload_layer_inputs()

    def divides(self, job: Job) -> bool:
        return self.stage == 3 and (job.gpus > 1 or self.offloads_weights)

    def intricacy(self) -> tuple[int, ...]:
        """It decides among set-ups that are about as fast."""
        return (
            OFFLOADS.index(self.offload),
            self.stage == 3,
            self.grad_accum,
            self.activation_checkpointing,
            STAGES.index(self.stage),
        )
