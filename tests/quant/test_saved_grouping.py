"""Default groups fit each layer, and give way to saved codes that have none."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import sharded_optim as so
from tests.quant.quantizing import QUANTIZED, Wide, local, quantized_and_split
from tests.quant.test_quantized_training import ALONE, Run
from tests.splitting import grid, split
from tests.training import assert_same_bits, batch, world


def test_default_groups_are_32_or_what_the_width_allows():
    model = so.quantize_linears(nn.Sequential(*(nn.Linear(n, 2) for n in (128, 48, 6, 7))))
    names = [layer.weight.quantizer.name for layer in model]
    assert names == ["a8w8+group32", "a8w8+group16", "a8w8+group2", "a8w8"]
    layer = so.quantize_linears(nn.Linear(64, 2), "fp8", fp8_backward="both")
    assert layer.weight.quantizer.name == "fp8"


def under_a_split():
    for layout in ("tp", "megatron"):
        with pytest.raises(ValueError, match=r"layer 'down'.*groups of 32.*Choose a group_size"):
            quantized_and_split(layout, 2, "a8w8+groupauto", None)
    model = Wide()
    split(model, "tp", 2)
    assert local(so.quantize_linears(model, include=["up"]).up.weight).quantizer.group_size == 8


def test_a_split_does_not_change_the_default_groups(ranks):
    ranks(2, under_a_split)


def resumes_without_groups(folder, layout, family, master):
    options = {"precision": so.Precision(master=master)}
    first = Run(layout, (family, None), **options).steps(range(2))
    so.save(folder, first.model, first.opt)
    saved = copy.deepcopy([first.model.state_dict(), first.opt.state_dict()])
    expected = first.steps([2]).everything()
    run = Run(layout, (f"{family}+groupauto", None), seed=1, **options).steps([9])
    so.load(folder, run.model, run.opt)
    assert_same_bits(run.steps([2]).everything(), expected)
    assert all(len(bucket.buffers) < 2 for bucket in run.opt._engine.partition.buckets)
    run = Run(layout, (f"{family}+groupauto", None), seed=1, **options)
    run.opt.preinitialize()
    run.model.load_state_dict(saved[0]), run.opt.load_state_dict(saved[1])
    assert_same_bits(run.steps([2]).everything(), expected)


@pytest.mark.parametrize(
    ("size", "layout", "family", "master"),
    [(2, ("", 1, 2), "a8w4", "remainder8"), (3, ("fsdp", 1, 1), "fp8", "auto")],
    ids=str,
)
def test_default_groups_give_way(ranks, size, layout, family, master, tmp_path):
    ranks(size, resumes_without_groups, tmp_path, layout, family, master)


def test_groups_that_were_asked_for_stay(tmp_path):
    first, run = Run(ALONE, ("w8", None)), Run(ALONE, ("w8+group8", None), seed=1)
    so.save(tmp_path, first.model, first.opt)
    with pytest.raises(ValueError, match=r"w8\+group8 in the model, and w8 in the checkpoint"):
        so.load(tmp_path, run.model, run.opt)
    run.model.load_state_dict(first.model.state_dict())
    assert run.model.up.weight.quantizer.name == "w8+group8"


def test_a_narrow_master_that_was_loaded_first_is_not_given_up():
    options = {"precision": so.Precision(master="fp16")}
    first = Run(ALONE, ("w8", None), **options).steps([0])
    run = Run(ALONE, ("w8+groupauto", None), **options)
    run.opt.load_state_dict(first.opt.state_dict())
    with pytest.raises(ValueError, match="load the model before the optimizer"):
        run.model.load_state_dict(first.model.state_dict())


def after_a_forward_pass():
    saved, model = (
        fully_shard(
            so.quantize_linears(Wide(), include=QUANTIZED, group_size=size),
            mesh=grid(world(), 1)["dp"],
        )
        for size in (None, "auto")
    )
    model(batch(0, 0)).sum().backward()
    with pytest.raises(ValueError, match="load before the first forward pass"):
        model.load_state_dict(saved.state_dict())


def test_groups_that_fsdp_has_gathered_cannot_give_way(ranks):
    ranks(2, after_a_forward_pass)


@pytest.mark.parametrize("scheme", ["a8w8", "fp8"])
def test_without_groups_a_token_depends_on_no_other(scheme):
    layer, x = so.quantize_linears(nn.Linear(64, 8), scheme, group_size=None), torch.randn(4, 64)
    alone = layer(x[:1])
    x[1], x[2, 0] = 1e4, torch.nan
    output = layer(x)
    torch.testing.assert_close(output[:1], alone)
    assert output.isnan().all(dim=1).tolist() == [False, False, True, False]
    assert layer(x[:0]).shape == (0, 8)
