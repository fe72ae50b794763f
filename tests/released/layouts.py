"""Runs on two ranks whose checkpoints hold more than one optimizer of one whole model."""

import torch.distributed as dist
from torch import nn

import sharded_optim as so
from tests.released.runs import Model


class Layout:
    def __init__(self, model, *optimizers):
        self.model, self.optimizers, self.part = model, optimizers, {}

    def train(self, steps):
        for step in steps:
            for part in self.model.modules():
                if isinstance(part, Model):
                    part(step + dist.get_rank()).backward()
            for opt in self.optimizers:
                opt.step(), opt.zero_grad()

    def save(self, folder):
        so.save(folder, self.model, self.optimizers, **self.part)

    def load(self, folder):
        so.load(folder, self.model, self.optimizers, **self.part)

    def weights(self):
        named = ((name, param.detach()) for name, param in self.model.named_parameters())
        return {name: getattr(t, "full_tensor", t.clone)() + 0 for name, t in named}


class Stage3(Layout):
    def __init__(self, model):
        zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
        config = {"train_batch_size": 2, "zero_optimization": zero}
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01}}
        self.engine = so.initialize(model=model, config=config)[0]
        super().__init__(model)

    def train(self, steps):
        for step in steps:
            self.engine.backward(self.engine(step + dist.get_rank()))
            self.engine.step()

    def save(self, folder):
        self.engine.save_checkpoint(folder)

    def load(self, folder):
        self.engine.load_checkpoint(folder)


def quantized(scheme):
    return so.quantize_linears(Model(), scheme, include=["layer"])


def several_optimizers():
    model = quantized("a8w8")
    factors = so.Lion([model.lora_a, model.lora_b], 0.01)
    return Layout(model, so.AdamW(model.layer.parameters(), 0.01), factors)


def pipeline():
    model = nn.ModuleDict({f"stage{dist.get_rank()}": Model()})
    sharding = so.Sharding(pipeline_group=dist.group.WORLD)
    return Layout(model, so.AdamW(model.parameters(), 0.01, sharding=sharding))


def experts():
    expert = Model()
    for param in expert.parameters():
        param.allreduce = False
    model = nn.ModuleDict({"dense": Model(), f"expert{dist.get_rank()}": expert})
    sharding = so.Sharding(expert_group=dist.group.WORLD)
    return Layout(model, so.AdamW(model.parameters(), 0.01, sharding=sharding))


def adapter():
    """As `ShardedTrainer` saves it: without the frozen base."""
    model = quantized("a8w8")
    model.layer.requires_grad_(False)
    layout = Layout(model, so.AdamW([model.lora_a, model.lora_b], 0.01))
    layout.part = {"only": "optimizer"}
    layout.weights = lambda: {"a": model.lora_a.detach() + 0, "b": model.lora_b.detach() + 0}
    return layout


LAYOUTS = {
    "several-optimizers": several_optimizers,
    "pipeline": pipeline,
    "experts": experts,
    "adapter": adapter,
    "stage-3": lambda: Stage3(Model()),
    "stage-3-a8w4": lambda: Stage3(quantized("a8w4")),
    "stage-3-fp8": lambda: Stage3(quantized("fp8")),
}
