"""Tries an optimizer's class on tiny tensors, to learn whether dividing them would change it."""

from __future__ import annotations

import copy
import inspect
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim._torch.modes import refusing_collectives
from sharded_optim._torch.tensors import tree_flatten, tree_leaves

_STEPS = 12


class Recipe(NamedTuple):
    kind: type[torch.optim.Optimizer]
    options: Mapping[str, Any]
    attributes: Mapping[str, Any] = MappingProxyType({})  # Set after the constructor.

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer) -> Recipe:
        """Returns how to build another like it. Classes keep options in their defaults, or as
        attributes."""
        kind, own = type(optimizer), vars(optimizer)
        unprefixed = {key.lstrip("_"): value for key, value in own.items()}
        known = own | unprefixed | optimizer.defaults
        _, *names = inspect.signature(kind).parameters
        return cls(
            kind,
            {name: known[name] for name in names if name in known and name != "defaults"},
            {k: v for k, v in own.items() if is_plain(v) and not isinstance(v, dict | list)},
        )

    def build(self, groups: Sequence[dict[str, Any]]) -> torch.optim.Optimizer:
        optimizer = self.kind(groups, **copy.deepcopy(self.options))  # type: ignore[call-arg]
        vars(optimizer).update(self.attributes)
        return optimizer


def is_plain(value: object) -> bool:
    return all(isinstance(leaf, int | float | str | None) for leaf in tree_leaves(value))


def tiny_like(param: Tensor, size: int = 2) -> Tensor:
    """With as many dimensions, and the attributes by which a class may choose its treatment."""
    dtype = torch.promote_types(param.dtype, torch.float32)
    return dressed_like(param, torch.ones([size] * param.ndim, dtype=dtype, device=param.device))


def dressed_like(param: Tensor, values: Tensor) -> Tensor:
    stand_in = torch.nn.Parameter(values)
    vars(stand_in).update(
        {k: v for k, v in vars(param).items() if isinstance(v, int | float | str)}
    )
    return stand_in


def require_separable(recipe: Recipe, options: Mapping[str, Any], params: Sequence[Tensor]) -> Any:
    """Raises unless a group like this treats each tensor by itself.

    Returns the state that a tensor like `tiny_like(params[0])` has after some steps.
    """
    kinds = list({param.ndim: param for param in reversed(params)}.values())[::-1]
    likes = [(params[0], 2), *((param, 3) for param in kinds)]
    with _refusing(recipe, "cannot step on plain gradients, without a closure or other ranks"):
        together = _train(recipe, options, dict(enumerate(likes)))
        apart = [_train(recipe, options, {number: like}) for number, like in enumerate(likes)]
    for number, alone in enumerate(apart):
        if not _agree(_outcome(together, number), _outcome(alone, 0)):
            raise ValueError(
                f"{recipe.kind.__name__} updates a tensor differently beside others than alone, so "
                "its tensors cannot be divided among ranks. If an option joins them or draws "
                "random numbers, turn it off. To clip, pass max_grad_norm to shard()"
            )
    with _refusing(recipe, "has state that a checkpoint cannot hold"):
        if extra := together.state_dict().keys() - {"state", "param_groups"}:
            raise ValueError(f"its state dict has {sorted(extra)}")
        torch.save(together.state_dict()["state"], file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    return together.state[together.param_groups[0]["params"][0]]


@contextmanager
def _refusing(recipe: Recipe, finding: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise ValueError(f"{recipe.kind.__name__} {finding}: {error}") from error


@torch.no_grad()
def _train(
    recipe: Recipe, options: Mapping[str, Any], likes: Mapping[int, tuple[Tensor, int]]
) -> torch.optim.Optimizer:
    """Each tensor's values depend on its number alone. Gradients are large, so that clips bite."""
    params = [tiny_like(*like) for like in likes.values()]
    generators = [torch.Generator().manual_seed(number) for number in likes]

    def draw(param: Tensor, generator: torch.Generator) -> Tensor:
        return torch.randn(param.shape, generator=generator, device="cpu").to(param)

    for param, generator in zip(params, generators, strict=True):
        param.copy_(draw(param, generator))
    group = copy.deepcopy(dict(options)) | {"params": params}
    if group.get("lr") is not None and not group["lr"]:  # A warm-up would hide everything.
        group["lr"] = 1e-3
    on_gpu = [param.device for param in params[:1] if param.is_cuda]
    with torch.random.fork_rng(on_gpu), refusing_collectives():
        optimizer = recipe.build([group])
        getattr(optimizer, "train", lambda: None)()
        for step in range(_STEPS):
            for number, param, generator in zip(likes, params, generators, strict=True):
                param.grad = (draw(param, generator) + 1) * 10.0 ** ((step + number) % 4 - 1)
            optimizer.step()
    return optimizer


def _outcome(optimizer: torch.optim.Optimizer, number: int) -> object:
    """All that the next step of that tensor depends on."""
    (group,) = optimizer.param_groups
    param, options = group["params"][number], {k: v for k, v in group.items() if k != "params"}
    loose = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}
    return param, optimizer.state[param], options, loose


def _agree(first: object, second: object) -> bool:
    (ours, structure), (theirs, their_structure) = tree_flatten(first), tree_flatten(second)
    return structure == their_structure and all(map(_is_close, ours, theirs))


def _is_close(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        is_alike = first.shape == second.shape
        return is_alike and torch.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
    return not isinstance(first, int | float | str) or repr(first) == repr(second)
