"""ShardedTrainer with LoRA-Pro and with quantized weights."""

from types import MethodType

import pytest
import torch
import transformers

import sharded_optim as so
from sharded_optim.integrations.transformers import ShardedTrainer
from sharded_optim.model import whole_weights
from tests.integrations.frameworks import (
    as_if_launched,
    language_model,
    with_adapters,
)
from tests.integrations.test_transformers import (
    SAVING,
    SET_UPS,
    STAGE_3,
    assert_alike,
    build,
    outcome,
    run,
)
from tests.lora import DenseLoRAPro
from tests.training import assert_same_bits


@as_if_launched()
def stock_with_dense_lora_pro(folder):
    model = with_adapters()
    stock = build(transformers.Trainer, folder, model)
    named = dict(model.named_parameters())
    triples = [(a, named[n.replace("_A", "_B")], 8 / 3) for n, a in named.items() if "lora_A" in n]
    dense = DenseLoRAPro([], triples, "sylvester", "full", lr=0.01, eps=1e-5, weight_decay=0.1)
    stock.optimizer = torch.optim.SGD([f for t in triples for f in t[:2]], lr=0.01)

    def step(optimizer, closure):
        dense.adamw.param_groups[0]["lr"] = optimizer.param_groups[0]["lr"]
        dense.step()

    stock.optimizer.step = MethodType(step, stock.optimizer)
    return outcome(stock)


@pytest.mark.slow
def test_lora_pro_matches_its_formulas_through_a_resume(ranks, tmp_path):
    expected = ranks(1, stock_with_dense_lora_pro, tmp_path)[0]
    start, keywords = (run, ShardedTrainer, tmp_path, with_adapters), {"rule": so.LoRAPro}
    straight = ranks(2, *start, SAVING, None, keywords | SET_UPS["stage 3"])[0]
    resumed = ranks(1, *start, None, tmp_path / "checkpoint-4", keywords)[0]
    for found in (straight, resumed):
        assert_alike(found, expected, with_adapters)


@as_if_launched()
def quantized_run_resumes(folder, adapts):
    import peft

    results, keywords = [], {"rule": so.LoRAPro} if adapts else {"config": STAGE_3}
    for resume in (None, str(folder / "checkpoint-4")):
        model = so.quantize_linears(language_model())
        if adapts:
            model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        build(ShardedTrainer, folder, model, SAVING, **keywords).train(resume)
        torch.distributed.barrier()
        results.append(whole_weights.gather(model, keep=True))
    assert_same_bits(*results)


@pytest.mark.parametrize("adapts", [False, True])
def test_a_quantized_model_saves_and_resumes(ranks, adapts, tmp_path):
    ranks(2, quantized_run_resumes, tmp_path, adapts)
