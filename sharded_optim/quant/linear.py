"""The linear layer that computes with codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim import migrations
from sharded_optim._torch.tensors import local_of
from sharded_optim.formats import weights
from sharded_optim.formats.floats import SMALLEST_SCALE
from sharded_optim.quant.local import LocalProduct
from sharded_optim.quant.products import scaled_product
from sharded_optim.quant.schemes import Scheme, rotate_quickly
from sharded_optim.quant.weight import QuantizedWeight

Groups = Sequence[dist.ProcessGroup]


class Fp8Backward(NamedTuple):
    """Which gradients are computed from an output gradient in `dtype`."""

    of_input: bool = False
    of_weight: bool = False
    dtype: torch.dtype = torch.float8_e5m2


class Split(NamedTuple):
    """The groups across which a weight is split."""

    of_rows: Groups
    of_columns: Groups

    def __deepcopy__(self, memo: object) -> Split:
        return self  # A group cannot be copied, and a model's copy is split as the model is.


def split_groups(weight: Any, model_group: dist.ProcessGroup | None) -> Split:
    groups: tuple[list[Any], list[Any]] = [], []
    for number, placement in enumerate(getattr(weight, "placements", ())):
        if placement.is_shard() and weight.device_mesh.size(number) > 1:
            groups[placement.dim].append(weight.device_mesh.get_group(number))
    if model_group is not None and getattr(weight, "tensor_model_parallel", False):
        groups[weight.partition_dim].append(model_group)
    return Split(*groups)


def largest_over(groups: Groups, maxima: Tensor) -> Tensor:
    """Takes the ranks' maximum in place, as integers, so that NaN is the largest on every
    backend."""
    for group in groups:
        dist.all_reduce(maxima.view(torch.int32), dist.ReduceOp.MAX, group)
    return maxima


def _row_maxima(values: Tensor, groups: Groups) -> Tensor:
    """A column of the largest magnitudes, where the rows go on across `groups`."""
    if values.numel():
        lowest, highest = values.aminmax(dim=1, keepdim=True)
        maxima = torch.maximum(lowest.abs(), highest.abs()).float()
    else:
        maxima = values.new_zeros(len(values), 1, dtype=torch.float32)
    return largest_over(groups, maxima)


def _in_fp8(grad: Tensor, dtype: torch.dtype, groups: Groups) -> tuple[Tensor, Tensor]:
    """Codes, and a scale for each row. It is a power of two, so that how an entry is rounded does
    not depend on which others this rank has."""
    largest = torch.finfo(dtype).max
    # The 1e-8 that other scales have added would swamp that of most gradients.
    scales = (_row_maxima(grad, groups) / largest).clamp(min=SMALLEST_SCALE).log2().ceil().exp2()
    return (grad / scales).clamp_(-largest, largest).to(dtype), scales


class _Call(NamedTuple):
    layer: QuantizedLayer
    dtype: torch.dtype
    output_groups: Groups
    input_groups: Groups


class _Product(torch.autograd.Function):
    """Rounding counts as the identity. No wide copy of the weight is kept for backward."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: QuantizedWeight, call: _Call) -> Tensor:
        # Saving it too has autograd check its version, but hooks may give back only its values.
        context.call, context.weight, scheme = call, weight, weight.quantizer
        kept = inputs.to(call.dtype) if context.needs_input_grad[1] else None
        if not isinstance(scheme, Scheme):
            context.save_for_backward(weight, kept, None)
            return inputs.to(call.dtype) @ call.layer._as_linears(weight, call.dtype).T
        kind = scheme.input_kind
        assert kind is not None
        rotated = (
            inputs if scheme.rotation == 1 else rotate_quickly(inputs.float(), scheme.rotation)
        )
        maxima = _row_maxima(rotated, call.input_groups)
        scale = weights.scale_for(maxima, weights.LARGEST_CODE[kind])
        codes = weights.encode(rotated / scale, kind)
        context.save_for_backward(weight, codes if call.layer._fp8.of_weight else kept, scale)
        if call.layer._has_inputs_in_rows:  # Then the weight's scales vary along the sum.
            values = rotate_quickly(codes.float(), scheme.rotation) * (scale / scheme.rotation)
            return values.to(call.dtype) @ weight.dequantize().to(call.dtype)
        unpacked = weights.unpack(weight.codes, scheme.kind)
        return scaled_product(codes, unpacked, scale, weight.scales, call.dtype)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:  # type: ignore[override]
        weight, (_, inputs, input_scale) = context.weight, context.saved_tensors
        call, fp8, of_input, of_weight = context.call, context.call.layer._fp8, None, None
        if fp8.of_input or fp8.of_weight:
            size = weight.quantizer.rotation
            dtype = call.dtype if size == 1 else torch.float32
        with torch.autocast(grad.device.type, enabled=False):
            if context.needs_input_grad[0] and fp8.of_input:
                codes, scale = _in_fp8(grad, fp8.dtype, call.output_groups)
                rotated = scaled_product(codes, weight.codes.T, scale, weight.scales, dtype)
                of_input = rotate_quickly(rotated, size)
            elif context.needs_input_grad[0]:
                of_input = grad @ call.layer._as_linears(weight, grad.dtype)
            if context.needs_input_grad[1] and fp8.of_weight:
                # The sum runs over tokens, so their scales go into the other factor.
                codes, scale = _in_fp8((grad * input_scale).T, fp8.dtype, ())
                rotated = scaled_product(codes, inputs.T, scale, scale.new_ones(()) / size, dtype)
                of_weight = rotate_quickly(rotated, size)
            elif context.needs_input_grad[1]:
                of_weight = inputs.T @ grad if call.layer._has_inputs_in_rows else grad.T @ inputs
        return of_input, of_weight, None


class QuantizedLayer(nn.Module):
    """A layer becomes one in place, and so keeps its hooks."""

    weight: Tensor
    bias: Tensor | None
    _fp8: Fp8Backward
    _declared_groups: Split  # Of a split that the weight's type does not show.
    _has_inputs_in_rows = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrations.upgraded_layer(state))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:  # type: ignore[override]
        own, saved = local_of(self.weight), local_of(state_dict.get(f"{prefix}weight"))
        if (
            isinstance(own, QuantizedWeight)
            and isinstance(saved, QuantizedWeight)
            and own.shape == saved.shape
            and own.drops_groups_for(saved.quantizer.name)
        ):
            own.drop_groups()
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, input: Tensor) -> Tensor:
        weight = local_of(self.weight)
        if not isinstance(weight, QuantizedWeight):
            raise TypeError(
                "a quantized layer was given an ordinary weight: load it with load_state_dict and "
                "assign=False, or call dequantize_linears first"
            )
        if not (self.weight.requires_grad or torch.compiler.is_compiling()):
            weight.origin.note_frozen()
        # torch.compile cannot follow the codes out of a DTensor.
        if not hasattr(self.weight, "placements") and weight.quantizer._compiles:
            return self._forward(input)
        return self._uncompiled_forward(input)

    @torch.compiler.disable
    def _uncompiled_forward(self, input: Tensor) -> Tensor:
        return self._forward(input)

    def _as_linears(self, weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
        values = weight.dequantize().to(dtype)
        return values.T if self._has_inputs_in_rows else values

    def _forward(self, input: Tensor) -> Tensor:
        kind = input.device.type
        casts = torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if casts else self.weight.dtype
        with torch.autocast(kind, enabled=False):
            if hasattr(self.weight, "placements") and not self._has_inputs_in_rows:
                output = self._split_product(input, dtype)
            else:
                output = self._product(input, self.weight, dtype, self._declared_groups)
            return output if self.bias is None else output + self.bias.to(dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Even a `to` that changes nothing would have torch swap the weight for another. That
        drops its hooks and marks, and fails once it has an optimizer."""
        weight: Any = self.weight
        with torch.no_grad():
            applied = fn(weight) if isinstance(weight, QuantizedWeight) else None
            if not isinstance(applied, QuantizedWeight) or applied.is_meta:
                return super()._apply(fn, recurse)
            if applied is not weight:
                weight.data = applied
            if weight.grad is not None:
                weight.grad.data = fn(weight.grad)
        self._parameters["weight"] = None
        try:
            return super()._apply(fn, recurse)
        finally:
            self._parameters["weight"] = weight

    def _product(self, inputs: Tensor, weight: Any, dtype: torch.dtype, groups: Split) -> Tensor:
        outputs, width = weight.shape[::-1] if self._has_inputs_in_rows else weight.shape
        if inputs.shape[-1:] != (width,):
            raise ValueError(f"{weight.label} takes {width} inputs, not {tuple(inputs.shape)}")
        rows = inputs.flatten(0, -2) if inputs.ndim > 1 else inputs[None]
        if weight.quantizer._compiles:
            output = LocalProduct.apply(rows, weight, not self._has_inputs_in_rows, dtype)
        else:
            output = _Product.apply(rows, weight, _Call(self, dtype, *groups))
        return output.view(*inputs.shape[:-1], outputs)

    def _split_product(self, inputs: Any, dtype: torch.dtype) -> Tensor:
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

        weight: Any = self.weight
        last = Shard(inputs.ndim - 1)
        # By the weight's placement: the input's, its gradient's and the output's.
        styles = {
            Shard(0): (Replicate(), Partial(), last),
            Shard(1): (last, last, Partial()),
            Replicate(): (Replicate(),) * 3,
        }
        given, returned, produced = zip(*map(styles.__getitem__, weight.placements), strict=True)
        local = inputs.redistribute(placements=given).to_local(grad_placements=returned)
        output = self._product(local, weight.to_local(), dtype, split_groups(weight, None))
        whole = torch.empty(*inputs.shape[:-1], len(weight), device="meta")
        return DTensor.from_local(
            output, weight.device_mesh, produced, shape=whole.shape, stride=whole.stride()
        )


class QuantizedLinear(QuantizedLayer, nn.Linear):  # type: ignore[misc]
    """Pickled models name this class."""
