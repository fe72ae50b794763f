"""Training weights whose scales belong to groups, with masters of 32, 24 and 16 bits."""

import copy
import math

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.cli.main import main
from sharded_optim.optimizers.full_values import safe_get_full_fp32_param
from tests.quant import test_quantized_training as ungrouped
from tests.quant.quantizing import (
    LARGEST,
    Wide,
    group_formula,
    numbers,
    quantized_and_split,
    unquantized,
)
from tests.quant.test_quantized_training import ALONE, BACKENDS, LAYOUTS, Run, whole_codes
from tests.splitting import split
from tests.training import (
    PAIRLESS_RULES,
    assert_same_bits,
    batch,
    flat,
    oracle,
    ours,
    plain_loss,
    rank,
    sharding,
    under_rule,
    whole_state,
    world,
)

SCHEMES = [("a8w8+group8", None), ("a8w4+group4", 8), ("fp8+group8", 4), ("w4+group8", None)]
MASTERS = "auto", "remainder8", "fp16"


def masters_of(run):
    return flat(map(safe_get_full_fp32_param, run.model.parameters()))


def given_gradients(layout, scheme, master):
    run = Run(layout, scheme, precision=so.Precision(master=master))
    return whole_codes(run.opt), run.steps(range(3)).everything()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("number", range(len(LAYOUTS)), ids=lambda number: str(LAYOUTS[number]))
@pytest.mark.sampled(1, at_most=5)
def test_codes_and_scales_are_those_of_the_unsplit_model(ranks, number, backend):
    size, *layout = LAYOUTS[number]
    for turn in (number, number + 2):
        case = SCHEMES[turn % 4], MASTERS[turn % 3]
        (expected,) = ranks(1, given_gradients, ALONE, *case, backend=backend)
        for found in ranks(size, given_gradients, layout, *case, backend=backend):
            assert_same_bits(found, expected)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
@pytest.mark.parametrize("master", MASTERS)
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_masters_follow_the_rule_and_codes_follow_the_masters(rule, scheme, master):
    run = under_rule(rule, lambda: Run(ALONE, scheme, precision=so.Precision(master=master)))
    twin = unquantized()
    plain, start = under_rule(rule, lambda: oracle(twin, lr=0.003)), flat(twin.parameters())
    for group in plain.param_groups:
        group["weight_decay"] = run.opt.param_groups[0]["weight_decay"]
    for number in range(5):
        run.steps([number])
        for param, other in zip(run.model.parameters(), twin.parameters(), strict=True):
            other.grad = param.grad
        plain.step()
    theirs = flat(twin.parameters())
    # Each of six roundings is less than a step of the format, and they add up at random.
    rounding = {"auto": 0, "remainder8": 2**-15, "fp16": 2**-10}[master] * start.norm()
    assert (masters_of(run) - theirs).norm() < 1e-5 * (theirs - start).norm() + rounding
    weight, (family, size) = run.model.down.weight, scheme[0].split("+group")
    arguments = LARGEST[family], int(size), scheme[1] or 1
    codes, scales = group_formula(safe_get_full_fp32_param(weight), *arguments)
    assert torch.equal(numbers(weight.codes), codes)
    # Each level of a rotation rounds its sums, which may be larger than what a group ends with.
    levels = math.log2(scheme[1] or 1)
    rounding = (levels + 1) * 2**-24 * float(weight.dequantize().abs().max()) / LARGEST[family]
    torch.testing.assert_close(weight.scales, scales, rtol=0, atol=rounding if levels else 0)


@pytest.mark.parametrize(("master", "size"), [("auto", 4), ("remainder8", 3), ("fp16", 2)])
def test_a_master_has_its_size_and_adds_up_updates_below_its_last_bit(master, size):
    layer = nn.Linear(4096, 1, bias=False)
    nn.init.constant_(layer.weight, 0.5)
    weight = so.quantize_linears(layer, "w4", group_size=32).weight
    opt = so.SGD([weight], lr=2.0**-20, precision=so.Precision(master=master))
    for _ in range(200):
        weight.grad = torch.ones(1, 4096)
        opt.step()
    assert opt.state_bytes() == size * 4096
    moved = 0.5 - safe_get_full_fp32_param(weight).double().mean().item()
    assert moved == pytest.approx(200 * 2.0**-20, rel=0.05)


def test_a_weight_without_groups_keeps_its_fp32_master():
    run = Run(ALONE, ("a8w8", None), precision=so.Precision(master="fp16")).steps([0])
    assert run.opt.state[run.model.up.weight]["master_param"].dtype == torch.float32


def on_a_whole_batch(layout, scheme, replicas):
    """Alone, it sees the rows of all `replicas` in one pass."""
    model, replica, count, groups = quantized_and_split(*layout[:2], *scheme)
    opt, norms = ours(model, lr=0.003, eps=1e-5, sharding=sharding(layout[2], **groups)), []
    for step in range(4):
        sources = [replica] if count == replicas else range(replicas)
        plain_loss(model, torch.cat([batch(step, source) for source in sources]), 0).backward()
        opt.step(), opt.zero_grad()
        norms.append(opt.grad_norm.item())
    return norms, flat(entry["exp_avg"] for entry in whole_state(opt)["state"].values())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("number", [1, 4, 5, 6, 7, 9], ids=lambda number: str(LAYOUTS[number]))
def test_how_the_batch_and_the_model_are_split_changes_only_rounding(ranks, number, backend):
    (size, *layout), scheme = LAYOUTS[number], SCHEMES[number % 4]
    case = scheme, size // layout[1]
    ((norms, moments),) = ranks(1, on_a_whole_batch, ALONE, *case, backend=backend)
    its_norms, its_moments = ranks(size, on_a_whole_batch, layout, *case, backend=backend)[0]
    assert its_norms == pytest.approx(norms, rel=1e-5)
    assert (its_moments - moments).norm() < 1e-5 * moments.norm()


@pytest.mark.parametrize(("layout", "scheme"), [(LAYOUTS[1], SCHEMES[0]), (LAYOUTS[3], SCHEMES[3])])
def test_a_skipped_step_keeps_the_bits_and_loaded_weights_stay(ranks, layout, scheme):
    ranks(layout[0], ungrouped.skipped_and_overwritten, layout[1:], scheme)


@pytest.mark.parametrize("number", range(3))
def test_state_dicts_resume_in_either_order(ranks, number):
    ranks(3 - number, ungrouped.resumes_from_state_dicts, ALONE, SCHEMES[number], MASTERS[number])


@pytest.mark.parametrize("number", [1, 4, 7, 9])
def test_checkpoints_reshard(ranks, number, tmp_path):
    (size, *saved), case = LAYOUTS[number], (SCHEMES[number % 4], MASTERS[number // 2 % 3])
    expected = ranks(size, ungrouped.visit, tmp_path, True, saved, *case)[0]
    for size, *layout in ((1, *ALONE), LAYOUTS[number - 1]):
        assert_same_bits(ranks(size, ungrouped.visit, tmp_path, False, layout, *case)[-1], expected)


@pytest.mark.parametrize("through", ["checkpoint", "state dict", "consolidated"])
@pytest.mark.parametrize(
    ("saved", "loaded", "error"),
    [("auto", "fp16", 2**-11), ("auto", "remainder8", 2**-16), ("remainder8", "auto", 0)],
)
def test_a_master_keeps_its_progress_in_another_width(through, saved, loaded, error, tmp_path):
    first, second = (
        Run(ALONE, SCHEMES[3], precision=so.Precision(master=master)) for master in (saved, loaded)
    )
    first.steps(range(3))
    if through == "checkpoint":
        so.save(tmp_path, first.model, first.opt)
        so.load(tmp_path, second.model, second.opt)
    else:
        second.model.load_state_dict(first.model.state_dict())
        is_whole = through == "consolidated"
        second.opt.load_state_dict(whole_state(first.opt) if is_whole else first.opt.state_dict())
    second.opt.param_groups[0]["lr"] = 0.0
    found = masters_of(second.steps([9]))
    torch.testing.assert_close(found, masters_of(first), rtol=error, atol=2**-25 * bool(error))


def test_export_gives_masters_or_what_frozen_codes_stand_for(tmp_path):
    run = Run(ALONE, SCHEMES[1], precision=so.Precision(master="remainder8"))
    run.model.last.weight.requires_grad_(False)
    so.save(tmp_path / "saved", run.steps([0]).model, run.opt)
    assert main(["export", str(tmp_path / "saved"), str(tmp_path)]) == 0
    exported = pytest.importorskip("safetensors.torch").load_file(tmp_path / "model.safetensors")
    assert torch.equal(exported["up.weight"], safe_get_full_fp32_param(run.model.up.weight))
    assert torch.equal(exported["last.weight"], run.model.last.weight.dequantize())


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("compute", "files"), [("device", True), ("cpu", False)])
def test_offload_changes_no_bit(ranks, compute, files, backend, tmp_path):
    arguments = compute, tmp_path if files else None, SCHEMES[:3], MASTERS
    ranks(1 + files, ungrouped.offloaded_equals_resident, *arguments, backend=backend)


@pytest.mark.parametrize("fsdp", [False, True])
def test_only_codes_and_scales_travel_and_no_maximum_does(ranks, fsdp):
    count = 4 * 256 * 256
    assert ranks(2, ungrouped.traffic, "a8w4+group32", fsdp)[0] == (count // 2 + count // 8, [])


def averaged_and_rebound():
    run = Run(("", 1, 2), SCHEMES[3], precision=so.Precision(master="remainder8"), ema_decay=0.5)
    first = masters_of(run.steps([0]))
    before, up = whole_codes(run.steps([1]).opt), run.model.up.weight
    assert not torch.equal(first, masters_of(run))
    average = whole_state(run.opt)["state"][4]["ema_param"]
    with run.opt.averaged_weights():
        assert torch.equal(numbers(up.codes), group_formula(average, 7, 8)[0])
    assert_same_bits(whole_codes(run.opt), before)
    former, values = up.data, up.dequantize()
    up.data = copy.deepcopy(former)
    run.steps([2])
    assert torch.equal(former.dequantize(), values)
    assert torch.equal(up.scales, group_formula(safe_get_full_fp32_param(up), 7, 8)[1])


def test_scales_follow_an_average_and_a_replaced_weight(ranks):
    ranks(2, averaged_and_rebound)


def through_another_optimizer():
    model, twin = quantized_and_split("", 1, *SCHEMES[0])[0], unquantized()
    mine = so.shard(torch.optim.RMSprop, model.parameters(), eps=1e-5)
    theirs = torch.optim.RMSprop(twin.parameters(), eps=1e-5)
    torch.manual_seed(0)
    for param, other in zip(model.parameters(), twin.parameters(), strict=True):
        other.grad = torch.randn(other.shape)
        param.grad = other.grad * world() * (rank() == 0)
    mine.step(), theirs.step()
    master = safe_get_full_fp32_param(model.up.weight)
    torch.testing.assert_close(master, twin.up.weight)
    assert torch.equal(numbers(model.up.weight.codes), group_formula(master, 127, 8)[0])


def test_any_torch_optimizer_trains_them(ranks):
    ranks(2, through_another_optimizer)


def refusals():
    message = r"layer 'down'.*groups of 32.*local width 48"
    model = Wide()
    split(model, "tp", 2)
    with pytest.raises(ValueError, match=message):
        so.quantize_linears(model, group_size=32, include=["down"])
    with pytest.raises(ValueError, match=message):
        split(so.quantize_linears(Wide(), group_size=32, include=["down"]), "tp", 2)


def test_a_split_through_a_group_is_refused_by_name(ranks):
    ranks(2, refusals)
