"""The device's part of a step: measure the gradients, then apply the rule in one fused pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim.devices import upload
from sharded_optim.formats.noise import key_from_seed
from sharded_optim.kernels.work import Backend, Batch, Operands, StepInputs, Variant
from sharded_optim.layout.slot import Slot
from sharded_optim.options import Precision
from sharded_optim.rules import adam
from sharded_optim.sharding.partition import Partition
from sharded_optim.state.store import StateStore


class Conditioning(NamedTuple):
    """How gradients are treated on their way into the rule."""

    divisor: Tensor  # float64: the ranks summed, times the loss scale
    max_norm: float | None
    guard: bool


class Outcome(NamedTuple):
    norm: Tensor
    skipped: Tensor


class Updater:
    def __init__(
        self, backend: Backend, partition: Partition, store: StateStore, precision: Precision
    ) -> None:
        self.backend = backend
        self._partition, self._store = partition, store
        self._stochastic = precision.rounding == "stochastic"
        self._noise_key = key_from_seed(precision.seed)
        self._key: object = None
        self._batches: list[tuple[Batch, list[int]]] = []
        self._is_active = store.steps.new_zeros(0)

    def bind(
        self,
        active: Sequence[int],
        owned: Sequence[Slot],
        grads: Sequence[Tensor],
        amsgrad: Sequence[bool],
    ) -> None:
        """Work tables are rebuilt only when something other than a gradient's address changed."""
        generations = self._partition.generation, self._store.generation, len(self._store.steps)
        key = generations, active, amsgrad, [grad.dtype for grad in grads]
        if key != self._key:
            self._build(active, owned, grads, amsgrad)
            self._key = key
        for batch, positions in self._batches:
            batch.bind([grads[position] for position in positions])

    def run(self, settings: adam.Settings, conditioning: Conditioning) -> Outcome:
        batches = [batch for batch, _ in self._batches]
        divisor, max_norm, guard = conditioning
        steps = self._store.steps
        factor, skipped, norm = divisor.reciprocal(), steps.new_zeros(()), None
        # With no clip and no guard, nothing waits for the norm and the update measures it.
        if guard or max_norm is not None:
            norm = self._norm(self.backend.sum_of_squares(batch) for batch in batches) / divisor
            if guard:
                skipped = norm.isfinite().logical_not().long()
            if max_norm is not None:
                factor = factor / (norm / max_norm).clamp(min=1)

        steps += self._is_active * (1 - skipped)
        coefficients = torch.stack(adam.coefficients(settings, steps), dim=1)
        inputs = StepInputs(coefficients, steps, factor, skipped, self._noise_key)
        squares = [self.backend.adam(batch, inputs, measure=norm is None) for batch in batches]
        for batch in batches:
            batch.grads = ()  # Or zero_grad() could not free them.
        if norm is None:
            norm = self._norm(total for total in squares if total is not None) / divisor
        return Outcome(norm, skipped)

    def release(self) -> None:
        self._key, self._batches = None, []

    def _norm(self, squares: Iterable[Tensor]) -> Tensor:
        """Summed in float64, it is finite exactly when all gradients are: it is the flag too."""
        partition = self._partition
        total = sum(squares, torch.zeros((), dtype=torch.float64, device=partition.device))
        partition.comm.sum(total)
        return (total if partition.is_sharded else total / partition.comm.world).sqrt()

    def _build(
        self,
        active: Sequence[int],
        owned: Sequence[Slot],
        grads: Sequence[Tensor],
        amsgrad: Sequence[bool],
    ) -> None:
        store = self._store
        by_variant: dict[Variant, dict[int, Operands]] = {}
        for position, (slot, grad) in enumerate(zip(owned, grads, strict=True)):
            assert slot.home is not None
            storage = store.storages[slot.index]
            stochastic = self._stochastic and storage.uses_noise
            variant = Variant(storage, grad.dtype, amsgrad[slot.group], stochastic)
            by_variant.setdefault(variant, {})[position] = Operands(
                slot.index, slot.start, slot.own_part(slot.home), store.fields[slot.index]
            )
        self._batches = [
            (Batch(variant, list(rows.values()), self.backend.chunk), list(rows))
            for variant, rows in by_variant.items()
        ]
        is_active = torch.zeros(len(store.steps), dtype=torch.int64, device="cpu")
        is_active[list(active)] = 1
        self._is_active = upload(is_active, store.device)
