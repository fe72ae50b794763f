"""Checkpoints of a model that several optimizers train."""

import copy
import gc
import json
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.checkpoint import manifest
from sharded_optim.cli.main import main
from sharded_optim.engine.engine import Engine
from tests.training import assert_same_bits, rank, sharding, whole_state

FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v3"


def build(seed):
    """The optimizers differ in rule, formats, stage and annexes."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(5, 9), nn.Linear(9, 2, False), nn.Linear(2, 6, False), nn.Linear(6, 3)
    )
    pair = model[1].weight, model[2].weight
    return model, [
        so.AdamW(model[0].parameters(), 0.01, precision=so.Precision("int8"), sharding=sharding(2)),
        so.LoRAPro([(*pair, 2.0)], params=pair, sharding=sharding(1)),
        so.Lion(model[3].parameters(), 0.02, sharding=sharding(0)),
    ]


def train(model, optimizers, steps):
    for step in steps:
        torch.manual_seed(10 * step + rank())
        model(torch.randn(4, 5)).square().mean().backward()
        for opt in optimizers:
            opt.step(), opt.zero_grad()


def snapshot(model, optimizers):
    return copy.deepcopy([model.state_dict(), *(opt.state_dict() for opt in optimizers)])


def whole_tensors(model, optimizers):
    tensors = dict(model.state_dict())
    for number, state in enumerate(map(whole_state, optimizers)):
        products = state.get("lora_products", {"state": {}})["state"]
        for key, entry in (state["state"] | {f"p{i}": e for i, e in products.items()}).items():
            tensors |= {f"{number}/{key}/{field}": value for field, value in entry.items()}
    return {key: value for key, value in tensors.items() if torch.is_tensor(value)}


def resumed_in_another_order(folder):
    model, optimizers = build(0)
    train(model, optimizers, range(2))
    optimizers[2].param_groups[0]["lr"] = 0.5
    so.save(folder, model, optimizer=optimizers, extra=7, background=True).result()
    saved = snapshot(model, optimizers)

    other, its = build(1)
    so.load(folder, other, its[2])
    assert_same_bits(snapshot(other, its[2:]), [saved[0], saved[3]])
    assert not its[0].state
    assert so.load(folder, other, optimizer=tuple(its[::-1])) == 7
    train(model, optimizers, [2]), train(other, its, [2])
    assert_same_bits(snapshot(other, its), snapshot(model, optimizers))


def test_they_resume_together_in_any_order_or_alone(ranks, tmp_path):
    ranks(2, resumed_in_another_order, tmp_path)


def mistakes(folder):
    model, (adam, lora, lion) = build(0)
    for call in (so.save, so.load):
        with pytest.raises(ValueError, match="is empty"):
            call(folder, model, [])
        with pytest.raises(ValueError, match="optimizer 2 of the list is listed twice"):
            call(folder, model, [adam, lion, adam])
        with pytest.raises(TypeError, match="optimizer 1 of the list is a SGD"):
            call(folder, model, [adam, torch.optim.SGD(model.parameters())])
        with pytest.raises(ValueError, match=r"spans ranks \[\d\], and optimizer 0 ranks \[0, 1\]"):
            call(folder, model, [adam, so.compat.FusedAdam([nn.Parameter(torch.ones(1))])])
    so.save(folder, model, [adam, lion])
    train(model, [adam, lora, lion], [0])
    before = snapshot(model, [adam, lora])
    with pytest.raises(ValueError, match=r"no state for the optimizer of '1\.weight'"):
        so.load(folder, model, [adam, lora])
    with pytest.raises(ValueError, match="state of lion, not of adam"):
        so.load(folder, model, [adam, so.AdamW(model[3].parameters())])
    with pytest.raises(ValueError, match=r"'3\.bias' was saved in group 0 .* in no group"):
        so.load(folder, model, [adam, so.Lion([model[3].weight])])
    assert_same_bits(snapshot(model, [adam, lora]), before)


def test_mistakes_are_refused_and_change_nothing(ranks, tmp_path):
    ranks(2, mistakes, tmp_path)


def one_after_the_other(folder):
    model = nn.ModuleDict({"G": nn.Linear(4, 4), "D": nn.Linear(4, 1)})
    g, d = (so.AdamW(model[name].parameters()) for name in "GD")
    for first in (g, [g, d]):
        so.save(folder, model, first, "kept")
        with pytest.raises(FileExistsError, match=r"'G\.weight'.*\[opt_a, opt_b\]"):
            so.save(folder, model, d)
        assert so.load(folder, model, g) == "kept"
    del g, first
    gc.collect()
    so.save(folder, model, d)
    so.save(folder, model, so.AdamW(model.parameters()))
    g, d = (so.AdamW(model[name].parameters()) for name in "GD")
    so.save(folder, model, g)


def test_a_save_does_not_erase_a_live_optimizers(ranks, tmp_path):
    ranks(2, one_after_the_other, tmp_path)


def test_every_optimizer_says_which_call_it_is_in(tmp_path):
    model, optimizers = build(0)
    with mock.patch.object(Engine, "meet") as meet:
        so.save(tmp_path, model, optimizers), so.load(tmp_path, model, optimizers)
    assert [call.args[0] for call in meet.call_args_list] == ["so.save()"] * 3 + ["so.load()"] * 3


def test_a_list_of_one_is_written_as_one_optimizer(tmp_path):
    model, (adam, *_) = build(0)
    so.save(tmp_path, model, [adam])
    folders = tmp_path, FIXTURE.with_name("checkpoint-v1")
    saved, pinned = (json.loads((folder / manifest.NAME).read_text()) for folder in folders)
    assert saved.keys() >= pinned.keys() and "optimizers" not in saved
    assert sorted(saved["objects"]) == ["extra/0", "groups", "model"]


def test_version_3_opens_whole():
    """The files were written by two ranks, and are never written again."""
    model, optimizers = build(1)
    assert manifest.read(FIXTURE)["version"] == 3
    assert so.load(FIXTURE, model, optimizers) == {"epoch": 3}
    assert optimizers[2].state[model[3].bias].pop("seen") == 12
    expected = safetensors.torch.load_file(FIXTURE.with_suffix(".safetensors"))
    assert_same_bits(whole_tensors(model, optimizers), expected)


def test_inspect_and_export(tmp_path, capsys):
    assert main(["inspect", str(FIXTURE)]) == 0
    report = capsys.readouterr().out
    assert "optimizer 0 AdamW" in report and "optimizer 2 Lion" in report
    assert main(["export", str(FIXTURE), str(tmp_path), "--optimizer", str(tmp_path / "a.pt")]) == 0
    assert "optimizer 2 is left out" in capsys.readouterr().err
    assert {path.name for path in tmp_path.iterdir()} == {"a-0.pt", "model.safetensors"}
    expected = safetensors.torch.load_file(FIXTURE.with_suffix(".safetensors"))
    layer = nn.Linear(5, 9)
    opt = torch.optim.AdamW(layer.parameters())
    opt.load_state_dict(torch.load(tmp_path / "a-0.pt"))
    assert torch.equal(opt.state[layer.bias]["exp_avg"], expected["0/1/exp_avg"])
