"""What a plan chooses among: a *job* says what is trained, and a *set-up* how it uses memory."""

from __future__ import annotations

from typing import Any, NamedTuple

from sharded_optim.cli.hyperparameters import default_rate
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
# Each from the fastest to the slowest. Stage 2 is as fast as stage 1, and smaller.
STAGES = (2, 1, 0, 3)
OFFLOADS = ("none", "cpu", "device", "disk", "param", "param+disk")
GROUP_SIZE = 32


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

    def slowness(self) -> tuple[int, ...]:
        """On the device a format hardly changes the time, so the most exact one comes first."""
        return (
            OFFLOADS.index(self.offload),
            self.stage == 3,
            list(PRECISIONS).index(self.precision),
            self.activation_checkpointing,
            self.grad_accum,
            STAGES.index(self.stage),
        )
