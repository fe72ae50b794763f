"""The linear layer that computes with codes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim._torch_internals import local_of, unobserved
from sharded_optim.formats import weights
from sharded_optim.formats.floats import SMALLEST_SCALE
from sharded_optim.quant.activations import InputScales, running_scale
from sharded_optim.quant.products import scaled_product
from sharded_optim.quant.schemes import Scheme, rotate_quickly
from sharded_optim.quant.stateless import StatelessProduct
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


def _maximum(values: Tensor, groups: Groups) -> Tensor:
    if values.numel():
        lowest, highest = values.aminmax()
        maximum = torch.maximum(lowest.abs(), highest.abs()).float()
    else:
        maximum = values.new_zeros((), dtype=torch.float32)
    return largest_over(groups, maximum)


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
        scale = weights.scale_for(_maximum(rotated, call.input_groups), weights.LARGEST_CODE[kind])
        if len(inputs):
            layer, statistics = call.layer, weight.contents[2]
            with unobserved():
                scale = layer._input_scales.choose(scale, inputs, statistics, layer.training)
        codes = weights.encode(rotated / scale.view(1), kind)  # A vector makes the quotient fp32.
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
            largest, size = torch.finfo(fp8.dtype).max, weight.quantizer.rotation
            # The 1e-8 that other scales have added would swamp that of most gradients.
            scale = (_maximum(grad, call.output_groups) / largest).clamp(min=SMALLEST_SCALE)
            codes = (grad / scale.view(1)).clamp_(-largest, largest).to(fp8.dtype)
            dtype = call.dtype if size == 1 else torch.float32
        with torch.autocast(grad.device.type, enabled=False):
            if context.needs_input_grad[0] and fp8.of_input:
                rotated = scaled_product(codes, weight.codes.T, scale, weight.scales, dtype)
                of_input = rotate_quickly(rotated, size)
            elif context.needs_input_grad[0]:
                of_input = grad @ call.layer._as_linears(weight, grad.dtype)
            if context.needs_input_grad[1] and fp8.of_weight:
                rotated = scaled_product(codes.T, inputs.T, scale, input_scale / size, dtype)
                of_weight = rotate_quickly(rotated, size)
            elif context.needs_input_grad[1]:
                of_weight = inputs.T @ grad if call.layer._has_inputs_in_rows else grad.T @ inputs
        return of_input, of_weight, None


class QuantizedLayer(nn.Module):
    """A layer becomes one in place, and so keeps its hooks."""

    weight: Tensor
    bias: Tensor | None
    _fp8: Fp8Backward
    _input_scales: InputScales
    _declared_groups: Split  # Of a split that the weight's type does not show.
    _has_statistics = True
    _has_inputs_in_rows = False

    @property
    def input_scale(self) -> Tensor | None:
        """The running scale of the inputs, which evaluation uses. None if the scheme has none."""
        weight: Any = local_of(self.weight)
        return running_scale(weight.contents[2]) if self._has_statistics else None

    def forward(self, input: Tensor) -> Tensor:
        return self._uncompiled_forward(input) if self._has_statistics else self._forward(input)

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

    def _product(self, inputs: Tensor, weight: Tensor, dtype: torch.dtype, groups: Split) -> Tensor:
        if not isinstance(weight, QuantizedWeight):
            raise TypeError(
                "a quantized layer was given an ordinary weight: load it with load_state_dict and "
                "assign=False, or call dequantize_linears first"
            )
        outputs, width = weight.shape[::-1] if self._has_inputs_in_rows else weight.shape
        if inputs.shape[-1:] != (width,):
            raise ValueError(f"{weight.label} takes {width} inputs, not {tuple(inputs.shape)}")
        rows = inputs.flatten(0, -2) if inputs.ndim > 1 else inputs[None]
        if weight.quantizer._has_statistics:
            output = _Product.apply(rows, weight, _Call(self, dtype, *groups))
        else:
            output = StatelessProduct.apply(rows, weight, not self._has_inputs_in_rows, dtype)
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
