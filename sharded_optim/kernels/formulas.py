"""The arithmetic of a step in plain torch. The fused kernels do these operations in this order."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim.formats.floats import exact_sqrt

# A scaled format cannot hold an infinite second moment, and one that was cut off at the largest
# float would no longer match its first moment. So gradients saturate where squares still fit.
LARGEST_GRADIENT = 2.0**62


class Formula(IntEnum):
    """The element-wise arithmetic of a rule. Each backend has a function for each."""

    ADAM = 0  # A fragment that has lines gets Adam-mini's, which keeps only the first moment.
    AMSGRAD = 1
    LION = 2
    SGD = 3
    SGD_MOMENTUM = 4
    HOLD = 5  # No gradient is read, and only the average of the weights moves.


class Decay(IntEnum):
    """Where weight decay enters."""

    GRADIENT = 0
    WEIGHT = 1  # It shrinks the weight, as in AdamW.
    DIRECTION = 2


class Correction(IntEnum):
    """Where the moments' bias is corrected."""

    NONE = 0
    DIRECTION = 1
    RATE = 2


class Trust(IntEnum):
    """Which tensors' rates are multiplied by the ratio of their norm to their direction's."""

    NONE = 0
    DECAYING = 1
    ALL = 2


class Settings(NamedTuple):
    """A group's options in the form that all rules share. Each is a number or a scalar tensor.

    A moment becomes `beta * moment + (1 - damping) * value`.
    """

    lr: Any
    weight_decay: Any = 0.0
    decay: Any = Decay.WEIGHT
    l2: Any = 0.0
    beta1: Any = 0.0
    damping1: Any = 0.0
    damps_first_step: Any = True
    beta2: Any = 0.0
    damping2: Any = 0.0
    correction: Any = Correction.NONE
    eps: Any = 0.0
    eps_inside: Any = 0.0  # Under the root.
    corrects_eps: Any = True  # Whether eps is added to the corrected second moment.
    trust: Any = Trust.NONE
    norm_cap: Any = torch.inf
    min_ratio: Any = 0.0
    max_ratio: Any = torch.inf


class Traits(NamedTuple):
    """What a step needs to know of one parameter, as numbers."""

    group: Any
    is_active: Any
    lr_ratio: Any
    decays: Any
    terms: Any  # Its gradient comes as a sum of so many ranks' gradients.


class Coefficients(NamedTuple):
    """What is left of a parameter's settings once the step number and the clip are known."""

    grad_factor: Any  # Averages, unscales and clips.
    l2: Any
    beta1: Any
    gain: Any
    beta2: Any
    one_minus_beta2: Any
    shrink: Any
    step_size: Any
    eps: Any
    eps_inside: Any
    decay: Any
    # The update multiplies `step_size` and `decay` by the rate and the trust ratio, in float64.
    rate: Any = 1.0
    norm_cap: Any = torch.inf
    min_ratio: Any = 1.0
    max_ratio: Any = 1.0


def coefficients(s: Settings, t: Traits, steps: Tensor, grad_factor: Tensor) -> Coefficients:
    """All are float64 vectors with a value for each parameter. `steps` includes this one."""
    c1, root_c2 = 1 - s.beta1**steps, (1 - s.beta2**steps).sqrt()
    in_direction, in_rate = s.correction == Correction.DIRECTION, s.correction == Correction.RATE
    lr, decay = s.lr * t.lr_ratio, s.weight_decay * t.decays
    eps_factor = torch.where(in_direction & (s.corrects_eps > 0), root_c2, 1)
    adapts = (s.trust == Trust.ALL) | ((s.trust == Trust.DECAYING) & (decay > 0))
    return Coefficients(
        grad_factor=grad_factor,
        l2=s.l2 + torch.where(s.decay == Decay.GRADIENT, decay, 0),
        beta1=s.beta1,
        gain=torch.where((steps > 1) | (s.damps_first_step > 0), 1 - s.damping1, 1),
        beta2=s.beta2,
        one_minus_beta2=1 - s.damping2,
        shrink=1 - lr * torch.where(s.decay == Decay.WEIGHT, decay, 0),
        step_size=torch.where(in_direction, root_c2 / c1, 1),
        eps=s.eps * eps_factor,
        eps_inside=s.eps_inside * eps_factor * eps_factor,
        decay=torch.where(s.decay == Decay.DIRECTION, decay, 0),
        rate=torch.where(in_rate, lr * (root_c2 / c1), lr),
        norm_cap=s.norm_cap,
        min_ratio=torch.where(adapts, s.min_ratio, 1),
        max_ratio=torch.where(adapts, s.max_ratio, 1),
    )


def trust_ratios(c: Coefficients, weight_squares: Tensor, direction_squares: Tensor) -> Tensor:
    ratios = weight_squares.sqrt().minimum(c.norm_cap) / direction_squares.sqrt()
    is_fixed = (c.min_ratio == 1) & (c.max_ratio == 1)
    is_undefined = (weight_squares == 0) | (direction_squares == 0)
    return torch.where(is_fixed | is_undefined, 1, ratios.clamp(c.min_ratio, c.max_ratio))


def at_rate(c: Coefficients, ratio: Tensor | float) -> Coefficients:
    rate = c.rate * ratio
    return c._replace(step_size=c.step_size * rate, decay=c.decay * rate)


def block_moments(c: Coefficients, v: Tensor, mean_squares: Tensor) -> tuple[Tensor, Tensor]:
    """Adam-mini's new second moments and their inverse denominators, in float64."""
    v = c.beta2 * v + c.one_minus_beta2 * (c.grad_factor * c.grad_factor) * mean_squares
    return v, 1 / (v.sqrt() + c.eps)


# Each of the following returns the direction, and then the new moments.


def adam(
    c: Coefficients, p: Tensor, g: Tensor, m: Tensor, v: Tensor, *maximum: Tensor, saturates: bool
) -> tuple[Tensor, ...]:
    g = g * c.grad_factor + c.l2 * p
    g = g.clamp(-LARGEST_GRADIENT, LARGEST_GRADIENT) if saturates else g
    m = c.beta1 * m + c.gain * g
    v = c.beta2 * v + c.one_minus_beta2 * g * g
    seconds = v, *(torch.maximum(v_max, v) for v_max in maximum)
    denominator = exact_sqrt(seconds[-1] + c.eps_inside) + c.eps
    return c.step_size * m / denominator + c.decay * p, m, *seconds


def adam_mini(c: Coefficients, g: Tensor, m: Tensor, inverse: Tensor) -> tuple[Tensor, ...]:
    m = c.beta1 * m + c.gain * (g * c.grad_factor)
    return c.step_size * m * inverse, m


def lion(c: Coefficients, p: Tensor, g: Tensor, m: Tensor) -> tuple[Tensor, ...]:
    g = g * c.grad_factor
    blend = c.beta1 * m + c.gain * g
    sign = torch.where(blend > 0, 1, torch.where(blend < 0, -1, blend))  # torch's would hide NaN.
    return c.step_size * sign, c.beta2 * m + c.one_minus_beta2 * g


def sgd(c: Coefficients, p: Tensor, g: Tensor, *momentum: Tensor) -> tuple[Tensor, ...]:
    g = g * c.grad_factor + c.l2 * p
    if not momentum:
        return (c.step_size * g,)
    m = c.beta1 * momentum[0] + c.gain * g
    return c.step_size * (c.beta2 * m + c.one_minus_beta2 * g), m


def descend(c: Coefficients, p: Tensor, direction: Tensor) -> Tensor:
    return p * c.shrink - direction
