"""A model of awkward shapes, and its twin under plain torch on the whole batch."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import sharded_optim as so
from tests.oracles import FormulaAdamMini, FormulaLamb, FormulaLion, FormulaLoRAPro, FormulaMuon

STAGES = (0, 1, 2)
_rule = ["adamw"]


def rule():
    return _rule[-1]


def under_rule(name, scenario, *args):
    """Run a scenario with `ours` and `oracle` standing for this rule."""
    _rule.append(name)
    try:
        return scenario(*args)
    finally:
        _rule.pop()


def _as_model(source):
    return source if isinstance(source, nn.Module) else nn.ParameterList(source)


class Spec(NamedTuple):
    """How to build a rule and its oracle, each from a model, parameters and AdamW's options."""

    kind: type
    ours: Callable
    oracle: Callable


def _without(options, *names):
    return {key: value for key, value in options.items() if key not in names}


def _lions(options):
    return _without(options, "eps")


def _faster(options):
    """At Adam's rates the steps would be too short to tell from the weights' rounding."""
    return {**options, "lr": 5 * options.get("lr", 1e-3)}


def _sgds(options):
    return {"momentum": 0.9, "dampening": 0.2, **_faster(_lions(options))}


def _names(model):
    return {param: name for name, param in model.named_parameters()}


def _triples(model):
    return [(m.lora_a, m.lora_b, 0.5) for m in model.modules() if hasattr(m, "lora_a")]


def _lora_pro(moments):
    return Spec(
        so.LoRAPro,
        lambda model, p, o: so.LoRAPro(_triples(model), params=p, moments=moments, **o),
        lambda model, p, o: FormulaLoRAPro(p, _triples(model), moments, **o),
    )


def _muon(params, eps=1e-8, ns_dtype=torch.float32, **options):
    """These gradients have a low rank, and five steps would magnify their rounding 485 times."""
    options |= {"adamw": {"eps": eps}, "adamw_for": []}  # As the oracle, it takes every matrix.
    return so.Muon(list(params), ns_steps=2, ns_dtype=ns_dtype, **options)


SPECS = {
    "adamw": Spec(
        so.AdamW, lambda _, p, o: so.AdamW(p, **o), lambda _, p, o: torch.optim.AdamW(p, **o)
    ),
    "lamb": Spec(
        so.Lamb,
        lambda _, p, o: so.Lamb(p, **{"max_grad_norm": None, **o}),
        lambda _, p, o: FormulaLamb(p, **o),
    ),
    "adam-mini": Spec(
        so.AdamMini,
        lambda model, p, o: so.AdamMini(model, params=p, **o),
        lambda model, p, o: FormulaAdamMini(p, _names(model), **o),
    ),
    "lion": Spec(
        so.Lion,
        lambda _, p, o: so.Lion(p, **_lions(o)),
        lambda _, p, o: FormulaLion(p, **_lions(o)),
    ),
    "sgd": Spec(
        so.SGD,
        lambda _, p, o: so.SGD(p, **_sgds(o)),
        lambda _, p, o: torch.optim.SGD(p, **_sgds(o)),
    ),
    "lora-pro": _lora_pro("full"),
    "lora-pro-factor": _lora_pro("factor"),
    "muon": Spec(
        so.Muon,
        lambda _, p, o: _muon(p, **_faster(o)),
        lambda _, p, o: FormulaMuon(p, ns_steps=2, **_faster(o)),
    ),
}
RULES = tuple(SPECS)
# It has no formats and no offload, so only the scenarios that name it run it.
SPECS["shard"] = Spec(
    so.shard,
    lambda _, p, o: so.shard(torch.optim.NAdam, p, **o),
    lambda _, p, o: torch.optim.NAdam(p, **o),
)
# LoRA-Pro refuses parameters among which there is no pair.
PAIRLESS_RULES = tuple(name for name in RULES if SPECS[name].kind is not so.LoRAPro)
# A product's last bit depends on how many matrices share its batch, and so on the split. In float64
# that is lost in the cast, and splits can be compared bit for bit.
SPECS["muon-fp64"] = SPECS["muon"]._replace(
    ours=lambda _, p, o: _muon(p, ns_dtype=torch.float64, **_faster(o))
)
BITWISE_RULES = tuple("muon-fp64" if name == "muon" else name for name in PAIRLESS_RULES)


def _build(make, source, groups, amsgrad, options):
    model = _as_model(source)
    options = options | ({"amsgrad": amsgrad} if rule() == "adamw" else {})
    return make(model, model.parameters() if groups is None else groups, options)


def ours(source, groups=None, amsgrad=False, **options):
    """The current rule on a model, on `groups` of its parameters, or on a list of parameters."""
    return _build(SPECS[rule()].ours, source, groups, amsgrad, options)


def oracle(source, groups=None, amsgrad=False, **options):
    return _build(SPECS[rule()].oracle, source, groups, amsgrad, options)


def momentum_name(entry):
    """Under Muon it depends on the parameter, whose state `entry` is."""
    has_buffer = any(key.startswith("momentum_buffer") for key in entry)
    return "momentum_buffer" if has_buffer else "exp_avg"


def adapted(layer):
    """Under LoRA-Pro, the linear layer gets a pair of factors."""
    if SPECS[rule()].kind is so.LoRAPro:
        layer.lora_a = nn.Parameter(torch.randn(3, layer.in_features) * 0.3)
        layer.lora_b = nn.Parameter(torch.randn(layer.out_features, 3) * 0.3)
        layer.register_forward_hook(_add_adapter)
    return layer


def _add_adapter(layer, inputs, output):
    return output + 0.5 * inputs[0] @ layer.lora_a.T @ layer.lora_b.T


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def device():
    is_nccl = dist.is_initialized() and dist.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if is_nccl else torch.device("cpu")


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first = adapted(nn.Linear(13, 67))
        self.norm = nn.LayerNorm(67)
        self.middle = nn.Linear(67, 67)
        self.tied = nn.Linear(67, 67)
        self.tied.weight = self.middle.weight
        self.last = nn.Linear(67, 5)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        x = self.norm(self.first(x)).tanh()
        return self.last(self.tied(self.middle(x).tanh()).tanh()) * self.gain


def batch(step, source, width=13):
    generator = torch.Generator().manual_seed(1000 * step + source)
    return torch.randn(6, width, generator=generator).to(device())


def plain_loss(model, x, source):
    output = model(x.to(next(model.parameters()).dtype))
    return (output[:, :5].float() - x[:, :5].sin()).square().mean()


def sharding(stage, **options):
    """Buckets small enough that there are several, with cuts inside tensors."""
    return so.Sharding(stage=stage, **{"bucket_mb": 0.005, **options})


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def assert_same_on_all_ranks(values):
    if world() > 1:
        copies = [torch.empty_like(values) for _ in range(world())]
        dist.all_gather(copies, values)
        assert all(torch.equal(values, other) for other in copies), "replicas differ"


def assert_same_bits(first, second):
    """Of two nests of dicts, lists and tensors."""
    if isinstance(first, torch.Tensor):
        assert first.dtype == second.dtype and torch.equal(first, second)
    elif isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same_bits(first[key], second[key])
    elif isinstance(first, list | tuple):
        for mine, theirs in zip(first, second, strict=True):
            assert_same_bits(mine, theirs)
    else:
        assert first == second


def whole_state(opt):
    """The consolidated state dict, on every rank."""
    opt.consolidate_state_dict(to=world() - 1)
    box = [copy.deepcopy(opt.state_dict()) if rank() == world() - 1 else None]
    if world() > 1:
        dist.broadcast_object_list(box, src=world() - 1)
    return box[0]


class Twins:
    """Our optimizer on this rank's data, beside an oracle on the data of all ranks."""

    def __init__(self, stage, model=None, groups=None, clip=None, shard=None, **options):
        self.model = (model or Net()).to(device())
        self.twin = copy.deepcopy(self.model)
        self.start = flat(self.model.parameters())
        self.clip = clip
        groups = groups or (lambda model: model.parameters())
        # Where ranks' gradients happen to cancel, Adam magnifies their rounding by 1 / eps.
        settings = {"lr": 0.01, "weight_decay": 0.1, "eps": options.pop("eps", 1e-5)}
        settings["amsgrad"] = options.pop("amsgrad", False)
        self.opt = ours(
            self.model,
            groups(self.model),
            max_grad_norm=clip,
            sharding=sharding(stage, **(shard or {})),
            **settings,
            **options,
        )
        self.oracle = oracle(self.twin, groups(self.twin), **settings)
        self.batches = 0

    def backward(self, loss=plain_loss):
        self.batches += 1
        loss(self.model, batch(self.batches, rank()), rank()).backward()
        for source in range(world()):
            (loss(self.twin, batch(self.batches, source), source) / world()).backward()

    def step(self):
        params = [param for group in self.oracle.param_groups for param in group["params"]]
        grads = [param.grad for param in params if param.grad is not None]
        norm = flat(grads).norm()
        if self.clip is not None:
            assert norm > self.clip, "the clip does not bite"
            for grad in grads:
                grad *= self.clip / norm
        self.opt.step()
        self.oracle.step()
        if rule() == "lion":
            self.oracle.settle_ties(self.twin.parameters(), self.model.parameters())
        torch.testing.assert_close(self.opt.grad_norm.double(), norm, rtol=1e-5, atol=0)

    def zero_grad(self, set_to_none=True):
        self.opt.zero_grad(set_to_none)
        self.oracle.zero_grad(set_to_none)

    def train(self, steps, loss=plain_loss):
        for _ in range(steps):
            self.backward(loss)
            self.step()
            self.zero_grad()
        return self

    def check(self):
        mine, theirs = flat(self.model.parameters()), flat(self.twin.parameters())
        error = (mine - theirs).norm() / (theirs - self.start).norm()
        assert error < 1e-5, f"off by {error:.1e} of the distance moved"
        assert_same_on_all_ranks(mine)
        return error.item()
