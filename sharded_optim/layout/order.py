"""Elements are numbered in the order of the weight's memory, so channels_last costs no copy."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    """The dimensions from outermost to innermost, or in their own order if there are gaps."""
    natural = tuple(range(tensor.ndim))
    if tensor.is_contiguous():
        return natural
    by_stride = tuple(sorted(natural, key=tensor.stride().__getitem__, reverse=True))
    return by_stride if tensor.permute(by_stride).is_contiguous() else natural


def is_dense(tensor: Tensor, order: Sequence[int]) -> bool:
    return tensor.permute(tuple(order)).is_contiguous()


def flatten(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """A 1-D view of `tensor` if its memory is in `order`, and otherwise a copy."""
    return tensor.permute(tuple(order)).contiguous().view(-1)


def as_in_memory(dense: Tensor) -> Tensor:
    """Views a tensor without gaps as a vector, in whatever order its elements lie."""
    return dense.as_strided((dense.numel(),), (1,))


def unflatten(flat: Tensor, shape: Sequence[int], order: Sequence[int]) -> Tensor:
    """The view that undoes `flatten`."""
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return flat.view([shape[dim] for dim in order]).permute(inverse)
