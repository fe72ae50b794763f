"""What scripts, torch and FSDP2 do to a quantized model between its steps."""

import copy
import gc
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed import fsdp
from torch.distributed.tensor import distribute_module
from torch.utils import checkpoint

import sharded_optim as so
from sharded_optim.quant import schemes
from tests.quant.quantizing import QUANTIZED, SCHEMES, Wide, local, quantized_and_split
from tests.quant.test_quantized_layers import converted, layer_and_input, tiny_llama
from tests.quant.test_quantized_training import ALONE, BACKENDS, Run, whole_codes
from tests.splitting import grid
from tests.training import assert_same_bits, batch, device, plain_loss, rank, world


def train(model, opt, steps, source=0):
    for step in steps:
        plain_loss(model, batch(step, source), 0).backward()
        opt.step(), opt.zero_grad()


@pytest.mark.parametrize("scheme", SCHEMES[:3], ids=str)
def test_weights_from_a_checkpoint_win_over_the_masters(scheme, tmp_path):
    run = Run(ALONE, scheme).steps([0])
    so.save(tmp_path, run.model, run.opt)
    saved = whole_codes(run.opt)
    so.load(tmp_path, run.steps([1, 2]).model, run.opt, only="model")
    run.opt.param_groups[0]["lr"] = 0.0
    assert_same_bits(whole_codes(run.steps([3]).opt)[0::2], saved[0::2])


def test_moving_a_layer_keeps_its_weight_with_its_marks_hooks_and_optimizer():
    layer, _, x = layer_and_input()
    weight, calls = layer.weight, []
    weight.partition_dim = 0
    weight.register_post_accumulate_grad_hook(calls.append)
    layer(x).sum().backward()
    layer.bfloat16()
    assert weight.dtype == weight.grad.dtype == layer.bias.dtype == torch.bfloat16
    opt, before = so.AdamW(layer.parameters(), lr=0.1), weight.codes.clone()
    layer.to("cpu")(x).sum().backward()
    opt.step()
    assert layer.weight is weight and weight.partition_dim == 0 and len(calls) == 2
    assert not torch.equal(weight.codes, before)
    layer.float()
    with pytest.raises(RuntimeError, match="moved, cast or resized after the optimizer was built"):
        opt.step()


def test_inference_mode_can_save_load_cast_and_view():
    layer, _, x = layer_and_input("a8w4", 8)
    other, values = layer_and_input("a8w4", 8)[0], layer.weight.dequantize()
    other.weight.data = values * 3
    with torch.inference_mode():
        other.load_state_dict(layer.state_dict())
        assert torch.equal(layer.weight.T, values.T)
        assert torch.equal(copy.deepcopy(layer).bfloat16().weight.codes, layer.weight.codes)
        expected = layer(x)
    assert torch.equal(other(x), expected)


def selectively_checkpointed(layer, x):
    kept = [torch.ops.aten.mm.default, torch.ops.aten._int_mm.default, torch.ops.aten.add.Tensor]
    contexts = partial(checkpoint.create_selective_checkpoint_contexts, kept)
    return checkpoint.checkpoint(layer, x, use_reentrant=False, context_fn=contexts)


def saved_on_the_host(layer, x):
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return layer(x)


@pytest.mark.parametrize("call", [selectively_checkpointed, saved_on_the_host])
@pytest.mark.parametrize(("scheme", "fp8_backward"), [("a8w8", None), ("fp8", "both")])
def test_ways_to_save_activations_change_no_gradient(scheme, fp8_backward, call):
    results = []
    for run in (call, nn.Module.__call__):
        layer, _, x = layer_and_input(scheme, 8, fp8_backward=fp8_backward)
        with mock.patch.dict(schemes._matrices, clear=True):
            run(layer, x).square().sum().backward()
        results.append((x.grad, layer.weight.grad))
    assert_same_bits(*results)


def test_save_pretrained_names_the_remedy(tmp_path):
    with pytest.raises(RuntimeError, match=r"_proj' is quantized.*call dequantize_linears"):
        so.quantize_linears(tiny_llama()).save_pretrained(tmp_path)


def test_the_head_is_left_alone_inside_wrappers():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.RobertaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    model = transformers.RobertaForSequenceClassification(config)
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(task_type="SEQ_CLS"))
    for wrapped in (model, adapted):
        names = converted(so.quantize_linears(wrapped))
        assert len(names) == 6 and all(".encoder." in name for name in names)


def under_fsdp(scheme, sharded, offloads=False):
    """Every rank has the same data. No number of ranks but 1 divides the rows of `last`."""
    model = so.quantize_linears(Wide().to(device()), *scheme, QUANTIZED, group_size=None)
    if sharded:
        policy = fsdp.CPUOffloadPolicy() if offloads else fsdp.OffloadPolicy()
        fsdp.fully_shard(model, mesh=grid(world(), 1)["dp"], offload_policy=policy)
    opt = so.AdamW(model.parameters(), lr=0.003)
    train(model, opt, range(2))
    snapshot = copy.deepcopy(model.state_dict())
    train(model, opt, [2])
    model.load_state_dict(snapshot)
    train(model, opt, range(3, 5))
    with torch.no_grad():
        return model.eval()(batch(9, 0)).cpu()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("size", "scheme"), [(1, SCHEMES[1]), (1, SCHEMES[2]), (2, SCHEMES[0])])
def test_fsdp_works_alone_and_through_a_load(ranks, size, scheme, backend):
    (expected,) = ranks(1, under_fsdp, scheme, False, backend=backend)
    for found in ranks(size, under_fsdp, scheme, True, backend=backend):
        assert_same_bits(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
def test_fsdp_can_offload_codes(ranks, size):
    (expected,) = ranks(1, under_fsdp, SCHEMES[0], False, backend="nccl")
    for found in ranks(size, under_fsdp, SCHEMES[0], True, True, backend="nccl"):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def wide_tensors_in_a_sharded_layer():
    layer = so.quantize_linears(nn.Linear(88, 61, bias=False))
    fsdp.fully_shard(layer, mesh=grid(world(), 1)["dp"])
    layer(torch.ones(1, 88)).sum().backward()
    layer.zero_grad()
    plain = (t for t in gc.get_objects() if type(t) is torch.Tensor and t.is_cpu)
    return [t.shape for t in plain if t.is_floating_point() and t.numel() in (30 * 88, 31 * 88)]


def test_fsdp_keeps_no_wide_copy(ranks):
    assert ranks(2, wide_tensors_in_a_sharded_layer) == [[], []]


def after_a_forward_pass_alone():
    model, wide = so.quantize_linears(Wide()), Wide()
    for either in (model, wide):
        fsdp.fully_shard(either, mesh=grid(world(), 1)["dp"])(batch(0, 0))
    with pytest.raises(ValueError, match="before fully_shard"):
        so.quantize_linears(wide, include=["last"])
    with pytest.raises(ValueError, match="cannot give it back"):
        so.dequantize_linears(model)


def test_fsdps_gathered_copies_are_not_converted(ranks):
    ranks(2, after_a_forward_pass_alone)


def copied_and_replicated():
    for layout in ("tp", "megatron"):
        model = quantized_and_split(layout, 2, "a8w8", None)[0]
        twin = copy.deepcopy(model)
        assert torch.equal(local(twin.down.weight).codes, local(model.down.weight).codes)
    first, own, other = (so.quantize_linears(Wide(seed).up, "a8w4") for seed in (0, rank(), rank()))
    dist.broadcast(own.weight.data, 0)
    distribute_module(other, grid(1, 2)["tp"])
    for layer in (own, other):
        assert_same_bits(local(layer.weight).contents, first.weight.contents)


def test_split_layers_can_be_copied_and_weights_broadcast(ranks):
    ranks(2, copied_and_replicated)


def compiled_and_split():
    model = quantized_and_split("tp", 2, "a8w8+group8", None)[0]
    results = []
    for each in (model, torch.compile(model, backend="aot_eager")):
        output = each(batch(0, 0))
        grads = torch.autograd.grad(output.sum(), [model.first.weight, model.up.weight])
        results.append([output, *map(local, grads)])
    torch.testing.assert_close(*results)


def test_a_model_with_split_layers_compiles_around_them(ranks):
    ranks(2, compiled_and_split)
