"""Adam-mini (Zhang et al., 2025): AdamW with one second moment for each block of a tensor."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from sharded_optim.rules import adam


class BlockCoefficients(NamedTuple):
    beta2: Tensor
    gain: Tensor  # Of the mean square of the gradients as they came.
    eps: Tensor


def block_coefficients(c: adam.Coefficients) -> BlockCoefficients:
    return BlockCoefficients(c.beta2, c.one_minus_beta2 * c.grad_factor**2, c.eps)


def second_moments(c: BlockCoefficients, v: Tensor, mean_squares: Tensor) -> Tensor:
    return c.beta2 * v + c.gain * mean_squares


def inverse_denominators(c: BlockCoefficients, v: Tensor) -> Tensor:
    return (v.sqrt() + c.eps).reciprocal()


def direction(c: adam.Coefficients, g: Tensor, m: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor]:
    """`u` and the new `m`, one value an element. The kernels do these operations in this order."""
    m = c.beta1 * m + c.gain * (g * c.grad_factor)
    return c.step_size * m * inverse, m
