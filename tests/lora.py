"""LoRA-Pro as dense float64 formulas, and models with adapters."""

import torch
from torch import nn


def damped_inverse(gram, damping=1e-8):
    values, vectors = torch.linalg.eigh(gram)
    kept = values > 1e-6 * values.max()
    return vectors[:, kept] @ torch.diag(1 / (values[kept] + damping)) @ vectors[:, kept].T


def dense_adjust(a, b, of_a, of_b, scale, mode):
    """With `out` x `out` projections, and Sylvester's equation as one linear system."""
    p, q = damped_inverse(b.T @ b), damped_inverse(a @ a.T)
    eye = torch.eye(len(a), dtype=a.dtype, device=a.device)
    k = p @ b.T @ of_b @ q / scale**2
    if mode == "sylvester":
        system = torch.kron(b.T @ b, eye) + torch.kron(eye, a @ a.T)
        wanted = (-p @ of_a @ a.T / scale**2).flatten()
        x = (torch.linalg.pinv(system, rtol=1e-13, hermitian=True) @ wanted).view_as(eye)
    else:
        x = k * {"symmetry": -0.5, "zero": 0, "zero_in": -1}[mode]
    beyond = torch.eye(len(b), dtype=b.dtype, device=b.device) - b @ p @ b.T
    return p @ of_a / scale**2 + x @ a, beyond @ of_b @ q / scale**2 - b @ x


class DenseLoRAPro:
    """Parameters in no pair get torch's AdamW."""

    def __init__(self, params, triples, x_mode, moments, **settings):
        self.triples, self.mode, self.is_full = triples, x_mode, moments == "full"
        paired = {id(factor) for triple in triples for factor in triple[:2]}
        plain = [p for p in params if not (self.is_full and id(p) in paired)]
        self.adamw, self.moments = torch.optim.AdamW([{"params": plain}], **settings), {}

    @torch.no_grad()
    def step(self):
        for number, (*factors, scale) in enumerate(self.triples):
            if any(factor.grad is None for factor in factors):
                continue
            a, b = (factor.flatten(1).double() for factor in factors)
            changes = dense_adjust(
                a, b, *(f.grad.flatten(1).double() for f in factors), scale, self.mode
            )
            if self.is_full:
                d = self._direction(number, scale * (b @ changes[0] + changes[1] @ a))
                changes = dense_adjust(a, b, scale * b.T @ d, scale * d @ a.T, scale, self.mode)
            lr, decay = (self.adamw.param_groups[0][key] for key in ("lr", "weight_decay"))
            for factor, change in zip(factors, changes, strict=True):
                if self.is_full:
                    factor.mul_((1 - lr * decay) ** 0.5).sub_(lr * change.view(factor.shape))
                else:
                    factor.grad = change.view(factor.shape).to(factor.dtype)
        self.adamw.step()

    def _direction(self, number, grad):
        (beta1, beta2), eps = (self.adamw.param_groups[0][key] for key in ("betas", "eps"))
        m, v, t = self.moments.get(number, (0, 0, 0))
        m, v, t = beta1 * m + (1 - beta1) * grad, beta2 * v + (1 - beta2) * grad**2, t + 1
        self.moments[number] = m, v, t
        return m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + eps)


class Adapted(nn.Module):
    def __init__(self, inputs, outputs, rank, scale, zero_b):
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.a, self.b = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
        self.scale = scale
        self.b.weight.data *= not zero_b

    def forward(self, x):
        return self.base(x) + self.scale * self.b(self.a(x))


class LoraNet(nn.Module):
    """Ranks and scales differ, two pairs have one shape, and the last B begins at zero."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm = Adapted(13, 37, 3, 0.5, False), nn.LayerNorm(37)
        self.up, self.down = Adapted(37, 90, 4, 2.0, False), Adapted(90, 37, 4, 4.0, False)
        self.again, self.last = Adapted(37, 90, 4, 1.0, False), Adapted(90, 7, 2, 2.0, True)

    def forward(self, x):
        x = self.norm(self.first(x))
        return self.last(self.again(x + self.down(self.up(x).tanh())).tanh())

    def triples(self):
        return [(m.a.weight, m.b.weight, m.scale) for m in self.children() if hasattr(m, "a")]
