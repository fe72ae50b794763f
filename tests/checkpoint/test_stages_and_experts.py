"""One checkpoint holds all stages and experts, and loads under other layouts."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded_optim as so
from tests import mixtures, staging
from tests.mixtures import Divided, Mixture
from tests.staging import Model, Pipelined
from tests.training import RULES, flat, ours, rank, under_rule


def continue_from(earlier, run):
    run.twin, run.oracle, run.start = earlier.twin, earlier.oracle, earlier.start
    run.steps = earlier.steps
    return run


def alone():
    return so.Sharding(group=[dist.new_group([each]) for each in range(4)][rank()])


def under_other_cuts(folder, layout):
    first = Pipelined(2).train(2)
    so.save(folder, first.parts[0], first.opt, extra=rank(), background=True).result()
    second = continue_from(first, Pipelined(1, (0, 1, 2, 3, 4), model=Model(seed=1), lr=0.5))
    assert so.load(folder, second.parts, second.opt) == rank()
    second.train(1).check()
    so.save(folder, second.parts, second.opt)
    third = continue_from(second, Pipelined(0, (0, 3, 4), layout, model=Model(seed=2)))
    so.load(folder, third.parts[0], third.opt)
    third.train(1).check()
    so.save(folder, third.parts[0], third.opt)

    whole = Model(seed=3)
    opt = ours(whole, max_grad_norm=third.clip, sharding=alone())
    so.load(folder, whole, opt)
    third.steps += 1
    for replica in range(replicas := third.mesh["dp"].size()):
        inputs, targets = staging.tokens(third.steps, replica)
        (staging.loss_of(whole(inputs), targets) / replicas).backward()
    opt.step(), third.follow()
    third.parts = [whole]
    third.check()


@pytest.mark.parametrize("layout", ["", "tp", "fsdp"])
@pytest.mark.parametrize("rule", [rule for rule in (*RULES, "shard") if rule != "lion"])
@pytest.mark.sampled(1, at_most=3)
def test_stages_load_under_another_cut_and_unsplit(ranks, rule, layout, tmp_path):
    ranks(4, under_rule, rule, under_other_cuts, tmp_path, layout)


def by_layer(model):
    """A rate for each layer, so that each stage has groups of its own."""
    groups = {}
    for name, param in model.named_parameters():
        depth = int(name.split(".")[1]) + 1 if "layers" in name else 0
        groups.setdefault(depth, {"params": [], "lr": 0.01 / (1 + depth)})["params"].append(param)
    return list(groups.values())


def with_a_group_for_each_layer(folder):
    first = Pipelined(1, groups=by_layer).train(1)
    for param in first.parts[0].parameters():
        first.opt.state[param]["note"] = first.position
    so.save(folder, first.parts[0], first.opt)
    second = continue_from(first, Pipelined(1, (0, 1, 4), model=Model(seed=1), groups=by_layer))
    for group in second.opt.param_groups:
        group["lr"] = 1.0
    so.load(folder, second.parts[0], second.opt)
    for name, layer in second.parts[0].layers.items():
        assert second.opt.state[layer.up.bias]["note"] == (int(name) >= 2)
    second.train(1).check()
    merged = Pipelined(1)
    with pytest.raises(ValueError, match="saved with different options"):
        so.load(folder, merged.parts[0], merged.opt)


def test_groups_are_matched_by_their_parameters(ranks, tmp_path):
    ranks(4, with_a_group_for_each_layer, tmp_path)


def with_names_of_their_own(folder):
    pp = staging.grid(2, 1)["pp"].get_group()

    def build(seed, *depths):
        torch.manual_seed(seed + pp.rank())
        model = nn.Sequential(*(nn.Linear(3, 3) for _ in range(depths[pp.rank()])))
        return model, so.AdamW(model.parameters(), sharding=so.Sharding(pipeline_group=pp))

    saved, opt = build(0, 3, 1)
    so.save(folder, saved, opt)
    model, opt = build(2, 3, 1)
    so.load(folder, model, opt)
    assert torch.equal(flat(model.parameters()), flat(saved.parameters()))
    with pytest.raises(ValueError, match=r"'1\.weight \(on stage 1 of 2\)'.*as the whole model"):
        so.load(folder, *build(2, 1, 3))


def test_stages_with_clashing_names_load_only_as_they_were_cut(ranks, tmp_path):
    ranks(4, with_names_of_their_own, tmp_path)


def resharded(folder, kind):
    first = Divided(kind, 2).train(3)
    so.save(folder, first.model, first.opt)
    for stage, ep in ((1, 2), (3, 2), (2, 4), (0, 1)):
        run = Divided(kind, stage, ep, model=Mixture(kind, seed=1), lr=0.5)
        if kind == "renumbered" and ep != 2:
            before = flat(run.model.parameters())
            with pytest.raises(ValueError, match=r"'experts\.0\.weight.*only in the layout"):
                so.load(folder, run.model, run.opt)
            assert torch.equal(flat(run.model.parameters()), before)
            continue
        so.load(folder, run.model, run.opt)
        first = continue_from(first, run).train(2)
        run.check()
        so.save(folder, run.model, run.opt)


@pytest.mark.parametrize("kind", ["named", "renumbered", "dtensor"])
@pytest.mark.parametrize("rule", [*RULES, "shard"])
@pytest.mark.sampled(1, at_most=3)
def test_experts_reshard_where_they_can_be_told_apart(ranks, rule, kind, tmp_path):
    ranks(4, under_rule, rule, resharded, tmp_path, kind)


def with_buffers_and_frozen_experts(folder):
    mesh = mixtures.grid(2, 1)[0]["ep"]

    def build(seed):
        torch.manual_seed(seed + mesh.get_local_rank())
        model = nn.ModuleDict({"dense": nn.Linear(3, 3), "expert": nn.BatchNorm1d(3)})
        for tensor in (*model.expert.parameters(), model.expert.running_mean):
            tensor.requires_grad_(False).normal_()
        for param in model.expert.parameters():
            param.allreduce = False
        shard = so.Sharding(expert_group=mesh.get_group())
        return model, so.AdamW(model.dense.parameters(), sharding=shard)

    saved, opt = build(0)
    so.save(folder, saved, opt)
    model, opt = build(2)
    so.load(folder, model, opt)
    assert torch.equal(flat(model.state_dict().values()), flat(saved.state_dict().values()))


def test_what_no_optimizer_holds_of_an_expert_stays_its_own(ranks, tmp_path):
    ranks(4, with_buffers_and_frozen_experts, tmp_path)


def write_tiny_mixture(folder):
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8, "head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3MoeConfig(vocab_size=32, num_experts=4, num_experts_per_tok=2, **sizes, **counts)
    if rank() == 0:
        Qwen3MoeForCausalLM(config).save_pretrained(folder)


def transformers_mixture(folder, names_the_group):
    from transformers import Qwen3MoeForCausalLM
    from transformers.distributed import DistributedConfig

    options = {"lr": 0.01, "eps": 1e-5}

    def build(ep):
        split = DistributedConfig(fsdp_size=4, ep_size=ep)
        model = Qwen3MoeForCausalLM.from_pretrained(
            folder / "model", distributed_config=split
        ).train()
        mesh = model.model.layers[0].mlp.experts.down_proj.device_mesh
        shard = so.Sharding(expert_group=mesh.get_group("ep")) if names_the_group else None
        return model, so.AdamW(model.parameters(), max_grad_norm=0.05, sharding=shard, **options)

    def loss(model, step, source):
        tokens = staging.tokens(step, source)[0] % 32
        return model(tokens, labels=tokens).loss

    twin = Qwen3MoeForCausalLM.from_pretrained(folder / "model").train()
    start, oracle = copy.deepcopy(twin), torch.optim.AdamW(twin.parameters(), **options)
    model, opt = build(2)
    for step in range(5):
        overflows = step == 1
        (loss(model, step, rank()) * (torch.inf if overflows and rank() == 3 else 1)).backward()
        opt.step(), opt.zero_grad()
        if not overflows:
            sum(loss(twin, step, source) / 4 for source in range(4)).backward()
            norm = nn.utils.clip_grad_norm_(twin.parameters(), torch.inf)
            assert norm > 0.05, "the clip does not bite"
            torch._foreach_mul_([param.grad for param in twin.parameters()], 0.05 / norm)
            oracle.step(), oracle.zero_grad()
            torch.testing.assert_close(opt.grad_norm, norm, rtol=1e-5, atol=0)
        if step == 2:
            so.save(folder / "checkpoint", model, opt)
            model, opt = build(4)
            so.load(folder / "checkpoint", model, opt)
    own, theirs = flat(param.full_tensor() for param in model.parameters()), flat(twin.parameters())
    assert opt.skipped_steps == 1
    assert (own - theirs).norm() < 1e-5 * (theirs - flat(start.parameters())).norm()


@pytest.mark.parametrize("names_the_group", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_transformers_own_expert_parallelism_resumes(ranks, names_the_group, tmp_path):
    ranks(4, write_tiny_mixture, tmp_path / "model")
    ranks(4, transformers_mixture, tmp_path, names_the_group)
