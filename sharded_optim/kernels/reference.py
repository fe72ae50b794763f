"""The plain-torch backend: runs on any device, and is what the others are tested against."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from sharded_optim.formats.floats import Stored
from sharded_optim.formats.noise import Noise, draw
from sharded_optim.formats.storage import FIRST, MASTER, SECOND, SECOND_MAX
from sharded_optim.kernels.work import Batch, Operands, StepInputs, Variant
from sharded_optim.rules import adam


class ReferenceBackend:
    name = "reference"
    chunk = 1 << 20  # Bounds the temporaries.

    def sum_of_squares(self, batch: Batch) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=batch.device)
        for _, grad in self._chunks(batch):
            total += grad.double().square().sum()
        return total

    def adam(self, batch: Batch, inputs: StepInputs, measure: bool) -> Tensor | None:
        for operands, grad in self._chunks(batch):
            _adam_chunk(batch.variant, operands, grad, inputs)
        return self.sum_of_squares(batch) if measure else None

    def _chunks(self, batch: Batch) -> Iterator[tuple[Operands, Tensor]]:
        for whole, grad in zip(batch.operands, batch.grads, strict=True):
            length = whole.weight.numel()
            flat_grad = grad.as_strided((length,), (1,))
            for start in range(0, length, self.chunk):
                stop = min(start + self.chunk, length)
                state = {field: kept.part(start, stop) for field, kept in whole.state.items()}
                weight = whole.weight[start:stop]
                part = Operands(whole.parameter, whole.start + start, weight, state)
                yield part, flat_grad[start:stop]


def _adam_chunk(variant: Variant, operands: Operands, grad: Tensor, inputs: StepInputs) -> None:
    parameter, start, weight, state = operands
    storage, wide = variant.storage, variant.storage.compute_dtype
    first, second = storage.moment_codec(FIRST), storage.moment_codec(SECOND)

    p, m, v, v_max = adam.update(
        adam.Coefficients(*inputs.coefficients[parameter].to(wide)),
        storage.master_codec.decode(weight, state.get(MASTER)),
        grad.to(wide) * inputs.grad_factor.to(wide),
        first.decode(state[FIRST]),
        second.decode(state[SECOND]),
        second.decode(state[SECOND_MAX]) if variant.amsgrad else None,
    )

    noise = Noise()
    if variant.stochastic:
        noise = draw(inputs.noise_key, parameter, inputs.steps[parameter], start, start + len(p))
    new_weight, new_master = storage.master_codec.encode(p, weight.dtype, noise.master)
    writes = [
        (Stored(weight), Stored(new_weight)),
        (state[FIRST], first.encode(m, noise.first)),
        (state[SECOND], second.encode(v, noise.second)),
    ]
    if new_master is not None:
        writes.append((state[MASTER], new_master))
    if v_max is not None:
        writes.append((state[SECOND_MAX], second.encode(v_max, noise.second)))

    skip = inputs.skip != 0
    for kept, new in writes:
        for target, value in zip(kept.tensors(), new.tensors(), strict=True):
            torch.where(skip, target, value, out=target)
