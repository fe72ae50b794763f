"""Shows a checkpoint only a part of a model."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from sharded_optim.optimizers.access import held_by


class Excerpt(nn.Module):
    """Its state dict is `entries`, which hold the model's own tensors or the `spares`."""

    def __init__(
        self, model: nn.Module, entries: dict[str, Any], spares: Iterable[Tensor] = ()
    ) -> None:
        super().__init__()
        self._model, self._entries, self._spares = model, entries, list(spares)

    def state_dict(self, *_: Any, **__: Any) -> Any:
        return self._entries

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.load_state_dict(*args, **kwargs)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """Their names must match the keys, which show whether a buffer is an expert's."""
        return self._model.named_modules(*args, **kwargs)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return chain(self._model.buffers(recurse), self._spares)


def trained_part(model: nn.Module, optimizer: Any) -> Excerpt:
    """The optimizer's parameters alone."""
    held, named = held_by(optimizer), model.named_parameters(remove_duplicate=False)
    return Excerpt(model, {name: param for name, param in named if param in held})


def without(model: nn.Module, params: Collection[Tensor]) -> Excerpt:
    dropped, entries = set(map(id, params)), model.state_dict(keep_vars=True)
    return Excerpt(model, {key: v for key, v in entries.items() if id(v) not in dropped})


def saved_part(model: Any) -> nn.Module:
    """What `save_pretrained` may need. For PEFT that leaves out the base's frozen matrices."""
    if not hasattr(type(model), "get_base_model"):
        return model
    # PEFT saves these too if they were resized or adapted.
    ends = (getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output"))
    kept = {param for module in ends if module is not None for param in module.parameters()}
    dropped = [
        param
        for name, param in model.named_parameters()
        if not (param.requires_grad or param.ndim < 2 or param in kept)
        and model.peft_config.keys().isdisjoint(name.split("."))
    ]
    return without(model, dropped)
