"""Spreads the model and each batch over the ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sharded_optim.cli.data.sequences import targets_in
from sharded_optim.cli.data.tokenizing import TokenRow
from sharded_optim.cli.errors import UsageError

# Each line is split together or not at all: those that widen, then the one that narrows.
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")


class Grid(NamedTuple):
    """Neighbouring ranks form one replica, since they exchange the most."""

    rank: int
    world: int
    tensor_parallel: int

    @property
    def replica(self) -> int:
        return self.rank // self.tensor_parallel

    @property
    def replicas(self) -> int:
        return self.world // self.tensor_parallel

    def pieces(self, rows: Sequence[TokenRow], count: int) -> list[tuple[list[TokenRow], float]]:
        """This replica's share, with each piece's part of the tokens that the loss is taken on.

        Every rank makes as many passes, so an empty piece becomes one that counts for 0.
        """
        count = min(count, -(-len(rows) // self.replicas))
        own = torch.arange(len(rows))[self.replica :: self.replicas]
        pieces = [[rows[number] for number in part.tolist()] for part in own.tensor_split(count)]
        total = sum(map(targets_in, rows))
        return [(piece or [rows[0]], sum(map(targets_in, piece)) / total) for piece in pieces]

    def any(self, flag: bool, device: torch.device) -> bool:
        return self.sum_over_replicas(torch.tensor(float(flag), device=device)) > 0

    def sum_over_replicas(self, value: Tensor) -> float:
        if self.world > 1:
            dist.all_reduce(value)
        return value.item() / self.tensor_parallel


def layers_to_split(model: Any, parts: int) -> dict[str, bool]:
    """Maps each layer's name to whether it is split by its inputs."""
    config = model.config
    layers: dict[str, bool] = {}
    heads = [getattr(config, key, None) for key in ("num_attention_heads", "num_key_value_heads")]
    splits_heads = all(count % parts == 0 for count in filter(None, heads))
    for prefix, module in model.named_modules():
        children = dict(module.named_children())
        weighted = {name for name, child in children.items() if list(child.parameters())}
        for names in (_ATTENTION, _MLP) if splits_heads else (_MLP,):
            is_plain = weighted == set(names) and all(type(children[n]) is nn.Linear for n in names)
            if is_plain and children[names[-1]].in_features % parts == 0:
                layers |= {f"{prefix}.{name}": name == names[-1] for name in names}
    if not layers:
        raise UsageError(
            f"--tensor-parallel {parts} finds nothing to split: it needs Llama's kind of attention "
            "or MLP, with sizes that it divides"
        )
    return layers


def split_layers(layers: dict[str, bool], grid: Grid, device: torch.device, model: Any) -> None:
    """Applies tensor parallelism to what `layers_to_split` found."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    shape = grid.replicas, grid.tensor_parallel
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicas", "parts"))
    plan: dict[str, parallel.ParallelStyle] = {
        name: parallel.RowwiseParallel() if by_inputs else parallel.ColwiseParallel()
        for name, by_inputs in layers.items()
    }
    parallel.parallelize_module(model, mesh["parts"], plan, src_data_rank=None)
