"""Adam (Kingma and Ba, 2015) with decoupled decay (Loshchilov and Hutter, 2019) and AMSGrad."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sharded_optim.formats.floats import exact_sqrt


class Settings(NamedTuple):
    """One float64 value a parameter."""

    lr: Tensor
    betas: Tensor  # A row for each moment.
    gains: Tensor  # 1 - betas
    eps: Tensor
    weight_decay: Tensor  # As it was given. It is part of one of the next two.
    decay: Tensor
    l2: Tensor
    bias_correction: Tensor  # A flag, like the next.
    eps_corrected: Tensor
    zeros: Tensor


class Coefficients(NamedTuple):
    """What is left of the settings once the step number is known, in the kernels' order."""

    grad_factor: Tensor  # Averages, unscales and clips.
    l2: Tensor
    beta1: Tensor
    gain: Tensor
    beta2: Tensor
    one_minus_beta2: Tensor
    shrink: Tensor
    step_size: Tensor
    eps: Tensor
    eps_inside: Tensor
    decay: Tensor


def corrections(settings: Settings, steps: Tensor) -> tuple[Tensor, Tensor]:
    """The first moment's bias correction, and the root of the second's."""
    c1, c2 = 1 - settings.bias_correction * settings.betas ** steps.clamp(min=1)
    return c1, c2.sqrt()


def coefficients(settings: Settings, steps: Tensor, grad_factor: Tensor) -> Coefficients:
    """Fold both bias corrections into the step size and eps, which leaves one form of update."""
    c1, root_c2 = corrections(settings, steps)
    (beta1, beta2), (gain1, gain2) = settings.betas, settings.gains
    return Coefficients(
        grad_factor=grad_factor,
        l2=settings.l2,
        beta1=beta1,
        gain=gain1,
        beta2=beta2,
        one_minus_beta2=gain2,
        shrink=1 - settings.lr * settings.decay,
        step_size=settings.lr * root_c2 / c1,
        eps=settings.eps * root_c2**settings.eps_corrected,
        eps_inside=settings.zeros,
        decay=settings.zeros,
    )


def direction(
    c: Coefficients, p: Tensor, g: Tensor, m: Tensor, v: Tensor, v_max: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """`u`, and the new `m`, `v` and `v_max`. The kernels do these operations in this order."""
    g = g * c.grad_factor + c.l2 * p
    m = c.beta1 * m + c.gain * g
    v = c.beta2 * v + c.one_minus_beta2 * g * g
    if v_max is not None:
        v_max = torch.maximum(v_max, v)
    denominator = exact_sqrt((v if v_max is None else v_max) + c.eps_inside) + c.eps
    return c.step_size * m / denominator + c.decay * p, m, v, v_max


def descend(c: Coefficients, p: Tensor, u: Tensor) -> Tensor:
    return p * c.shrink - u
