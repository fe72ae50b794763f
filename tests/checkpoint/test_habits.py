"""Saves and loads amid what ordinary scripts do."""

import copy
import enum
import errno
import fcntl
import os
import sys
from collections import OrderedDict, deque
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.tensor import DTensor

import sharded_optim as so
from sharded_optim.checkpoint import manifest
from sharded_optim.cli.main import main
from tests.launching import finish, start
from tests.splitting import Block, part_of, split, whole
from tests.state.test_state_dict import build, train
from tests.training import assert_same_bits, rank, sharding, world


def swapped_weights(folder, kind):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 24), nn.Linear(24, 2))
        if kind == "quantized":
            so.quantize_linears(model, "a8w4", 8, include=["0"])
        model.to(torch.bfloat16 if kind == "bf16" else torch.float32)
        return model, so.AdamW(model.parameters(), 0.01, sharding=sharding(1))

    def step(model, opt):
        torch.manual_seed(1)
        for param in model.parameters():
            param.grad = torch.randn(param.shape).to(param.dtype)
        opt.step()

    def values(tensor):
        return tensor.dequantize() if hasattr(tensor, "codes") else tensor.detach().float().clone()

    (model, opt), (twin, twin_opt) = make(), make()
    step(model, opt), step(twin, twin_opt)
    live = [param.data for param in model.parameters()]
    for param in model.parameters():
        is_quantized = hasattr(param, "codes")
        param.data = param.quantize_alike(values(param) / 3) if is_quantized else param.data / 3
    shown = {name: values(param) for name, param in model.named_parameters()}
    so.save(folder, model, opt)
    with pytest.raises(FileNotFoundError):
        so.load(folder / "nowhere", model, opt)
    for param, data in zip(model.parameters(), live, strict=True):
        param.data = data
    step(model, opt), step(twin, twin_opt)
    assert_same_bits(*([values(p) for p in each.parameters()] for each in (model, twin)))
    assert_same_bits(opt.state_dict(), twin_opt.state_dict())
    so.load(folder, twin, twin_opt)
    assert_same_bits({name: values(param) for name, param in twin.named_parameters()}, shown)
    return shown


@pytest.mark.parametrize("kind", ["fp32", "bf16", "quantized"])
def test_a_save_writes_swapped_in_weights_and_spares_the_live_ones(ranks, kind, tmp_path):
    shown = ranks(2, swapped_weights, tmp_path / "saved", kind)[0]
    assert main(["export", str(tmp_path / "saved"), str(tmp_path)]) == 0
    exported = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(exported, shown, rtol=2**-7 if kind == "bf16" else 0, atol=0)


def export_state(folder):
    return main(["export", str(folder), str(folder / "out"), "--optimizer", str(folder / "a.pt")])


def test_the_negative_rate_at_the_end_of_one_cycle_is_saved_loaded_and_exported(tmp_path):
    model = nn.Linear(4, 4)
    opt = so.AdamW(model.parameters())
    cycle = torch.optim.lr_scheduler.OneCycleLR(opt, 1e-3, total_steps=10, anneal_strategy="linear")
    for _ in range(10):
        model(torch.ones(4)).sum().backward()
        opt.step(), cycle.step()
    opt.param_groups[0]["maximize"], rate = True, opt.param_groups[0]["lr"]
    so.save(tmp_path, model, opt)
    so.load(tmp_path, model, resumed := so.AdamW(model.parameters()))
    assert resumed.param_groups[0]["lr"] == rate < 0
    assert export_state(tmp_path) == 0
    (group,) = torch.load(tmp_path / "a.pt")["param_groups"]
    assert (group["lr"], group["maximize"]) == (rate, True)


@pytest.mark.parametrize(("key", "value"), [("lr", "high"), ("eps", -1.0), ("betas", (0.9, 2.0))])
def test_senseless_options_are_saved_and_loaded_but_not_exported(key, value, tmp_path, capsys):
    model, opt = build()
    opt.param_groups[0][key] = value
    so.save(tmp_path, model, opt)
    model, opt = build()
    so.load(tmp_path, model, opt)
    assert opt.param_groups[0][key] == value
    assert export_state(tmp_path) == 2 and not (tmp_path / "out").exists()
    assert f"cannot use: {key}" in capsys.readouterr().err


def test_an_exported_adamw_goes_on_as_ours_does_with_a_filter_and_ratios(tmp_path):
    model = Block()
    options = {"decay_filter": lambda name: "norm" not in name, "lr_ratio": lambda p: p.ndim / 2}
    opt = so.AdamW(model.named_parameters(), lr=0.1, weight_decay=0.5, **options)
    torch.optim.lr_scheduler.StepLR(opt, 1)
    model(torch.ones(13)).sum().backward(), opt.step()
    so.save(tmp_path, model, opt)
    assert export_state(tmp_path) == 0
    saved, twin = torch.load(tmp_path / "a.pt"), Block()
    twin.load_state_dict(safetensors.torch.load_file(tmp_path / "out/model.safetensors"))
    groups = saved["param_groups"]
    found = [(group["lr"], group["initial_lr"], group["weight_decay"]) for group in groups]
    assert found == [(0.1, 0.1, 0.5), (0.05, 0.05, 0.5), (0.05, 0.05, 0)]
    theirs = torch.optim.AdamW(
        [{"params": map(twin.get_parameter, group["param_names"])} for group in groups]
    )
    theirs.load_state_dict(saved)
    for param, other in zip(model.parameters(), twin.parameters(), strict=True):
        other.grad = param.grad.clone()
    opt.step(), theirs.step()
    torch.testing.assert_close(twin.state_dict(), model.state_dict())


def test_code_in_a_group_is_left_to_the_script_and_an_object_with_state_is_refused(tmp_path):
    model, opt = build()
    opt.param_groups[0] |= {"schedule": lambda step: 1, "logs": [Path(), 1], "name": "all"}
    so.save(tmp_path, model, opt)
    opt.param_groups[0] |= {"schedule": abs, "name": "other", "history": deque([1.0])}
    with pytest.raises(TypeError, match=r"param_groups\[0\]\['history'\] holds .* deque"):
        so.save(tmp_path, model, opt)
    so.load(tmp_path, model, opt)
    assert (opt.param_groups[0]["schedule"], opt.param_groups[0]["name"]) == (abs, "all")


def failing_in_the_background(folder):
    (model, opt), blocked = build(), folder / "file" / "saved"
    blocked.parent.touch()
    for call in (so.save, so.load):
        so.save(blocked, model, opt, background=True)
        with pytest.raises(NotADirectoryError, match=r"background save of .*file/saved"):
            call(folder, model, opt)
        call(folder, model, opt)
    pending = so.save(blocked, model, opt, background=True)
    assert rank() == 1 or pending.exception()
    with pytest.raises(NotADirectoryError):
        so.save(folder, model, opt)
    assert so.save(blocked, model, opt, background=True).exception()
    so.save(folder, model, opt)


def test_the_next_call_raises_a_background_failure_that_some_rank_has_not_seen(ranks, tmp_path):
    ranks(2, failing_in_the_background, tmp_path)


def test_a_background_failure_that_nobody_asks_for_fails_the_process(tmp_path):
    (tmp_path / "file").touch()
    script = (
        "import atexit, torch, sharded_optim as so; model = torch.nn.Linear(2, 2)\n"
        "atexit.register(print, 'cleaned up')\n"
        "so.save('file/saved', model, so.AdamW(model.parameters()), background=True)"
    )
    out, errors = finish(start([sys.executable, "-c", script], tmp_path), code=1)
    assert "cleaned up" in out and "a background save failed" in errors


def drifting(folder):
    torch.manual_seed(0)
    model = nn.Linear(8, 8)
    model.phase = nn.Parameter(torch.ones(2, dtype=torch.complex128))
    model.register_buffer("seen", torch.tensor(rank()))
    opt = so.AdamW([model.bias])
    so.save(folder, model, opt, "good")
    for name, cause in (("phase", r"nothing averages.*so\.shard"), ("bias", "some ranks only")):
        getattr(model, name).data[0] += rank()
        with pytest.raises(RuntimeError, match=f"'{name}'.* among replicas.*{cause}"):
            so.save(folder, model, opt, name)
        assert so.load(folder, model, opt) == "good"


def test_weights_that_differ_among_replicas_are_refused_and_replace_nothing(ranks, tmp_path):
    ranks(2, drifting, tmp_path)


@pytest.mark.parametrize("command", ["load", "inspect", "export"])
def test_readers_keep_saves_out_and_let_other_readers_in(command, tmp_path):
    model, opt = build()
    so.save(tmp_path, model, opt, background=True).result()
    handle = os.open(tmp_path, os.O_RDONLY)

    def try_the_locks(*_):
        with pytest.raises(BlockingIOError):
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)

    with mock.patch.object(manifest, "verify", side_effect=try_the_locks) as verify:
        if command == "load":
            so.load(tmp_path, model, opt)
        else:
            assert main([command, str(tmp_path), *[str(tmp_path)] * (command == "export")]) == 0
    verify.assert_called_once()
    fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(handle)


@pytest.mark.parametrize("is_verified", [False, True])
def test_without_locks_an_overtaken_load_ends_whole_or_unchanged(is_verified, tmp_path):
    saved, ours, newer = (build(seed=seed) for seed in range(3))
    train(*saved, [0])
    so.save(tmp_path, *saved)
    expected = copy.deepcopy([each.state_dict() for each in (saved if is_verified else ours)])
    verify = manifest.verify

    def overtaken(*arguments):
        if is_verified:
            verify(*arguments)
        so.save(tmp_path, *newer)
        if not is_verified:
            verify(*arguments)

    no_locks = mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available"))
    with no_locks, mock.patch.object(manifest, "verify", overtaken):
        if is_verified:
            so.load(tmp_path, *ours)
        else:
            with pytest.raises(ValueError, match="missing"):
                so.load(tmp_path, *ours)
    assert_same_bits([each.state_dict() for each in ours], expected)


def state_of_other_code(folder, saves, layout, tp, saved_world):
    model = Block()
    shapes = [param.shape for param in model.parameters()]
    *_, groups = split(model, layout, tp)
    opt = so.AdamW(model.parameters(), sharding=sharding(1, **groups))
    slow = [torch.arange(float(shape.numel())).view(shape) for shape in shapes]
    if saves:
        opt.preinitialize()
        for param, values in zip(model.parameters(), slow, strict=True):
            opt.state[param] |= {"slow": [part_of(values, param)], "rank": rank()}
        return so.save(folder, model, opt)
    opt.state[model.norm.bias]["stale"] = 1
    so.load(folder, model, opt)
    for param, values in zip(model.parameters(), slow, strict=True):
        entry = opt.state[param]
        assert entry["rank"] == (rank() if world() == saved_world else 0) and "stale" not in entry
        (kept,) = entry["slow"]
        assert isinstance(kept, DTensor) == isinstance(param, DTensor)
        if hasattr(param, "span"):
            values = part_of(values, param)
        assert torch.equal(whole(kept), values)


@pytest.mark.parametrize("source", [(1, "", 1), (2, "fsdp", 1), (2, "megatron", 2)], ids=str)
def test_what_other_code_keeps_in_the_state_follows_any_split(ranks, source, tmp_path):
    ranks(source[0], state_of_other_code, tmp_path, True, *source[1:], source[0])
    for size, *layout in [(1, "", 1), (2, "fsdp", 1), (2, "tp", 2), (2, "megatron", 2)]:
        ranks(size, state_of_other_code, tmp_path, False, *layout, source[0])


def test_what_other_code_keeps_beside_the_parameters_is_loaded(tmp_path):
    model, opt = build()
    opt.state["count"] = {"calls": 3}
    so.save(tmp_path, model, opt)
    model, opt = build()
    so.load(tmp_path, model, opt)
    assert opt.state["count"] == {"calls": 3}


def test_what_cannot_be_packed_is_named(tmp_path):
    model, opt = build()
    with pytest.raises(TypeError, match=r"extra\['args'\]\[1\]\['out'\] holds .* PosixPath"):
        so.save(tmp_path, model, opt, {"step": 1, "args": [0, {"out": Path()}]})
    opt.state[model.gain]["hook"] = lambda: None
    with pytest.raises(TypeError, match=r"optimizer\.state\['gain'\]\['hook'\] holds"):
        so.save(tmp_path, model, opt)


def test_subclasses_of_plain_values_are_saved_as_those(tmp_path):
    level, mode = enum.IntEnum("Level", "LOW").LOW, enum.Enum("Mode", {"A": "a"}, type=str).A
    extra = OrderedDict({"torch": torch.__version__, mode: [level, True]})
    so.save(tmp_path, *build(), extra)
    assert repr(dict(so.load(tmp_path, *build()))) == repr(
        {"torch": str(torch.__version__), "a": [1, True]}
    )
