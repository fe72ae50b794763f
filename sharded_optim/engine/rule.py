"""What a rule declares, and how it takes part in a step."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim.devices import upload
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.formats.storage import Field
from sharded_optim.kernels.formulas import Coefficients, Formula, Settings
from sharded_optim.kernels.lanes import Lane, Meter, Task
from sharded_optim.kernels.work import StepInputs
from sharded_optim.sharding.slot import Slot

Group = Mapping[str, Any]
Betas = tuple[float | Tensor, float | Tensor]


def require_number(option: str, value: Any, below: float = math.inf) -> float:
    if not (isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)):
        raise ValueError(f"{option} must be a number or a one-element tensor, not {value!r}")
    if not 0 <= float(value) < below:
        bound = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{option} must be at least 0 and {bound}, not {value!r}")
    return float(value)


def require_betas(betas: Any) -> list[float]:
    if not hasattr(betas, "__len__") or len(betas) != 2:
        raise ValueError(f"betas must be a pair, not {betas!r}")
    return [require_number(f"betas[{i}]", beta, below=1) for i, beta in enumerate(betas)]


class Rule(ABC):
    """One parameter group's rule with its options. It is made anew for each step, since scripts
    and schedulers change the options."""

    name: str  # As checkpoints call it.
    fields: tuple[Field, ...]  # All the state that it can keep for a parameter.

    def __init__(self, options: Group) -> None:
        self.options = options

    @abstractmethod
    def check(self) -> dict[str, object]:
        """Raises if an option is invalid. Returns them as plain values, for ranks to compare."""

    @abstractmethod
    def formula(self) -> Formula:
        """The kernels' function for it. Whatever changes the needed fields must change this."""

    @abstractmethod
    def settings(self) -> Settings: ...

    def other_options(self) -> int:
        """A small checksum of the options that its settings leave out, to show a change."""
        return 0

    @property
    def maximizes(self) -> bool:
        return bool(self.options.get("maximize"))

    @property
    def ema_decay(self) -> float:
        """0 if the weights are not averaged."""
        if (decay := self.options.get("ema_decay")) is None:
            return 0.0
        if not (isinstance(decay, Real) and 0 < float(decay) < 1):
            raise ValueError(f"ema_decay must be above 0 and below 1, or None, not {decay!r}")
        return float(decay)

    def new_extension(self, state: ShardedState) -> Extension | None:
        """Asked once for each class of rule in an optimizer."""
        return None


class Step(NamedTuple):
    """A step whose norm, skip and coefficients are known, on its way to the fused update."""

    grads: Sequence[Tensor]  # One for each fragment that this rank updates.
    inputs: StepInputs
    lanes: Sequence[Lane]
    rules: Sequence[Rule]
    # Runs the fused update on lanes that a phase has made of the tasks that it took.
    update: Callable[[Sequence[Lane], Sequence[Tensor], StepInputs], None]


def with_coefficients(device: torch.device, **fixed: float) -> Callable[[StepInputs], StepInputs]:
    """Returns the function that gives all parameters these `Coefficients`, in a copy."""
    rows = [[name in fixed, fixed.get(name, 0)] for name in Coefficients._fields]
    is_fixed, values = upload(torch.tensor(rows, dtype=torch.float64, device="cpu"), device).T
    mask = is_fixed > 0
    return lambda inputs: inputs._replace(
        coefficients=torch.where(mask, values, inputs.coefficients)
    )


class Phase:
    """An extension's part of a step plan."""

    def adapt(self, task: Task) -> Task | None:
        """Changes how the fused update treats a fragment. None takes it, to update it in `run`."""
        return task

    def run(self, step: Step) -> Step:
        """Collective. Does the extension's work between preparing and the fused update."""
        return step


class Annex(NamedTuple):
    """State that has other shapes than the parameters, and is cut among ranks on its own."""

    key: str  # In a state dict.
    suffix: str  # In a checkpoint, on the name of the owner.
    state: ShardedState
    slot_of: Mapping[Slot, Slot]  # By the parameter that owns it.


class Extension(ABC):
    """For a rule that needs more than each element's own values. It lasts as long as the optimizer.

    It must not refer to the optimizer, or a discarded one would keep its hooks until collected.
    """

    annex: Annex | None = None

    def admit(self, slots: Sequence[Slot]) -> None:  # noqa: B027
        """Collective. These parameters have been added."""

    def follow_cuts(self) -> None:  # noqa: B027
        """Collective. Comes before the next plan whenever parameters were placed or cut anew."""

    def peers(self) -> Collection[int]:
        """Collective. Returns the ranks with which its steps will exchange messages."""
        return ()

    def kept(self) -> dict[Slot, dict[Any, Any]]:
        """The state that this rank keeps for whole tensors, with an entry for each of those."""
        return {}

    def check(self, active: Sequence[Slot]) -> None:  # noqa: B027
        """Comes before each step changes anything. It must raise on all ranks or on none."""

    @abstractmethod
    def plan(self, active: Sequence[Slot], tasks: Sequence[Task], meter: Meter) -> Phase:
        """It must not communicate, since ranks make their plans at different times."""
