"""Masters start from the wide weights that `quantize_linears` found, in files or in memory."""

import copy
import weakref

import pytest
import torch
from safetensors.torch import save_file

import sharded_optim as so
from sharded_optim.optimizers.full_values import safe_get_full_fp32_param
from tests.quant.quantizing import QUANTIZED, Wide, quantize_as, quantized_and_split
from tests.splitting import part_of
from tests.training import ours, rank, sharding


@pytest.fixture
def file(tmp_path):
    save_file(Wide(1).state_dict(), tmp_path / "wide.safetensors")
    return tmp_path / "wide.safetensors"


def starts_wide(file, layout, scheme, dtype, master):
    model, *_, groups = quantized_and_split(*layout[:2], *scheme, dtype, weights=file)
    options = {"sharding": sharding(layout[2], **groups), "precision": so.Precision(master=master)}
    opt = ours(model, lr=0.0, **options)
    opt.preinitialize()
    for name in QUANTIZED:
        found = safe_get_full_fp32_param(model.get_submodule(name).weight)
        assert torch.equal(found.cpu(), Wide(1).get_submodule(name).weight.to(dtype).float())


@pytest.mark.parametrize(
    ("size", "layout", "scheme", "dtype", "master"),
    [
        (1, ("", 1, 1), ("fp8+group8", 4), torch.float32, "auto"),
        (3, ("", 1, 2), ("w4+group8", None), torch.bfloat16, "remainder8"),
        (3, ("fsdp", 1, 1), ("a8w8+group8", None), torch.float32, "auto"),
        (4, ("tp fsdp early", 2, 1), ("a8w4+group4", 8), torch.bfloat16, "auto"),
    ],
    ids=str,
)
def test_masters_are_the_wide_weights_under_any_split(
    ranks, file, size, layout, scheme, dtype, master
):
    ranks(size, starts_wide, file, layout, scheme, dtype, master)


@pytest.mark.parametrize("wraps", [False, True])
def test_an_update_of_a_tenth_of_a_code_moves_a_tenth_of_the_codes(file, wraps):
    weight = quantize_as(Wide(), "w8+group8", include=["up"], weights=file).up.weight
    opt = so.shard(torch.optim.ASGD, [weight], lr=1, lambd=0) if wraps else so.SGD([weight], lr=1)
    before = weight.codes.clone()
    stays = before.abs() == 127  # They set the scales.
    weight.grad = 0.1 * weight.scales.repeat_interleave(8, 1) * ~stays
    opt.step()
    assert (before - weight.codes)[~stays].float().mean() == pytest.approx(0.1, abs=0.02)


def test_what_was_written_since_wins_over_the_file(file):
    weight = quantize_as(Wide(), "w4+group8", include=["up"], weights=file).up.weight
    with torch.no_grad():
        weight[:10].copy_(Wide(2).up.weight[:10])
    (opt := so.AdamW([weight])).preinitialize()
    master = opt.state[weight]["master_param"]
    assert torch.equal(master[:10], weight.dequantize()[:10])
    assert torch.equal(master[10:], Wide(1).up.weight[10:])


def test_the_file_is_needed_until_there_is_a_master(file):
    weight = quantize_as(Wide(), "w4+group8", include=["up"], weights=file).up.weight
    opt, weight.grad = so.SGD([weight], lr=0.0), torch.ones(weight.shape)
    moved = file.rename(file.with_name("moved"))
    with pytest.raises(OSError, match="keep them until the first step"):
        opt.step()
    moved.rename(file)
    opt.step()
    file.unlink()
    opt.load_state_dict(opt.state_dict())
    assert torch.equal(opt.state[weight]["master_param"], Wide(1).up.weight)


def starts_from_memory(layout, scheme):
    """Replicas are built from different seeds, and take the first one's values."""
    seed = 1 + rank() * (layout[0] in ("", "tp early"))
    model, *_, groups = quantized_and_split(*layout[:2], *scheme, seed=seed)
    opt = ours(model, lr=0.0, sharding=sharding(layout[2], **groups))
    opt.preinitialize()
    for name in QUANTIZED:
        weight, wide = (each.get_submodule(name).weight for each in (model, Wide(1)))
        expected = part_of(wide, weight) if hasattr(weight, "span") else wide
        assert torch.equal(safe_get_full_fp32_param(weight).cpu(), expected)


@pytest.mark.parametrize(
    ("size", "layout", "scheme"),
    [
        (2, ("", 1, 0), ("a8w8+groupauto", None)),
        (3, ("", 1, 2), ("a8w4", 8)),
        (2, ("tp early", 2, 1), ("fp8", None)),
        (4, ("tp fsdp", 2, 1), ("w4+group8", None)),
        (4, ("megatron", 2, 1), ("a8w8", None)),
    ],
    ids=str,
)
def test_masters_are_the_wide_weights_of_a_model_in_memory(ranks, size, layout, scheme):
    ranks(size, starts_from_memory, layout, scheme)


def first_master_of(layer):
    (opt := so.AdamW([layer.weight])).preinitialize()
    return opt.state[layer.weight]["master_param"]


@pytest.mark.parametrize("scheme", ["w4", "w4+group8"])
def test_a_copy_and_a_wide_load_have_their_own_and_loaded_codes_win(scheme):
    layer, other = quantize_as(Wide().up, scheme), quantize_as(Wide(2).up, scheme)
    twin, loaded, overwritten, part = (copy.deepcopy(layer) for _ in range(4))
    loaded.load_state_dict(Wide(1).up.state_dict())
    overwritten.load_state_dict(other.state_dict())
    with torch.no_grad():
        part.weight[:3].copy_(other.weight[:3])
    for each, seed in ((layer, 0), (twin, 0), (loaded, 1)):
        assert torch.equal(first_master_of(each), Wide(seed).up.weight)
    assert torch.equal(first_master_of(overwritten), other.weight.dequantize())
    expected = torch.cat([other.weight.dequantize()[:3], Wide().up.weight[3:]])
    assert torch.equal(first_master_of(part), expected)


def test_the_wide_values_go_once_no_master_needs_them():
    def converted(trains=True):
        layer = Wide().up.requires_grad_(trains)
        memory = weakref.ref(layer.weight.untyped_storage())
        return so.quantize_linears(layer), memory

    assert converted(trains=False)[1]() is None
    layer, memory = converted()
    layer.requires_grad_(False)(torch.ones(40))
    assert memory() is None
    layer, memory = converted()
    opt, snapshot = so.AdamW(layer.parameters()), layer.state_dict()
    layer.requires_grad_(False)(torch.ones(40))  # As a generator is, while its critic trains.
    assert memory() is not None
    opt.preinitialize()
    assert memory() is None and snapshot
