"""One LoRA-Pro step beside the same formulas written layer by layer, on SmolLM2-135M's shapes."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import sharded_optim as so
from benchmarks.common import (
    LLAMAS,
    Llama,
    default_device,
    describe_machine,
    print_times,
    time_in_turn,
)

Triple = tuple[Tensor, Tensor, float]
SMOL = Llama(576, 1536, 30, 9, 3)


class Gram:
    def __init__(self, matrix: Tensor) -> None:
        values, self.vectors = torch.linalg.eigh(matrix)
        self.values = values.clamp(min=0)
        weights = torch.where(self.values > 1e-6 * self.values[-1], 1 / (self.values + 1e-8), 0)
        self.inverse = self.vectors * weights @ self.vectors.T


class LayerByLayer:
    """With the care that costs nothing: one eigensolve a factor, no large matrix but the product,
    work in place, and torch's fused AdamW for factor moments."""

    def __init__(self, triples: Sequence[Triple], moments: str) -> None:
        self._triples, self._is_full, self._steps = triples, moments == "full", 0
        self._adamw = torch.optim.AdamW([f for t in triples for f in t[:2]], 1e-3, fused=True)
        self._adamw.param_groups[0]["weight_decay"] = 0
        self._moments = [
            a.new_zeros(2, len(b), a.shape[1]) if self._is_full else a for a, b, _ in triples
        ]

    @torch.no_grad()
    def step(self) -> None:
        self._steps += 1
        for (a, b, scale), moments in zip(self._triples, self._moments, strict=True):
            assert a.grad is not None and b.grad is not None
            wide = a.double(), b.double()
            grams = Gram(wide[0] @ wide[0].T), Gram(wide[1].T @ wide[1])
            of_a, of_b = _adjust(*wide, *grams, a.grad, b.grad, scale)
            if self._is_full:
                product = torch.cat([b, of_b], dim=1).mul_(scale) @ torch.cat([of_a, a])
                d = self._direction(product, *moments)
                of_a, of_b = _adjust(*wide, *grams, scale * (b.T @ d), scale * (d @ a.T), scale)
                a.sub_(of_a, alpha=1e-3), b.sub_(of_b, alpha=1e-3)
            else:
                a.grad, b.grad = of_a, of_b
        if not self._is_full:
            self._adamw.step()

    def _direction(self, grad: Tensor, m: Tensor, v: Tensor) -> Tensor:
        m.lerp_(grad, 0.1)
        v.mul_(0.999).addcmul_(grad, grad, value=0.001)
        c1, root_c2 = 1 - 0.9**self._steps, (1 - 0.999**self._steps) ** 0.5
        denominator = torch.sqrt(v, out=grad).add_(1e-8 * root_c2)
        return torch.div(m, denominator, out=grad).mul_(root_c2 / c1)


def _adjust(
    a: Tensor, b: Tensor, of_a: Gram, of_b: Gram, grad_a: Tensor, grad_b: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    left = of_b.inverse / scale**2 @ grad_a.double()
    right = grad_b.double() @ (of_a.inverse / scale**2)
    sums = of_b.values[:, None] + of_a.values
    rotated = torch.where(sums > 0, of_b.vectors.T @ (left @ a.T) @ of_a.vectors / sums, 0)
    x = -of_b.vectors @ rotated @ of_a.vectors.T
    return (left + x @ a).float(), (right - b @ (of_b.inverse @ (b.T @ right) + x)).float()


def random_triples(llama: Llama, device: torch.device) -> list[Triple]:
    torch.manual_seed(0)
    triples: list[Triple] = []
    for outputs, inputs in (shape for name, shape in llama.shapes().items() if "proj" in name):
        a, b = (
            nn.Parameter(torch.randn(s, device=device) * 0.02) for s in ((8, inputs), (outputs, 8))
        )
        a.grad, b.grad = torch.randn_like(a) * 1e-3, torch.randn_like(b) * 1e-3
        triples.append((a, b, 2.0))
    return triples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--model", choices=list(LLAMAS), help="other shapes")
    flags, device = parser.parse_args(), default_device()
    print(describe_machine(device))
    for moments in ("full", "factor"):
        ours, theirs, start = (
            random_triples(LLAMAS.get(flags.model, SMOL), device) for _ in range(3)
        )
        opt, direct = so.LoRAPro(ours, moments=moments), LayerByLayer(theirs, moments)
        opt.step(), direct.step()
        mine, other, first = (
            torch.cat([f.flatten() for t in x for f in t[:2]]) for x in (ours, theirs, start)
        )
        error = ((mine - other).norm() / (other - first).norm()).item()
        times = time_in_turn(
            {"ours": opt.step, "layer by layer": direct.step}, flags.rounds, device
        )
        print_times(f"{moments} moments, rank 8. The first steps differ by {error:.0e}", times)


if __name__ == "__main__":
    main()
