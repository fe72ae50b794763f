"""A parameter that has a float weight's shape, dtype and gradient, and holds only codes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NoReturn, Protocol, cast
from weakref import WeakSet

import torch
from torch import Tensor

from sharded_optim import migrations
from sharded_optim._torch.subclasses import as_plain_tensors, make_wrapper
from sharded_optim._torch.tensors import local_of
from sharded_optim.quant import coding
from sharded_optim.quant.origin import Origin
from sharded_optim.quant.protocol import Piece, Quantizer
from sharded_optim.quant.schemes import Scheme, scheme_named

INNER = ("_codes", "_scales")
OWN_ATTRIBUTES = (*INNER, "quantizer", "label", "rows_of_parent", "origin")
# Filled by quant/operations.py.
OPERATIONS: dict[Any, Callable[..., Any]] = {}
FALLBACK = "any other"


class GroupWatcher(Protocol):
    def before_dropping_groups(self, weight: QuantizedWeight) -> None: ...


# The optimizers, whose buckets and masters depend on the groups of their weights.
GROUP_WATCHERS: WeakSet[GroupWatcher] = WeakSet()


class QuantizedWeight(Tensor):
    _codes: Tensor
    _scales: Tensor
    quantizer: Quantizer
    label: str
    rows_of_parent: int | None  # If it is a slice.
    origin: Origin
    _was_gathered = False  # By FSDP2, which keeps the buffers that it has sized then.

    @staticmethod
    def __new__(
        cls: type[QuantizedWeight],
        inner: tuple[Tensor, Tensor],
        quantizer: Quantizer,
        dtype: torch.dtype,
        label: str,
        rows_of_parent: int | None = None,
        shape: tuple[int, ...] | None = None,
        origin: Origin | None = None,
    ) -> QuantizedWeight:
        codes = inner[0]
        shape = shape or (codes.shape[0], codes.shape[1] * quantizer.packing)
        with torch.inference_mode(codes.is_inference()):  # A view must be of its base's kind.
            self: Any = make_wrapper(cls, shape, dtype=dtype, device=codes.device)
        self._codes, self._scales = inner
        self.quantizer, self.label, self.rows_of_parent = quantizer, label, rows_of_parent
        self.origin = origin or Origin(torch.Size())
        return self

    @property
    def codes(self) -> Tensor:
        return self._codes

    @property
    def scales(self) -> Tensor:
        return self._scales

    @property
    def contents(self) -> tuple[Tensor, Tensor]:
        return self._codes, self._scales

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        """torch's own setter would swap only the wrapper, and leave the codes as they were."""
        if isinstance(other, QuantizedWeight):
            Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
            vars(self).update({k: vars(other)[k] for k in OWN_ATTRIBUTES})
        elif (other.shape, other.dtype, other.device) == (self.shape, self.dtype, self.device):
            self.detach().copy_(other)
        else:
            raise RuntimeError(f"{self.label} is quantized: call dequantize_linears first")

    def storage(self) -> NoReturn:
        """safetensors asks for it, and torch would only speak of an invalid pointer."""
        raise RuntimeError(
            f"{self.label} is quantized, so it has no storage of values: call dequantize_linears "
            "before save_pretrained, or save with sharded_optim.save or torch.save"
        )

    def like(self, inner: Any = None, **changes: Any) -> QuantizedWeight:
        options = {"dtype": self.dtype, "rows_of_parent": self.rows_of_parent, **changes}
        options |= {"label": self.label, "origin": self.origin}
        return QuantizedWeight(inner or self.contents, self.quantizer, **options)

    def quantize_alike(self, values: Tensor) -> QuantizedWeight:
        """A whole weight with these values, and with our scheme."""
        values = values.to(self.device)
        if not values.isfinite().all():
            raise ValueError(f"{self.label} cannot be quantized from non-finite values")
        return self.like(coding.encode(self.quantizer, values), rows_of_parent=None)

    def drops_groups_for(self, saved_scheme: str | None) -> bool:
        """Groups that the script did not ask for give way to saved codes that have none."""
        scheme = self.quantizer
        has_default_groups = isinstance(scheme, Scheme) and scheme.is_default and scheme.group_size
        if not has_default_groups or saved_scheme != cast(Scheme, scheme).without_groups().name:
            return False
        if self._was_gathered:
            raise ValueError(
                f"{self.label} was saved without groups, and FSDP2 has gathered it with them: load "
                "before the first forward pass, or pass group_size=None to quantize_linears"
            )
        return True

    def drop_groups(self) -> None:
        """Its codes and scales mean nothing until the saved ones are loaded."""
        for watcher in list(GROUP_WATCHERS):
            watcher.before_dropping_groups(self)
        self.quantizer = cast(Scheme, self.quantizer).without_groups()
        with torch.inference_mode(self._scales.is_inference()):
            self._scales = self._scales.new_zeros(len(self) if self.quantizer.per_row else 1)

    def dequantize(self) -> Tensor:
        """Returns the weight's values in fp32."""
        return coding.decode(self.quantizer, self._codes, self._scales)

    def pieces(self, start: int, length: int) -> Iterator[tuple[Piece, Tensor, Tensor]]:
        """Of a run of its elements, each with views of its codes and scales."""
        return coding.pieces_with_scales(self.quantizer, self._codes, self._scales, start, length)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having one keeps torch's Transformer off its fast path, which goes around our layers."""
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operation = OPERATIONS.get(func)
        result = NotImplemented if operation is None else operation(*args, **(kwargs or {}))
        return OPERATIONS[FALLBACK](func, args, kwargs) if result is NotImplemented else result

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(INNER), (self.quantizer, self.dtype, self.label, self.rows_of_parent)

    @classmethod
    def __metadata_guard__(cls, traced: Any, current: Any) -> bool:
        """Without the label, so that a block that is compiled once serves all that are like it."""
        return bool(traced[:2] == current[:2])

    @staticmethod
    def __tensor_unflatten__(inner: Any, context: Any, *_: Any) -> QuantizedWeight:
        return QuantizedWeight(tuple(inner[name] for name in INNER), *context)  # type: ignore[arg-type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A built-in scheme goes by name, so that `torch.load` needs to run nobody's code."""
        quantizer = self.quantizer.name if isinstance(self.quantizer, Scheme) else self.quantizer
        is_parameter = isinstance(self, torch.nn.Parameter)
        return rebuild, (
            *(self.contents, quantizer, self.dtype, self.label),
            *(is_parameter, self.requires_grad),
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update({k: v for k, v in vars(self).items() if k not in vars(copy)})
        vars(copy)["origin"] = replace(self.origin, is_claimed=False)
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.quantizer.name}, {tuple(self.shape)}, {self.dtype})"

    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, Tensor], Any]:
        """FSDP2 slices a shard from a padded one, and gathers that many rows from each rank."""
        rows, self._was_gathered = self.rows_of_parent or len(self), True
        codes = with_rows(self._codes, rows).view(torch.uint8)
        scales = with_rows(self._scales, rows) if self.quantizer.per_row else self._scales
        return (codes, scales), scales

    def fsdp_post_all_gather(
        self, gathered: Any, own_scales: Tensor, dtype: torch.dtype, *, out: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]] | None:
        # With a single rank, FSDP2 passes on only the first tensor.
        codes, scales = (*gathered, own_scales)[:2]
        if out is not None:
            # Its codes are a view of what was gathered. FSDP2 may have replaced the shard.
            whole: Any = local_of(out)
            whole._scales = scales[: len(whole._scales)]
            return None
        scales = scales if self.quantizer.per_row else scales[:1]
        inner = codes.view(self._codes.dtype), scales
        return self.like(inner, dtype=dtype, rows_of_parent=None), ()


def with_rows(tensor: Tensor, rows: int) -> Tensor:
    if len(tensor) == rows:
        return tensor
    padded = tensor.new_zeros(rows, *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    return padded


# Saved state dicts call this by its name and its arguments.
def rebuild(
    inner: Sequence[Tensor],
    scheme: str | Quantizer,
    dtype: torch.dtype,
    label: str,
    is_parameter: bool,
    requires_grad: bool,
) -> Tensor:
    quantizer = scheme_named(scheme) if isinstance(scheme, str) else scheme
    if quantizer is None:
        raise ValueError(f"{label} has the unknown scheme {scheme!r}: upgrade sharded_optim")
    weight = QuantizedWeight(migrations.codes_and_scales(inner), quantizer, dtype, label)
    return torch.nn.Parameter(weight, requires_grad) if is_parameter else weight


torch.serialization.add_safe_globals([rebuild])
