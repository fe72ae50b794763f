"""What each release stored opens under today's defaults, and goes on as it did there.

`record.py` wrote the fixtures, on that release's code and on two ranks.
"""

import json
import shutil
from functools import cache
from unittest import mock

import pytest
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

import sharded_optim as so
from sharded_optim.checkpoint import manifest
from sharded_optim.cli.resuming import newest_progress
from sharded_optim.weights import is_divided
from sharded_optim.weights.fetcher import Fetcher
from tests.examples import ROOT
from tests.released import commands, layouts, runs
from tests.training import rank

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    @cache
    def unpack(name):
        folder = tmp_path_factory.mktemp(name)
        shutil.unpack_archive(FIXTURES / f"{name}.tar.xz", folder, filter="data")
        return folder

    return unpack


def stored_part(snapshot, options):
    """Its tensors, and of each group these options: a later release may have more."""
    state = snapshot["optimizer"]
    products = state.get("lora_products", {}).get("state", {})
    pairs = zip(state["param_groups"], options, strict=True)
    groups = [{key: group[key] for key in keys} for group, keys in pairs]
    return tree_flatten_with_path([snapshot["weights"], state["state"], products, groups])[0]


def assert_agrees(found, expected, tolerance):
    options = expected["optimizer"]["param_groups"]
    ours, theirs = (dict(stored_part(each, options)) for each in (found, expected))
    assert ours.keys() == theirs.keys()
    for path, value in theirs.items():
        if isinstance(value, torch.Tensor):
            assert (ours[path].dtype, ours[path].shape) == (value.dtype, value.shape)
            error = (ours[path].double() - value.double()).norm()
            assert error <= tolerance * value.double().norm(), keystr(path)
        else:
            assert ours[path] == value


def from_checkpoint(run, folder):
    model = run.model()
    opt = run.optimizer(model)
    assert so.load(folder / "checkpoint", model, opt) == {"step": runs.SAVED_AFTER}
    return model, opt


def from_shards(run, folder):
    model = run.model()
    opt = run.optimizer(model)
    loads = [(model, "model.pt"), (opt, f"shard-{rank()}.pt")]
    # A model with default groups learns that it has none before its master is narrowed.
    for target, name in loads[::-1] if run.master == "auto" else loads:
        target.load_state_dict(torch.load(folder / name))
    return model, opt


def from_whole_state(run, folder):
    model = torch.load(folder / "pickled.pt", weights_only=False) if run.scheme else run.model()
    if not run.scheme:
        model.load_state_dict(torch.load(folder / "model.pt"))
    opt = run.optimizer(model)
    opt.load_state_dict(torch.load(folder / "saved.pt")["optimizer"])
    return model, opt


def resume(run, folder, way):
    model, opt = way(run, folder)
    # A whole state dict holds decoded values, from which a block's scale is derived anew.
    rounding = 1e-6 if way is from_whole_state else 0
    if found := runs.snapshot(model, opt):
        assert_agrees(found, torch.load(folder / "saved.pt"), rounding)
    runs.train(model, opt, range(runs.SAVED_AFTER, runs.LAST_STEP))
    # LoRA-Pro multiplies matrices, whose last bit depends on the machine and can tip a narrow code.
    is_narrow = run.moments != "fp32" or run.dtype != torch.float32
    rounding = 1e-2 if run.rule.startswith("lora-pro") and is_narrow else 1e-6
    if found := runs.snapshot(model, opt):
        assert_agrees(found, torch.load(folder / "last.pt"), rounding)


@pytest.mark.parametrize(
    ("release", "run"),
    [(release, run) for release, its in runs.RUNS.items() for run in its],
    ids=lambda value: getattr(value, "name", value),
)
@pytest.mark.sampled(2)
def test_a_stored_run_opens_whole_and_goes_on(ranks, stored, release, run):
    folder = stored(f"release-{release}") / run.name
    resume(run, folder, from_checkpoint)
    resume(run, folder, from_whole_state)
    ranks(2, resume, run, folder, from_shards)
    ranks(3, resume, run, folder, from_checkpoint)


def resume_layout(name, folder):
    saved, last = torch.load(folder / f"weights-{rank()}.pt")
    for is_checkpoint in (True, False):
        layout = layouts.LAYOUTS[name]()
        if is_checkpoint:
            with mock.patch.object(
                Fetcher, "read", autospec=True, side_effect=Fetcher.read
            ) as read:
                layout.load(folder / "checkpoint")
            # Codes without groups are fetched, a tensor at a time, to start their master.
            assert not read.called or name.startswith("stage-3-")
            assert any(map(is_divided, layout.model.parameters())) == name.startswith("stage-3")
        elif layout.optimizers:
            shards = torch.load(folder / f"shards-{rank()}.pt")
            for target, shard in zip((layout.model, *layout.optimizers), shards, strict=True):
                target.load_state_dict(shard)
        else:
            return
        torch.testing.assert_close(layout.weights(), saved, rtol=0, atol=0)
        layout.train(range(runs.SAVED_AFTER, runs.LAST_STEP))
        torch.testing.assert_close(layout.weights(), last, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", layouts.LAYOUTS)
def test_a_stored_layout_opens_whole_and_goes_on(ranks, stored, name):
    ranks(2, resume_layout, name, stored("layouts-ae7b0e5") / name)


def losses_of(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("release", "name"), [(r, name) for r, its in commands.COMMANDS.items() for name in its]
)
@pytest.mark.sampled(2)
def test_a_stored_train_run_goes_on_with_its_own_settings(ranks, stored, release, name):
    folder, (named_again, left_out) = stored(f"train-{release}"), commands.COMMANDS[release][name]
    run = folder / name
    expected, settings = losses_of(run), newest_progress(run)["settings"]
    report = ranks(2, commands.train, folder, name, named_again)[0]
    assert "resuming after step 3" in report
    stage = left_out.partition("--stage ")[2][:1] or ("" if "--config" in named_again else "2")
    assert f"at stage {stage}" in report
    before, after = (manifest.read(run / f"checkpoints/step-0000000{step}") for step in (3, 6))
    assert after["version"] == manifest.VERSION
    if name.startswith("zero3") or stage == "3":  # Those releases' optimizers knew a lower one.
        before["options"]["stage"] = 3
    assert after["options"] == before["options"]
    for key in before["tensors"].keys() | after["tensors"].keys():
        for fact in ("dtype", "shape"):
            assert after["tensors"][key][fact] == before["tensors"][key][fact]
    assert settings.items() <= newest_progress(run)["settings"].items()
    # Inputs without groups had one scale, and each is now rounded on its token's own. A product of
    # 16-bit numbers is rounded as the machine likes.
    is_wide = all(tensor["dtype"][-2:] != "16" for tensor in after["tensors"].values())
    assert losses_of(run) == pytest.approx(
        expected, rel=1e-5 if is_wide and name != "a8w8" else 1e-2
    )


def test_the_fixtures_hold_every_released_version_of_checkpoints(stored):
    folders = map(stored, ("release-67ad2f4", "release-ae7b0e5", "layouts-ae7b0e5"))
    paths = [path for folder in folders for path in folder.rglob(manifest.NAME)]
    assert {manifest.read(path.parent)["version"] for path in paths} == {1, 2, 3, 4, 5}
