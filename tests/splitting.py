"""One model, split in each of the ways that the optimizer supports."""

import copy
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.training import (
    adapted,
    assert_same_on_all_ranks,
    batch,
    device,
    flat,
    oracle,
    ours,
    plain_loss,
    rule,
    sharding,
    world,
)


class Block(nn.Module):
    """No number of ranks divides all of its sizes, and `gate` leaves some ranks nothing."""

    def __init__(self, seed=0, hidden=60):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm = adapted(nn.Linear(13, 37)), nn.LayerNorm(37)
        self.up, self.down = nn.Linear(37, hidden), nn.Linear(hidden, 37)
        self.last, self.gate = nn.Linear(37, 7), nn.Linear(37, 1)
        self.up.weight.data[:10] *= 10  # The parts of a tensor then have unlike norms.

    def forward(self, x):
        x = self.norm(self.first(x))
        x = x + self.down(self.up(x).tanh())
        return self.last(x) * self.gate(x).sigmoid()


@cache
def grid(outer, inner):
    return init_device_mesh(device().type, (outer, inner), mesh_dim_names=("dp", "tp"))


class _Sum(torch.autograd.Function):
    """Over a group: of the values going forward, or of the gradients going back."""

    @staticmethod
    def forward(context, x, group, is_forward):
        context.group, context.is_forward, x = group, is_forward, x.clone()
        if is_forward:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(context, grad):
        grad = grad.clone()
        if not context.is_forward:
            dist.all_reduce(grad, group=context.group)
        return grad, None, None


def split_by_hand(model, group):
    """As Megatron does, but with parts of unequal size."""
    edges = [0, *(8 + 16 * i for i in range(1, group.size())), model.up.out_features]
    begin, end = edges[group.rank() : group.rank() + 2]
    for layer, name, dim in (
        (model.up, "weight", 0),
        (model.up, "bias", 0),
        (model.down, "weight", 1),
    ):
        part = nn.Parameter(getattr(layer, name).detach().narrow(dim, begin, end - begin).clone())
        part.tensor_model_parallel, part.partition_dim, part.span = True, dim, slice(begin, end)
        setattr(layer, name, part)
    down = model.down
    model.up.register_forward_pre_hook(lambda _, inputs: _Sum.apply(inputs[0], group, False))
    down.forward = lambda x: _Sum.apply(x @ down.weight.T, group, True) + down.bias


def split(model, layout, tp, before_fsdp=None):
    """Returns this rank's number among the replicas, their count, and the options of Sharding."""
    mesh = grid(world() // tp, tp)
    replica, replicas = mesh["dp"].get_local_rank(), mesh["dp"].size()
    if "tp" in layout:
        plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
        parallelize_module(model, mesh["tp"], plan)
    if "megatron" in layout:
        split_by_hand(model, mesh["tp"].get_group())
    if before_fsdp:
        before_fsdp()
    if "fsdp" in layout or "hsdp" in layout:
        shards = mesh if "hsdp" in layout else mesh["dp"]
        ignored = set(model.norm.parameters()) if "plain" in layout else None
        fully_shard(model.up, mesh=shards)
        fully_shard(model, mesh=shards, ignored_params=ignored)
    if "hsdp" in layout:
        replica, replicas = dist.get_rank(), world()
    groups = {"group": mesh["dp"].get_group()} if "group" in layout else {}
    if "megatron" in layout:
        groups["model_group"] = mesh["tp"].get_group()
    return replica, replicas, groups


def whole(param, model_group=None):
    if isinstance(param, DTensor):
        return param.full_tensor().detach()
    if not hasattr(param, "span"):
        return param.detach()
    parts = [None] * model_group.size()
    dist.all_gather_object(parts, param.detach(), group=model_group)
    return torch.cat([part.to(param.device) for part in parts], param.partition_dim)


def part_of(values, param):
    """What this rank holds of a tensor that is shaped like the whole of `param`."""
    if isinstance(param, DTensor):
        everywhere = [torch.distributed.tensor.Replicate()] * param.device_mesh.ndim
        copies = DTensor.from_local(values, param.device_mesh, everywhere)
        return copies.redistribute(placements=param.placements)
    if hasattr(param, "span"):
        return values.movedim(param.partition_dim, 0)[param.span].movedim(0, param.partition_dim)
    return values


class SplitTwins:
    """Our optimizer on a split model, beside an oracle on the whole one and all of the data."""

    def __init__(self, layout, tp, stage, model=None, clip=None, shard=None, **options):
        self.model = (model or Block()).to(device())
        self.twin = copy.deepcopy(self.model)
        self.start, self.clip, self.batches = flat(self.twin.parameters()), clip, 0
        self.replica, self.replicas, self.groups = split(self.model, layout, tp)
        settings = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-5}
        self.options = settings | options | {"max_grad_norm": clip}
        self.options["sharding"] = sharding(stage, **self.groups, **(shard or {}))
        self.opt = ours(self.model, **self.options)
        self.oracle = oracle(self.twin, **settings)

    def backward(self):
        self.batches += 1
        plain_loss(self.model, batch(self.batches, self.replica), 0).backward()
        for source in range(self.replicas):
            (plain_loss(self.twin, batch(self.batches, source), 0) / self.replicas).backward()

    def train(self, steps, pieces=1):
        for _ in range(steps):
            for _ in range(pieces):
                self.backward()
            norm = flat(param.grad for param in self.twin.parameters()).norm()
            assert self.clip is None or norm > self.clip, "the clip does not bite"
            for param in self.twin.parameters() if self.clip else ():
                param.grad *= self.clip / norm
            for opt in (self.opt, self.oracle):
                opt.step(), opt.zero_grad()
            if rule() == "lion":
                self.oracle.settle_ties(self.twin.parameters(), self.weights())
            torch.testing.assert_close(self.opt.grad_norm.double(), norm, rtol=1e-5, atol=0)
            assert_same_on_all_ranks(self.opt.grad_norm)
        return self

    def weights(self):
        return [whole(param, self.groups.get("model_group")) for param in self.model.parameters()]

    def check(self):
        mine, theirs = flat(self.weights()), flat(self.twin.parameters())
        error = (mine - theirs).norm() / (theirs - self.start).norm()
        assert error < 1e-5, f"off by {error:.1e} of the distance moved"
        assert_same_on_all_ranks(mine)
        return error.item()
