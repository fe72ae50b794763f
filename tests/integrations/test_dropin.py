"""The engine of `so.initialize`, against one process under plain torch."""

import argparse
import copy
import doctest
import subprocess
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist
from torch import nn

import sharded_optim as so
from sharded_optim.weights import is_divided
from tests.oracles import FormulaAdamMini, FormulaLamb
from tests.training import (
    Net,
    assert_same_on_all_ranks,
    batch,
    device,
    flat,
    plain_loss,
    rank,
    world,
)

EXAMPLES = sorted(Path(__file__).parents[2].glob("configs/*.json"))
# Where ranks' gradients happen to cancel, Adam magnifies their rounding by 1 / eps.
PARAMS = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-5}
WARMUP = {"type": "WarmupLR", "params": {"warmup_num_steps": 8, "warmup_min_lr": 0.001}}
FP16 = {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}
AUTO = {
    "train_micro_batch_size_per_gpu": 6,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "bf16.enabled": True,
    **{f"optimizer.params.{key}": v for key, v in {**PARAMS, "betas": (0.9, 0.99)}.items()},
    "scheduler.params.warmup_max_lr": 1e-3,
    "scheduler.params.warmup_num_steps": 0,
    "scheduler.params.total_num_steps": 10,
}


def config(stage, kind="AdamW", zero=None, **keys):
    if stage == 3:  # Or these small weights would stay whole.
        zero = {"stage3_param_persistence_threshold": 0, **(zero or {})}
    return {
        "train_micro_batch_size_per_gpu": 6,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1500, **(zero or {})},
        **({"optimizer": {"type": kind, "params": PARAMS}} if kind else {}),
        **keys,
    }


def start(settings, model=None, **arguments):
    # gloo ranks stay on the CPU on a machine with a GPU too.
    with mock.patch("sharded_optim.bootstrap.select_device", device):
        return so.initialize(model=Net() if model is None else model, config=settings, **arguments)


def train(engine, steps, loss=plain_loss):
    for _ in range(2 * steps):
        engine.backward(loss(engine, batch(engine.micro_steps, rank()), rank()))
        engine.step()
    return engine


def whole(model):
    return flat(p.detach().to(device()) for p in model.parameters())


def assert_trained_as(engine, twin, oracle, steps=3, scheduler=None, clip=None):
    origin = whole(twin)
    train(engine, steps)
    for number in range(2 * steps):
        for source in range(world()):
            (plain_loss(twin, batch(number, source), source) / (2 * world())).backward()
        if number % 2:
            if clip:
                assert nn.utils.clip_grad_norm_(twin.parameters(), clip) > clip
            oracle.step()
            twin.zero_grad()
            if scheduler:
                scheduler.step()
    error = (whole(engine) - whole(twin)).norm() / (whole(twin) - origin).norm()
    assert error < 1e-5, f"off by {error:.1e} of the distance moved"


def follow_rule(stage, kind, zero=None):
    twin = Net().to(device())
    if kind == "Lamb":
        groups = [{"params": twin.parameters(), "bounds": (0.01, 0.3)}]
        oracle = FormulaLamb(groups, variant="deepspeed", **PARAMS)
    elif kind == "AdamMini":
        names = {p: name for name, p in twin.named_parameters()}
        oracle = FormulaAdamMini(twin.parameters(), names, **PARAMS)
    else:
        oracle = torch.optim.AdamW(twin.parameters(), **PARAMS)
    model = Net(seed=rank())
    groups = [{"params": model.parameters(), **({"max_coeff": 0.3} if kind == "Lamb" else {})}]
    settings = config(stage, kind, zero, gradient_clipping=0.1)
    engine, *_ = start(settings, model, model_parameters=groups)
    is_sharded = stage == 3 and (world() > 1 or zero is not None)
    assert is_divided(model.first.weight) == is_sharded
    assert_trained_as(engine, twin, oracle, clip=0.1)


@pytest.mark.parametrize("kind", ["Adam", "Lamb", "AdamMini"])
@pytest.mark.parametrize("stage", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_each_rule_matches_one_process(ranks, stage, kind):
    ranks(2, follow_rule, stage, kind)


@pytest.mark.parametrize("stage", [0, 3])
def test_one_process_needs_no_launcher(stage):
    follow_rule(stage, "AdamW")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("stage", "zero"),
    [(2, None), (2, {"cpu_offload": True}), (3, {"offload_param": {"device": "cpu"}})],
)
def test_on_a_gpu(ranks, stage, zero):
    ranks(2, follow_rule, stage, "AdamW", zero, backend="nccl")


def bring_an_optimizer(stage, how):
    def groups(model):
        return [{"params": [model.gain], "lr": 0.02}, {"params": list(model.parameters())[1:]}]

    def ratio(param):
        return 0.5 if param is model.gain else 1.0

    model, twin = Net(), Net().to(device())
    kind = torch.optim.Adam if how == "coupled" else torch.optim.AdamW
    oracle = kind(groups(twin), **PARAMS)
    if how.startswith("ours"):
        own = {"sharding": so.Sharding(3)} if how == "ours at stage 3" else {}
        given = so.AdamW(groups(model), **PARAMS, lr_ratio=ratio, max_grad_norm=0.1, **own)
        oracle.param_groups[0]["lr"] = 0.01
    else:
        given = kind(groups(model), **PARAMS)
    first_group = given.param_groups[0]
    arguments = {"optimizer": given, "lr_scheduler": torch.optim.lr_scheduler.StepLR(given, 1, 0.5)}
    if how == "functions":
        arguments = {
            "model_parameters": groups(model),
            "optimizer": lambda params: kind(params, **PARAMS),
            "lr_scheduler": lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
        }
    settings = config(stage, None, gradient_clipping=5 if how == "ours" else 0.1)
    engine, optimizer, _, _ = start(settings, model, **arguments)
    assert how == "functions" or (optimizer is given and given.param_groups[0] is first_group)
    assert {p for g in optimizer.param_groups for p in g["params"]} == set(model.parameters())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*optimizer.step")
        scheduler = torch.optim.lr_scheduler.StepLR(oracle, 1, 0.5)
        assert_trained_as(engine, twin, oracle, scheduler=scheduler, clip=0.1)


@pytest.mark.parametrize("how", ["torch", "coupled", "ours", "ours at stage 3", "functions"])
@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_the_scripts_optimizer_and_scheduler_train_the_live_weights(ranks, stage, how):
    ranks(2, bring_an_optimizer, stage, how)


def test_our_optimizer_keeps_its_options_and_follows_a_cast():
    model = Net()
    given = so.AdamMini(model, blocks={"first.weight": "tensor"}, precision=so.Precision("int8"))
    engine, *_ = start(config(2, None, bf16={"enabled": True}), model, optimizer=given)
    before = whole(model)
    state = train(engine, 1).optimizer.state[model.first.weight]
    assert given.describe_blocks()["first.weight"].kind == "tensor"
    assert "exp_avg_codes" in state and model.gain.dtype == torch.bfloat16
    assert not torch.equal(whole(model), before)


def test_a_second_scheduler_is_refused():
    model, settings = Net(), config(1, scheduler=WARMUP)
    given = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(given, 1)
    for arguments in ({"lr_scheduler": scheduler}, {}):
        with pytest.raises(ValueError, match=r"scheduler: the config has one .* conflict"):
            start(settings, model, optimizer=given, **arguments)
    engine, optimizer, _, _ = start(settings, model)
    train(engine, 2)
    optimizer.param_groups[0]["lr"], before = 0.5, whole(model)
    with pytest.raises(RuntimeError, match=r"rate is 0\.5, and the config's scheduler had set"):
        train(engine, 1)
    assert torch.equal(whole(model), before)


def test_mistakes_leave_the_model_as_it_was():
    model, settings = Net(), config(3, bf16={"enabled": True})
    used = torch.optim.AdamW(model.parameters())
    plain_loss(model, batch(0, 0), 0).backward()
    used.step()
    before = copy.deepcopy(model.state_dict())
    for arguments, message in [
        ({"optimizer": pytorch_optimizer.Prodigy(model.parameters())}, "Prodigy"),
        ({"optimizer": used}, "has state already"),
        ({"lr_scheduler": torch.optim.lr_scheduler.StepLR(used, 1)}, "belongs to an optimizer"),
        ({"model_parameters": iter([])}, "model_parameters is empty"),
        ({"mesh_param": (1, 2)}, "mesh_param"),
        ({"args": argparse.Namespace(deepspeed_config="other.json")}, "give one config"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            start(settings, model, **arguments)
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_backward_pass_behind_the_engines_back_is_an_error():
    engine, *_ = start(config(1))
    with pytest.raises(RuntimeError, match=r"engine.backward\(loss\) was not called"):
        for _ in range(2):
            plain_loss(engine.module, batch(0, 0), 0).backward()
            engine.step()


def test_without_an_optimizer_the_engine_only_runs_the_model():
    settings = config(2, None, fp16={"enabled": True, "auto_cast": True})
    engine, *rest = start(None, args=argparse.Namespace(deepspeed_config=settings))
    assert rest == [None] * 3 and engine.first is engine.module.first
    with pytest.raises(RuntimeError, match="has no optimizer"):
        engine.backward(engine(batch(0, 0)).sum())


def drop_a_batch(stage):
    engine, *_ = start(config(stage))
    engine.backward(100 * plain_loss(engine, batch(9, rank()), rank()))
    engine.zero_grad()
    twin = Net().to(device())
    assert_trained_as(engine, twin, torch.optim.AdamW(twin.parameters(), **PARAMS))


@pytest.mark.parametrize("stage", range(4))
def test_zero_grad_drops_a_batch(ranks, stage):
    ranks(2, drop_a_batch, stage)


def overflow(stage):
    engine, _, _, scheduler = start(config(stage, fp16=FP16, scheduler=WARMUP))
    reference = train(start(config(stage, scheduler=WARMUP))[0], 1)
    train(engine, 1)
    assert engine.get_global_grad_norm() == pytest.approx(reference.get_global_grad_norm(), 1e-2)
    before = whole(engine)
    train(engine, 1, lambda *args: plain_loss(*args) * (1e9 if rank() == world() - 1 else 1))
    assert torch.equal(whole(engine), before)
    assert (engine.loss_scale, engine.skipped_steps, engine.global_steps) == (128, 1, 2)
    assert scheduler.last_batch_iteration == 0
    assert not torch.equal(whole(train(engine, 1)), before)


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_an_overflow_on_one_rank_skips_the_step_and_the_scheduler(ranks, stage):
    ranks(2, overflow, stage)


@pytest.mark.gpu
def test_an_overflow_on_a_gpu(ranks):
    ranks(1, overflow, 2, backend="nccl")


def sum_small_gradients(stage):
    settings = config(stage, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
    engine, *_ = start(settings, nn.Linear(4, 4, bias=False))
    for size in (1, 2**-10):  # bf16 cannot hold their sum.
        x = torch.full((4,), size, dtype=torch.bfloat16, device=device())
        engine.backward(engine(x).sum())
        engine.step()
    assert engine.get_global_grad_norm() == 2 * (1 + 2**-10)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_gradients_can_accumulate_in_fp32(ranks, stage):
    sum_small_gradients(stage)
    ranks(2, sum_small_gradients, stage)


def keep_buffers_equal(stage):
    torch.manual_seed(rank())
    model = nn.Sequential(nn.Linear(13, 8), nn.BatchNorm1d(8), nn.Linear(8, 5))
    model[0].requires_grad_(False)
    model.register_buffer("table", torch.rand(3).expand(2, 3), persistent=False)
    trained = model[1:].parameters()
    engine, *_ = start(config(stage, bf16={"enabled": True}), model, model_parameters=trained)
    train(engine, 2)
    assert model[1].running_mean.any() and model.table.dtype == torch.float32
    assert_same_on_all_ranks(torch.cat([flat(model.buffers()), whole(model)]))
    with pytest.raises(ValueError, match="ranks disagree on weight"):
        start(config(stage), nn.Linear(2 + rank(), 2))


@pytest.mark.parametrize("stage", [1, 3])
def test_buffers_and_frozen_weights_are_the_same_on_all_ranks(ranks, stage):
    ranks(2, keep_buffers_equal, stage)


def shard_a_transformer():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    shape = LlamaConfig(vocab_size=20, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    tokens = torch.arange(12, device=device()).view(2, 6) + rank()
    results = []
    for stage in (1, 3):
        torch.manual_seed(0)
        engine, *_ = start(config(stage), LlamaForCausalLM(shape))
        for _ in range(4):
            engine.backward(engine(tokens, labels=tokens).loss)
            with torch.no_grad():  # It must not leave old weights gathered over the step.
                engine(tokens)
            engine.step()
        results.append(engine(tokens).logits)
    assert all(map(is_divided, engine.parameters()))
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


def test_stage_3_leaves_no_old_weights_gathered(ranks):
    ranks(2, shard_a_transformer)


class Experts(nn.Module):
    def __init__(self, container):
        super().__init__()
        torch.manual_seed(0)
        layers = [nn.Linear(4, 4), nn.Linear(4, 4)]
        self.experts = container(layers if container is nn.ModuleList else [*torch.rand(2, 4)])

    def forward(self, x):
        expert = self.experts[rank()]
        return (expert(x) if callable(expert) else expert * x).sum()


def take_different_branches(container):
    def loss(engine, x, source):
        return engine(x[:, :4])

    engines = (train(start(config(stage), Experts(container))[0], 2, loss) for stage in (3, 2))
    torch.testing.assert_close(*map(whole, engines))


@pytest.mark.parametrize("container", [nn.ModuleList, nn.ParameterList])
def test_ranks_may_branch_at_stage_3(ranks, container):
    ranks(2, take_different_branches, container)


def use_an_mpu(stage):
    alone, _ = dist.new_subgroups(1)
    mpu = types.SimpleNamespace(
        get_data_parallel_group=lambda: alone, get_model_parallel_group=lambda: dist.group.WORLD
    )
    model = nn.Linear(2, 1, bias=False)
    model.weight.tensor_model_parallel, model.weight.partition_dim = True, 0
    nn.init.constant_(model.weight, rank())
    engine, _, loader, _ = start(config(stage), model, mpu=mpu, training_data=torch.ones(12, 2))
    assert engine.train_batch_size() == 12 and model.weight.eq(rank()).all()
    for x in loader:
        engine.backward(engine(x.to(device())).mean())
        engine.step()
    assert engine.get_global_grad_norm() == pytest.approx(2)  # Of four ones.


@pytest.mark.parametrize("stage", [1, 3])
def test_an_mpu_names_the_replicas(ranks, stage):
    ranks(2, use_an_mpu, stage)


def load_data():
    settings = config(1, dataloader_drop_last=True)
    _, _, loader, _ = start(settings, training_data=range(28), collate_fn=sorted)
    first = list(loader)
    loader.data_sampler.set_epoch(1)
    assert list(loader) != first
    return [item for items in first for item in items]


def test_the_loader_gives_each_rank_its_own_micro_batches(ranks):
    first, second = ranks(2, load_data)
    assert len(first) == len(second) == 12 and not set(first) & set(second)


def run_examples(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for path in EXAMPLES:
            engine = start(path, auto=AUTO)[0]
            losses = []
            for _ in range(10):
                losses.append(engine.backward(plain_loss(engine, batch(0, 0), 0)).item())
                engine.step()
            assert losses[-1] < losses[0] and engine.skipped_steps == 0, path.name


def test_every_example_trains(ranks, tmp_path):
    ranks(2, run_examples, tmp_path)
    assert (tmp_path / "offload").is_dir()


def test_the_docstring_runs():
    assert doctest.testmod(sys.modules[so.initialize.__module__]) == (0, 6)


def test_parsers_load_on_first_use_and_deepspeed_never():
    code = (
        "import sys, torch, sharded_optim as so\n"
        "assert not {'hjson', 'pydantic'} & set(sys.modules)\n"
        "sys.modules['deepspeed'] = None\n"
        "so.initialize(model=torch.nn.Linear(2, 2), config={'train_batch_size': 1})"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
