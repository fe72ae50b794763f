"""LoRA-Pro (Wang et al., 2025): gather each pair where it is needed, and adjust its step there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim._torch.tensors import foreach_copy_, foreach_zero_
from sharded_optim.devices import Uploaded
from sharded_optim.engine.rule import Extension, Group, Phase, Step
from sharded_optim.engine.sharded_state import ShardedState
from sharded_optim.kernels.formulas import Coefficients, Formula
from sharded_optim.kernels.lanes import Meter, Task
from sharded_optim.kernels.work import Variant
from sharded_optim.layout.box import Box
from sharded_optim.layout.order import as_in_memory
from sharded_optim.optimizers.adam.rule import EXP_AVG, EXP_AVG_SQ, AdamRule
from sharded_optim.optimizers.lora_pro import algebra
from sharded_optim.optimizers.lora_pro.pairs import Pair
from sharded_optim.optimizers.lora_pro.products import Crew, Products
from sharded_optim.optimizers.lora_pro.tiles import Sides, Tiler
from sharded_optim.sharding.holdings import gather_holdings
from sharded_optim.sharding.slot import Slot
from sharded_optim.sharding.whole import Assignment, Ends, Transfer

# Adjusting can magnify a gradient by many orders, and the result must still fit fp32.
_LARGEST_GRADIENT = 2.0**40
_Gathered = tuple[algebra.Pairs, algebra.FactorGradients]


class Method(NamedTuple):
    """What LoRA-Pro's groups share."""

    x_mode: str
    has_full_moments: bool
    pairs: list[Pair]  # It grows as groups are added.


class LoRAProRule(AdamRule):
    fields = EXP_AVG, EXP_AVG_SQ  # With full moments, the factors of a pair have none.

    def __init__(self, group: Group, method: Method) -> None:
        if group["l2"] or group["amsgrad"]:
            raise ValueError("LoRAPro has neither l2 nor amsgrad: use weight_decay, or AdamW")
        if {"x_mode", "moments"} & group.keys():
            raise ValueError("x_mode and moments cannot be set for a group: pass them to LoRAPro")
        super().__init__({**group, "decoupled_weight_decay": True})
        self._method = method
        self.name = "lora-pro" if method.has_full_moments else "lora-pro-factor"

    def new_extension(self, state: ShardedState) -> Extension:
        return _Adjustment(state, self._method)


class _Adjustment(Extension):
    def __init__(self, state: ShardedState, method: Method) -> None:
        self.state, self.method, self.pairs = state, method, list[Pair]()
        has_fp64 = any(pair.b.dtype == torch.float64 for pair in method.pairs)
        self.dtype = torch.float64 if has_fp64 else torch.float32  # Of whole factors and products.
        self.products = Products(state, self.dtype) if method.has_full_moments else None
        self.annex = self.products.annex if self.products else None
        self.scales: dict[Slot, float] = {}  # Of the pairs in this step, by their B.

    def admit(self, slots: Sequence[Slot]) -> None:
        added = set(slots)
        new = [pair for pair in self.method.pairs if pair.b in added and not pair.b.split.follows]
        self.pairs += new
        if self.products is not None and new:
            self.products.add(new)

    def follow_cuts(self) -> None:
        slots = [slot for pair in self.pairs for slot in (pair.a, pair.b)]
        self.holdings = gather_holdings(slots, self.state.everyone)
        if self.products is not None:
            self.products.place()

    def peers(self) -> range:
        """Which rank works on a pair depends on which pairs have gradients."""
        return range(self.state.everyone.world)

    def check(self, active: Sequence[Slot]) -> None:
        has_grad = set(active)
        for a, b, _ in self.pairs:
            if self.products is not None and (a in has_grad) != (b in has_grad):
                raise RuntimeError(
                    f'only one of {a.label} and {b.label} has a gradient. moments="full" keeps no '
                    'moments for a factor alone: train both, or use moments="factor"'
                )
        self.scales.clear()
        self.scales.update(
            {p.b: p.scale() for p in self.pairs if p.a in has_grad and p.b in has_grad}
        )

    def plan(self, active: Sequence[Slot], tasks: Sequence[Task], meter: Meter) -> Phase:
        pairs = [pair for pair in self.pairs if pair.b in self.scales]
        owned = [task.operands.parameter for task in tasks]
        return (_FactorPhase if self.products is None else _FullPhase)(self, pairs, owned)


class _Stack(NamedTuple):
    """Pairs of one shape that this rank works on. `a[0]` has the masters of their A, and `a[1]`
    the gradients and then the results."""

    pairs: list[Pair]
    a: Tensor
    b: Tensor
    indices: Tensor  # The numbers of their A and their B: [2, pairs, 1, 1].
    scales: Tensor


class _FactorPhase(Phase):
    """AdamW on the adjusted gradients."""

    def __init__(
        self, adjustment: _Adjustment, pairs: Sequence[Pair], owned: Sequence[int]
    ) -> None:
        state = self._state = adjustment.state
        self._x_mode, self._scale_of = adjustment.method.x_mode, adjustment.scales
        self._dtype, self._owned = adjustment.dtype, owned
        self._factors = {slot.index: slot for pair in pairs for slot in (pair.a, pair.b)}
        self._rows = state.floats(list(self._factors)).long()
        self._holdings = adjustment.holdings
        by_kind: dict[object, list[Pair]] = {}
        for pair in pairs:  # Ranks with other experts must still agree on who gets a dense pair.
            by_kind.setdefault((pair.sizes, pair.b.split.sibling.of), []).append(pair)
        crews, wholes, self._stacks = {}, {}, list[_Stack]()
        for alike in by_kind.values():
            for place, pair in enumerate(alike):
                crews[pair.a] = crews[pair.b] = self._crew(pair, place, len(alike))
            if own := [pair for pair in alike if state.everyone.rank in crews[pair.b][0]]:
                self._stacks.append(stack := self._stack(own))
                for number, (a, b, _) in enumerate(own):
                    for slot, layers in ((a, stack.a), (b, stack.b)):
                        wholes[slot] = layers[:, number].view(2, *slot.split.box.whole)
        self._scales = [Uploaded(stack.scales.view(-1)) for stack in self._stacks]
        self._plan_transfers({slot: crews[slot] for slot in self._factors.values()}, wholes)

    def _plan_transfers(self, crews: Mapping[Slot, Crew], wholes: Mapping[Slot, Tensor]) -> None:
        """A fragment has a row for its master, and one for its gradient. The rows then take the
        givers' terms, which are added in their order so that all copies get the same bits."""
        zeros = partial(torch.zeros, dtype=self._dtype, device=self._state.device)
        there, back, self._rows_of = [], [], {}
        for slot, (workers, givers) in crews.items():
            rows = self._rows_of[slot] = [
                zeros(slot.part.length) for _ in range(max(2, len(givers)))
            ]
            job = Assignment(slot, self._holdings[slot], 0, Box.around(slot.split.box.whole))
            layers = wholes.get(slot, (None, None))
            there += [
                (job._replace(worker=worker), Ends(row, layer))
                for worker in workers
                for row, layer in zip(rows, layers, strict=False)
            ]
            back += [
                (job._replace(worker=giver), Ends(row, layers[1]))
                for giver, row in zip(givers, rows, strict=False)
            ]
        self._there = Transfer(there, self._state.everyone, is_inward=True)
        self._back = Transfer(back, self._state.everyone, is_inward=False)
        staging = zeros(max(self._there.size, self._back.size))
        for transfer in (self._there, self._back):
            transfer.use(staging)
        self._held = [slot for slot in crews if slot.part.length]
        self._terms = [
            (self._rows_of[slot][0], row)
            for slot in self._held
            for row in self._rows_of[slot][1 : len(crews[slot][1])]
        ]

    def adapt(self, task: Task) -> Task:
        is_paired = task.operands.parameter in self._factors
        return task._replace(variant=self._adapted(task.variant)) if is_paired else task

    def run(self, step: Step) -> Step:
        # The eigensolver waits for the device anyway.
        if self._factors and not step.inputs.skip:
            self._gather(dict(zip(self._owned, step.grads, strict=True)))
            c = Coefficients(*step.inputs.coefficients.unbind(dim=1))
            with torch.autocast(self._state.device.type, enabled=False):
                results = self._adjust(
                    step, list(map(self._gathered, self._stacks, self._scales, repeat(c)))
                )
            for stack, (of_a, of_b) in zip(self._stacks, results, strict=True):
                stack.a[1], stack.b[1] = of_a, of_b
            self._back.run()
            for total, term in self._terms:
                total.add_(term)
            self._follow_results(c)
        adjusted = {slot.index: self._rows_of[slot][0] for slot in self._held}
        return step._replace(grads=list(map(adjusted.get, self._owned, step.grads)))

    def _gather(self, grads: Mapping[int, Tensor]) -> None:
        rows = [row for slot in self._held for row in self._rows_of[slot][:2]]
        values = [x for s in self._held for x in (self._state.store.master(s), grads[s.index])]
        if rows:
            foreach_copy_(rows, list(map(as_in_memory, values)))
        self._there.run()

    def _crew(self, pair: Pair, place: int, count: int) -> Crew:
        holders = self._holdings[pair.b]
        worker = [holders[place * len(holders) // count].rank]
        return worker, worker

    def _stack(self, pairs: list[Pair]) -> _Stack:
        (outputs, rank, inputs), count, device = pairs[0].sizes, len(pairs), self._state.device
        a, b = (
            torch.zeros(2, count, *shape, dtype=self._dtype, device=device)
            for shape in ((rank, inputs), (outputs, rank))
        )
        indices = self._state.floats([[p.a.index for p in pairs], [p.b.index for p in pairs]])
        return _Stack(pairs, a, b, indices.long()[..., None, None], indices.new_empty(count, 1, 1))

    def _adapted(self, variant: Variant) -> Variant:
        return replace(variant, grad_dtype=self._dtype)

    def _gathered(self, stack: _Stack, scales: Uploaded, c: Coefficients) -> _Gathered:
        scales.write([self._scale_of[pair.b] for pair in stack.pairs])
        (a, of_a), (b, of_b) = (layers.to(torch.float64) for layers in (stack.a, stack.b))
        factors = c.grad_factor[stack.indices]
        for grads, limit in zip((of_a, of_b), _LARGEST_GRADIENT / factors.abs(), strict=True):
            grads.clamp_(-limit, limit)
        return algebra.Pairs(a, b, stack.scales), algebra.FactorGradients(of_a, of_b, *factors)

    def _adjust(self, step: Step, gathered: Sequence[_Gathered]) -> list[tuple[Tensor, Tensor]]:
        return [pairs.adjust(grads, self._x_mode) for pairs, grads in gathered]

    def _follow_results(self, c: Coefficients) -> None:
        """Make the factors' coefficients fit what they now get in place of gradients."""
        c.grad_factor[self._rows] = 1


class _FullPhase(_FactorPhase):
    """Adam on each product's gradient, and then a plain step of the factors that follows it."""

    def __init__(
        self, adjustment: _Adjustment, pairs: Sequence[Pair], owned: Sequence[int]
    ) -> None:
        assert adjustment.products is not None
        self._products = adjustment.products
        super().__init__(adjustment, pairs, owned)
        self._sides = list(map(self._sides_for, self._stacks))
        self._tilers = [Tiler(lane, self._sides) for lane in self._products.lanes(pairs)]
        self._owners = self._state.floats([b.index for b in self._products.annex.slot_of]).long()

    def _crew(self, pair: Pair, place: int, count: int) -> Crew:
        return self._products.crew(pair)

    def _sides_for(self, stack: _Stack) -> tuple[list[int], Sides]:
        outputs, rank, inputs = stack.pairs[0].sizes
        shapes = [(outputs, 2 * rank), (2 * rank, inputs), (inputs, rank)]
        shapes += [(rank, inputs), (outputs, rank)]
        sides = Sides(*(stack.a.new_zeros(len(stack.pairs), *shape) for shape in shapes))
        return [self._products.annex.slot_of[pair.b].index for pair in stack.pairs], sides

    def _adapted(self, variant: Variant) -> Variant:
        return replace(variant, grad_dtype=self._dtype, formula=Formula.SGD)

    def _adjust(self, step: Step, gathered: Sequence[_Gathered]) -> list[tuple[Tensor, Tensor]]:
        for (pairs, grads), (_, sides) in zip(gathered, self._sides, strict=True):
            halves = *sides.left.chunk(2, dim=2), *sides.right.chunk(2, dim=1)
            for half, values in zip(halves, pairs.sides(grads), strict=True):
                half.copy_(values)
            sides.rows.copy_(halves[3].mT)
            foreach_zero_(sides[3:])
        # A tile is both the kernel's gradient and its weight, and is left holding Adam's direction.
        table = step.inputs.coefficients[self._owners]
        c = Coefficients(*table.unbind(dim=1))
        for column, value in ((c.grad_factor, 1), (c.shrink, 0), (c.rate, -1)):
            column.fill_(value)
        steps = self._products.annex.state.store.steps.copy_(step.inputs.steps[self._owners])
        for tiler in self._tilers:
            tiler.run(step.inputs._replace(coefficients=table, steps=steps))
        return [
            pairs.follow(sides.on_columns.double(), sides.on_rows.double(), self._x_mode)
            for (pairs, _), (_, sides) in zip(gathered, self._sides, strict=True)
        ]

    def _follow_results(self, c: Coefficients) -> None:
        """Each factor decays by the root, so that their product decays once."""
        c.grad_factor[self._rows] = c.step_size[self._rows] = 1
        c.shrink[self._rows] = c.shrink[self._rows].clamp(min=0).sqrt()
