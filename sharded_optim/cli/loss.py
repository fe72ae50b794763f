"""A language model's own loss, with its logits computed a chunk of tokens at a time.

Libraries that fuse the head with the loss take a plain matrix, and so miss an adapter on it and
whatever the model does to its logits. Here the model runs its own code on a stand-in for them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from sharded_optim._torch.tensors import tree_map_only

Head = Callable[[Tensor], Tensor]

# What scales or caps each logit on its own, if its other operand is a number.
_ELEMENTWISE = {
    *(Tensor.float, Tensor.contiguous, Tensor.tanh, torch.tanh),
    *(Tensor.mul, Tensor.__mul__, Tensor.__rmul__, Tensor.div, Tensor.__truediv__),
}
_NEEDS_NO_VALUES = {Tensor.device.__get__, Tensor.requires_grad.__get__}  # type: ignore[attr-defined]
_PLAIN_MEAN = {
    **dict.fromkeys(("weight", "size_average", "reduce")),
    "reduction": "mean",
    "label_smoothing": 0.0,
}


def chunk_tokens(hidden_size: int) -> int:
    """Returns the tokens in a chunk. Its fp32 logits take half the memory of a 16-bit head."""
    return max(256, hidden_size // 4)


def chunked_loss(model: Any, **inputs: Tensor) -> Tensor:
    """Returns the loss of a Transformers model on `inputs`, which include `labels`."""
    head = model.get_output_embeddings()
    if head is None or "forward" in vars(head):  # Another library has its own use for that name.
        return model(**inputs, use_cache=False).loss
    head.forward = functools.partial(_Logits.of, head.forward)
    try:
        return model(**inputs, use_cache=False).loss
    finally:
        del head.forward


def mean_cross_entropy(head: Head, hidden: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    """Returns the mean loss of `head(hidden)`, which it computes only for the scored tokens.

    All chunks are in one graph, so autograd hands each of the head's weights one gradient.
    """

    def summed(states: Tensor, wanted: Tensor) -> Tensor:
        return functional.cross_entropy(head(states).float(), wanted, reduction="sum")

    (scored,) = torch.where(targets != ignore_index)
    size = chunk_tokens(hidden.shape[-1])
    *chunks, last = zip(hidden[scored].split(size), targets[scored].split(size), strict=True)
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": not hidden.is_meta}
    sums = [checkpoint(summed, *chunk, **options) for chunk in chunks]
    sums.append(summed(*last))  # Backward begins with this one, so it is not computed again.
    return torch.stack(sums).sum() / len(scored)


class _Logits(Tensor):
    """Stands for `head(hidden)` on its way to the loss. Any other use computes it whole."""

    head: Head
    hidden: Tensor

    @classmethod
    def of(cls, head: Head, hidden: Tensor) -> _Logits:
        logits = torch.empty(0, device=hidden.device).as_subclass(cls)
        logits.head, logits.hidden = head, hidden
        return logits

    @functools.cached_property
    def whole(self) -> Tensor:
        return self.head(self.hidden)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NEEDS_NO_VALUES:
            return super().__torch_function__(func, types, args)
        kwargs = kwargs or {}
        # Once they are whole, they may have been edited in place.
        if args and isinstance(args[0], cls) and "whole" not in vars(args[0]):
            result = args[0].in_chunks(func, args[1:], kwargs)
            if result is not None:
                return result
        args, kwargs = tree_map_only(cls, lambda logits: logits.whole, (args, kwargs))
        return func(*args, **kwargs)

    def in_chunks(self, func: Any, operands: Any, keywords: dict[str, Any]) -> Tensor | None:
        """Returns the result of a call, or None if that takes the whole logits."""
        head, hidden = self.head, self.hidden
        if func is functional.cross_entropy:
            is_plain = all(keywords[key] == value for key, value in _PLAIN_MEAN.items())
            if is_plain and hidden.shape[:-1] == operands[0].shape == (len(hidden),):
                return mean_cross_entropy(head, hidden, operands[0], keywords["ignore_index"])
        elif not keywords and all(isinstance(operand, int | float) for operand in operands):
            if func in _ELEMENTWISE:
                return self.of(lambda states: func(head(states), *operands), hidden)
            if func is Tensor.view and len(operands) == 2 and operands[0] == -1:
                return self.of(lambda states: head(states).view(*operands), hidden.flatten(0, -2))
        return None
