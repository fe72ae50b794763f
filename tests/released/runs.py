"""Small training runs, written with public names only, so that a release can run its own.

Gradients are exact in every dtype, so a run does not depend on the machine's matrix products.
"""

from itertools import cycle, product
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import sharded_optim as so

SAVED_AFTER, LAST_STEP = 3, 6
_OPTIONS = {"lr": 0.01, "weight_decay": 0.1}
_RULES = {
    "adamw": lambda model, **options: so.AdamW(model.parameters(), **options),
    "amsgrad": lambda model, **options: so.Adam(model.parameters(), amsgrad=True, **options),
    "lamb": lambda model, **options: so.Lamb(model.parameters(), **options),
    "adam-mini": so.AdamMini,
    "lora-pro": lambda model, **options: _lora_pro(model, "full", options),
    "lora-pro-factor": lambda model, **options: _lora_pro(model, "factor", options),
}
_LATER_RULES = {
    "lion": lambda model, **options: so.Lion(model.parameters(), **options),
    "sgd": lambda model, **options: so.SGD(model.parameters(), momentum=0.9, **options),
    "muon": lambda model, **options: _muon(model, options),
    "averaged": lambda model, **options: so.AdamW(model.parameters(), ema_decay=0.5, **options),
    "shard": lambda model, **options: so.shard(torch.optim.RMSprop, model.parameters(), **options),
}
_MOMENTS = "fp32", "bf16", "fp16", "fp8", "int8"
_MASTERS = [
    (torch.float32, "auto"),
    *((torch.bfloat16, name) for name in ("remainder", "fp32", "remainder8", "fp16", "none")),
    (torch.float16, "fp32"),
]
_COMPAT = "FusedAdam", "CerebrasAdamW", "CerebrasAdam", "NpuFusedLamb"


class Run(NamedTuple):
    rule: str
    moments: str = "fp32"
    dtype: torch.dtype = torch.float32
    master: str = "auto"
    scheme: str | None = None
    hadamard: int | None = None
    group_size: int | None = None  # None leaves it at the default.

    @property
    def name(self):
        return "-".join(str(part).removeprefix("torch.") for part in self if part)

    def model(self):
        model = Model()
        if self.scheme:
            options = {"group_size": self.group_size} if self.group_size else {}
            so.quantize_linears(model, self.scheme, self.hadamard, include=["layer"], **options)
        return model.to(self.dtype)

    def optimizer(self, model):
        options = {**_OPTIONS, "sharding": so.Sharding()}
        if self.rule in _COMPAT:
            return getattr(so.compat, self.rule)(model.parameters(), **options)
        precision = so.Precision(self.moments, self.moments, self.master)
        return (_RULES | _LATER_RULES)[self.rule](model, precision=precision, **options)


_FIRST_RUNS = [
    *(
        Run(rule, moments, *master)
        for (rule, moments), master in zip(product(_RULES, _MOMENTS), cycle(_MASTERS))
    ),
    *(
        Run(rule, moments, scheme=scheme, hadamard=hadamard)
        for (scheme, hadamard), rule, moments in zip(
            product(("a8w8", "a8w4", "fp8"), (None, 8)), _RULES, cycle(_MOMENTS)
        )
    ),
    Run("adamw", dtype=torch.float64),
    *map(Run, _COMPAT),
]
_SECOND_RUNS = [
    *map(Run, ("adamw", *_LATER_RULES)),
    Run("lion", "int8", torch.bfloat16, "remainder8"),
    Run("sgd", "fp8", torch.float16, "fp32"),
    Run("muon", "bf16"),
    Run("shard", dtype=torch.bfloat16),
    Run("adamw", scheme="a8w8"),
    Run("adamw", "int8", torch.bfloat16, "remainder8", "a8w4", 8),
    Run("shard", scheme="fp8"),
    Run("lion", scheme="w8"),
    Run("averaged", scheme="w4"),
    Run("adamw", scheme="a8w8", group_size=16),
    Run("lamb", "bf16", torch.bfloat16, "remainder8", "a8w4", 4, 8),
    Run("sgd", master="fp16", scheme="fp8", group_size=8),
    Run("adam-mini", scheme="w4", group_size=4),
]
RUNS = {"67ad2f4": _FIRST_RUNS, "ae7b0e5": _SECOND_RUNS}


def pattern(shape, seed, levels=61):
    """Multiples of 1/32 with no simple structure."""
    index = torch.arange(torch.Size(shape).numel()) + 7 * seed
    return ((index * index * 13 + index * (seed + 3)) % levels - levels // 2).view(shape) / 32


class Model(nn.Module):
    """Its weight is large enough for two ranks to cut it, and for two blocks of scales."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 24)
        self.lora_a, self.lora_b = (
            nn.Parameter(torch.empty(2, 16)),
            nn.Parameter(torch.empty(24, 2)),
        )
        with torch.no_grad():
            for number, param in enumerate(self.parameters()):
                param.copy_(pattern(param.shape, 100 + number))

    def forward(self, step):
        dtype = self.lora_a.dtype
        outputs = self.layer(pattern((1, 16), step, 15).to(dtype)), self.lora_a, self.lora_b
        return sum((out * pattern(out.shape, 50 + step, 15).to(dtype)).sum() for out in outputs)


def _lora_pro(model, moments, options):
    pairs = [(model.lora_a, model.lora_b, 2.0)]
    return so.LoRAPro(pairs, params=model.parameters(), moments=moments, **options)


def _muon(model, options):
    matrix = model.layer.weight
    others = [param for param in model.parameters() if param is not matrix]
    groups = [{"params": [matrix], "use_muon": True}, {"params": others, "use_muon": False}]
    return so.Muon(groups, **options)


def train(model, opt, steps):
    """All ranks have the same gradients, so their number does not matter."""
    for step in steps:
        model(step).backward()
        opt.step()
        opt.zero_grad()


def snapshot(model, opt):
    """The weights' values and the whole state. Only rank 0's is whole."""
    opt.consolidate_state_dict(to=0)
    weights = {name: param.detach() + 0 for name, param in model.named_parameters()}
    is_first = not dist.is_initialized() or dist.get_rank() == 0
    return {"weights": weights, "optimizer": opt.state_dict()} if is_first else None
