"""Muon against its formula and against torch's, whole and under every split."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import sharded_optim as so
from sharded_optim.optimizers.muon import rule, schedule
from sharded_optim.sharding.communicator import Communicator
from tests import mixtures
from tests.oracles import FormulaMuon, by_matrix, newton_schulz
from tests.simulated_nccl import on_simulated_nccl
from tests.splitting import Block, part_of, split, whole
from tests.training import assert_same_on_all_ranks, flat, sharding, world

OPTIONS = {"lr": 0.02, "weight_decay": 0.1}
all_hidden = partial(so.Muon, adamw_for=[])


def noise(shape, *seeds):
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(seeds) % 2**31))


def in_float64(model):
    return copy.deepcopy(model).double()


def error_of(weights, twin, start):
    theirs = flat(twin.parameters())
    return ((flat(weights) - theirs).norm() / (theirs - start).norm()).item()


def by_parts(sizes, x):
    return torch.cat([newton_schulz(part) for part in x.split(sizes)])


def under_a_split(layout, tp, stage):
    """Gradients are given and of full rank, so that five steps do not magnify their rounding."""
    model = Block()
    twin, start = in_float64(model), flat(model.parameters())
    replica, replicas, groups = split(model, layout, tp)
    cuts = {"first.weight": [20, 16, 1], "down.weight": [30, 7]} | (
        {} if groups else {"up.weight": 4}
    )
    opt = all_hidden(
        model, max_grad_norm=1.0, matrices=cuts, sharding=sharding(stage, **groups), **OPTIONS
    )
    special = {
        twin.get_parameter(name): partial(by_parts, 15 if cut == 4 else cut)
        for name, cut in cuts.items()
    }
    oracle = FormulaMuon(twin.parameters(), special, **OPTIONS)
    with mock.patch.object(schedule, "WAVE_ELEMENTS", 1000):
        for step in range(4):
            for number, (param, other) in enumerate(
                zip(model.parameters(), twin.parameters(), strict=True)
            ):
                grads = [noise(other.shape, step, number, source) for source in range(replicas)]
                other.grad = torch.stack(grads).double().mean(dim=0)
                param.grad = part_of(
                    other.grad.float() if "fsdp" in layout or "hsdp" in layout else grads[replica],
                    param,
                )
            torch._foreach_div_(
                [p.grad for p in twin.parameters()], flat(p.grad for p in twin.parameters()).norm()
            )
            opt.step(), oracle.step()
    weights = [whole(param, groups.get("model_group")) for param in model.parameters()]
    assert_same_on_all_ranks(flat(weights))
    return error_of(weights, twin, start)


@pytest.mark.parametrize(
    ("size", "layout", "tp", "stage"),
    [
        (1, "", 1, 1),
        *[(3, "", 1, stage) for stage in (0, 1, 2)],
        *[(3, "fsdp", 1, 1), (4, "hsdp", 2, 1), (4, "tp", 2, 2), (4, "tp", 4, 1)],
        *[(4, "tp+fsdp", 2, 1), (4, "megatron", 2, 1)],
    ],
)
def test_it_equals_the_float64_formula(ranks, size, layout, tp, stage):
    assert max(ranks(size, under_a_split, layout, tp, stage)) < 1e-5


def test_on_nccls_path(ranks):
    assert max(ranks(3, on_simulated_nccl, under_a_split, "", 1, 2)) < 1e-5


def stacked_experts(count, stage):
    """With 3 experts the ranks' shares are uneven, and with 1 a rank has none."""
    mesh = mixtures.grid(2, 1)[0]
    twin = nn.ParameterDict({"experts": noise((count, 24, 20), 0).double()})
    model, start = nn.ParameterDict({"experts": twin["experts"].float()}), flat(twin.parameters())
    model["experts"] = nn.Parameter(
        distribute_tensor(model["experts"].detach(), mesh["ep"], [Shard(0)])
    )
    opt = all_hidden(
        model, sharding=sharding(stage, expert_group=mesh["ep"].get_group()), **OPTIONS
    )
    oracle = FormulaMuon(twin.parameters(), **OPTIONS)
    with mock.patch.object(rule, "orthogonalize", wraps=rule.orthogonalize) as calls:
        for step in range(3):
            grads = [noise((count, 24, 20), step, source) for source in range(2)]
            twin["experts"].grad = sum(grads).double() / 4
            model["experts"].grad = part_of(grads[mesh["edp"].get_local_rank()], model["experts"])
            opt.step(), oracle.step()
    worked_on = sum(len(call.args[0]) for call in calls.mock_calls)
    return error_of([whole(model["experts"])], twin, start), worked_on


@pytest.mark.parametrize(("count", "stage"), [(4, 0), (3, 2), (1, 1)])
def test_each_expert_is_orthogonalised_once_in_the_job(ranks, count, stage):
    errors, worked_on = zip(*ranks(4, stacked_experts, count, stage), strict=True)
    assert max(errors) < 1e-5 and sum(worked_on) == 3 * count


def messages_for_whole_experts():
    model = nn.ParameterDict({"experts": torch.ones(2 * world(), 8, 6)})
    fully_shard(holder := nn.Sequential(model))
    opt = all_hidden(holder)
    for param in holder.parameters():
        param.grad = torch.ones_like(param)
    with mock.patch.object(Communicator, "start_messages") as start:
        opt.step()
    return start.call_count


def test_what_one_rank_holds_whole_does_not_travel(ranks):
    assert ranks(3, messages_for_whole_experts) == [0, 0, 0]


def train_matrices(kind, steps=4, perturbation=0.0, saved=None, **options):
    params = [nn.Parameter(noise(shape, 0, *shape)) for shape in ((48, 32), (32, 80), (40, 40))]
    opt = kind(params, lr=0.02, **options)
    if saved:
        opt.load_state_dict(copy.deepcopy(saved))
    start = flat(params)
    for step in range(steps):
        for param in params:
            wobble = 1 + perturbation * noise(param.shape, -1, step)
            param.grad = noise(param.shape, step, *param.shape) * wobble
        opt.step()
    return flat(params) - start, opt


@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "momentum": 0.8}]
)
def test_in_bf16_it_is_as_close_to_torch_as_torch_is_to_itself(options):
    theirs, _ = train_matrices(torch.optim.Muon, **options)
    perturbed, _ = train_matrices(torch.optim.Muon, perturbation=1e-4, **options)
    ours, _ = train_matrices(all_hidden, ns_dtype=torch.bfloat16, **options)
    assert (ours - theirs).norm() < (perturbed - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.parametrize("kinds", [(torch.optim.Muon, all_hidden), (all_hidden, torch.optim.Muon)])
def test_state_dicts_go_to_and_from_torch(kinds):
    saved = train_matrices(kinds[0], momentum=0.9)[1].state_dict()
    first, second = (train_matrices(kind, 2, saved=saved)[1] for kind in kinds)
    assert second.param_groups[0]["momentum"] == 0.9
    for ours, theirs in zip(first.state.values(), second.state.values(), strict=True):
        torch.testing.assert_close(ours["momentum_buffer"], theirs["momentum_buffer"])


def test_a_triple_for_each_step():
    triples = [(3.0, -3.2, 1.2), (2.0, -1.5, 0.5)]
    param = nn.Parameter(torch.zeros(6, 9, dtype=torch.float64))
    x = param.grad = noise((6, 9), 0).double()
    all_hidden([param], lr=1.0, ns_coefficients=triples, ns_steps=3).step()
    x = x / x.norm()
    for a, b, c in (*triples, triples[-1]):
        x = a * x + b * x @ x.T @ x + c * x @ x.T @ x @ x.T @ x
    torch.testing.assert_close(param.detach(), -x, rtol=1e-12, atol=1e-14)


class Conv1D(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(8, 24))


class Experts(nn.Module):
    is_transposed = True

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.zeros(3, 6, 10))


def layouts_of_matrices():
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {
            "image": nn.Conv2d(3, 40, 3, bias=False).to(memory_format=torch.channels_last),
            "sound": nn.Conv1d(4, 30, 3, bias=False),
            "upsample": nn.ConvTranspose2d(5, 30, 2, bias=False),
            "c_attn": Conv1D(),
            "experts": Experts(),
        }
    )
    twin, start = in_float64(model), flat(model.parameters())
    special = {
        twin.sound.weight: lambda x: newton_schulz(x.flatten(1)).view(x.shape),
        twin.upsample.weight: lambda x: by_matrix(x.transpose(0, 1).contiguous()).transpose(0, 1),
        twin.c_attn.weight: lambda x: by_parts([16, 4, 4], x.T).T,
        twin.experts.up: lambda x: by_matrix(x.mT).mT,
    }
    heads = {"n_heads": 4, "n_kv_heads": 1}
    opt = all_hidden(model, matrices={"c_attn.*": "qkv"}, sharding=sharding(1), **heads, **OPTIONS)
    oracle = FormulaMuon(twin.parameters(), special, **OPTIONS)
    for step in range(2):
        for param, other in zip(model.parameters(), twin.parameters(), strict=True):
            param.grad = noise(param.shape, step)
            other.grad = param.grad.double()
        opt.step(), oracle.step()
    return error_of(model.parameters(), twin, start)


def test_convolutions_transposed_layers_and_fused_attention(ranks):
    assert max(ranks(3, layouts_of_matrices)) < 1e-5


def rules_in_transformers_models():
    import transformers as hf

    sizes = {"vocab_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    gpt2 = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_positions=8, **sizes))
    mixture = hf.Qwen3MoeForCausalLM(
        hf.Qwen3MoeConfig(
            hidden_size=16,
            moe_intermediate_size=6,
            num_experts=3,
            head_dim=4,
            num_key_value_heads=1,
            **sizes,
        )
    )
    return [
        {
            name.split(".", 3)[-1]: its.matrices
            for name, its in opt.describe_rules().items()
            if its.rule == "muon"
        }
        for opt in (
            so.Muon(gpt2, matrices={"*c_attn.weight": "qkv"}),
            so.Muon(mixture, matrices={"*q_proj.weight": "heads", "*gate_up_proj": 2}),
        )
    ]


def test_embeddings_heads_and_routers_get_adamw(ranks):
    gpt2, mixture = ranks(1, rules_in_transformers_models)[0]
    assert gpt2 == {
        "attn.c_attn.weight": [(16, 16)] * 3,
        "attn.c_proj.weight": [(16, 16)],
        "mlp.c_fc.weight": [(64, 16)],
        "mlp.c_proj.weight": [(16, 64)],
    }
    assert mixture == {
        "self_attn.q_proj.weight": [(4, 16)] * 2,
        "self_attn.k_proj.weight": [(4, 16)],
        "self_attn.v_proj.weight": [(4, 16)],
        "self_attn.o_proj.weight": [(16, 8)],
        "mlp.experts.gate_up_proj": [(6, 16)] * 6,
        "mlp.experts.down_proj": [(16, 6)] * 3,
    }


def language_model(**ends):
    blocks = nn.ModuleList([nn.Linear(8, 32, bias=False), nn.Linear(32, 8, bias=False)])
    return nn.ModuleDict({**ends, "tok": nn.Embedding(50, 8), "blocks": blocks})


def orthogonalised(opt):
    return [name for name, its in opt.describe_rules().items() if its.rule == "muon"]


HIDDEN = ["blocks.0.weight", "blocks.1.weight"]


@pytest.mark.parametrize("lister", [nn.Module.parameters, nn.Module.named_parameters])
def test_parameters_stand_for_their_model_and_a_list_of_them_is_refused(lister):
    model = language_model(bag=nn.EmbeddingBag(9, 8), head=nn.Linear(8, 50))
    assert orthogonalised(so.Muon(lister(model))) == HIDDEN
    with pytest.raises(ValueError, match="without their model"):
        so.Muon(list(lister(model)))
    named = so.Muon(list(model.named_parameters()), adamw_for=["tok.*", "bag.*"])
    assert orthogonalised(named) == HIDDEN


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("out.weight", {"out": nn.Linear(8, 50)}),
        ("value.weight", {"value": nn.Linear(8, 1), "lm_head": nn.Linear(8, 50)}),
        ("mlp_head.0.weight", {"mlp_head": nn.Sequential(nn.Linear(8, 8))}),
        ("places.table", {"places": nn.ParameterDict({"table": torch.ones(8, 8)})}),
    ],
)
def test_what_may_be_an_embedding_or_a_head_must_be_settled(name, ends):
    model = language_model(**ends)
    with pytest.raises(ValueError, match=rf"cannot tell whether \['{name}'\]"):
        so.Muon(model)
    assert orthogonalised(so.Muon(model, adamw_for=[name])) == HIDDEN
    assert orthogonalised(so.Muon(model, adamw_for=[])) == [name, *HIDDEN]


def test_the_last_layer_of_a_plain_stack_is_not_taken_for_hidden():
    with pytest.raises(ValueError, match=r"whether \['1.weight'\]"):
        so.Muon(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 4)))


def test_groups_and_their_options():
    model = Block()
    groups = [
        {"params": model.first.parameters(), "lr": 0.3, "weight_decay": 0.0},
        {"params": model.up.parameters(), "use_muon": False, "eps": 0.5},
    ]
    opt = all_hidden(groups, lr=0.02, adamw={"lr": 0.001, "weight_decay": 0.2})
    opt.add_param_group({"params": model.down.parameters()})
    found = [
        [len(g["params"]), *map(g.get, ("use_muon", "lr", "weight_decay", "eps"))]
        for g in opt.param_groups
    ]
    assert found == [
        [1, True, 0.3, 0.0, 1e-7],
        [1, False, 0.001, 0.0, 1e-8],
        [2, False, 0.001, 0.2, 0.5],
        [1, True, 0.02, 0.1, 1e-7],
        [1, False, 0.001, 0.2, 1e-8],
    ]
    opt.param_groups[1]["use_muon"] = True
    with pytest.raises(RuntimeError, match="changed to another rule"):
        opt.step()


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"adamw_for": "last.weight"}, "must be a list of names"),
        ({"adamw_for": ["lats.weight"]}, r"adamw_for\[.*matches no parameter"),
        ({"ns_steps": 100}, "ns_steps"),
        ({"ns_coefficients": (1, 2)}, "three numbers"),
        ({"ns_coefficients": [(1, 2, 3)] * 6}, "has 6 triples"),
        ({"adjust_lr_fn": "spectral"}, "adjust_lr_fn"),
        ({"ns_dtype": torch.int8}, "ns_dtype"),
        ({"adamw": {"momentum": 0.9}}, "a key of adamw"),
        ({"adamw": {"betas": (0.9, 2)}}, "betas"),
        ({"matrices": {"nothing": 2}}, r"matrices\[.*matches no parameter"),
        ({"matrices": {"up.weight": 7}}, "does not divide"),
        ({"matrices": {"up.weight": [1, 2]}}, "60 outputs"),
        ({"matrices": {"up.weight": "rows"}}, "must be 'whole'"),
        (
            {"params": [{"params": [("b", nn.Parameter(torch.ones(3)))], "use_muon": True}]},
            "no matrix",
        ),
    ],
)
def test_bad_options_are_named(options, match):
    with pytest.raises(ValueError, match=match):
        all_hidden(Block(), **options)
