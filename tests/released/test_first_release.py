"""What the first release stored opens and goes on as it did there, and its interface still stands.

`record.py` wrote the fixtures, on that release's code and on two ranks.
"""

import json
import shutil

import pytest
import torch
from torch.utils._pytree import keystr, tree_flatten_with_path

import sharded_optim as so
from tests.examples import ROOT
from tests.released import interface, runs
from tests.training import rank

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(FIXTURES / "release-67ad2f4.tar.xz", folder, filter="data")
    return folder


def stored_part(snapshot, options):
    """Its tensors, and of each group these options: a later release may have more."""
    state = snapshot["optimizer"]
    products = state.get("lora_products", {}).get("state", {})
    groups = [{key: group[key] for key in options} for group in state["param_groups"]]
    return tree_flatten_with_path([snapshot["weights"], state["state"], products, groups])[0]


def assert_agrees(found, expected, tolerance):
    options = expected["optimizer"]["param_groups"][0]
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
    opt = run.optimizer(model, stage=2)
    assert so.load(folder / "checkpoint", model, opt) == {"step": runs.SAVED_AFTER}
    return model, opt


def from_shards(run, folder):
    model = run.model()
    model.load_state_dict(torch.load(folder / "model.pt"))
    opt = run.optimizer(model)
    opt.load_state_dict(torch.load(folder / f"shard-{rank()}.pt"))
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


@pytest.mark.parametrize("run", runs.RUNS, ids=lambda run: run.name)
def test_a_stored_run_opens_whole_and_goes_on(ranks, stored, run):
    resume(run, stored / run.name, from_checkpoint)
    resume(run, stored / run.name, from_whole_state)
    ranks(2, resume, run, stored / run.name, from_shards)
    ranks(3, resume, run, stored / run.name, from_checkpoint)


# `plan` settles these two itself: AdamW unless there is a --lora-rank, and an estimate.
SETTLED_LATER = "plan --optimizer", "plan --activations"


@pytest.fixture(scope="module")
def released():
    return json.loads((FIXTURES / "release-67ad2f4.json").read_text())


def test_every_call_that_it_took_still_binds_with_the_same_defaults(released):
    now = interface.signatures()
    for name, old in ((name, old) for name, old in released.items() if " " not in name):
        if old is None:
            assert name in now
            continue
        assert [each for each in now[name] if each in old] == old, name
        for place, (key, kind, default) in enumerate(now[name]):
            if [key, kind, default] not in old:
                assert default != interface.REQUIRED, f"{name} needs {key}"
                later = (each for each in now[name][place:] if each in old)
                assert all(each[1] != "POSITIONAL_OR_KEYWORD" for each in later), name


def test_every_flag_still_stands_with_its_default_and_its_choices(released):
    now = interface.flags()
    for name, (default, choices) in ((name, old) for name, old in released.items() if " " in name):
        assert now[name][0] == default or name in SETTLED_LATER, name
        assert now[name][1] is None or set(choices) <= set(now[name][1]), name
    assert all(name in released for name in now if now[name][0] == interface.REQUIRED)
