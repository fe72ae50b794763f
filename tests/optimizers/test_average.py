"""`ema_decay` against torch's own average of the weights."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import sharded_optim as so
from sharded_optim.cli.main import main
from tests.simulated import simulated_device
from tests.splitting import SplitTwins
from tests.staging import Pipelined
from tests.training import (
    RULES,
    Net,
    Twins,
    assert_same_bits,
    assert_same_on_all_ranks,
    batch,
    flat,
    plain_loss,
    rank,
    sharding,
    under_rule,
    whole_state,
)

DECAY = 0.7


def torchs_average(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(DECAY))
    average.update_parameters(model)  # The first update copies.
    return average


def assert_close(own, average, start):
    theirs = flat(average.module.parameters())
    assert (flat(own) - theirs).norm() < 2e-5 * (theirs - start).norm()


def without_the_norm(model, x, source):
    return model.last(model.middle(model.first(x))).square().mean()


def follows_torch(stage, **options):
    """Through a step that is skipped, and one in which some weights have no gradient."""
    twins = Twins(stage, clip=0.05, ema_decay=DECAY, **options)
    average = torchs_average(twins.twin)
    for step in range(5):
        twins.train(1, without_the_norm if step == 2 else plain_loss)
        average.update_parameters(twins.twin)
        if step == 1:
            (plain_loss(twins.model, batch(0, 0), 0) * torch.inf).backward()
            twins.opt.step(), twins.opt.zero_grad()
        before = flat(twins.model.parameters())
        with twins.opt.averaged_weights():
            assert_close(twins.model.parameters(), average, twins.start)
            assert_same_on_all_ranks(flat(twins.model.parameters()))
        assert torch.equal(flat(twins.model.parameters()), before)
    twins.check()


@pytest.mark.parametrize(("size", "stage"), [(1, 1), (2, 0), (3, 2)])
@pytest.mark.parametrize("rule", [*RULES, "shard"])
def test_it_equals_swa_utils(ranks, rule, size, stage):
    ranks(size, under_rule, rule, follows_torch, stage)


@pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=pytest.mark.interpreted)]
)
def test_on_other_backends(backend):
    follows_torch(1, backend=backend)


@pytest.mark.parametrize("compute", ["device", "cpu", "disk"])
def test_offloaded(compute, tmp_path):
    offload = so.Offload(directory=tmp_path) if compute == "disk" else so.Offload(compute)
    with simulated_device(0):
        follows_torch(1, offload=offload)


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton"])
@pytest.mark.parametrize("master", ["fp32", "fp16", "remainder", "remainder8", "none"])
@pytest.mark.sampled(1)
def test_it_follows_the_stored_master(master, backend):
    where = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    expected = torch.randn(1500, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    param = nn.Parameter(expected.to(where, torch.bfloat16))
    precision = so.Precision("int8", "int8", master)
    opt = so.AdamW([param], ema_decay=0.75, precision=precision, backend=backend)
    for _ in range(3):
        param.grad = param.detach().cos()
        opt.step()
        state = whole_state(opt)["state"][0]
        expected = expected + 0.25 * (state.get("master_param", param.detach()).cpu() - expected)
    assert torch.equal(state["ema_param"].cpu(), expected)


def through_a_checkpoint(folder, layout, saves):
    twins = SplitTwins(layout, 1, 1, ema_decay=DECAY)
    average = torchs_average(twins.twin)
    for step in range(3):
        if step == 2 and saves:
            return so.save(folder, twins.model, twins.opt)
        twins.train(1)
        average.update_parameters(twins.twin)
        if step == 1 and not saves:
            twins.opt = so.AdamW(twins.model.parameters(), ema_decay=0.1)
            so.load(folder, twins.model, twins.opt)
    x = batch(0, 0)
    with torch.no_grad():
        twins.model(x)  # FSDP2 then keeps the outermost weights gathered.
        with twins.opt.averaged_weights():
            torch.testing.assert_close(twins.model(x), average(x))
            for call in (twins.opt.step, lambda: so.save(folder, twins.model, twins.opt)):
                with pytest.raises(RuntimeError, match="outside averaged_weights"):
                    call()
        torch.testing.assert_close(twins.model(x), twins.twin(x))
    twins.train(1).check()


def test_it_is_in_checkpoints_and_fsdp_computes_with_it(ranks, tmp_path):
    ranks(2, through_a_checkpoint, tmp_path, "", True)
    ranks(2, through_a_checkpoint, tmp_path, "fsdp", False)


def test_export_writes_it(tmp_path, capsys):
    twins = Twins(1, ema_decay=DECAY).train(2)
    so.save(tmp_path / "with", twins.model, twins.opt)
    assert main(["export", str(tmp_path / "with"), str(tmp_path), "--ema"]) == 0
    with twins.opt.averaged_weights():
        expected = dict(twins.model.state_dict())
        assert_same_bits(load_file(tmp_path / "model.safetensors"), expected)
    so.save(tmp_path / "without", twins.model, so.AdamW(twins.model.parameters()))
    assert main(["export", str(tmp_path / "without"), str(tmp_path), "--ema"]) == 2
    assert "holds no average" in capsys.readouterr().err


def test_it_starts_from_the_weights_when_it_is_turned_on():
    twins = Twins(1).train(2)
    saved, average = twins.opt.state_dict(), torchs_average(twins.twin)
    twins.opt = so.AdamW(twins.model.parameters(), ema_decay=DECAY)
    twins.opt.load_state_dict(saved)
    twins.train(1)
    average.update_parameters(twins.twin)
    with twins.opt.averaged_weights():
        assert_close(twins.model.parameters(), average, twins.start)


def in_a_pipeline():
    run = Pipelined(2, ema_decay=DECAY)
    average = torchs_average(run.twin)
    for _ in range(2):
        run.train(1)
        average.update_parameters(run.twin)
    with run.opt.averaged_weights():
        torch.testing.assert_close(run.tied, average.module.embed.weight)
    run.train(1).check()


def test_tied_copies_on_other_stages_get_it(ranks):
    ranks(4, in_a_pipeline)


def quantized():
    model = so.quantize_linears(nn.Sequential(nn.Linear(64, 48, bias=False)), group_size=None)
    weight = model[0].weight
    opt = so.AdamW(model.parameters(), lr=0.05, ema_decay=DECAY, sharding=sharding(1))
    for step in range(3):
        model(batch(step, rank(), 64)).square().mean().backward()
        opt.step(), opt.zero_grad()
    expected = nn.Sequential(nn.Linear(64, 48, bias=False))
    expected[0].weight.data = whole_state(opt)["state"][0]["ema_param"]
    before = [tensor.clone() for tensor in weight.contents]
    with opt.averaged_weights():
        codes = so.quantize_linears(expected, group_size=None)[0].weight
        assert torch.equal(weight.codes, codes.codes) and torch.equal(weight.scales, codes.scales)
    assert all(map(torch.equal, weight.contents, before))


def test_quantized_weights_get_the_codes_of_their_average(ranks):
    ranks(3, quantized)


def test_misuse_is_named():
    with pytest.raises(RuntimeError, match="build it with ema_decay"):
        so.SGD(Net().parameters()).averaged_weights()
    for decay in (0, 1, -0.5, "0.9"):
        with pytest.raises(ValueError, match="ema_decay must be above 0"):
            so.Lion(Net().parameters(), ema_decay=decay)
