"""Orthogonalises matrices, roughly, with products alone."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

Triple = tuple[float, float, float]


def orthogonalize(
    stack: Tensor, triples: Sequence[Triple], eps: float, factor: float, dtype: torch.dtype
) -> None:
    """Replaces each matrix by its result times `factor`. The products are taken in `dtype`."""
    wide = stack.mT if stack.shape[1] > stack.shape[2] else stack
    norms = torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True)
    x = wide.div_(norms.clamp_(min=eps)).to(dtype)
    for number, (a, b, c) in enumerate(triples, start=1):
        scale = factor if number == len(triples) else 1  # So that it costs no rounding.
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a * scale, alpha=scale
        )
    wide.copy_(x if triples else x * factor)
