"""Files in DeepSpeed's layout that are written here, with what scripts put into them."""

import argparse
import os
import shutil
import subprocess
import sys
from collections import Counter, defaultdict, deque
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.checkpoint.deepspeed.archive import Archive
from sharded_optim.checkpoint.deepspeed.unpickling import restored
from tests.integrations.test_dropin import config, start


def write(folder, model, ranks=2, **client_state):
    """At stage 2, with each weight's double as its first moment and its square as its second."""
    named = dict(model.named_parameters())
    common = {"global_steps": 3, "dp_world_size": ranks, "module": model.state_dict()}
    common["param_shapes"] = [{name: param.shape for name, param in named.items()}]
    torch.save(common | client_state, folder / "mp_rank_00_model_states.pt")
    flat = torch.cat([param.detach().flatten() for param in named.values()])
    options = {"lr": np.float64(0.5), "betas": (0.9, 0.99), "eps": 1e-8, "weight_decay": 0}
    for rank, part in enumerate(flat.chunk(ranks)):
        state = {0: {"step": 3, "exp_avg": 2 * part, "exp_avg_sq": part.square()}}
        shard = {
            "partition_count": [ranks],
            "single_partition_of_fp32_groups": [part.clone()],
            "base_optimizer_state": {"state": state, "param_groups": [options]},
        }
        path = folder / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        torch.save({"optimizer_state_dict": shard}, path)


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_what_only_code_could_restore_is_not_run_and_raises_where_it_is_used(tmp_path):
    plain = {"best": np.float32(0.25), "seen": Counter("aab"), "dtype": torch.float16, "b": b"\xff"}
    args = argparse.Namespace(seed=1, call=MakesAFile(tmp_path / "made"))
    write(tmp_path, nn.Linear(3, 2), args=args, hooks=[print], **plain)
    model = nn.Linear(3, 2)
    extra = so.load(tmp_path, model, optimizer := so.AdamW(model.parameters()))
    assert plain.items() <= extra.items() and extra["args"].seed == 1
    for use in (bool, str, list, lambda x: x(), lambda x: x.state_dict(), lambda x: x == 1):
        with pytest.raises(TypeError, match=r"client_state\['args'\]\['call'\] is a .*only code"):
            use(extra["args"].call)
    assert "not restored" in repr(extra["hooks"])
    assert not (tmp_path / "made").exists() and optimizer.param_groups[0]["lr"] == 0.5


def test_a_scheduler_that_would_lose_state_is_refused(tmp_path):
    inner = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)]), 1)
    write(tmp_path, nn.Linear(3, 2), lr_scheduler={"last_epoch": 3, "after_warmup": inner})
    schedule = partial(torch.optim.lr_scheduler.StepLR, step_size=1)
    engine = start(config(1), nn.Linear(3, 2), lr_scheduler=schedule)[0]
    with pytest.raises(ValueError, match=r"holds a torch.*StepLR"):
        engine.load_checkpoint(tmp_path.parent, tmp_path.name)


def test_functions_are_left_to_the_script_and_a_group_with_other_state_is_refused(tmp_path):
    write(tmp_path, model := nn.Linear(3, 2), lr_scheduler={"inner": [{"f": print, "at": 3}]})
    change_optimizer(tmp_path, [], [], {"f": print})
    extra = so.load(tmp_path, model, optimizer := so.AdamW(model.parameters()))
    assert extra["sharded_optim.engine"]["scheduler"] == {"inner": [{"at": 3}]}
    assert "f" not in optimizer.param_groups[0]
    change_optimizer(tmp_path, [], [], {"history": deque([1.0])})
    with pytest.raises(ValueError, match=r"groups hold a collections\.deque"):
        so.load(tmp_path, model, optimizer)


@pytest.mark.parametrize("stale", ["*_optim_states.pt", "*rank_1_*"])
def test_shards_of_an_earlier_save_are_refused_and_the_newer_weights_still_load(tmp_path, stale):
    (old := tmp_path / "old").mkdir()
    write(old, nn.Linear(3, 2)), write(tmp_path, saved := nn.Linear(3, 2))
    for file in old.glob(stale):
        shutil.copy(file, tmp_path)
    engine = start(config(1), nn.Linear(3, 2))[0]
    with pytest.raises(ValueError, match=r"optim_states\.pt has other values for 'weight'"):
        engine.load_checkpoint(tmp_path.parent, tmp_path.name)
    engine.load_checkpoint(tmp_path.parent, tmp_path.name, load_optimizer_states=False)
    torch.testing.assert_close(engine.module.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_shards_that_a_run_in_bf16_left_under_their_own_names_are_passed_over(tmp_path):
    write(tmp_path, model := nn.Linear(3, 2))
    for file in list(tmp_path.glob("zero_*")):
        file.rename(tmp_path / f"bf16_{file.name}")
    write(tmp_path, saved := nn.Linear(3, 2))
    so.load(tmp_path, model, optimizer := so.AdamW(model.parameters()))
    assert torch.equal(optimizer.state[model.weight]["exp_avg"], 2 * saved.weight)


def write_stage_3(folder, model, global_steps):
    """Its one shard is of step 3."""
    write(folder, model, ranks=1, global_steps=global_steps, shared_params={}, buffer_names=[])
    name = "mp_rank_00_model_states.pt"
    (folder / name).rename(folder / f"zero_pp_rank_0_{name}")
    path = next(folder.glob("*_optim_states.pt"))
    shard = (content := torch.load(path, weights_only=False))["optimizer_state_dict"]
    shard["fp32_flat_groups"] = shard.pop("single_partition_of_fp32_groups")
    shard["optimizer_state_dict"] = shard.pop("base_optimizer_state")
    shard["optimizer_state_dict"]["param_groups"][0]["params"] = [0]
    torch.save(content, path)
    return path


def test_at_stage_3_a_shard_that_is_both_older_and_of_another_step_is_refused(tmp_path):
    optimizer = so.AdamW((model := nn.Linear(3, 2)).parameters())
    os.utime(write_stage_3(tmp_path, model, 3), (0, 0))
    so.load(tmp_path, model, optimizer)
    shard = write_stage_3(tmp_path, model, 5)
    so.load(tmp_path, model, optimizer)
    os.utime(shard, (0, 0))
    with pytest.raises(ValueError, match="older than the model's files"):
        so.load(tmp_path, model, optimizer)
    (tmp_path / "mp_rank_00_model_states.pt").touch()
    with pytest.raises(ValueError, match="saves of two stages"):
        so.load(tmp_path, model, optimizer)


@pytest.mark.parametrize("is_zip", [True, False])
def test_tensors_read_as_torch_reads_them(tmp_path, is_zip):
    base, marked = torch.randn(4, 6), torch.randn(3)
    marked.ds_id = 1
    values = {
        "views": [base, base[1:, 2:5], base.t(), base[2, 3], base[:0], base[0].expand(2, 6)],
        "types": [base.to(dtype) for dtype in (torch.bfloat16, torch.bool, torch.int64)],
        "others": (nn.Parameter(base), marked, defaultdict(list, a=[base])),
    }
    if is_zip:
        values["codes"] = base.to(torch.uint16)
    torch.save(values, tmp_path / "file", _use_new_zipfile_serialization=is_zip)
    (archive := Archive(tmp_path / "file")).verify()
    torch.testing.assert_close(restored(archive.content, "it"), values, rtol=0, atol=0)


class Counting(nn.Conv2d):
    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


@pytest.mark.parametrize("calls", [7, torch.tensor([7])])
def test_memory_formats_and_extra_state(tmp_path, calls):
    saved, model = Counting(3, 5, 2), Counting(3, 5, 2).to(memory_format=torch.channels_last)
    saved.calls, model.calls = calls, 0 * calls
    write(tmp_path, saved, ranks=3)
    so.load(tmp_path, model, optimizer := so.AdamW(model.parameters()))
    assert model.calls == 7 and torch.equal(model.weight, saved.weight)
    assert torch.equal(optimizer.state[model.weight]["exp_avg"], 2 * saved.weight)


def change_optimizer(folder, dropped, added, options):
    for path in folder.glob("*_optim_states.pt"):
        base = (content := torch.load(path, weights_only=False))["optimizer_state_dict"]
        state = base["base_optimizer_state"]["state"][0]
        state |= dict.fromkeys(added, state["exp_avg"].abs())
        for key in dropped:
            del state[key]
        base["base_optimizer_state"]["param_groups"][0] |= options
        torch.save(content, path)


@pytest.mark.parametrize(
    ("rule", "dropped", "added", "options", "expected"),
    [
        (so.Lamb, [], [], {"max_coeff": 3, "max_grad_norm": 0}, {"max_trust_ratio": 3}),
        (so.Lion, ["exp_avg_sq"], [], {"betas": (0.5, 0.6)}, {"betas": (0.5, 0.6)}),
        (so.AdamW, [], ["max_exp_avg_sq"], {"amsgrad": True}, {"amsgrad": True}),
    ],
)
def test_the_rule_is_told_by_its_state(tmp_path, rule, dropped, added, options, expected):
    write(tmp_path, saved := nn.Linear(3, 2))
    change_optimizer(tmp_path, dropped, added, options)
    so.load(tmp_path, model := nn.Linear(3, 2), optimizer := rule(model.parameters()))
    assert expected.items() <= optimizer.param_groups[0].items()
    assert torch.equal(optimizer.state[model.weight]["exp_avg"], 2 * saved.weight)
    assert optimizer.state[model.weight].keys() >= set(added)
    model(torch.ones(3)).sum().backward()
    optimizer.step()

    change_optimizer(tmp_path, [], ["exp_inf"], {})
    with pytest.raises(ValueError, match=r"kept \[.*'exp_inf'.*fits no rule"):
        so.load(tmp_path, model, optimizer)


def test_adam_that_has_not_stepped_starts_afresh_with_its_masters(tmp_path):
    write(tmp_path, saved := nn.Linear(3, 2))
    change_optimizer(tmp_path, ["step", "exp_avg", "exp_avg_sq"], [], {})
    model = nn.Linear(3, 2).half()
    so.load(tmp_path, model, optimizer := so.AdamW(model.parameters()))
    theirs = torch.optim.AdamW(saved.parameters(), 0.5, (0.9, 0.99), weight_decay=0)
    for each, its in ((model, optimizer), (saved, theirs)):
        each.weight.sum().backward()
        its.step()
    torch.testing.assert_close(so.safe_get_full_fp32_param(model.weight), saved.weight.detach())


def test_a_shard_of_another_step_or_layout_is_refused(tmp_path):
    write(tmp_path, model := nn.Linear(3, 2))
    path = tmp_path / "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    for change, message in [
        (lambda shard: shard["base_optimizer_state"]["state"][0].update(step=4), "is of step 4"),
        (lambda shard: shard.update(partition_count=[4]), "another number of ranks"),
        (lambda s: s.update(single_partition_of_fp32_groups=[torch.ones(1)]), "its share"),
        (lambda shard: shard.pop("base_optimizer_state"), "is not laid out as"),
    ]:
        write(tmp_path, model)
        change((content := torch.load(path, weights_only=False))["optimizer_state_dict"])
        torch.save(content, path)
        with pytest.raises(ValueError, match=message):
            so.load(tmp_path, model, so.AdamW(model.parameters()))


EXPORT = """
import re, sys
sys.modules["deepspeed"] = None
import torch._dynamo, sharded_optim.cli.checkpoints  # Or their import would count.
from sharded_optim.cli.main import main
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
assert not main(["export", sys.argv[1], sys.argv[1], "--optimizer", sys.argv[1] + "/adamw.pt"])
print(peak() - before)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_memory_does_not_grow_with_a_tensor_and_deepspeed_is_not_needed(tmp_path):
    write(tmp_path, model := nn.Linear(8192, 8192, bias=False))
    # Without this, glibc keeps several freed pieces resident.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**20)}
    command = [sys.executable, "-c", EXPORT, tmp_path]
    done = subprocess.run(command, env=env, capture_output=True, check=True)
    growth = int(done.stdout.split()[-1])
    print(f"the peak grew by {growth / 2**20:.0f} MiB")
    assert growth < model.weight.nbytes / 4


def test_weights_come_from_its_folder_for_a_model_on_the_meta_device(tmp_path):
    write(tmp_path, saved := nn.Linear(3, 2))
    engine = start(config(1), nn.Linear(3, 2, device="meta"), weights=tmp_path)[0]
    torch.testing.assert_close(engine.module.state_dict(), saved.state_dict(), rtol=0, atol=0)
