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
from sharded_optim.formats.storage import AVERAGE, FIRST, MASTER, SECOND, SECOND_MAX, Kind
from sharded_optim.kernels import formulas
from sharded_optim.kernels.formulas import Coefficients, Formula, Settings, Traits
from sharded_optim.kernels.work import (
    Batch,
    BlockRuns,
    Conditioning,
    Operands,
    Scaling,
    Status,
    StepInputs,
    StepTables,
    Sums,
    Variant,
    plain_product,
)
from sharded_optim.layout.blocks import Axis
from sharded_optim.layout.buckets import ceil_div
from sharded_optim.quant.coding import write_codes
from sharded_optim.quant.protocol import pieces_of, raise_maxima

_MOMENTS = {
    Formula.ADAM: (FIRST, SECOND),
    Formula.AMSGRAD: (FIRST, SECOND, SECOND_MAX),
    Formula.LION: (FIRST,),
    Formula.SGD: (),
    Formula.SGD_MOMENTUM: (FIRST,),
}


class ReferenceBackend:
    name = "reference"
    chunk = 1 << 18  # Bounds the temporaries.
    line_chunks: Mapping[Axis, int] = {Axis.ROWS: 1, Axis.COLUMNS: 1}
    multiply = staticmethod(plain_product)

    def measure(self, batch: Batch, sums: Sums) -> None:
        for whole, grad in zip(batch.operands, batch.grads, strict=True):
            if whole.lines.axis == Axis.NONE:
                self._measure_chunks(whole, grad, sums)
            else:
                self._measure_lines(whole, grad, sums)

    def prepare(
        self, tables: StepTables, squares: Tensor | None, conditioning: Conditioning
    ) -> None:
        traits, status = Traits(*tables.traits.unbind(dim=1)), tables.status
        scale, max_norm, guard = conditioning
        factor, is_skipped = 1 / traits.terms, torch.zeros_like(status[0], dtype=torch.bool)
        factor = factor if scale is None else factor / scale.double()
        if squares is not None:
            if squares.ndim:
                total = torch.where(traits.is_active > 0, squares * factor * factor, 0).sum()
            else:
                total = squares if scale is None else squares / scale.double() / scale.double()
            tables.squared_norm.copy_(total)
            is_skipped = ~(total < torch.inf) & guard
            factor = factor if max_norm is None else factor / (total.sqrt() / max_norm).clamp(min=1)
        status[Status.SKIP] = is_skipped
        status[Status.CALLS] += 1
        status[Status.SKIPS] += is_skipped
        last = status[Status.LAST_SKIPPED_CALL]
        torch.where(is_skipped, status[Status.CALLS], last, out=last)

        is_updated = (traits.is_active > 0) & ~is_skipped
        tables.steps.add_(is_updated)
        settings = Settings(*tables.settings[traits.group.long()].unbind(dim=1))
        fresh = torch.stack(formulas.coefficients(settings, traits, tables.steps, factor), dim=1)
        torch.where(is_updated[:, None], fresh, tables.coefficients, out=tables.coefficients)

    def update_blocks(
        self, runs: BlockRuns, lines: Tensor, completed: Tensor, inputs: StepInputs
    ) -> None:
        assert inputs.inverses is not None
        for run, moments in runs.rows:
            span = slice(run.lines_at, run.lines_at + run.blocks * run.lines)
            squares = lines[span].view(run.blocks, -1).sum(dim=1)
            if run.completed_at >= 0:
                squares = completed[run.completed_at : run.completed_at + run.blocks]
            c = Coefficients(*inputs.coefficients[run.parameter])
            fresh, inverses = formulas.block_moments(c, moments.double(), squares / run.size)
            moments.copy_(torch.where(inputs.skip != 0, moments, fresh))
            inputs.inverses[span].view(run.blocks, -1).copy_(inverses[:, None])

    def trial(self, batch: Batch, inputs: StepInputs, sums: Sums) -> None:
        before = sums.totals.clone()
        for whole, grad in zip(batch.operands, batch.grads, strict=True):
            c = Coefficients(*inputs.coefficients[whole.parameter])
            for part, piece in _chunks(whole, grad, self.chunk):
                result = _apply_rule(batch.variant, part, piece, c, inputs)
                sums.partials[0, part.sums_at] = _sum_of_squares(result.weight)
                sums.partials[1, part.sums_at] = _sum_of_squares(result.direction)
            _add_up(sums, whole, ceil_div(whole.length, self.chunk))
        torch.where(inputs.skip != 0, before, sums.totals, out=sums.totals)

    def update(
        self,
        batch: Batch,
        inputs: StepInputs,
        sums: Sums | None = None,
        maxima: Tensor | None = None,
    ) -> None:
        updated = () if batch.variant.formula == Formula.HOLD else batch.operands
        for whole, grad in zip(updated, batch.grads, strict=True):
            c, squares = Coefficients(*inputs.coefficients[whole.parameter]), inputs.trial_squares
            ratio = 1 if squares is None else formulas.trust_ratios(c, *squares[:, whole.parameter])
            c = formulas.at_rate(c, ratio)
            for part, piece in _chunks(whole, grad, self.chunk):
                _store(
                    batch.variant, part, _apply_rule(batch.variant, part, piece, c, inputs), inputs
                )
            if sums is not None:
                self._measure_chunks(whole, grad, sums)
        for whole in batch.operands:
            if batch.variant.averages:
                for part in whole.parts(self.chunk, self.chunk):
                    _move_average(batch.variant, part, inputs)
            if whole.coded:
                for part in whole.parts(self.chunk, self.chunk):
                    _code_groups(batch.variant, part, inputs)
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

    def _measure_chunks(self, whole: Operands, grad: Tensor, sums: Sums) -> None:
        for part, piece in _chunks(whole, grad, self.chunk):
            sums.partials[0, part.sums_at] = _sum_of_squares(piece)
        _add_up(sums, whole, ceil_div(whole.length, self.chunk))

    def _measure_lines(self, whole: Operands, grad: Tensor, sums: Sums) -> None:
        axis, width, first, total = whole.lines
        squares = sums.partials[0, whole.sums_at : whole.sums_at + total].zero_()
        for part, piece in _chunks(whole, grad, self.chunk):
            margins = part.start % width, -(part.start + part.length) % width
            matrix = pad(piece.double().square(), margins).view(-1, width)
            found = matrix.sum(dim=1 if axis == Axis.ROWS else 0)
            at = part.start // width - first if axis == Axis.ROWS else 0
            squares[at : at + len(found)] += found
        _add_up(sums, whole, total)


class _Result(NamedTuple):
    coefficients: Coefficients
    weight: Tensor  # Before the update.
    direction: Tensor
    moments: dict[Kind, Tensor]
    inverse: Tensor | None


def _sum_of_squares(values: Tensor) -> Tensor:
    return values.double().square().sum()


def _add_up(sums: Sums, fragment: Operands, count: int) -> None:
    """Masked, since the host must not read `firsts` from a GPU."""
    partials = sums.partials[:, : fragment.sums_at + count]
    is_own = (
        torch.arange(partials.shape[1], device=partials.device) >= sums.firsts[fragment.parameter]
    )
    sums.totals[:, fragment.parameter] = torch.where(is_own, partials, 0).sum(dim=1)


def _chunks(whole: Operands, grad: Tensor, chunk: int) -> Iterator[tuple[Operands, Tensor]]:
    flat_grad = grad.as_strided((whole.length,), (1,))
    return zip(whole.parts(chunk, chunk), flat_grad.split(chunk), strict=False)


def _positions(part: Operands, device: torch.device) -> Tensor:
    return torch.arange(part.start, part.start + part.length, device=device)


def _apply_rule(
    variant: Variant, part: Operands, grad: Tensor, c: Coefficients, inputs: StepInputs
) -> _Result:
    storage, wide, inverse = variant.storage, variant.storage.compute_dtype, None
    assert part.weight is not None
    c, g = Coefficients(*torch.stack(c).to(wide)), grad.to(wide)
    p = storage.master_codec.decode(part.weight, part.state.get(MASTER))
    axis, width, first, _ = part.lines
    kinds = _MOMENTS[variant.formula] if axis == Axis.NONE else (FIRST,)
    moments = [storage.moment_codec(kind).decode(part.state[kind]) for kind in kinds]
    if axis != Axis.NONE:
        assert inputs.inverses is not None
        positions = _positions(part, grad.device)
        lines = positions // width if axis == Axis.ROWS else positions % width
        inverse = inputs.inverses[lines + (part.lines_at - first)].to(wide)
        direction, *moments = formulas.adam_mini(c, g, moments[0], inverse)
    elif SECOND in kinds:
        saturates = storage.moment_codec(SECOND).scaled
        direction, *moments = formulas.adam(c, p, g, *moments, saturates=saturates)
    elif variant.formula == Formula.LION:
        direction, *moments = formulas.lion(c, p, g, *moments)
    else:
        direction, *moments = formulas.sgd(c, p, g, *moments)
    return _Result(c, p, direction, dict(zip(kinds, moments, strict=True)), inverse)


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


def _move_average(variant: Variant, part: Operands, inputs: StepInputs) -> None:
    assert part.weight is not None and inputs.average_gains is not None
    p = variant.storage.master_codec.decode(part.weight, part.state.get(MASTER))
    average = part.state[AVERAGE].codes
    moved = average + inputs.average_gains[part.parameter].to(p.dtype) * (p - average)
    torch.where(inputs.skip != 0, average, moved, out=average)


def _code_groups(variant: Variant, part: Operands, inputs: StepInputs) -> None:
    assert part.weight is not None and variant.quantizer is not None
    p = variant.storage.master_codec.decode(part.weight, part.state.get(MASTER))
    kept = [tensor.view(len(part.coded[1]), -1) for tensor in part.coded]
    fresh = list(map(torch.empty_like, kept))
    write_codes(variant.quantizer, p.view(len(part.coded[1]), -1), *fresh)
    for target, value in zip(kept, fresh, strict=True):
        target = target.view(torch.uint8)
        torch.where(inputs.skip != 0, target, value.view(torch.uint8), out=target)


def _store(variant: Variant, part: Operands, result: _Result, inputs: StepInputs) -> None:
    storage, noise = variant.storage, _noise(variant, part, result, inputs)
    assert part.weight is not None
    p = formulas.descend(result.coefficients, result.weight, result.direction)
    weight, master = storage.master_codec.encode(p, storage.weight, noise.master)
    writes = [(Stored(part.weight), Stored(weight))]
    if master is not None:
        writes.append((part.state[MASTER], master))
    for kind, values in result.moments.items():
        its_noise = noise.first if kind == FIRST else noise.second
        writes.append((part.state[kind], storage.moment_codec(kind).encode(values, its_noise)))

    skip = inputs.skip != 0
    for kept, new in writes:
        for target, value in zip(kept.tensors(), new.tensors(), strict=True):
            torch.where(skip, target, value, out=target)
