"""A mixture of four experts, whole and divided among ranks in each way that scripts have."""

import copy
from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.splitting import whole
from tests.training import adapted, batch, device, flat, oracle, ours, rule, sharding, world

EXPERTS, WIDTH, ROWS = 4, 32, 6


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context, x, group):
        context.group = group
        dist.all_reduce(x := x.clone(), group=group)
        return x

    @staticmethod
    def backward(context, grad):
        dist.all_reduce(grad := grad.clone(), group=context.group)
        return grad, None


class Separate(nn.Module):
    """A module for each expert, under its number. torch 2.11 cannot shard a ModuleDict."""

    __getitem__, items = nn.Module.get_submodule, nn.Module.named_children

    def __init__(self):
        super().__init__()
        for number in range(EXPERTS):
            self.add_module(str(number), adapted(nn.Linear(WIDTH, WIDTH)))
        self.first = 0  # The expert that is called "0".

    def forward(self, x, routes):
        chosen = ((expert, routes == self.first + int(name)) for name, expert in self.items())
        return sum((expert(x) * rows[:, None] for expert, rows in chosen if rows.any()), 0 * x)


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.first = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 6), 0

    def forward(self, x, routes):
        local = self.weight.to_local() if isinstance(self.weight, DTensor) else self.weight
        chosen = ((n, routes == self.first + n) for n in range(len(local)))
        return sum((x @ local[n].T * rows[:, None] for n, rows in chosen if rows.any()), 0 * x)


class Mixture(nn.Module):
    def __init__(self, kind, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = adapted(nn.Linear(13, WIDTH))
        self.experts = Stacked() if kind == "dtensor" else Separate()
        self.up, self.down = nn.Linear(WIDTH, 20), nn.Linear(20, 5)
        self.group = None

    def forward(self, x, in_use):
        """Only the first `in_use` experts get tokens."""
        x, routes = self.first(x).tanh(), torch.arange(ROWS, device=x.device) % in_use
        if self.group is None:
            return self.down(self.up(x + self.experts(x, routes)).tanh())
        before, after = self.group.rank(), self.group.size() - 1 - self.group.rank()
        all_rows = _Sum.apply(nn.functional.pad(x, (0, 0, ROWS * before, ROWS * after)), self.group)
        mixed = _Sum.apply(self.experts(all_rows, routes.repeat(self.group.size())), self.group)
        return self.down(self.up(x + mixed[ROWS * before :][:ROWS]).tanh())


@cache
def grid(ep, tp):
    shape = world() // (ep * tp), ep, tp
    mesh = init_device_mesh(device().type, shape, mesh_dim_names=("edp", "ep", "tp"))
    return mesh, init_device_mesh(device().type, (world() // tp, tp), mesh_dim_names=("dp", "tp"))


def divide(model, kind, mesh):
    """Experts of the kind "named" keep their numbers, and "renumbered" ones start from 0."""
    count, experts = EXPERTS // mesh.size(), model.experts
    first, model.group = mesh.get_local_rank() * count, mesh.get_group()
    if kind == "dtensor":
        experts.weight = nn.Parameter(distribute_tensor(experts.weight.detach(), mesh, [Shard(0)]))
        experts.first = first
        return
    own = [experts[str(number)] for number in range(first, first + count)]
    for name, _ in list(experts.items()):
        delattr(experts, name)
    experts.first = first if kind == "renumbered" else 0
    for at, expert in enumerate(own):
        experts.add_module(str(first + at - experts.first), expert)
    for param in experts.parameters():
        param.allreduce = False


def experts_in_use(step, copy):
    """In some steps an expert, or all of a rank's, get tokens in one copy or in none."""
    return [(4, 4), (2, 2), (3, 2), (3, 4)][step % 4][copy % 2]


class Divided:
    """Our optimizer on this rank's experts, beside an oracle on all of them and all the data."""

    def __init__(self, kind, stage, ep=2, layout="", model=None, clip=0.1, **options):
        self.twin = (model or Mixture(kind)).to(device())
        self.model, self.clip, self.ep, self.steps = copy.deepcopy(self.twin), clip, ep, 0
        self.start = {name: param.detach().clone() for name, param in self.twin.named_parameters()}
        mesh, dense = grid(ep, 2 if "tp" in layout else 1)
        self.replica, self.replicas = dense["dp"].get_local_rank(), dense["dp"].size()
        divide(self.model, kind, mesh["ep"])
        self.uses_all = "fsdp-experts" in layout  # FSDP2 needs a gradient on every rank.
        if "tp" in layout:
            plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
            parallelize_module(self.model, dense["tp"], plan)
        if self.uses_all:
            fully_shard(self.model.experts, mesh=mesh["edp"])
        if "fsdp" in layout:
            ignored = None if self.uses_all else set(self.model.experts.parameters())
            fully_shard(self.model, mesh=dense["dp"], ignored_params=ignored)
        settings = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-5}
        divided = {"whole_below": 0} if stage == 3 else {}
        self.sharding = sharding(stage, expert_group=mesh["ep"].get_group(), **divided)
        self.opt = ours(
            self.model, max_grad_norm=clip, sharding=self.sharding, **settings | options
        )
        self.oracle = oracle(self.twin, **settings)

    def loss(self, model, source):
        x = batch(self.steps, source)
        in_use = EXPERTS if self.uses_all else experts_in_use(self.steps, source // self.ep)
        output = model(x.to(model.first.bias.dtype), in_use)
        return (output.float() - x[:, :5].sin()).square().mean()

    def backward(self):
        self.steps += 1
        self.loss(self.model, self.replica).backward()
        for source in range(self.replicas):
            (self.loss(self.twin, source) / self.replicas).backward()

    def train(self, steps, pieces=1):
        for _ in range(steps):
            for _ in range(pieces):
                self.backward()
            norm = nn.utils.clip_grad_norm_(self.twin.parameters(), torch.inf)
            assert self.clip is None or norm > self.clip, "the clip does not bite"
            for param in self.twin.parameters() if self.clip else ():
                param.grad = None if param.grad is None else param.grad * self.clip / norm
            for opt in (self.opt, self.oracle):
                opt.step(), opt.zero_grad()
            if rule() == "lion":
                own, twins = self.weights(), dict(self.twin.named_parameters())
                self.oracle.settle_ties(twins.values(), [own.get(n, p) for n, p in twins.items()])
            torch.testing.assert_close(self.opt.grad_norm, norm, rtol=1e-5, atol=0)
        return self

    def weights(self):
        """By their names in the whole model."""
        weights = {}
        for name, param in self.model.named_parameters():
            parts = name.split(".")
            if parts[0] == "experts" and parts[1].isdigit():
                parts[1] = str(int(parts[1]) + self.model.experts.first)
            weights[".".join(parts)] = whole(param)
        return weights

    def check(self):
        own = self.weights()
        theirs, start = (flat(map(each.get, own)) for each in (self.twin.state_dict(), self.start))
        error = (flat(own.values()) - theirs).norm() / (theirs - start).norm()
        assert error < 1e-5, f"off by {error:.1e} of the distance moved"
        return error.item()
