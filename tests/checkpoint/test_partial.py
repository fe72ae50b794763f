"""Saves and loads of a part: `only=`, `strict=`, no optimizer, and safetensors."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.checkpoint import manifest
from sharded_optim.cli.main import main
from tests.splitting import Block, split, whole
from tests.state.test_state_dict import BF16, build, train
from tests.training import Net, assert_same_bits, rank


def without_first(seed):
    """Its first layer is frozen, and is in no optimizer."""
    model = Net(seed).to(BF16)
    model.first.requires_grad_(False)
    model.register_buffer("count", torch.tensor(seed))
    return model, so.AdamW([param for param in model.parameters() if param.requires_grad], 0.01)


def the_optimizer_alone(folder):
    model, opt = without_first(0)
    train(model, opt, range(2))
    so.save(folder / "all", model, opt)
    so.save(folder / "part", model, opt, only="optimizer")
    assert not {"first.weight", "count"} & set(manifest.read(folder / "part")["weights"])
    for name in ("all", "part"):
        other, resumed = without_first(1)
        kept = {k: v.clone() for k, v in other.state_dict().items() if k[:5] in ("first", "count")}
        so.load(folder / name, other, resumed, only="optimizer")
        assert_same_bits(dict(other.state_dict()), dict(model.state_dict()) | kept)
        assert_same_bits(resumed.local_state_dict(), opt.local_state_dict())
    with pytest.raises(ValueError, match="was saved in group 0 of the optimizer, and is in no"):
        so.load(folder / "part", other, so.AdamW(other.last.parameters()), only="optimizer")


def test_the_optimizer_alone_comes_with_the_weights_that_it_trains(ranks, tmp_path):
    ranks(2, the_optimizer_alone, tmp_path)


def split_weights(folder, loads):
    model = Block(seed=int(loads))
    split(model, "fsdp", 1)
    if loads:
        assert so.load(folder, model) in ("rank 0's", None)
    else:
        so.save(folder, model, extra="rank 0's", background=True).result()
    return [whole(param, None) for param in model.parameters()]


def test_a_split_model_saves_and_loads_without_an_optimizer(ranks, tmp_path):
    expected = [param.detach() for param in Block(seed=0).parameters()]
    ranks(2, split_weights, tmp_path, False)
    model = Block(seed=1)
    assert so.load(tmp_path, model) == "rank 0's"
    assert_same_bits([param.detach() for param in model.parameters()], expected)
    with pytest.raises(ValueError, match="holds no state for the optimizer"):
        so.load(tmp_path, model, so.AdamW(model.parameters()))
    assert main(["inspect", str(tmp_path)]) == 0
    assert main(["export", str(tmp_path), str(tmp_path / "out")]) == 0
    for source in (tmp_path, tmp_path / "out"):
        assert_same_bits(ranks(2, split_weights, source, True)[1], expected)


def test_safetensors_fill_a_tied_weight_from_one_of_its_names(tmp_path):
    expected, (model, opt) = Net(seed=2).state_dict(), build()
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file({k: v for k, v in expected.items() if k != "middle.weight"}, path)
    with pytest.raises(FileNotFoundError, match="no complete checkpoint"):
        so.load(tmp_path, model, opt)
    so.load(path, model, opt, only="model")
    assert_same_bits(model.state_dict(), expected)


def test_a_function_chooses_entries_on_either_side(tmp_path):
    def is_last(name, _):
        return name.startswith("last.")

    saved = Net(seed=0)
    so.save(tmp_path / "all", saved)
    so.save(tmp_path / "part", saved, only=is_last)
    expected = dict(Net(seed=1).state_dict()) | saved.last.state_dict(prefix="last.")
    choices = ("all", {"only": is_last}), ("part", {"only": is_last}), ("part", {"strict": False})
    for name, choice in choices:
        so.load(tmp_path / name, model := Net(seed=1), **choice)
        assert_same_bits(dict(model.state_dict()), expected)
    with pytest.raises(ValueError, match="the model has 'gain', and the checkpoint does not"):
        so.load(tmp_path / "part", model)


def test_a_load_that_is_not_strict_warns_of_what_it_passes_over(tmp_path, caplog):
    model, opt = build()
    train(model, opt, [0])
    so.save(tmp_path, model, opt)
    other = Net(seed=1)
    other.middle, other.head = nn.Identity(), nn.Linear(2, 2).requires_grad_(False)
    other_opt = so.AdamW(param for param in other.parameters() if param.requires_grad)
    so.load(tmp_path, other, other_opt, strict=False)
    assert "'head.bias'" in caplog.text and "'middle." in caplog.text
    assert torch.equal(other.tied.weight, model.middle.weight)
    moments = other_opt.state[other.tied.weight], opt.state[model.middle.weight]
    assert torch.equal(*(each["exp_avg"] for each in moments))


def bad_choices(folder):
    model, opt = build()
    for message, arguments, only in (
        ("use one of None, 'model', 'optimizer'", [opt], "weights"),
        ("needs an optimizer", [], "optimizer"),
        ("chooses none", [], lambda *_: False),
        ("leaves out parameter 'gain'", [opt], lambda name, _: name != "gain"),
        ("ranks disagree on only", [opt], "model" if rank() else None),
    ):
        for call in (so.save, so.load):
            with pytest.raises(ValueError, match=message):
                call(folder / "none", model, *arguments, only=only)
    assert not (folder / "none").exists()


def test_bad_choices_raise_on_every_rank(ranks, tmp_path):
    ranks(2, bad_choices, tmp_path)


def test_a_partial_save_does_not_erase_an_optimizers_state(tmp_path):
    model = nn.ModuleDict({"G": nn.Linear(4, 4), "D": nn.Linear(4, 1)})
    g, d = (so.AdamW(model[name].parameters()) for name in "GD")
    so.save(tmp_path, model, g, "kept")
    for arguments, only in (((model, d), "optimizer"), ((model, g), "model"), ((Net(),), None)):
        with pytest.raises(FileExistsError, match="would erase it"):
            so.save(tmp_path, *arguments, only=only)
    assert so.load(tmp_path, model, g) == "kept"


@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_a_state_dict_and_a_checkpoint_keep_the_same_codes_in_a_new_layout(format, tmp_path):
    """Each block of 256 is one filter in either memory format, so nothing needs to be rounded."""

    def build_conv(memory_format):
        model = nn.Conv2d(64, 6, 2, bias=False).to(memory_format=memory_format)
        return model, so.AdamW(model.parameters(), precision=so.Precision(format, format))

    def values(opt):
        opt.consolidate_state_dict()
        return copy.deepcopy(opt.state_dict()["state"])

    torch.manual_seed(0)
    model, opt = build_conv(torch.contiguous_format)
    for _ in range(3):
        model.weight.grad = torch.randn_like(model.weight)
        opt.step()
    so.save(tmp_path, model, opt)
    (_, from_dict), from_files = (build_conv(torch.channels_last) for _ in range(2))
    from_dict.load_state_dict(opt.state_dict())
    so.load(tmp_path, *from_files)
    assert_same_bits(values(from_dict), values(opt))
    assert_same_bits(values(from_files[1]), values(opt))
