"""Casts a model, moves it, makes its copies equal, and at stage 3 hands it to FSDP2."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim.config import Config
from sharded_optim.integrations.casting import cast
from sharded_optim.integrations.replicas import Replicas

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def place(
    model: nn.Module, config: Config, device: torch.device, replicas: Replicas
) -> dict[Tensor, Tensor]:
    """Returns the parameter that now stands for each of the model's old ones."""
    before = dict(model.named_parameters())
    offloads = config.offloads_parameters and device.type != "cpu"
    if isinstance(model, nn.parallel.DistributedDataParallel):
        raise ValueError("the engine averages gradients itself: pass the model without DDP")
    for name, param in before.items():
        if param.is_meta or hasattr(param, "device_mesh"):
            raise ValueError(
                f"{name!r} is a meta tensor or is split already: pass a whole model with its "
                "weights, or build an optimizer such as sharded_optim.AdamW on this one"
            )
        if hasattr(param, "ds_id"):
            raise ValueError(
                f"DeepSpeed has partitioned {name!r}: build the model outside deepspeed.zero.Init "
                "and without HfDeepSpeedConfig, or use sharded_optim.integrations.deepspeed"
            )
        if getattr(param, "allreduce", True) is False and replicas.world > 1:
            raise ValueError(
                f"{name!r} is marked as an expert that differs among ranks, and the engine would "
                "average them: give every rank all experts, and use stage 3 to shard them"
            )
        if offloads and param.dim() == 0:
            raise ValueError(
                f"{name!r} is a scalar, which FSDP2 cannot offload: give it the shape (1,), or "
                "leave out offload_param"
            )
    wide = cast(model, config, warns=replicas.rank == 0)
    replicas.equalize_model(model, device)
    sums_in_fp32 = config.dtype is not None and config.values.data_types.grad_accum_dtype == "fp32"
    if config.stage == 3 and (replicas.world > 1 or offloads):
        _shard(model, config, device, sums_in_fp32, wide)
    else:
        model.to(device)
        for param in model.parameters() if sums_in_fp32 else ():
            if param.requires_grad:
                param.grad_dtype = torch.float32
    after = dict(model.named_parameters())
    return {param: after[name] for name, param in before.items()}


def _shard(
    model: nn.Module, config: Config, device: torch.device, sums_in_fp32: bool, wide: set[Tensor]
) -> None:
    from torch.distributed import fsdp
    from torch.distributed.device_mesh import init_device_mesh

    if not dist.is_initialized():  # One GPU, for the sake of parameter offload.
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    # FSDP2 cannot cut a scalar, or mix types in a layer. The optimizer averages what is left whole.
    uncut = {param for param in model.parameters() if param.dim() == 0 or param in wide}
    for param in model.parameters():
        if param in uncut:
            param.data = param.data.to(device)
        else:
            # Shards collect gradients in their own type, so they are kept in fp32 for that.
            is_widened = sums_in_fp32 and param.requires_grad
            param.data = param.data.to(torch.float32 if is_widened else param.dtype).contiguous()
    policy = fsdp.MixedPrecisionPolicy(
        param_dtype=config.dtype if sums_in_fp32 else None,
        reduce_dtype=config.reduce_dtype or (torch.float32 if config.dtype else None),
        cast_forward_inputs=False,
    )
    options: dict[str, Any] = {
        "mesh": init_device_mesh(device.type, (dist.get_world_size(),)),
        "mp_policy": policy,
        "ignored_params": uncut,
        # The outermost module too, or a forward pass just before a step leaves it with old weights.
        "reshard_after_forward": True,
    }
    if config.offloads_parameters and device.type != "cpu":
        pin_memory = config.values.zero_optimization.offload_param.pin_memory
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory)
    uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))
    for layer in [*dict.fromkeys(_layers(model, uses)), model]:
        whole = {p for p in layer.parameters() if p in uses and p not in uncut}
        fsdp.fully_shard(layer, **options)
        # FSDP2 has moved these to the device and replaced them, and the script may still hold them.
        for param in whole:
            param.grad, param.data = None, param.data[:0].clone()
    if hasattr(model, "generate"):  # It may run an encoder or an inner model, and not the whole.
        fsdp.register_fsdp_forward_method(model, "generate")
    # Where torch has it, ranks may take different branches within a layer.
    if allow_unused := getattr(model, "set_reduce_scatter_unused_params", None):
        allow_unused(True)


def _layers(parent: nn.Module, uses: Counter[nn.Parameter]) -> Iterator[nn.Module]:
    """The modules that are gathered one at a time: the outermost members of lists and sequences.

    One that shares a weight with the rest of the model is gathered along with the rest.
    """
    for child in parent.children():
        own = Counter(param for _, param in child.named_parameters(remove_duplicate=False))
        is_member = isinstance(parent, nn.ModuleList | nn.Sequential)
        is_called = not isinstance(child, _CONTAINERS) and type(child).forward != nn.Module.forward
        if is_member and is_called and own and all(uses[p] == n for p, n in own.items()):
            yield child
        else:
            yield from _layers(child, uses)
