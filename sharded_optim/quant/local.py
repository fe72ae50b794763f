"""The products that need nothing from other ranks: of layers with groups, and weight-only ones."""

from __future__ import annotations

from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from sharded_optim.formats import weights
from sharded_optim.quant import coding
from sharded_optim.quant.schemes import Scheme, rotate_quickly, scheme_named


# An operator, since torch.compile would otherwise keep forward's dequantized weight for backward.
@torch.library.custom_op("sharded_optim::product", mutates_args=())
def product(
    left: Tensor,
    codes: Tensor,
    scales: Tensor,
    name: str,
    transposes: bool,
    is_forward: bool,
    dtype: torch.dtype,
) -> Tensor:
    """`left` times the weight, or times its transpose. Going forward, the scheme rounds `left`."""
    scheme = scheme_named(name)
    assert scheme is not None
    kernels = _triton_kernels(left.device) if left.numel() and codes.numel() else None
    with torch.autocast(left.device.type, enabled=False):
        if is_forward and scheme.input_kind is not None:
            left = rotate_quickly(left.float(), scheme.rotation) if scheme.rotation > 1 else left
            if kernels and transposes and kernels.has_product(scheme):
                return kernels.grouped_product(left, codes, scales, scheme, dtype)
            left = _rounded(left, scheme)
        if kernels and kernels.has_decoder(scheme):
            weight = kernels.decode(codes, scales, scheme, dtype)
        else:
            weight = coding.decode(scheme, codes, scales).to(dtype)
        return left.to(dtype) @ (weight.T if transposes else weight)


@product.register_fake
def _shape_of_product(
    left: Tensor,
    codes: Tensor,
    scales: Tensor,
    name: str,
    transposes: bool,
    is_forward: bool,
    dtype: torch.dtype,
) -> Tensor:
    scheme = scheme_named(name)
    assert scheme is not None
    width = codes.shape[0] if transposes else codes.shape[1] * scheme.packing
    return left.new_empty(left.shape[0], width, dtype=dtype)


@cache
def _triton_kernels(device: torch.device) -> Any:
    """None where plain torch has to do. Triton has no int8 products before NVIDIA's Ampere."""
    is_supported = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    if not (is_supported and find_spec("triton")):
        return None
    from sharded_optim.quant import triton_products

    return triton_products


def _rounded(rotated: Tensor, scheme: Scheme) -> Tensor:
    """The values of the inputs' codes, rotated back. Each group of a token has its own scale."""
    assert scheme.input_kind is not None
    groups = rotated.reshape(-1, scheme.group_size).float()
    scales = weights.group_scales(groups, scheme.input_kind)[:, None]
    levels = groups / scales
    if scheme.input_kind == weights.CodeKind.FP8:
        levels = weights.encode(levels, scheme.input_kind).float()
    else:
        levels.round_()
    values = levels.mul_(scales / scheme.rotation)
    return rotate_quickly(values, scheme.rotation).view(rotated.shape)


class LocalProduct(torch.autograd.Function):
    """Rounding counts as the identity. No wide copy of the weight is kept for backward."""

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Any, transposes: bool, dtype: torch.dtype
    ) -> Tensor:
        # Saving it too has autograd check its version, but hooks may give back only its values.
        context.weight, context.transposes = weight, transposes
        context.save_for_backward(weight, inputs.to(dtype) if weight.requires_grad else None)
        name = weight.quantizer.name
        return product(inputs, weight._codes, weight._scales, name, transposes, True, dtype)

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:  # type: ignore[override]
        weight, transposes, (_, inputs) = context.weight, context.transposes, context.saved_tensors
        of_input = of_weight = None
        if context.needs_input_grad[0]:
            operands = grad, weight._codes, weight._scales, weight.quantizer.name
            of_input = product(*operands, not transposes, False, grad.dtype)
        if context.needs_input_grad[1]:
            with torch.autocast(grad.device.type, enabled=False):
                of_weight = grad.T @ inputs if transposes else inputs.T @ grad
        return of_input, of_weight, None, None
