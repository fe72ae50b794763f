"""A step of LAMB: try the update, sum its norms over all ranks, then make it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from sharded_optim.kernels.work import StepInputs
from sharded_optim.rules import lamb
from sharded_optim.updates.adam import AdamUpdater, Step


class LambUpdater(AdamUpdater):
    rule = "lamb"
    trust_ratios: Tensor  # NaN for a parameter that has not been updated.

    def follow(self, terms: Sequence[int]) -> None:
        super().follow(terms)
        known = getattr(self, "trust_ratios", self._terms[:0])
        self.trust_ratios = pad(known, (0, len(terms) - len(known)), value=math.nan)

    def _take_statistics(self, step: Step) -> StepInputs:
        base = self._settings.read(step.groups)
        own = self._settings.columns(step.groups, lamb.Settings, lamb.Settings._fields)
        unit = lamb.direction(base, own, self._store.steps, step.grad_factor)
        squares = self._try(step.grads, self._inputs(unit, step)) * self._shares
        self._partition.everyone.sum(squares)
        ratios = lamb.trust_ratios(base, own, *squares.sqrt())
        is_updated = self._is_active > step.skipped
        torch.where(is_updated, ratios, self.trust_ratios, out=self.trust_ratios)
        return self._inputs(lamb.coefficients(base, own, self._store.steps, unit, ratios), step)

    def _try(self, grads: Sequence[Tensor], inputs: StepInputs) -> Tensor:
        """This rank's sums of squares for each parameter: of weights, then of directions."""
        total = self._terms.new_zeros(2, len(self._terms))
        for lane, (its_inputs, its_grads) in self._begin_lanes(inputs, grads):
            sums = lane.chunks.vector(), lane.chunks.vector()
            trial = partial(
                lane.backend.trial, inputs=its_inputs, weights=sums[0], directions=sums[1]
            )
            lane.sweep(its_grads, trial, writes=False)
            total += torch.stack([lane.chunks.sum(vector) for vector in sums]).to(self._device)
        return total
