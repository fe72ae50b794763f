"""The scale of a layer's inputs: each batch's own at first, and a running average later."""

from __future__ import annotations

import torch
from torch import Tensor

from sharded_optim._torch_internals import current_backward_id

WARM_UP = 200
_REMEMBERED = 64
_USED = 2.0**52


def running_scale(statistics: Tensor) -> Tensor:
    return statistics[0].view(torch.float32)


class InputScales:
    """Nothing here waits for the device, unless the statistics are on the host."""

    def __init__(self) -> None:
        # A row for each recent training pass: two marks of its input, its scale, and its turn.
        self._passes: Tensor | None = None
        self._count = 0

    def choose(self, observed: Tensor, inputs: Tensor, statistics: Tensor, trains: bool) -> Tensor:
        """A non-finite input leaves the statistics alone, and still spoils the output."""
        if statistics.device != observed.device:  # FSDP2 has offloaded the weight.
            here = statistics.to(observed.device)
            scale = self.choose(observed, inputs, here, trains)
            statistics.copy_(here)
            return scale
        running, count, is_finite = running_scale(statistics), statistics[1], observed.isfinite()
        if not trains:
            return torch.where(is_finite & (count > 0), running, observed)
        is_warm = count >= WARM_UP
        if current_backward_id() != -1:  # Activation checkpointing is repeating a pass.
            otherwise = torch.where(is_finite & is_warm, running, observed)
            return self._recall(_marks(observed, inputs), otherwise)
        mean = (count * running + observed) / (count + 1)
        updated = torch.where(is_warm, 0.99 * running + 0.01 * observed, mean)
        scale = torch.where(is_finite & is_warm, updated, observed)
        running.copy_(torch.where(is_finite, updated, running))
        count.add_(is_finite).clamp_(max=2**30)
        self._remember(_marks(observed, inputs), scale)
        return scale

    def _remember(self, marks: Tensor, scale: Tensor) -> None:
        if self._passes is None or self._passes.device != marks.device:
            with torch.inference_mode(False):
                self._passes = marks.new_full((_REMEMBERED, 4), torch.inf, dtype=torch.float64)
        self._count += 1
        row = self._passes[self._count % _REMEMBERED]
        row[:2], row[2] = marks, scale
        row[3].fill_(self._count)

    def _recall(self, marks: Tensor, otherwise: Tensor) -> Tensor:
        """Finds the scale of the pass with the nearest marks: among equals, the latest not yet
        repeated."""
        if self._passes is None:
            return otherwise
        known, scales, turns = self._passes[:, :2], self._passes[:, 2], self._passes[:, 3]
        distances = ((known - marks).abs() / (marks + 1e-30)).sum(dim=1).nan_to_num(torch.inf)
        nearest = distances.amin()
        place = torch.where(distances == nearest, turns, -torch.inf).argmax(dim=0, keepdim=True)
        turns.index_add_(0, place, turns.new_full((1,), -_USED))
        return torch.where(nearest < 0.01, scales.index_select(0, place)[0].float(), otherwise)


def _marks(observed: Tensor, inputs: Tensor) -> Tensor:
    """16-bit inputs often share their maximum, so a sample of the others is added."""
    sample = inputs.reshape(-1)[:: inputs.numel() // 1024 | 1]
    return torch.stack([observed, torch.linalg.vector_norm(sample, 1, dtype=observed.dtype)])
