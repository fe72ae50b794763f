"""The rules that torch lacks, straight from their formulas, in float64, on whole tensors."""

from functools import partial

import torch

from tests.lora import dense_adjust

# eps, decay, bias correction, cap on the weight's norm, bounds on the ratio, ratio without decay
LAMB_VARIANTS = {
    "npu": (1e-6, 0.0, None, 10.0, None, True),
    "apex": (1e-6, 0.01, "update", None, None, False),
    "timm": (1e-6, 0.01, "update", None, None, False),
    "deepspeed": (1e-8, 0.0, "rate", None, (0.01, 10.0), True),
}


class Formula(torch.optim.Optimizer):
    second = "exp_avg_sq"

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    state = self.state[param]
                    t = state["step"] = int(state.get("step", 0)) + 1
                    m, v = (torch.as_tensor(state.get(key, 0.0)).double() for key in self.keys())
                    p, m, v = self.rule(group, param, param.double(), param.grad.double(), m, v, t)
                    state.update(zip(self.keys(), (m.to(param), v.to(param)), strict=True))
                    param.copy_(p)

    def keys(self):
        return "exp_avg", self.second


class FormulaLamb(Formula):
    def __init__(self, params, lr=1e-3, variant="apex", **options):
        names = "eps", "weight_decay", "correction", "cap", "bounds", "always"
        defaults = dict(zip(names, LAMB_VARIANTS[variant], strict=True))
        defaults |= {"adam": False, "averaging": True, "coupled": False, "eps_inside": False}
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.999), **defaults, **options})
        self.ratios = {}

    def rule(self, group, param, p, g, m, v, t):
        (beta1, beta2), decay, eps = group["betas"], group["weight_decay"], group["eps"]
        g = g + decay * p if group["coupled"] else g
        m = beta1 * m + (1 - beta1 if group["averaging"] else 1) * g
        v = beta2 * v + (1 - beta2) * g**2
        c1, c2 = 1 - beta1**t, 1 - beta2**t
        top, bottom = (m / c1, v / c2) if group["correction"] == "update" else (m, v)
        u = top / ((bottom + eps).sqrt() if group["eps_inside"] else bottom.sqrt() + eps)
        u = u if group["coupled"] else u + decay * p
        ratio, weight_norm, update_norm = 1.0, p.norm().item(), u.norm().item()
        if weight_norm and update_norm and not group["adam"] and (decay or group["always"]):
            ratio = min(weight_norm, group["cap"] or weight_norm) / update_norm
            low, high = group["bounds"] or (ratio, ratio)
            ratio = min(max(ratio, low), high)
        self.ratios[param] = ratio
        k = c2**0.5 / c1 if group["correction"] == "rate" else 1
        return p - group["lr"] * k * ratio * u, m, v


def by_row(x):
    return x.mean(dim=1, keepdim=True).expand_as(x)


def by_head(x, size):
    return by_row(x.reshape(len(x) // size, -1)).reshape(x.shape)


def plain_blocks(name, squares):
    if name.endswith("bias"):
        return squares
    return by_row(squares) if squares.ndim == 2 else squares.mean().expand_as(squares)


class FormulaAdamMini(Formula):
    """`average(name, squares)` replaces each square by the mean of its block."""

    second = "spread_exp_avg_sq"

    def __init__(self, params, names, average=plain_blocks, **options):
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
        super().__init__(params, defaults | options)
        self.names, self.average = names, average

    def rule(self, group, param, p, g, m, v, t):
        beta1, beta2 = group["betas"]
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * self.average(self.names[param], g**2)
        u = m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"])
        decay = group["weight_decay"] if p.ndim > 1 else 0
        return p - group["lr"] * (u + decay * p), m, v


class FormulaLion(Formula):
    second = "blend"

    def __init__(self, params, **options):
        super().__init__(params, {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0} | options)

    def rule(self, group, param, p, g, m, _, t):
        (beta1, beta2), lr = group["betas"], group["lr"]
        blend = beta1 * m + (1 - beta1) * g
        return (
            p * (1 - lr * group["weight_decay"]) - lr * blend.sign(),
            beta2 * m + (1 - beta2) * g,
            blend,
        )

    @torch.no_grad()
    def settle_ties(self, params, others):
        """Where the blend is within rounding of zero, either sign is right: take the other's."""
        for param, other in zip(params, others, strict=True):
            if (blend := self.state.get(param, {}).get("blend")) is not None and blend.numel():
                is_tie = (blend != 0) & (blend.abs() < 1e-6 * blend.abs().max())
                param[is_tie] = other[is_tie].to(param)


def newton_schulz(x, ns_steps=5):
    x = x / x.norm().clamp(min=1e-7)
    for _ in range(ns_steps):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x * max(1, len(x) / x.shape[1]) ** 0.5


def by_matrix(x, ns_steps=5):
    if x.ndim == 3:
        return torch.stack([newton_schulz(matrix, ns_steps) for matrix in x])
    return newton_schulz(x.flatten(1), ns_steps).view(x.shape)


class FormulaMuon(Formula):
    """`special` maps parameters to their own orthogonalisation, or to None for AdamW."""

    def __init__(self, params, special=(), ns_steps=5, **options):
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.1}
        super().__init__(params, defaults | {"momentum": 0.95, "nesterov": True} | options)
        self.special, self.usual = dict(special), partial(by_matrix, ns_steps=ns_steps)

    def rule(self, group, param, p, g, m, v, t):
        orthogonalize = self.special.get(param, self.usual)
        if p.ndim < 2 or orthogonalize is None:
            u, m, v = _adam(group, g, m, v, t)
        else:
            m = m + (1 - group["momentum"]) * (g - m)
            x = g + group["momentum"] * (m - g) if group["nesterov"] else m
            u = orthogonalize(x) if x.numel() else x
        return p * (1 - group["lr"] * group["weight_decay"]) - group["lr"] * u, m, v


class FormulaLoRAPro(Formula):
    """Parameters in no pair get AdamW."""

    def __init__(self, params, triples, moments, **options):
        defaults = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
        super().__init__(params, defaults | options)
        self.triples, self.is_full, self.products = triples, moments == "full", {}

    @torch.no_grad()
    def step(self):
        self.changes = {}
        group_of = {param: group for group in self.param_groups for param in group["params"]}
        for *factors, scale in self.triples:
            if all(factor.grad is not None for factor in factors):
                a, b, *grads = (x.double() for x in (*factors, *(f.grad for f in factors)))
                changes = dense_adjust(a, b, *grads, scale, "sylvester")
                if self.is_full:
                    t = int(self.state[factors[1]].get("step", 0)) + 1
                    m, v = self.products[factors[1]] if t > 1 else (0, 0)
                    grad = scale * (b @ changes[0] + changes[1] @ a)
                    d, *self.products[factors[1]] = _adam(group_of[factors[1]], grad, m, v, t)
                    changes = dense_adjust(
                        a, b, scale * b.T @ d, scale * d @ a.T, scale, "sylvester"
                    )
                self.changes |= dict(zip(factors, changes, strict=True))
        super().step()
        for factor in self.changes if self.is_full else ():
            self.state[factor] = {"step": self.state[factor]["step"]}

    def rule(self, group, param, p, g, m, v, t):
        shrink, g = 1 - group["lr"] * group["weight_decay"], self.changes.get(param, g)
        if self.is_full and param in self.changes:
            return p * shrink**0.5 - group["lr"] * g, m, v
        u, m, v = _adam(group, g, m, v, t)
        return p * shrink - group["lr"] * u, m, v


def _adam(group, g, m, v, t):
    beta1, beta2 = group["betas"]
    m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
    return m / (1 - beta1**t) / ((v / (1 - beta2**t)).sqrt() + group["eps"]), m, v
