"""`so.prepare` in a loop of one's own, against one process with torch's optimizer."""

import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import sharded_optim as so
from sharded_optim.optimizers.access import Access
from sharded_optim.weights import is_divided
from tests.examples import run_example
from tests.integrations.frameworks import language_model, weights
from tests.training import rank, world

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the oracle is on the CPU")

DATA = torch.randn(3, 6, 5, generator=torch.Generator().manual_seed(1))
DIVIDING = so.Sharding(3, whole_below=0)
SETTINGS = {"lr": 0.01, "eps": 1e-4}


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def trained(model, optimizer, parts=1, part=0):
    for batch in DATA:
        model(batch.chunk(parts)[part]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights(model)


def trains_from_the_meta_device(stage, file):
    with torch.device("meta"):
        model = net()
    sharding, offload = DIVIDING if stage == 3 else so.Sharding(stage), so.Offload("cpu")
    assert so.prepare(model, sharding, offload, weights=file) is model
    optimizer = so.AdamW(model.parameters(), **SETTINGS)
    setup = Access(optimizer).setup
    assert (setup.sharding, setup.offload) == (sharding, offload)
    assert is_divided(model[0].weight) == (stage == 3)
    twin = net()
    expected = trained(twin, torch.optim.AdamW(twin.parameters(), **SETTINGS))
    mine = trained(model, optimizer, world(), rank())
    torch.testing.assert_close(mine, expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("stage", range(4))
def test_the_optimizer_takes_the_models_sharding_and_offload(ranks, stage, tmp_path):
    safetensors.torch.save_model(net(), tmp_path / "model.safetensors")
    ranks(2, trains_from_the_meta_device, stage, tmp_path)


def casts_and_equalizes():
    model = so.prepare(net(seed=rank()), dtype=torch.bfloat16)
    torch.testing.assert_close(model.state_dict(), net().bfloat16().state_dict(), rtol=0, atol=0)


def test_all_ranks_get_rank_0s_weights_in_the_new_type(ranks):
    ranks(2, casts_and_equalizes)


def mistakes():
    everyone = dist.group.WORLD
    model = net(seed=rank())
    for arguments, message in [
        ({"sharding": 3}, "sharding must be a sharded_optim.Sharding"),
        ({"dtype": "bf16"}, "dtype='bf16' is not supported"),
        ({"sharding": so.Sharding(2), "offload": so.Offload(params=True)}, "needs stage 3"),
        ({"sharding": so.Sharding(model_group=everyone)}, "hold the same part"),
        ({"sharding": so.Sharding(expert_group=everyone), "weights": "."}, "use so.load"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            so.prepare(model, **arguments)
    model[0].weight.tensor_model_parallel = True
    with pytest.raises(ValueError, match="would overwrite the others"):
        so.prepare(model)
    assert torch.equal(weights(model), weights(net(seed=rank())))

    model = net()
    too_early = so.AdamW(model.parameters())
    so.prepare(model, DIVIDING)
    with pytest.raises(RuntimeError, match="was placed at stage 3"):
        too_early.step()


def test_mistakes_are_refused(ranks):
    ranks(2, mistakes)


def following_the_docs():
    tokens = torch.arange(12)[None]
    names = {"model": language_model(), "batches": [{"input_ids": tokens, "labels": tokens}]}
    mine = run_example("stage-3", "Turn it on", **names)["model"]
    assert is_divided(mine.lm_head.weight)
    twin = language_model()
    optimizer = torch.optim.AdamW(twin.parameters(), lr=1e-4)
    twin(**names["batches"][0]).loss.backward()
    optimizer.step()
    torch.testing.assert_close(weights(mine), weights(twin), rtol=0, atol=1e-5)


def test_the_example_in_the_docs(ranks):
    ranks(2, following_the_docs)


def test_preparing_needs_no_config_and_our_engine_no_deepspeed():
    program = """
import sys, torch, sharded_optim as so
so.prepare(torch.nn.Linear(1, 1))
assert not {"hjson", "sharded_optim.integrations.deepspeed.config"} & sys.modules.keys()
so.initialize(model=torch.nn.Linear(1, 1), config={"train_batch_size": 1})
assert "deepspeed" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], timeout=100, check=True)


def dividing_again_and_again():
    for _ in range(100):
        model = net()
        so.AdamW(model.parameters(), sharding=DIVIDING)
        assert all(map(is_divided, model.parameters()))


def test_an_optimizers_own_broadcast_is_not_taken_for_an_alias(ranks):
    ranks(2, dividing_again_and_again)
