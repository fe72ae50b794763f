"""LAMB (You et al., 2020): Adam's update with its decay, rescaled for each tensor.

Both passes run Adam's element-wise rule, so LAMB is only a way of choosing its coefficients.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim.rules import adam


class Settings(NamedTuple):
    """Beyond Adam's: one float64 value a parameter. All but the first three are flags."""

    weight_norm_cap: Tensor
    min_trust_ratio: Tensor
    max_trust_ratio: Tensor
    always_adapt: Tensor
    adam: Tensor
    grad_averaging: Tensor
    eps_inside_sqrt: Tensor
    corrects_rate: Tensor


def direction(
    base: adam.Settings, own: Settings, steps: Tensor, grad_factor: Tensor
) -> adam.Coefficients:
    """Coefficients under which `adam.direction` is LAMB's u, before any rate."""
    ones = torch.ones_like(base.lr)
    unit_rate = base._replace(
        lr=ones, bias_correction=base.bias_correction * (1 - own.corrects_rate)
    )
    c = adam.coefficients(unit_rate, steps, grad_factor)
    _, root_c2 = adam.corrections(unit_rate, steps)
    return c._replace(
        gain=torch.where(own.grad_averaging > 0, c.gain, 1.0),
        shrink=ones,
        decay=base.decay,
        eps=c.eps * (1 - own.eps_inside_sqrt),
        eps_inside=c.eps * root_c2**base.eps_corrected * own.eps_inside_sqrt,
    )


def trust_ratios(
    base: adam.Settings, own: Settings, weight_norm: Tensor, direction_norm: Tensor
) -> Tensor:
    ratio = weight_norm.minimum(own.weight_norm_cap) / direction_norm
    ratio = ratio.clamp(own.min_trust_ratio, own.max_trust_ratio)
    adapts = (own.adam == 0) & ((own.always_adapt > 0) | (base.weight_decay > 0))
    return torch.where(adapts & (weight_norm != 0) & (direction_norm != 0), ratio, 1.0)


def coefficients(
    base: adam.Settings, own: Settings, steps: Tensor, unit: adam.Coefficients, ratios: Tensor
) -> adam.Coefficients:
    """`unit` is what `direction` returned."""
    c1, root_c2 = adam.corrections(base, steps)
    rate = base.lr * ratios * (root_c2 / c1) ** own.corrects_rate
    return unit._replace(step_size=unit.step_size * rate, decay=unit.decay * rate)
