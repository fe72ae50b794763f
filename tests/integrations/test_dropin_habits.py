"""What DeepSpeed scripts and their models expect, beyond the step."""

import argparse
import types

import pytest
import torch
import transformers
from torch import nn

import sharded_optim as so
from tests.integrations.frameworks import with_adapters
from tests.integrations.test_dropin import config, start, train
from tests.training import Net, assert_same_on_all_ranks, batch, device, plain_loss, rank

BF16 = {"bf16": {"enabled": True}}


def test_the_engine_has_the_scripts_arguments(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    args = argparse.Namespace(deepscale_config=config(1), local_rank=-1)
    engine, *_ = start(None, args=args, collate_fn=tuple)
    assert args.local_rank == 3 and engine.config == config(1)
    assert list(engine.deepspeed_io(range(4), 2, "eval")) == [(0, 1), (2, 3)]


def test_a_scheduler_that_counts_samples_gets_the_batch_size():
    counts, applied = [], []
    scheduler = types.SimpleNamespace(step=lambda increment: counts.append(increment))
    engine, *_ = start(config(1), lr_scheduler=lambda _: scheduler)
    for factor in (1, 1, 1, torch.inf):
        engine.backward(factor * plain_loss(engine, batch(0, 0), 0))
        engine.step()
        applied.append(engine.was_step_applied())
    assert counts == [12] and applied == [False, True, False, False]


def with_an_expert():
    model = Net(seed=rank())
    model.last.weight.allreduce = False
    with pytest.raises(ValueError, match="an expert"):
        start(config(2), model)
    assert torch.equal(model.last.weight, Net(seed=rank()).last.weight)


def test_ranks_own_experts_are_refused(ranks):
    ranks(2, with_an_expert)


class Gated(nn.Sequential):
    _keep_in_fp32_modules_strict = ("*.gate", "table")
    _keep_in_fp32_modules = ("1.weight",)

    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Linear(13, 8), nn.Linear(8, 5))
        self[0].gate = nn.Parameter(torch.full((5,), 1.001))
        self.register_buffer("table", torch.tensor(1.001))

    def forward(self, x):
        return super().forward(x.to(self[0].weight.dtype)) * self[0].gate * self.table


def keep_in_fp32():
    for stage, keys, types_keys, expected in [
        (3, BF16, {}, {"0.gate", "table"}),
        (2, BF16, {}, {"0.gate", "table"}),
        (3, BF16, {"keep_in_fp32_modules": []}, set()),
        (2, {"fp16": {"enabled": True}}, {"keep_in_fp32_modules": ["bias"]}, {"0.bias", "1.bias"}),
    ]:
        settings = config(stage, data_types={"buffer_dtype": "bf16", **types_keys}, **keys)
        entries = start(settings, Gated())[0].module.state_dict()
        assert {name for name, t in entries.items() if t.dtype == torch.float32} == expected
    twin = train(start(config(0), Gated())[0], 2).module
    for stage in (2, 3):
        gate = train(start(config(stage, **BF16), Gated())[0], 2).module[0].gate.detach()
        # It moves by 0.02.
        torch.testing.assert_close(gate, twin[0].gate.detach(), rtol=0, atol=1e-3)
        assert_same_on_all_ranks(gate)


def test_a_run_that_cast_a_listed_weight_resumes_from_its_master(tmp_path):
    casting = config(2, data_types={"keep_in_fp32_modules": []}, **BF16)
    saved = train(start(casting, Gated())[0], 2)
    saved.save_checkpoint(tmp_path)
    engine = start(config(2, **BF16), Gated())[0]
    engine.load_checkpoint(tmp_path)
    master = so.safe_get_full_fp32_param(saved.module[0].gate)
    assert torch.equal(engine.module[0].gate, master) and master.bfloat16().ne(master).any()


def test_listed_weights_are_offloaded_with_the_others(tmp_path):
    in_files = {"offload_param": {"device": "nvme", "nvme_path": str(tmp_path)}}
    mine, theirs = (
        train(start(config(3, zero=zero, **BF16), Gated())[0], 2).module[0].gate
        for zero in (in_files, None)
    )
    assert mine.dtype == torch.float32 and mine.shard.residence.directory == tmp_path
    assert torch.equal(mine, theirs)


def test_what_a_model_lists_for_fp32_stays_so(ranks):
    ranks(2, keep_in_fp32)


@pytest.mark.gpu
def test_what_a_model_lists_for_fp32_stays_so_on_nccl(ranks):
    ranks(2, keep_in_fp32, backend="nccl")


def with_an_encoder():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    shape = transformers.T5Config(vocab_size=37, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(shape)


def generate(make_model):
    tokens = torch.arange(2, 8, device=device()).view(2, 3) + rank()
    options = {"input_ids": tokens, "max_new_tokens": 2 + rank(), "use_cache": False}
    expected = make_model().to(device()).eval().generate(**options)
    engine, *_ = start(config(3), make_model().eval())
    assert torch.equal(engine.generate(**options), expected)
    train(engine, 1, lambda *_: engine(input_ids=tokens, labels=tokens).loss)
    assert engine.was_step_applied()


@pytest.mark.parametrize(
    "make_model", [with_adapters, pytest.param(with_an_encoder, marks=pytest.mark.slow)]
)
def test_a_model_generates_at_stage_3(ranks, make_model):
    ranks(2, generate, make_model)
