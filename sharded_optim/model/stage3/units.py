"""Cuts a model into FSDP2's units, and lets a script call and differentiate it as before."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp as torch_fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from sharded_optim._torch import fsdp_patches as fsdp
from sharded_optim._torch.dtensor_patches import patch_dtensors
from sharded_optim._torch.tensors import tree_map_only
from sharded_optim.model import whole_weights
from sharded_optim.model.placement import Placement
from sharded_optim.model.stage3.gathering import set_data
from sharded_optim.model.stage3.save_pretrained import save_whole_weights

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def shard(
    model: nn.Module, placement: Placement, mesh: DeviceMesh | None, wide: set[Tensor]
) -> None:
    """Shards the model over `mesh`, or else over all ranks.

    Parameters on the meta device stay there. Those in `wide` are left whole.
    """
    device, sums_in_fp32 = placement.device, placement.sums_in_fp32
    if not dist.is_initialized():  # One GPU, for the sake of parameter offload.
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    patch_dtensors(dim := whole_weights.STAGE_3_DIM, set_data)
    mesh = mesh or init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=(dim,))
    # FSDP2 cannot cut a scalar, or mix types in a layer. The optimizer averages what is left whole.
    uncut = {param for param in model.parameters() if param.dim() == 0 or param in wide}
    plain = {param for param in model.parameters() if not hasattr(param, "device_mesh")}
    for param in plain:
        if param not in uncut:
            # Shards collect gradients in their own type, so they are kept in fp32 for that.
            is_widened = sums_in_fp32 and param.requires_grad
            param.data = param.data.to(torch.float32 if is_widened else param.dtype).contiguous()
        elif not param.is_meta:
            param.data = param.data.to(device)
    is_fp64 = any(param.dtype == torch.float64 for param in model.parameters())
    policy = torch_fsdp.MixedPrecisionPolicy(
        param_dtype=placement.dtype if sums_in_fp32 else None,
        reduce_dtype=placement.sharding.reduce_dtype or (None if is_fp64 else torch.float32),
        cast_forward_inputs=False,
    )
    options: dict[str, Any] = {
        "mesh": mesh,
        "mp_policy": policy,
        "ignored_params": uncut,
        # The outermost module too, or a forward pass just before a step leaves it with old weights.
        "reshard_after_forward": True,
    }
    if placement.offloads_weights:
        options["offload_policy"] = torch_fsdp.CPUOffloadPolicy(placement.pins_weights)
    uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
    units = [*dict.fromkeys(_layers(model, uses)), model]
    for unit in units:
        whole = {name: p for name, p in unit.named_parameters() if p in plain and p not in uncut}
        torch_fsdp.fully_shard(unit, **options)
        for name, param in whole.items():
            _retire(param, unit.get_parameter(name))
    for unit in units:
        _adapt(unit, model)
    if hasattr(model, "generate"):  # It may run an encoder or an inner model, and not the whole.
        torch_fsdp.register_fsdp_forward_method(model, "generate")
    # Where torch has it, ranks may take different branches within a layer.
    if allow_unused := getattr(model, "set_reduce_scatter_unused_params", None):
        allow_unused(True)
    model.register_forward_hook(_explain_mixed_tensors, always_call=True)
    whole_weights.accept_on_load(model)
    save_whole_weights(model, placement.dtype)


def _layers(parent: nn.Module, uses: Counter[nn.Parameter]) -> Iterator[nn.Module]:
    """The modules that are gathered one at a time: the outermost members of lists and sequences.

    One that shares a weight with the rest of the model is gathered along with the rest.
    """
    for child in parent.children():
        own = Counter(param for _, param in child.named_parameters(remove_duplicate=False))
        is_member = isinstance(parent, nn.ModuleList | nn.Sequential)
        if is_member and _is_called(child) and own and all(uses[p] == n for p, n in own.items()):
            yield child
        else:
            yield from _layers(child, uses)


def _is_called(module: nn.Module) -> bool:
    return not isinstance(module, _CONTAINERS) and type(module).forward != nn.Module.forward


def _retire(old: nn.Parameter, new: Tensor) -> None:
    """FSDP2 has moved `old` to the device and replaced it, and the script may still hold it."""
    old.grad, old.data = None, old.data[:0].clone()
    fsdp.move_hooks(old, new)
    for name in ("register_hook", "register_post_accumulate_grad_hook"):
        vars(old)[name] = partial(getattr(Tensor, name), new)


def _adapt(unit: nn.Module, root: nn.Module) -> None:
    def before_backward() -> None:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "stage 3 frees each layer's weights after its backward pass, so that pass cannot "
                "be differentiated: for create_graph=True, as in a gradient penalty, use stage 2"
            )
        fsdp.pass_on_gradient_hooks(unit)

    fsdp.before_backward(unit, before_backward)
    fsdp.gather_outside_inference_mode(unit)
    if unit is not root and _is_called(root):  # The members of a mere container stay independent.
        fsdp.start_through(unit, root)
    shards = set(fsdp.shards_of(unit))
    for each in shards:
        fsdp.accept_direct_gradients(each)
    for module in unit.modules():
        names = [name for name, p in module.named_parameters(recurse=False) if p in shards]
        if names:
            fsdp.skip_idle_conversions(module)
        if names and module is not unit and _is_called(module):
            _gather_when_called_alone(module, names[0], unit)


def _gather_when_called_alone(module: nn.Module, name: str, unit: nn.Module) -> None:
    """A call such as `model.lm_head(x)` counts as one of the unit that has the module's weights."""
    is_alone = False

    def begin(module: nn.Module, args: Any, kwargs: Any) -> Any:
        nonlocal is_alone
        if whole_weights.is_shard(getattr(module, name, None)):
            is_alone = True
            return fsdp.begin_forward(unit, args, kwargs)
        return None

    def end(_: nn.Module, args: Any, output: Any) -> Any:
        nonlocal is_alone
        if is_alone:
            is_alone = False
            # It may be a view of the weights, which are about to be freed.
            return fsdp.end_forward(unit, args, tree_map_only(Tensor, _unaliased, output))
        return None

    module.register_forward_pre_hook(begin, prepend=True, with_kwargs=True)
    module.register_forward_hook(end, always_call=True)


def _unaliased(tensor: Tensor) -> Tensor:
    return tensor.clone() if fsdp.is_view(tensor) or isinstance(tensor, nn.Parameter) else tensor


def _explain_mixed_tensors(model: nn.Module, args: Any, output: Any) -> None:
    if output is None and (error := sys.exception()) is not None and "DTensor" in str(error):
        error.add_note(
            "At stage 3 a layer's weights are whole only while that layer is called: call it, or "
            "use the weight's full_tensor()."
        )
