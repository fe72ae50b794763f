"""The real DeepSpeed writes checkpoints and trains on. We resume them, and must follow it."""

import argparse
import copy
import os
import re
import shutil
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn

import sharded_optim as so
from sharded_optim.cli.main import main
from sharded_optim.integrations import deepspeed as inside
from tests.integrations.inside_deepspeed import with_deepspeed
from tests.integrations.test_dropin import start
from tests.training import device, rank, world

BATCH, BEFORE, AFTER = 12, 5, 10
# Where ranks' gradients happen to cancel, Adam magnifies their rounding by 1 / eps.
ADAM = {"lr": 0.01, "eps": 1e-5, "weight_decay": 0.1, "torch_adam": True}
SCHEDULE = {"warmup_num_steps": 8, "total_num_steps": 30, "warmup_max_lr": [0.02, 0.01]}
BF16 = {"enabled": True}
FP16 = {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 4}
FP32_SUMS = {"grad_accum_dtype": "fp32"}


class Model(nn.Module):
    """It has tied, frozen and transposed tensors, and some with fewer elements than ranks."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        sizes = (13, 37), (37, 37), (37, 37), (37, 37), (37, 1)
        self.layers = nn.ModuleList(nn.Linear(*size) for size in sizes)
        self.layers[2].weight = self.layers[1].weight
        self.layers[3].requires_grad_(False)
        self.register_buffer("mixing", torch.randn(13, 13).t() / 4)
        self.register_buffer("count", torch.tensor(seed))

    def forward(self, x):
        x = (x @ self.mixing.float()).to(self.layers[0].weight.dtype)
        for layer in self.layers:
            x = layer(x.tanh())
        return x.float()


def groups_of(model):
    params = list(model.parameters())
    return [
        {"params": [p for p in params if p.dim() == 2]},
        {"params": [p for p in params if p.dim() == 1], "weight_decay": 0.0},
    ]


def config(stage, zero=None, **keys):
    return {
        "train_batch_size": BATCH,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "log_level": "error",
        "optimizer": {"type": "AdamW", "params": ADAM},
        "scheduler": {"type": "WarmupDecayLR", "params": SCHEDULE},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 900, **(zero or {})},
        **keys,
    }


def train(engine, steps, overflows_at=None):
    """Returns the loss over all ranks, the rates and the loss scale of each step."""
    log = []
    for step in range(engine.global_steps, engine.global_steps + steps):
        inputs, total = torch.randn(2, BATCH // 2, 13, generator=torch.manual_seed(step)), 0
        for x in inputs.to(device()).chunk(world(), dim=1)[rank()]:
            loss = 3 * (engine(x) - x[:, :1].sin()).square().mean()
            engine.backward(loss * (torch.inf if step == overflows_at else 1))
            engine.step()
            total += loss.detach() / (2 * world())
        if world() > 1:
            dist.all_reduce(total)
        log.append([total.item(), *engine.get_lr(), getattr(engine.optimizer, "cur_scale", 1)])
    return torch.tensor(log, dtype=torch.float64)


def full_values(engine, helpers):
    """By the helpers of `deepspeed.utils`, or by ours."""
    trained = {name: p for name, p in engine.module.named_parameters() if p.requires_grad}
    values = {name: helpers.safe_get_full_fp32_param(p).clone() for name, p in trained.items()}
    for key in ("exp_avg", "exp_avg_sq"):
        for name, param in trained.items():
            values[f"{name} {key}"] = helpers.safe_get_full_optimizer_state(param, key).clone()
    return {name: value.float().cpu() for name, value in values.items()}


class Case(NamedTuple):
    config: dict
    is_universal: bool = False
    compares_state: bool = True  # Not where DeepSpeed's own helpers go wrong, or it is no Adam.


def to_universal(root):
    from deepspeed.checkpoint import ds_to_universal

    flags = {"num_extract_workers": 1, "num_merge_workers": 1, "keep_temp_folder": False}
    folder = root / (root / "latest").read_text()
    paths = {"input_folder": str(folder), "output_folder": f"{folder}_universal"}
    ds_to_universal.main(
        argparse.Namespace(**flags, **paths, strict=True, inject_missing_state=True)
    )
    shutil.rmtree(folder)
    (root / "latest").unlink()


def run_deepspeed(case, root):
    import deepspeed

    model, is_fp16 = Model(0), "fp16" in case.config
    accelerator = deepspeed.get_accelerator()
    with mock.patch.object(accelerator, "is_fp16_supported", lambda: True):
        engine, *_ = deepspeed.initialize(
            model=model, model_parameters=groups_of(model), config=copy.deepcopy(case.config)
        )
    train(engine, BEFORE, overflows_at=2 if is_fp16 else None)
    engine.save_checkpoint(root, client_state={"epoch": 7})
    if relink := getattr(engine.optimizer, "_relink_hp_params_optimizer_state", None):
        relink()  # Without it, DeepSpeed's helpers find the state of the first group only.
    values = full_values(engine, deepspeed.utils) if case.compares_state else None
    log = train(engine, AFTER, overflows_at=BEFORE if is_fp16 else None)
    engine.destroy()
    if case.is_universal and rank() == 0:
        to_universal(root)
    return values, log


def engine_for(settings, model=None):
    model = Model(1) if model is None else model
    return start(settings, model, model_parameters=groups_of(model))[0]


def resume(case, root, values, expected, stage):
    settings, is_fp16 = copy.deepcopy(case.config), "fp16" in case.config
    settings["zero_optimization"]["stage"] = stage
    engine = engine_for(settings)
    assert engine.load_checkpoint(root)[1] == {"epoch": 7}
    counters = engine.global_steps, engine.global_samples, engine.skipped_steps
    assert counters == (BEFORE, BEFORE * BATCH, is_fp16) and engine.module.count == 0
    if values is not None:
        # A master midway between two bf16 values may give up its last bit to keep its weight.
        rtol = 2**-23 if "bf16" in settings else 0
        torch.testing.assert_close(full_values(engine, so), values, rtol=rtol, atol=0)
    log = train(engine, AFTER, overflows_at=BEFORE if is_fp16 else None)
    torch.testing.assert_close(log[:, 1:], expected[:, 1:], rtol=1e-12, atol=0)
    return (log[:, 0] / expected[:, 0] - 1).abs().max().item()


@pytest.fixture(scope="module")
def written(ranks, tmp_path_factory):
    """Returns a case's folder, with the state that was saved and the log of the steps after it."""
    done = {}

    def write(name):
        if name not in done:
            root = tmp_path_factory.mktemp("deepspeed")
            done[name] = root, *ranks(2, with_deepspeed, run_deepspeed, CASES[name], root)[0]
        return done[name]

    return write


SUB_GROUPS = {"sub_group_size": 300, "stage3_param_persistence_threshold": 10}
ROUND_ROBIN = {"round_robin_gradients": True}
SGD = {"type": "SGD", "params": {"momentum": 0.9, "dampening": 0.5}}
CASES = {
    "stage 1": Case(config(1)),
    "stage 2": Case(config(2)),
    "stage 3": Case(config(3, SUB_GROUPS)),
    "universal 2": Case(config(2), is_universal=True),
    "universal 3": Case(config(3, SUB_GROUPS), is_universal=True),
    "round robin": Case(config(2, ROUND_ROBIN), compares_state=False),
    "aligned": Case(config(2, {"parameter_alignment": True, **ROUND_ROBIN})),
    "elastic": Case(config(2, {"elastic_checkpoint": True})),
    "no zip": Case(config(2, checkpoint={"checkpoint_serialization": False})),
    "sgd": Case(config(1, optimizer=SGD, zero_allow_untested_optimizer=True), False, False),
    "bf16 1": Case(config(1, bf16=BF16, data_types=FP32_SUMS)),  # DeepSpeed's BF16_Optimizer.
    "bf16 2": Case(config(2, bf16=BF16)),
    "bf16 3": Case(config(3, bf16=BF16)),
    "bf16 universal": Case(config(2, bf16=BF16), is_universal=True),
    "fp16 2": Case(config(2, fp16=FP16)),
    "fp16 3": Case(config(3, fp16=FP16)),
    "fp16 universal": Case(config(1, fp16=FP16), is_universal=True),
}
RESUMED = list(CASES)
QUICK = "stage 1", "stage 2", "stage 3", "universal 2", "round robin", "bf16 2", "fp16 2"
CASES["scrambled"] = Case(config(2, ROUND_ROBIN), is_universal=True, compares_state=False)
CASES["stage 0"] = Case(config(0), compares_state=False)


def cases(names):
    return [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", cases(RESUMED))
@pytest.mark.sampled(1, at_most=4)
def test_training_goes_on_as_under_deepspeed_on_other_ranks(ranks, written, name):
    case, saved = CASES[name], written(name)
    stage = case.config["zero_optimization"]["stage"]
    errors = [resume(case, *saved, stage), *ranks(3, resume, case, *saved, stage)]
    print(f"{name}: losses differ by {errors[0]:.1e} on 1 rank, and {errors[1]:.1e} on 3")
    # In 16 bits, ranks round other partial sums. There the state is what is compared exactly.
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(name[:4])
    assert max(errors) < (1e-5 if dtype is None else 4 * torch.finfo(dtype).eps)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "stage"), [("stage 3", 1), ("stage 1", 3)])
def test_the_stage_may_change(ranks, written, name, stage):
    assert max(ranks(2, resume, CASES[name], *written(name), stage)) < 1e-5


@pytest.mark.parametrize("name", ["stage 2", "stage 3"])
def test_load_takes_groups_with_and_without_what_deepspeed_drops(written, name):
    root, values, _ = written(name)
    for keeps_frozen in (True, False):
        model = Model(1)
        first, second = groups_of(model)
        for group in () if keeps_frozen else (first, second):
            group["params"] = [param for param in reversed(group["params"]) if param.requires_grad]
        optimizer = so.AdamW([first, {"params": [], "lr": 7.0}, second])
        assert so.load(root / f"global_step{BEFORE}", model, optimizer)["epoch"] == 7
        loaded = full_values(argparse.Namespace(module=model), so)
        torch.testing.assert_close(loaded, values, rtol=0, atol=0)
        options = [(group["weight_decay"], group["eps"]) for group in optimizer.param_groups]
        assert options[::2] == [(0.1, 1e-5), (0, 1e-5)] and optimizer.param_groups[1]["lr"] == 7
        assert torch.equal(model.layers[3].weight, Model(0).layers[3].weight)


def test_another_rule_or_other_groups_are_refused(written):
    root, model = written("stage 2")[0], Model(1)
    with pytest.raises(ValueError, match="holds the state of adam, not of lion"):
        so.load(root, model, so.Lion(groups_of(model)))
    with pytest.raises(ValueError, match=r"'layers\.0\.bias' was saved in group 1"):
        so.load(root, model, so.AdamW(model.parameters()))
    with pytest.raises(ValueError, match=r"'layers\.3\.weight' was saved in no group"):
        so.load(root, model, so.AdamW(groups_of(model.requires_grad_())))


def refuse(root, message):
    engine = engine_for(config(2))
    train(engine, 1)
    before = full_values(engine, so)
    with pytest.raises(ValueError, match=message):
        engine.load_checkpoint(root)
    torch.testing.assert_close(full_values(engine, so), before, rtol=0, atol=0)
    train(engine, 1)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def cut_short(path):
    os.truncate(path, path.stat().st_size - 100)


SHARD = "zero_pp_rank_%d_mp_rank_00_optim_states.pt"


@pytest.mark.parametrize(
    ("name", "file", "damage", "message"),
    [
        ("stage 1", SHARD % 0, os.unlink, "is missing"),
        ("stage 2", SHARD % 1, os.unlink, "is missing"),
        ("stage 2", "mp_rank_00_model_states.pt", os.unlink, "is missing"),
        ("stage 3", "zero_pp_rank_1_mp_rank_00_model_states.pt", os.unlink, "is missing"),
        ("universal 2", "zero/layers.4.bias/exp_avg.pt", os.unlink, "is missing"),
        ("universal 2", "zero/layers.4.bias/step.pt", os.unlink, "is missing"),
        ("stage 3", SHARD % 1, flip_a_bit, "was altered"),
        ("stage 2", SHARD % 1, cut_short, "is damaged"),
        pytest.param("no zip", SHARD % 1, cut_short, "is damaged", marks=pytest.mark.slow),
    ],
)
def test_a_bad_file_is_named_before_anything_changes(
    ranks, written, name, file, damage, message, tmp_path
):
    shutil.copytree(written(name)[0], tmp_path, dirs_exist_ok=True)
    damage(next(tmp_path.glob(f"*/{file}")))
    ranks(2, refuse, tmp_path, f"{re.escape(file)} {message}")


def test_shards_of_a_split_model_are_refused(written, tmp_path):
    shutil.copytree(written("stage 1")[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / f"global_step{BEFORE}/mp_rank_01_model_states.pt").touch()
    refuse(tmp_path, "convert it with DeepSpeed's ds_to_universal.py")


def test_what_the_converter_scrambled_is_refused(written):
    refuse(written("scrambled")[0], "mixes up the parameters of a run with round_robin_gradients")


def test_without_the_state_the_weights_still_load(written, tmp_path):
    root, values, _ = written("stage 2")
    shutil.copytree(root, tmp_path, dirs_exist_ok=True)
    for shard in tmp_path.glob("*/*_optim_states.pt"):
        shard.unlink()
    for folder, reason in ((tmp_path, SHARD % 0), (written("stage 0")[0], "at stage 0")):
        refuse(folder, f"only its weights can be read, because .*{reason}")
        engine = engine_for(config(1))
        engine.load_checkpoint(folder, load_optimizer_states=False)
        assert engine.global_steps == BEFORE
        for name, param in engine.module.layers[:3].named_parameters("layers"):
            torch.testing.assert_close(param.detach().cpu(), values[name])


def save_our_rule_without_frozen_weights(stage, root):
    model = Model(0)
    engine = inside.initialize(
        model=model, model_parameters=groups_of(model), config=config(stage)
    )[0]
    train(engine, BEFORE)
    engine.save_checkpoint(root / "whole")
    engine.save_checkpoint(root, exclude_frozen_parameters=True)
    engine.destroy()


@pytest.mark.slow
@pytest.mark.parametrize("stage", [2, 3])
def test_our_rules_inside_deepspeed_give_their_weights(ranks, written, stage, tmp_path):
    ranks(2, with_deepspeed, save_our_rule_without_frozen_weights, stage, tmp_path)
    refuse(tmp_path / "whole", r"sharded_optim\.integrations\.deepspeed wrote it")
    engine, values = engine_for(config(1)), written("stage 2")[1]
    with pytest.raises(ValueError, match=r"the model has 'layers\.3\.weight'"):
        engine.load_checkpoint(tmp_path, load_module_only=True)
    engine.load_checkpoint(tmp_path, load_module_only=True, load_module_strict=False)
    for name, param in engine.module.layers[:3].named_parameters("layers"):
        torch.testing.assert_close(param.detach().cpu(), values[name])


@pytest.mark.parametrize("name", cases(["bf16 2", "bf16 3", "universal 3"]))
def test_inspect_and_export(written, name, tmp_path, capsys):
    root, values, _ = written(name)
    assert not main(["inspect", str(root)])
    assert re.search(rf"of DeepSpeed 0\.(.|\n)*2 group.*\nstep +{BEFORE},", capsys.readouterr().out)

    assert not main(["export", str(root), str(tmp_path), "--optimizer", str(tmp_path / "adamw.pt")])
    (model := Model(1)).load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(
        model.layers[3].weight, Model(0).layers[3].weight, atol=0, rtol=2**-8
    )
    groups = [[p for p in group["params"] if p.requires_grad] for group in groups_of(model)]
    optimizer = torch.optim.AdamW([{"params": params} for params in groups])
    optimizer.load_state_dict(torch.load(tmp_path / "adamw.pt"))
    for key, param in model.named_parameters():
        if param.requires_grad:
            assert torch.equal(param, values[key]) and optimizer.state[param]["step"] == BEFORE
            assert torch.equal(optimizer.state[param]["exp_avg_sq"], values[f"{key} exp_avg_sq"])
