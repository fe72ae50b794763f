"""Follows the memory of a forward and backward pass, by running the model on the meta device."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from sharded_optim._torch.modes import TorchDispatchMode
from sharded_optim._torch.subclasses import READ_SCALAR
from sharded_optim.cli.errors import first_line
from sharded_optim.cli.loss import chunk_tokens, chunked_loss
from sharded_optim.cli.models import ENABLE_CHECKPOINTING, layers

# Meta tensors cost nothing. With a batch of this prime, a tensor's size shows whether it grows
# with the batch, so one trace serves every batch size.
_BATCH = 10_007
_ATTENTION = "sharded_optim_plan"


class UntraceableError(Exception):
    """The model cannot run without values, or is no causal language model."""


class Trace(NamedTuple):
    """Bytes after each operation of the two passes."""

    per_sequence: Tensor
    fixed: Tensor  # What does not grow with the batch, such as a chunk of logits.
    gradients: Tensor  # All that are finished.
    layer_inputs: Tensor  # The part of `per_sequence` that checkpointing keeps.

    def with_layer_inputs_away(self, each: int) -> Trace:
        """The device has only those of the layer that is running, and of its neighbour."""
        away = (self.layer_inputs - 2 * each).clamp(min=0)
        return self._replace(per_sequence=self.per_sequence - away)


def trace(model: Any, seq_len: int, checkpointing: bool, most_sequences: int) -> Trace:
    """Follows passes over up to `most_sequences`. It leaves the model fit for nothing else."""
    tokens = torch.zeros(_BATCH, seq_len, dtype=torch.int64, device="meta")
    # After the loss's third chunk, more of them take no more memory.
    chunk = chunk_tokens(getattr(model.config.get_text_config(), "hidden_size", 0))
    scored = min(most_sequences * (seq_len - 1), 3 * chunk)
    meter = _MemoryTracker([*model.parameters(), *model.buffers()], tokens.numel(), scored)
    for param in model.parameters():
        if param.requires_grad:
            param.register_post_accumulate_grad_hook(meter.take_grad)
    for layer in layers(model):
        layer.register_forward_pre_hook(meter.note_layer_input)
    if model.config._attn_implementation == "sdpa":
        transformers.AttentionInterface.register(_ATTENTION, _attention)
        model.config._attn_implementation = _ATTENTION
    try:
        if checkpointing:
            options = {"use_reentrant": False, "preserve_rng_state": False}
            getattr(model, ENABLE_CHECKPOINTING)(options)
        with meter:
            chunked_loss(model.train(), input_ids=tokens, labels=tokens).backward()
    except Exception as error:  # Each model fails in its own way.
        raise UntraceableError(first_line(error)) from error
    return Trace(*torch.tensor(meter.history, dtype=torch.float64).T)


class _MemoryTracker(TorchDispatchMode):
    def __init__(self, existing: Iterable[Tensor], tokens: int, scored: int) -> None:
        super().__init__()
        self._tokens, self._scored = tokens, scored
        self.history: list[tuple[int, ...]] = []
        self._bytes = dict.fromkeys(Trace._fields, 0)
        self._known = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)
        self._inputs = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is READ_SCALAR and args[0].is_meta and args[0].dtype == torch.bool:
            return True  # Models ask such things as whether no token is padding.
        if func is torch.ops.aten.nonzero.default and args[0].shape == (self._tokens,):
            return args[0].new_empty(self._scored, 1, dtype=torch.int64)  # The loss asks this.
        result = func(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, Tensor) and tensor.untyped_storage() not in self._known:
                self._follow(tensor.untyped_storage())
        return result

    def take_grad(self, param: Tensor) -> None:
        """How long a finished gradient is kept depends on the stage, so it is counted apart."""
        param.grad = None
        self._add("gradients", param.nbytes)

    def note_layer_input(self, _: Any, args: tuple[Any, ...]) -> None:
        if args and (storage := args[0].untyped_storage()) not in self._inputs:
            self._inputs.add(storage)
            self._add("layer_inputs", size := storage.nbytes() // _BATCH)
            weakref.finalize(storage, self._add, "layer_inputs", -size)

    def _follow(self, storage: torch.UntypedStorage) -> None:
        per_sequence, rest = divmod(storage.nbytes(), _BATCH)
        kind, size = ("fixed", storage.nbytes()) if rest else ("per_sequence", per_sequence)
        self._known.add(storage)
        self._add(kind, size)
        self.history.append(tuple(self._bytes.values()))
        weakref.finalize(storage, self._add, kind, -size)

    def _add(self, kind: str, size: int) -> None:
        self._bytes[kind] += size


class _FusedAttention(torch.autograd.Function):
    """Keeps what a fused kernel keeps. On the meta device torch would build every score."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        batch, heads, length, _ = query.shape
        output = query.new_empty(batch, length, heads, value.shape[-1])
        context.save_for_backward(query, key, value, output)
        return output

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(map(torch.empty_like, context.saved_tensors[:3]))


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, None]:
    return _FusedAttention.apply(query, key, value), None
