"""A small language model with a tied head, whole and cut into the stages of a pipeline."""

import copy
from functools import cache

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import sharded_optim as so
from tests.splitting import whole
from tests.training import adapted, device, flat, oracle, ours, rule, sharding, world

WORDS, WIDTH, LAYERS, MICRO = 41, 24, 4, 4


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 30), nn.Linear(30, WIDTH)
        self.mix = adapted(nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        return self.mix(x) + self.down(self.up(x).tanh())


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleDict({str(number): Layer() for number in range(LAYERS)})
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embed.weight
        self.autocasts = False

    def forward(self, x):
        with torch.autocast(x.device.type, torch.float16, self.autocasts, cache_enabled=False):
            x = self.embed(x) if self.embed else x
            for layer in self.layers.values():
                x = layer(x)
            return self.head(x) if self.head else x

    def stage(self, begin, end):
        part = copy.deepcopy(self)
        part.embed, part.head = (
            (part.embed if begin == 0 else None),
            (part.head if end == LAYERS else None),
        )
        part.layers = nn.ModuleDict(list(part.layers.items())[begin:end])
        return part


def tokens(step, replica):
    generator = torch.Generator().manual_seed(1000 * step + replica)
    return torch.randint(WORDS, (2, 2 * MICRO, 3), generator=generator).to(device())


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())


@cache
def grid(stages, tp):
    shape = stages, world() // (stages * tp), tp
    return init_device_mesh(device().type, shape, mesh_dim_names=("pp", "dp", "tp"))


class Pipelined:
    """Our optimizer on this rank's stages, beside an oracle on the whole model and all the data."""

    def __init__(
        self,
        stage,
        cuts=(0, 2, 4),
        layout="",
        model=None,
        clip=0.2,
        scales=False,
        groups=None,
        **options,
    ):
        self.twin = (model or Model()).to(device())
        self.twin.autocasts = scales and self.twin.embed.weight.dtype == torch.float32
        self.start, self.clip, self.steps = self.weights_of(self.twin, copied=True), clip, 0
        mesh = self.mesh = grid(2, 2 if "tp" in layout else 1)
        self.position, self.replica = mesh["pp"].get_local_rank(), mesh["dp"].get_local_rank()
        count = len(cuts) - 1
        numbers = range(self.position, count, 2)
        self.parts = [self.twin.stage(*cuts[number : number + 2]) for number in numbers]
        for part in self.parts:
            for layer in part.layers.values() if "tp" in layout else ():
                plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
                parallelize_module(layer, mesh["tp"], plan)
            if "fsdp" in layout:
                fully_shard(part, mesh=mesh["dp"])
        self.tied = self.parts[-1].head.weight if self.position else self.parts[0].embed.weight
        divided = {"whole_below": 0} if stage == 3 else {}
        self.sharding = sharding(
            stage, pipeline_group=mesh["pp"].get_group(), tied={"words": self.tied}, **divided
        )
        holder = self.parts[0] if len(self.parts) == 1 else nn.ModuleList(self.parts)
        settings, groups = (
            {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-5},
            groups or (lambda _: None),
        )
        self.opt = ours(
            holder, groups(holder), max_grad_norm=clip, sharding=self.sharding, **settings | options
        )
        self.oracle = oracle(self.twin, groups(self.twin), **settings)
        self.scaler = so.GradScaler(device(), init_scale=256.0, growth_interval=2, enabled=scales)
        self.stages = [
            PipelineStage(part, number, count, device(), group=mesh["pp"].get_group())
            for part, number in zip(self.parts, numbers, strict=True)
        ]
        kind = Schedule1F1B if count == 2 else ScheduleInterleaved1F1B
        self.schedule = kind(
            self.stages[0] if count == 2 else self.stages,
            MICRO,
            loss_fn=lambda logits, targets: self.scaler.scale(loss_of(logits, targets)),
        )

    def backward(self):
        self.steps += 1
        inputs, targets = tokens(self.steps, self.replica)
        self.schedule.step(target=targets) if self.position else self.schedule.step(inputs)

    def step(self):
        self.scaler.step(self.opt)
        self.scaler.update()
        self.opt.zero_grad()

    def follow(self, scale=1.0):
        """The oracle takes the step that was just taken. Returns its norm."""
        replicas = self.mesh["dp"].size()
        for replica in range(replicas):
            for inputs, targets in zip(
                *(x.chunk(MICRO) for x in tokens(self.steps, replica)), strict=True
            ):
                (loss_of(self.twin(inputs), targets) * scale).backward()
        for param in self.twin.parameters():
            param.grad /= scale * MICRO * replicas
        norm = nn.utils.clip_grad_norm_(self.twin.parameters(), torch.inf)
        assert self.clip is None or norm > self.clip, "the clip does not bite"
        for param in self.twin.parameters() if self.clip else ():
            param.grad *= self.clip / norm
        self.oracle.step(), self.oracle.zero_grad()
        return norm

    def train(self, steps, tolerance=1e-5):
        for _ in range(steps):
            scale = self.scaler.get_scale()
            self.backward(), self.step()
            norm = self.follow(scale)
            if rule() == "lion":
                own = self.weights_of(*self.parts)
                twins = dict(self.twin.named_parameters(remove_duplicate=False))
                self.oracle.settle_ties(twins.values(), [own.get(n, p) for n, p in twins.items()])
            torch.testing.assert_close(self.opt.grad_norm, norm, rtol=tolerance, atol=0)
        return self

    def weights_of(self, *modules, copied=False):
        named = (pair for each in modules for pair in each.named_parameters(remove_duplicate=False))
        return {name: whole(param).clone() if copied else whole(param) for name, param in named}

    def check(self, tolerance=1e-5):
        own = self.weights_of(*self.parts)
        theirs, start = (
            flat(map(each.get, own)) for each in (self.weights_of(self.twin), self.start)
        )
        error = (flat(own.values()) - theirs).norm() / (theirs - start).norm()
        assert error < tolerance, f"off by {error:.1e} of the distance moved"
        return error.item()
