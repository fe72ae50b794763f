"""What a checkpoint restores, under the same split and under others."""

import copy
import json
import math
import sys
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import sharded_optim as so
from sharded_optim.cli.main import main
from sharded_optim.layout.box import Box, window
from sharded_optim.layout.order import flatten
from sharded_optim.layout.regions import Run
from tests.engine.test_parameters import Strided
from tests.launching import finish, start
from tests.splitting import Block, part_of, split, whole
from tests.state.test_state_dict import FORMATS, build, train
from tests.training import (
    BITWISE_RULES,
    RULES,
    Net,
    assert_same_bits,
    device,
    ours,
    rank,
    sharding,
    under_rule,
    whole_state,
    world,
)

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
INT8 = so.Precision("int8", "int8", "remainder8")
FIXTURE = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"


@given(data=st.data(), shape=st.lists(st.integers(1, 4), max_size=4))
def test_regions_cover_exactly_their_run(data, shape):
    order = tuple(data.draw(st.permutations(range(len(shape)))))
    start, stop = sorted(data.draw(st.integers(0, math.prod(shape))) for _ in range(2))
    full = torch.arange(math.prod(size + 1 for size in shape)).view([size + 1 for size in shape])
    box = Box(full.shape, torch.Size(shape), (1,) * len(shape))
    regions = Run(box, order, start, stop).regions(flatten(box.select(full), order)[start:stop])
    assert sum(values.numel() for _, values in regions) == stop - start
    for offsets, values in regions:
        assert torch.equal(values, window(full, offsets, values.shape))


def interrupted_and_resumed(stage, folder):
    for number, (dtype, precision) in enumerate(FORMATS):
        model, opt = build(dtype, precision, stage)
        train(model, opt, range(3))
        opt.param_groups[0]["lr"] = 0.02
        pending = so.save(folder, model, opt, {"rank": rank()}, background=number % 2 == 1)
        train(model, opt, range(3, 5))
        assert (pending is not None) == (number % 2 == 1)
        if pending is not None:
            pending.result()
        resumed_model, resumed = build(dtype, precision, stage, seed=1)
        train(resumed_model, resumed, range(number % 3))
        assert so.load(folder, resumed_model, resumed) == {"rank": rank()}
        train(resumed_model, resumed, range(3, 5))
        assert_same_bits(resumed_model.state_dict(), model.state_dict())
        assert_same_bits(resumed.state_dict(), opt.state_dict())


@pytest.mark.parametrize(("size", "stage"), [(1, 1), (2, 0), (3, 2)])
@pytest.mark.parametrize("rule", RULES)
@pytest.mark.sampled(1, at_most=4)
def test_interrupted_equals_uninterrupted(ranks, rule, size, stage, tmp_path):
    ranks(size, under_rule, rule, interrupted_and_resumed, stage, tmp_path)
    assert len(list(tmp_path.iterdir())) == size + 1


class Wide(Block):
    """FSDP2 cuts `aligned.weight` between blocks of scales."""

    def __init__(self, seed):
        super().__init__(seed)
        self.aligned = nn.Linear(256, 7, bias=False)
        self.first.requires_grad_(False)
        self.register_buffer("count", torch.tensor(seed))


def visit(folder, saves, layout, tp, stage, dtype=BF16, precision=INT8, offload=None):
    """Save after two steps, or load. Returns weights and state, then the same a step later."""
    model = Wide(seed=int(saves)).to(device(), dtype)
    shapes = [param.shape for param in model.parameters()]
    *_, groups = split(model, layout, tp)
    options = {"precision": precision, "sharding": sharding(stage, reduce_grads=False, **groups)}
    opt = ours(model, lr=0.01, offload=offload, **options)

    def step(number):
        torch.manual_seed(number)
        for param, shape in zip(model.parameters(), shapes, strict=True):
            grad = part_of(torch.randn(shape).to(device(), dtype), param)
            param.grad = grad if param.requires_grad else None
        opt.step()

    def everything():
        weights = [whole(param, groups.get("model_group")) for param in model.parameters()]
        return copy.deepcopy((weights, whole_state(opt)["state"], model.count))

    if saves:
        step(0), step(1)
        so.save(folder, model, opt, "rank 0's" if rank() == 0 else None)
    else:
        assert so.load(folder, model, opt) == "rank 0's"
    first = everything()
    step(2)
    return first, everything()


@pytest.mark.parametrize("rule", BITWISE_RULES)
def test_from_two_ranks_to_one_and_three_with_or_without_offload(ranks, rule, tmp_path):
    run = under_rule, rule, visit, tmp_path / "saved"
    in_files = so.Offload(directory=tmp_path)
    saved = ranks(2, *run, True, "", 1, 2, BF16, INT8, in_files)[0]
    for size, stage, offload in ((1, 1, None), (3, 1, in_files), (3, 0, None)):
        assert_same_bits(ranks(size, *run, False, "", 1, stage, BF16, INT8, offload)[0], saved)


SPLITS = [
    (2, "", 1, 1),
    (3, "fsdp", 1, 1),
    (4, "tp", 2, 2),
    (4, "tp fsdp", 2, 1),
    (4, "megatron", 2, 0),
]


@pytest.mark.parametrize("source", SPLITS, ids=str)
@pytest.mark.parametrize("rule", ["adamw", "adam-mini"])
@pytest.mark.sampled(1, at_most=2)
def test_formats_without_scales_move_between_splits_bit_for_bit(ranks, rule, source, tmp_path):
    run, formats = (under_rule, rule, visit, tmp_path), (BF16, so.Precision("bf16", "bf16"))
    saved = ranks(source[0], *run, True, *source[1:], *formats)[0]
    for size, *layout in SPLITS:
        assert_same_bits(ranks(size, *run, False, *layout, *formats)[0], saved)


@pytest.mark.parametrize("source", SPLITS[:3], ids=str)
def test_scaled_formats_are_encoded_again_only_where_blocks_differ(ranks, source, tmp_path):
    formats = BF16, so.Precision("int8", "fp8", "fp16")
    weights, saved, _ = ranks(source[0], visit, tmp_path, True, *source[1:], *formats)[0][0]
    for target in SPLITS[:3]:
        new_weights, loaded, _ = ranks(target[0], visit, tmp_path, False, *target[1:], *formats)[0][
            0
        ]
        assert_same_bits(new_weights, weights)
        for index in saved if source == target else [max(saved)]:
            assert_same_bits(loaded[index], saved[index])
        for index, entry in saved.items():
            # Half a step of the coarsest code, relative to the largest value.
            for key, step in (("exp_avg", 2**-7), ("exp_avg_sq", 2**-3), ("master_param", 2**-10)):
                assert (loaded[index][key] - entry[key]).abs().max() <= step * entry[
                    key
                ].abs().max()


@pytest.mark.parametrize(
    "target", [(F32, None), (F16, None), (BF16, None), (BF16, so.Precision(master="fp32"))]
)
@pytest.mark.parametrize("source", [(F32, so.Precision("fp8", "int8")), (BF16, INT8), (F16, None)])
def test_wider_formats_and_other_dtypes_lose_nothing(ranks, source, target, tmp_path):
    weights, saved, _ = ranks(2, visit, tmp_path, True, "", 1, 1, *source)[0][0]
    new_weights, loaded, _ = ranks(3, visit, tmp_path, False, "", 1, 1, *target)[0][0]
    for index, entry in saved.items():
        assert_same_bits(
            *(
                [state[key] for key in ("step", "exp_avg", "exp_avg_sq")]
                for state in (loaded[index], entry)
            )
        )
        master = entry.get("master_param", weights[index])
        # A master on a tie between two weights moves by one step of fp32.
        new_master = loaded[index].get("master_param", new_weights[index])
        torch.testing.assert_close(new_master, master, rtol=2**-23, atol=0)
        assert torch.equal(
            new_weights[index], weights[index] if source[0] == target[0] else master.to(target[0])
        )


class Counting(Strided):
    calls = 0

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def wrappers_strides_and_extra_state(folder):
    model = Counting()
    model.nothing, model.calls = nn.Parameter(torch.zeros(0, 8)), 7
    opt = so.AdamW(
        model.parameters(), torch.tensor(0.1), precision=so.Precision("int8"), sharding=sharding(1)
    )
    train(model, opt, range(2))
    model.gapped.grad = torch.full_like(model.gapped, torch.nan)
    opt.step()
    so.save(folder, nn.ModuleDict({"net": torch.compile(model)}), opt)

    other = Counting().to(memory_format=torch.contiguous_format)
    other.nothing = nn.Parameter(torch.zeros(0, 8))
    other.transposed.data = other.transposed.data.contiguous()
    resumed = so.compat.FusedAdam(
        list(other.parameters())[::-1], capturable=True, sharding=sharding(0, reduce_grads=False)
    )
    assert (
        so.load(folder, nn.ModuleDict({"net": nn.parallel.DistributedDataParallel(other)}), resumed)
        is None
    )
    assert_same_bits(other.state_dict(), model.state_dict())
    assert (resumed.skipped_steps, resumed.param_groups[0]["lr"]) == (1, torch.tensor(0.1))
    saved = whole_state(opt)["state"]
    for index, param in enumerate(other.parameters()):
        if index in saved:
            assert torch.equal(resumed.state[param]["exp_avg"], saved[index]["exp_avg"])


def test_wrappers_strides_and_extra_state(ranks, tmp_path):
    ranks(2, wrappers_strides_and_extra_state, tmp_path)


def other_models(folder):
    model, opt = build()
    train(model, opt, [0])
    so.save(folder, model, opt)

    def refused(message, change=lambda _: None, make=lambda net: so.AdamW(net.parameters())):
        net = Net(seed=1)
        change(net)
        other = make(net)
        before = copy.deepcopy((net.state_dict(), other.state_dict()))
        with pytest.raises(ValueError, match=message):
            so.load(folder, net, other)
        assert_same_bits((net.state_dict(), other.state_dict()), before)

    refused(
        r"'last.weight' is .*\(6, 67\) in the model",
        lambda net: setattr(net, "last", nn.Linear(67, 6)),
    )
    refused("the model has 'more.weight'", lambda net: setattr(net, "more", nn.Linear(1, 1)))
    refused("the checkpoint has 'norm.weight'", lambda net: delattr(net, "norm"))
    refused("'tied.weight' is not tied", lambda net: setattr(net, "tied", nn.Linear(67, 67)))
    refused("state of adam, not of lamb", make=lambda net: so.Lamb(net.parameters()))
    refused(
        "'gain' was saved in group 0 .* in no group",
        make=lambda net: so.AdamW(net.last.parameters()),
    )
    with pytest.raises(TypeError, match="extra holds an object that only code could restore"):
        so.save(folder, model, opt, Path() if rank() == world() - 1 else 1)
    with pytest.raises(ValueError, match="'gain' is in the optimizer and not in the model"):
        so.save(folder, model.last, opt)
    with pytest.raises(FileNotFoundError, match=r"nowhere/manifest\.json"):
        so.load(folder / "nowhere", model, opt)
    assert so.load(folder, model, opt) is None


def test_mistakes_are_refused_on_every_rank_and_change_nothing(ranks, tmp_path):
    ranks(2, other_models, tmp_path)


def apart_in_one_folder(folder):
    model = Net()
    opt = so.compat.FusedAdam(model.parameters())
    if rank() == 0:
        so.save(folder, model, opt, "first")
    torch.distributed.barrier()
    if rank() == 1:
        with pytest.raises(FileExistsError, match="a folder of its own"):
            so.save(folder, model, opt, "second")
    assert so.load(folder, model, opt) == "first"


def test_a_save_replaces_nothing_but_its_own_kind(ranks, tmp_path):
    ranks(2, apart_in_one_folder, tmp_path / "apart")
    for text in ('{"mine": 1}', '{"format": "sharded_optim", "version": 4}'):
        (tmp_path / "manifest.json").write_text(text)
        with pytest.raises(FileExistsError):
            so.save(tmp_path, *build())
        assert (tmp_path / "manifest.json").read_text() == text


def test_numpy_rates_are_saved_and_tensor_rates_stay_the_scripts(tmp_path):
    model, opt = build()
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda _: numpy.float64(25))
    so.save(tmp_path, model, opt, scheduler.state_dict())
    rate = torch.tensor(1.0)
    resumed = so.AdamW(model.parameters(), rate)
    assert so.load(tmp_path, model, resumed)["_last_lr"] == [0.25]
    assert resumed.param_groups[0]["lr"] is rate and rate == 0.25


def test_a_script_may_end_during_a_save(tmp_path):
    script = (
        "import torch, sharded_optim as so; model = torch.nn.Linear(4096, 4096)\n"
        "so.save('saved', model, so.AdamW(model.parameters()), background=True)"
    )
    assert finish(start([sys.executable, "-c", script], tmp_path))[1] == ""
    assert main(["inspect", str(tmp_path / "saved")]) == 0


def save_for_export(folder):
    model, opt = build(BF16, INT8)
    model.register_buffer("flags", torch.tensor([True, False, True]))
    train(model, opt, range(3))
    so.save(folder, model, opt)
    return whole_state(opt)


def test_inspect_and_export(ranks, tmp_path, capsys):
    folder, out = str(tmp_path / "saved"), tmp_path / "out"
    expected = ranks(2, save_for_export, folder)[0]["state"]
    assert main(["inspect", folder]) == 0
    report = capsys.readouterr().out
    assert all(
        word in report for word in ("AdamW", "exp_avg int8", "3, with 0 skipped", "verified")
    )
    assert main(["export", folder, str(out), "--optimizer", str(out / "adamw.pt")]) == 0

    model = Net()
    model.register_buffer("flags", torch.zeros(3, dtype=torch.bool))
    model.load_state_dict(safetensors.torch.load_file(out / "model.safetensors"))
    opt = torch.optim.AdamW(model.parameters())
    opt.load_state_dict(torch.load(out / "adamw.pt", weights_only=True))
    assert model.flags.tolist() == [True, False, True] and opt.param_groups[0]["lr"] == 0.01
    for index, param in enumerate(model.parameters()):
        assert torch.equal(param, expected[index]["master_param"])
        keys = "step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
        assert_same_bits(opt.state[param], {key: expected[index][key] for key in keys})
    train(model, opt, [3])

    ranks(1, under_rule, "lamb", save_for_export, folder)
    assert main(["export", folder, str(out / "new"), "--optimizer", str(out / "adamw.pt")]) == 2
    assert "state of lamb" in capsys.readouterr().err and not (out / "new").exists()
    next(Path(folder).glob("*.data")).write_bytes(b"")
    assert main(["inspect", folder]) == 2
    assert ".data has 0 bytes" in capsys.readouterr().err


def fixture_model():
    model = nn.Sequential(nn.Linear(40, 9), nn.LayerNorm(9)).bfloat16()
    return model, so.AdamMini(model, precision=so.Precision("int8", "fp8", "remainder8"))


def test_version_1_opens_whole():
    """The files were written by two ranks, and are never written again."""
    model, opt = fixture_model()
    assert json.loads((FIXTURE / "manifest.json").read_text())["version"] == 1
    assert so.load(FIXTURE, model, opt) == {"epoch": 3, "seen": torch.tensor(12)}
    state = whole_state(opt)
    expected = safetensors.torch.load_file(FIXTURE.with_suffix(".safetensors"))
    assert_same_bits(flatten_state(model, state), expected)
    assert state["param_groups"][0]["lr"] == 0.02


def flatten_state(model, state):
    entries = state["state"].items()
    tensors = {f"{i}.{key}": value for i, entry in entries for key, value in entry.items()}
    return {k: v for k, v in (tensors | model.state_dict()).items() if torch.is_tensor(v)}


def quantized_with_an_adapter(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(16, 24), nn.Linear(24, 2, False), nn.Linear(2, 30, False))
    so.quantize_linears(model, "a8w4", 8, include=["0"])
    pairs = [(model[1].weight, model[2].weight, 2.0)]
    return model, so.LoRAPro(pairs, params=model.parameters())


def all_of_it(model, opt):
    state = opt.state_dict()
    entries = state["state"] | {"product": state["lora_products"]["state"][0]}
    tensors = {f"{key}/{field}": t for key, entry in entries.items() for field, t in entry.items()}
    return tensors | {"codes": model[0].weight.codes, "scales": model[0].weight.scales}


def test_version_2_and_a_quantized_state_dict_open_whole():
    folder = FIXTURE.with_name("checkpoint-v2")
    assert json.loads((folder / "manifest.json").read_text())["version"] == 2
    expected = safetensors.torch.load_file(folder.with_suffix(".safetensors"))
    del expected["statistics"]  # The running scale of the inputs, which layers no longer have.
    model, opt = quantized_with_an_adapter(seed=1)
    so.load(folder, model, opt)
    assert_same_bits(all_of_it(model, opt), expected)
    model, opt = quantized_with_an_adapter(seed=1)
    weights, state = torch.load(FIXTURE.with_name("quantized-state-dicts.pt"), weights_only=True)
    model.load_state_dict(weights), opt.load_state_dict(state)
    assert_same_bits(all_of_it(model, opt), expected)


def test_weights_with_masters_load_into_a_frozen_model_of_another_dtype(tmp_path):
    model, opt = build(BF16, so.Precision(), 1)
    train(model, opt, range(1))
    so.save(tmp_path, model, opt)
    frozen = Net(seed=1).requires_grad_(False)
    so.load(tmp_path, frozen, so.AdamW(frozen.parameters()), only="model")
    assert_same_bits(frozen.state_dict(), model.float().state_dict())


def test_offloaded_state_follows_a_checkpoint_that_turns_amsgrad_off(tmp_path):
    model, resumed_model = Net(), Net(seed=1)
    opt = so.AdamW(model.parameters())
    resumed = so.AdamW(resumed_model.parameters(), amsgrad=True, offload=so.Offload())
    train(model, opt, range(2))
    so.save(tmp_path, model, opt)
    so.load(tmp_path, resumed_model, resumed)
    train(model, opt, [2]), train(resumed_model, resumed, [2])
    assert_same_bits(resumed_model.state_dict(), model.state_dict())
    assert_same_bits(resumed.state_dict(), opt.state_dict())


def saved_after_a_shard_without_a_layer(folder):
    model, late = Net().to(device()), Net(seed=1).to(device())
    model.first.requires_grad_(False)
    opt, late_opt = so.AdamW(model.parameters()), so.AdamW(late.parameters())
    late.first.requires_grad_(False)
    late_opt.load_state_dict(opt.state_dict())
    so.save(folder, late, late_opt)
    so.load(folder, model, opt)
    assert_same_bits(model.state_dict(), late.state_dict())


def test_a_layer_that_left_the_buckets_is_saved_whole(ranks, tmp_path):
    ranks(2, saved_after_a_shard_without_a_layer, tmp_path)
