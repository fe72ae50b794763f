"""LoRA-Pro (Wang et al., 2025), for a batch of pairs with `W = W0 + scale * B @ A`.

Everything is float64, and no matrix has both an input's and an output's size, or one of them twice.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

XMode = Literal["sylvester", "symmetry", "zero", "zero_in"]
X_MODES = get_args(XMode)
_DAMPING = 1e-8
# Directions weaker than this share of the strongest would only magnify the gradients' rounding.
_CUT_OFF = 1e-6


class Gram(NamedTuple):
    """`B.T @ B` or `A @ A.T`, decomposed. `root @ root.mT` is its damped pseudo-inverse."""

    values: Tensor
    vectors: Tensor
    is_kept: Tensor
    root: Tensor

    @classmethod
    def of(cls, matrices: Tensor) -> Gram:
        # NaN would stop the solver. It still reaches the update, through the factor itself.
        values, vectors = torch.linalg.eigh(matrices.nan_to_num(0, 0, 0))
        values = values.clamp(min=0)
        is_kept = values > _CUT_OFF * values[:, -1:]
        weights = torch.where(is_kept, (values + _DAMPING).rsqrt(), 0)
        return cls(values, vectors, is_kept, vectors * weights[:, None, :])

    @property
    def inverse(self) -> Tensor:
        return self.root @ self.root.mT


class FactorGradients(NamedTuple):
    """Those of the factors, as `factor * matrix`, with a factor for each pair."""

    of_a: Tensor
    of_b: Tensor
    a_factor: Tensor
    b_factor: Tensor


class Pairs:
    def __init__(self, a: Tensor, b: Tensor, scales: Tensor) -> None:
        """Their shapes are [pairs, rank, in], [pairs, out, rank] and [pairs, 1, 1]."""
        self._a, self._b, self._scales = a, b, scales
        self._of_a, self._of_b = Gram.of(a @ a.mT), Gram.of(b.mT @ b)

    def adjust(self, grads: FactorGradients, x_mode: str) -> tuple[Tensor, Tensor]:
        """The changes of A and B that move their product as nearly as can be along its gradient."""
        left = self._of_b.inverse * (grads.a_factor / self._scales**2)
        right = self._of_a.inverse * (grads.b_factor / self._scales**2)
        return self._solve(left, grads.of_a, grads.of_b, right, x_mode)

    def sides(self, grads: FactorGradients) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """In every mode, `adjust` moves the product by `columns @ within + beyond @ rows`.

        `columns` and `rows` are orthonormal bases of B's columns and of A's rows. So no terms
        cancel, and fp32 is enough for these products.
        """
        of_a, of_b = self._of_a.root, self._of_b.root
        columns, rows = self._b @ of_b, of_a.mT @ self._a
        beyond = grads.of_b @ (of_a * (grads.b_factor / self._scales))
        beyond.baddbmm_(columns, columns.mT @ beyond, alpha=-1)
        within = (of_b.mT * (grads.a_factor / self._scales)) @ grads.of_a
        return columns, beyond, within, rows

    def follow(self, on_columns: Tensor, on_rows: Tensor, x_mode: str) -> tuple[Tensor, Tensor]:
        """`adjust` for a direction D of the product, from `columns.T @ D` and `D @ rows.T`.

        It is linear in them, so the results for parts of D add up.
        """
        left, right = self._of_b.root / self._scales, self._of_a.root.mT / self._scales
        return self._solve(left, on_columns, on_rows, right, x_mode)

    def _solve(
        self, left: Tensor, for_a: Tensor, for_b: Tensor, right: Tensor, x_mode: str
    ) -> tuple[Tensor, Tensor]:
        """`left @ for_a` and `for_b @ right` would each make the whole change alone."""
        overlap = self._of_b.inverse @ (self._b.mT @ for_b) @ right
        if x_mode == "sylvester":
            (alpha, u, is_kept, _), (mu, v, *_) = self._of_b, self._of_a
            rotated = u.mT @ left @ (for_a @ self._a.mT) @ v
            solved = torch.where(
                is_kept[:, :, None], rotated / (alpha[:, :, None] + mu[:, None]), 0
            )
            x = -u @ solved @ v.mT
        else:
            x = overlap * {"symmetry": -0.5, "zero": 0.0, "zero_in": -1.0}[x_mode]
        return (left @ for_a).baddbmm_(x, self._a), (for_b @ right).baddbmm_(self._b, -overlap - x)
