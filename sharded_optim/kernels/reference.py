"""The plain-torch backend: runs on any device, and is what the others are tested against."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from sharded_optim.formats.floats import Stored
from sharded_optim.formats.moments import coarseness
from sharded_optim.formats.noise import Noise, draw
from sharded_optim.formats.storage import FIRST, MASTER, SECOND, SECOND_MAX
from sharded_optim.kernels.work import (
    Batch,
    Formula,
    Operands,
    Scaling,
    StepInputs,
    Variant,
    plain_product,
)
from sharded_optim.layout.blocks import Axis
from sharded_optim.quant.protocol import pieces_of, raise_maxima
from sharded_optim.rules import adam, adam_mini


class ReferenceBackend:
    name = "reference"
    chunk = 1 << 18  # Bounds the temporaries.
    line_chunks: Mapping[Axis, int] = dict.fromkeys(Axis, 1)
    multiply = staticmethod(plain_product)

    def chunk_squares(self, batch: Batch, squares: Tensor) -> None:
        for part, grad in _chunks(batch, self.chunk):
            squares[part.sums_at] = _sum_of_squares(grad)

    def line_squares(self, batch: Batch, squares: Tensor) -> None:
        for whole in batch.operands:
            squares[whole.lines_at : whole.lines_at + whole.lines.total] = 0
        for part, grad in _chunks(batch, self.chunk):
            axis, width, first, _ = part.lines
            margins = part.start % width, -(part.start + part.length) % width
            matrix = pad(grad.double().square(), margins).view(-1, width)
            sums = matrix.sum(dim=1 if axis == Axis.ROWS else 0)
            at = part.lines_at + (part.start // width - first if axis == Axis.ROWS else 0)
            squares[at : at + len(sums)] += sums

    def trial(self, batch: Batch, inputs: StepInputs, weights: Tensor, directions: Tensor) -> None:
        for part, grad in _chunks(batch, self.chunk):
            result = _apply_rule(batch.variant, part, grad, inputs)
            weights[part.sums_at] = _sum_of_squares(result.weight)
            directions[part.sums_at] = _sum_of_squares(result.direction)

    def update(
        self,
        batch: Batch,
        inputs: StepInputs,
        squares: Tensor | None = None,
        maxima: Tensor | None = None,
    ) -> None:
        for part, grad in _chunks(batch, self.chunk):
            _store(batch.variant, part, _apply_rule(batch.variant, part, grad, inputs), inputs)
        if squares is not None:
            self.chunk_squares(batch, squares)
        if maxima is not None:
            self.weight_maxima(batch, maxima)

    def weight_maxima(self, batch: Batch, maxima: Tensor) -> None:
        quantizer = batch.variant.quantizer
        for part in batch.operands:
            assert quantizer is not None and part.weight is not None
            width, at = part.scales
            raise_maxima(quantizer, part.weight, part.start, width, maxima[at:])

    def requantize(self, batch: Batch, scaling: Scaling) -> None:
        quantizer = batch.variant.quantizer
        for part in batch.operands:
            assert quantizer is not None and part.weight is not None
            for piece in pieces_of(part.start, part.length, part.scales.width):
                scales = piece.lines(scaling.scales[part.scales.at :], quantizer.per_row)
                fresh = quantizer.quantize(piece.of(part.state[MASTER].codes), scales[:, None])
                codes = piece.of(part.weight, quantizer.packing).view(torch.uint8)
                torch.where(scaling.skip != 0, codes, fresh.view(torch.uint8), out=codes)


class _Result(NamedTuple):
    coefficients: adam.Coefficients
    weight: Tensor  # Before the update.
    direction: Tensor
    moments: dict[str, Tensor]
    inverse: Tensor | None


def _sum_of_squares(values: Tensor) -> Tensor:
    return values.double().square().sum()


def _chunks(batch: Batch, chunk: int) -> Iterator[tuple[Operands, Tensor]]:
    for whole, grad in zip(batch.operands, batch.grads, strict=True):
        flat_grad = grad.as_strided((whole.length,), (1,))
        for begin in range(0, whole.length, chunk):
            end = min(begin + chunk, whole.length)
            yield whole.part(begin, end, chunk), flat_grad[begin:end]


def _positions(part: Operands, device: torch.device) -> Tensor:
    return torch.arange(part.start, part.start + part.length, device=device)


def _apply_rule(variant: Variant, part: Operands, grad: Tensor, inputs: StepInputs) -> _Result:
    storage, wide = variant.storage, variant.storage.compute_dtype
    assert part.weight is not None
    c = adam.Coefficients(*inputs.coefficients[part.parameter].to(wide))
    p = storage.master_codec.decode(part.weight, part.state.get(MASTER))
    if variant.formula == Formula.SGD:
        return _Result(c, p, c.step_size * (grad.to(wide) * c.grad_factor + c.l2 * p), {}, None)
    m = storage.moment_codec(FIRST).decode(part.state[FIRST])
    if variant.formula == Formula.SGD_MOMENTUM:
        g = grad.to(wide) * c.grad_factor + c.l2 * p
        m = c.beta1 * m + c.gain * g
        return _Result(c, p, c.step_size * (c.beta2 * m + c.one_minus_beta2 * g), {FIRST: m}, None)
    if variant.formula == Formula.LION:
        g = grad.to(wide) * c.grad_factor
        blend = c.beta1 * m + c.gain * g
        # torch's sign of NaN is 0, which would hide it.
        sign = torch.where(blend > 0, 1, torch.where(blend < 0, -1, blend))
        return _Result(c, p, c.step_size * sign, {FIRST: c.beta2 * m + c.one_minus_beta2 * g}, None)
    if variant.axis != Axis.NONE:
        axis, width, first, _ = part.lines
        positions = _positions(part, grad.device)
        lines = positions // width if axis == Axis.ROWS else positions % width
        inverse = inputs.inverses[lines + (part.lines_at - first)].to(wide)
        u, m = adam_mini.direction(c, grad.to(wide), m, inverse)
        return _Result(c, p, u, {FIRST: m}, inverse)

    decode = storage.moment_codec(SECOND).decode
    v_max = decode(part.state[SECOND_MAX]) if variant.formula == Formula.AMSGRAD else None
    u, m, v, v_max = adam.direction(c, p, grad.to(wide), m, decode(part.state[SECOND]), v_max)
    maximum = {} if v_max is None else {SECOND_MAX: v_max}
    return _Result(c, p, u, {FIRST: m, SECOND: v, **maximum}, None)


def _noise(variant: Variant, part: Operands, result: _Result, inputs: StepInputs) -> Noise:
    if not variant.stochastic:
        return Noise()
    elements = part.numbering.of(_positions(part, inputs.steps.device))
    noise = draw(inputs.noise_key, part.parameter, inputs.steps[part.parameter], elements)
    if not variant.tempers_noise:
        return noise
    limit = coarseness(variant.storage.moment_codec(FIRST).kind, result.moments[FIRST])
    if result.inverse is None:
        is_risky = result.moments[SECOND] < limit * limit
    else:
        is_risky = result.inverse * limit > 1
    assert noise.first is not None
    return noise._replace(first=noise.first.masked_fill(is_risky, 0))


def _store(variant: Variant, part: Operands, result: _Result, inputs: StepInputs) -> None:
    storage, noise = variant.storage, _noise(variant, part, result, inputs)
    assert part.weight is not None
    p = adam.descend(result.coefficients, result.weight, result.direction)
    weight, master = storage.master_codec.encode(p, storage.weight, noise.master)
    writes = [(Stored(part.weight), Stored(weight))]
    if master is not None:
        writes.append((part.state[MASTER], master))
    for field, values in result.moments.items():
        its_noise = noise.first if field == FIRST else noise.second
        writes.append((part.state[field], storage.moment_codec(field).encode(values, its_noise)))

    skip = inputs.skip != 0
    for kept, new in writes:
        for target, value in zip(kept.tensors(), new.tensors(), strict=True):
            torch.where(skip, target, value, out=target)
