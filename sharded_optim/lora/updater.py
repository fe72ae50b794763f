"""A step of LoRA-Pro: gather the pairs, adjust a share of them, and hand the results round."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from sharded_optim.devices import Uploaded
from sharded_optim.formats.floats import Stored
from sharded_optim.formats.storage import FIRST, SECOND
from sharded_optim.kernels.work import StepInputs
from sharded_optim.layout.slot import Slot
from sharded_optim.lora.factors import Factors, Stack
from sharded_optim.lora.pairs import Pair
from sharded_optim.lora.products import Products
from sharded_optim.lora.tiles import ProductUpdater, Sides
from sharded_optim.rules import adam, lora_pro
from sharded_optim.updates.adam import AdamUpdater, Step
from sharded_optim.updates.lanes import Task


class _Share(NamedTuple):
    """The pairs of a stack that this rank works on."""

    stack: Stack
    pairs: list[Pair]
    places: Tensor | slice
    indices: Tensor  # Of their A and their B among the parameters: [2, pairs, 1, 1].
    scales: Tensor


class FactorUpdater(AdamUpdater):
    """AdamW on the adjusted gradients."""

    rule = "lora-pro-factor"
    _can_measure_while_updating = False
    pairs: Sequence[Pair] = ()
    x_mode: str
    dtype: torch.dtype  # In which factors travel and products are formed.

    def release(self) -> None:
        super().release()
        self._factors: Factors | None = None

    def prepare(
        self,
        active: Sequence[int],
        owned: Sequence[Slot],
        grads: Sequence[Tensor],
        amsgrad: Sequence[bool],
    ) -> None:
        self._active = self._pairs_among(set(active))
        self._owned = [slot.index for slot in owned]
        scales = {pair.b: pair.scale() for pair in self._active}  # All ranks raise, or none.
        super().prepare(active, owned, grads, amsgrad)
        for share, uploaded in zip(self._own, self._scales, strict=True):
            uploaded.write([scales[pair.b] for pair in share.pairs])

    def _pairs_among(self, has_grad: Container[int]) -> list[Pair]:
        return [p for p in self.pairs if p.a.index in has_grad and p.b.index in has_grad]

    def _build(self, tasks: Sequence[Task]) -> None:
        self._factors = factors = Factors(self._active, self._partition, self.dtype)
        self._own = [share for stack in factors.stacks if (share := self._share_of(stack)).pairs]
        self._scales = [Uploaded(share.scales.view(-1)) for share in self._own]
        paired = {slot.index for pair in self._active for slot in (pair.a, pair.b)}
        self._is_paired = self._floats([i in paired for i in range(len(self._terms))]) > 0
        self._meter = self._meter_for(tasks)
        self._lanes = self._lanes_for(
            [self._adjusted(t) if t.operands.parameter in paired else t for t in tasks]
        )

    def _adjusted(self, task: Task) -> Task:
        return task._replace(variant=replace(task.variant, grad_dtype=self.dtype))

    def _is_ours(self, pair: Pair, place: int, count: int) -> bool:
        everyone = self._partition.everyone
        return place * everyone.world // count == everyone.rank

    def _share_of(self, stack: Stack) -> _Share:
        count = len(stack.pairs)
        places = [at for at, pair in enumerate(stack.pairs) if self._is_ours(pair, at, count)]
        pairs = [stack.pairs[at] for at in places]
        indices = self._floats([p.a.index for p in pairs] + [p.b.index for p in pairs])
        is_run = places and places[-1] - places[0] == len(places) - 1
        return _Share(
            stack,
            pairs,
            slice(places[0], places[-1] + 1) if is_run else self._floats(places).long(),
            indices.long().view(2, len(pairs), 1, 1),
            self._terms.new_empty(len(pairs), 1, 1),
        )

    def _take_statistics(self, step: Step) -> StepInputs:
        settings = self._settings.read(step.groups)
        plain = adam.coefficients(settings, self._store.steps, step.grad_factor)
        # The eigensolver waits for the device anyway.
        if self._active and not step.skipped:
            assert self._factors is not None
            self._factors.gather(self._store, dict(zip(self._owned, step.grads, strict=True)))
            with torch.autocast(self._device.type, enabled=False):
                self._adjust(step, settings)
            self._factors.scatter()
        pairs = zip(self._for_factors(plain, settings), plain, strict=True)
        chosen = (torch.where(self._is_paired, own, other) for own, other in pairs)
        return self._inputs(adam.Coefficients(*chosen), step)

    def _for_factors(self, plain: adam.Coefficients, settings: adam.Settings) -> adam.Coefficients:
        return plain._replace(grad_factor=torch.ones_like(plain.grad_factor))

    def _adjust(self, step: Step, settings: adam.Settings) -> None:
        self._put([pairs.adjust(grads, self.x_mode) for pairs, grads in self._gathered(step)])

    def _gathered(self, step: Step) -> Iterator[tuple[lora_pro.Pairs, lora_pro.Gradients]]:
        for stack, _, places, indices, scales in self._own:
            (a, of_a), (b, of_b) = (x[:, places].to(torch.float64) for x in (stack.a, stack.b))
            shares = self._shares[indices]
            if self._partition.everyone.world > 1:
                a, b = a * shares[0], b * shares[1]
            factors = step.grad_factor[indices] * shares
            yield lora_pro.Pairs(a, b, scales), lora_pro.Gradients(of_a, of_b, *factors)

    def _put(self, results: Sequence[tuple[Tensor, Tensor]]) -> None:
        assert self._factors is not None
        if self._partition.everyone.world > 1:
            self._factors.clear_values()
        for share, result in zip(self._own, results, strict=False):
            for layers, values in zip((share.stack.a, share.stack.b), result, strict=True):
                is_run = isinstance(share.places, slice)
                layers[1, share.places] = values if is_run else values.to(self.dtype)

    def _update(self, grads: Sequence[Tensor], inputs: StepInputs, measure: bool) -> Tensor:
        assert self._factors is not None
        results = map(self._factors.results.get, self._owned, grads)
        return super()._update(list(results), inputs, measure)


class FullUpdater(FactorUpdater):
    """Adam on each product's gradient, and then the factors' step that follows its direction."""

    rule = "lora-pro"
    products: Products

    def release(self) -> None:
        super().release()
        self._sides: list[tuple[list[int], Sides]] = []

    def prepare(
        self,
        active: Sequence[int],
        owned: Sequence[Slot],
        grads: Sequence[Tensor],
        amsgrad: Sequence[bool],
    ) -> None:
        super().prepare(active, owned, grads, amsgrad)
        self.products.enlist(self._active)

    def _pairs_among(self, has_grad: Container[int]) -> list[Pair]:
        for a, b, _ in self.pairs:
            if (a.index in has_grad) != (b.index in has_grad):
                raise RuntimeError(
                    f'only one of {a.label} and {b.label} has a gradient. moments="full" keeps no '
                    'moments for a factor alone: train both, or use moments="factor"'
                )
        return super()._pairs_among(has_grad)

    def _build(self, tasks: Sequence[Task]) -> None:
        inner, steps = self.products._engine, self._store.steps.tolist()
        inner.updater.release()
        for pair, slot in zip(self._active, self.products.enlist(self._active), strict=True):
            if steps[pair.b.index] == 0:  # The script may have deleted its state.
                for stored in inner.store.fields[slot.index].values():
                    torch._foreach_zero_(stored.tensors())
        self._of_product = self._floats([b.index for b in self.products.slot_of]).long()
        super()._build(tasks)
        self._sides = list(map(self._sides_for, self._own))

    def _is_ours(self, pair: Pair, place: int, count: int) -> bool:
        slot = self.products.slot_of[pair.b]
        return slot.stop > slot.start

    def _sides_for(self, share: _Share) -> tuple[list[int], Sides]:
        outputs, rank, inputs = share.pairs[0].sizes
        shapes = [(outputs, 2 * rank), (2 * rank, inputs), (inputs, rank)]
        shapes += [(rank, inputs), (outputs, rank)]
        sides = Sides(*(share.stack.a.new_zeros(len(share.pairs), *shape) for shape in shapes))
        return [self.products.slot_of[pair.b].index for pair in share.pairs], sides

    def _adjusted(self, task: Task) -> Task:
        """The kernel makes a plain step, and handles the master. Its moments are thrown away."""
        variant, operands, grad = super()._adjusted(task)
        wide = variant.storage.compute_dtype
        unused = torch.zeros(
            2, operands.length + -operands.length % 4, dtype=wide, device=self._device
        )
        first, second = map(Stored, unused[:, : operands.length])
        state = {**operands.state, FIRST: first, SECOND: second}
        return Task(variant, operands._replace(state=state), grad)

    def _for_factors(self, plain: adam.Coefficients, settings: adam.Settings) -> adam.Coefficients:
        """Each decays by the root, so that their product decays once."""
        zeros, ones = torch.zeros_like(plain.eps), torch.ones_like(plain.eps)
        return adam.Coefficients(*[zeros] * len(plain))._replace(
            grad_factor=ones,
            gain=ones,
            shrink=plain.shrink.clamp(min=0).sqrt(),
            step_size=settings.lr,
            eps=ones,
        )

    def _adjust(self, step: Step, settings: adam.Settings) -> None:
        inner, gathered = self.products._engine, []
        for (pairs, grads), (_, sides) in zip(self._gathered(step), self._sides, strict=True):
            halves = *sides.left.chunk(2, dim=2), *sides.right.chunk(2, dim=1)
            for half, values in zip(halves, pairs.sides(grads), strict=True):
                half.copy_(values)
            sides.rows.copy_(halves[3].mT)
            torch._foreach_zero_(sides[3:])
            gathered.append(pairs)
        inner.store.steps.copy_(self._store.steps[self._of_product])
        ones = torch.ones_like(settings.lr)
        c = adam.coefficients(settings._replace(lr=-ones), self._store.steps, ones)
        inputs = self._inputs(c._replace(shrink=ones * 0), step)
        inputs = inputs._replace(
            coefficients=inputs.coefficients[self._of_product], steps=inner.store.steps
        )
        cast(ProductUpdater, inner.updater).direct(inputs, self._sides)
        # At stage 0 every rank has all moments, and the first one's result counts.
        counts = inner.partition.is_sharded or inner.everyone.rank == 0
        self._put(
            [
                pairs.follow(sides.on_columns.double(), sides.on_rows.double(), self.x_mode)
                for pairs, (_, sides) in zip(gathered if counts else (), self._sides, strict=False)
            ]
        )
