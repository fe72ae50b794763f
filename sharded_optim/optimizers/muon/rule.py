"""Muon (Jordan et al., 2024): momentum whose matrices are orthogonalised."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from numbers import Real

import torch

from sharded_optim.engine.rule import Extension, Group, Phase, Rule, require_number
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.formats.storage import FIRST, Field
from sharded_optim.kernels.formulas import Formula, Settings
from sharded_optim.kernels.lanes import Meter, Task
from sharded_optim.optimizers.muon.newton_schulz import Triple, orthogonalize
from sharded_optim.optimizers.muon.schedule import Wave, schedule
from sharded_optim.optimizers.muon.waves import Waves
from sharded_optim.options import require_choice
from sharded_optim.sharding.holdings import gather_holdings
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.whole import peers_of

_OTHER_OPTIONS = "ns_coefficients", "ns_steps", "eps", "adjust_lr_fn"


class MuonRule(Rule):
    name = "muon"
    fields = (Field("momentum_buffer", FIRST),)

    def __init__(self, group: Group, ns_dtype: torch.dtype | None) -> None:
        super().__init__(group)
        self._ns_dtype = ns_dtype

    def check(self) -> dict[str, object]:
        options = self.options
        require_choice(
            "adjust_lr_fn", options["adjust_lr_fn"], (None, "original", "match_rms_adamw")
        )
        return {
            **{key: require_number(key, options[key]) for key in ("lr", "weight_decay", "eps")},
            "momentum": require_number("momentum", options["momentum"], below=1),
            "nesterov": bool(options["nesterov"]),
            "adjust_lr_fn": options["adjust_lr_fn"],
            "ns_coefficients": self._triples(),
        }

    def formula(self) -> Formula:
        return Formula.SGD_MOMENTUM

    def settings(self) -> Settings:
        """The second pair blends the new momentum and the gradient into what is orthogonalised."""
        options, momentum = self.options, self.options["momentum"]
        blend = momentum if options["nesterov"] else 1.0
        return Settings(
            options["lr"],
            options["weight_decay"],
            beta1=momentum,
            damping1=momentum,
            beta2=blend,
            damping2=blend,
        )

    def other_options(self) -> int:
        return zlib.crc32(repr([self.options[key] for key in _OTHER_OPTIONS]).encode()) % 2**19

    def new_extension(self, state: ShardedState) -> Extension:
        return _Orthogonalization(state, self._ns_dtype)

    def orthogonalize(self, stack: torch.Tensor) -> None:
        """Works in place, and applies the factor that the shape gives the rate."""
        (_, rows, columns), options = stack.shape, self.options
        factor = math.sqrt(max(1, rows / columns))
        if options["adjust_lr_fn"] == "match_rms_adamw":
            factor = 0.2 * math.sqrt(max(rows, columns))
        orthogonalize(stack, self._triples(), options["eps"], factor, self._ns_dtype or stack.dtype)

    def _triples(self) -> list[Triple]:
        """Of a list that is shorter than `ns_steps`, the last triple is repeated."""
        given, steps = self.options["ns_coefficients"], self.options["ns_steps"]
        if type(steps) is not int or not 0 <= steps < 100:
            raise ValueError(f"ns_steps must be an integer from 0 to 99, not {steps!r}")
        triples = [given] if _is_triple(given) else given
        if not (isinstance(triples, Sequence) and triples and all(map(_is_triple, triples))):
            raise ValueError(
                f"ns_coefficients must be three numbers, or a list of such triples, not {given!r}"
            )
        if len(triples) > max(steps, 1):
            raise ValueError(f"ns_coefficients has {len(triples)} triples, and ns_steps is {steps}")
        chosen = (triples[min(step, len(triples) - 1)] for step in range(steps))
        return [(float(a), float(b), float(c)) for a, b, c in chosen]


class _Orthogonalization(Extension):
    def __init__(self, state: ShardedState, ns_dtype: torch.dtype | None) -> None:
        self._state, self._slots, self._waves = state, list[Slot](), list[Wave]()
        on_gpu = state.device.type != "cpu"
        self._ns_dtype = ns_dtype or (torch.bfloat16 if on_gpu else torch.float32)

    def admit(self, slots: Sequence[Slot]) -> None:
        self._slots += [slot for slot in slots if not slot.split.follows]

    def follow_cuts(self) -> None:
        slots = [slot for slot in self._slots if slot.placed]
        holdings = gather_holdings(slots, self._state.everyone)
        self._waves = schedule(holdings, self._travels_as)

    def peers(self) -> set[int]:
        self.follow_cuts()
        jobs = (job for wave in self._waves for its in wave.values() for job in its)
        return peers_of(jobs, self._state.everyone.rank)

    def plan(self, active: Sequence[Slot], tasks: Sequence[Task], meter: Meter) -> Phase:
        wanted, waves = set(active), []
        for wave in self._waves:
            jobs = {
                slot: wave[slot] for slot in sorted(wave, key=lambda s: s.index) if slot in wanted
            }
            waves.append((self._travels_as(next(iter(wave))), jobs))
        return Waves(self._state, active, tasks, waves)

    def _travels_as(self, slot: Slot) -> torch.dtype:
        """Never as fp16, in which a matrix could vanish before it is normalised."""
        if slot.dtype == torch.float64:
            return torch.float64
        return torch.bfloat16 if self._ns_dtype == torch.bfloat16 else torch.float32


def _is_triple(value: object) -> bool:
    is_three = isinstance(value, Sequence) and len(value) == 3
    return is_three and all(isinstance(x, Real) and math.isfinite(x) for x in value)  # type: ignore[attr-defined]
