"""ShardedTrainer against the stock Trainer with DDP and torch's AdamW."""

import json
import math
import sys
from collections import Counter
from contextlib import contextmanager
from types import MethodType
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import transformers

import sharded_optim as so
from sharded_optim.checkpoint import manifest
from sharded_optim.integrations.transformers import ShardedTrainer
from sharded_optim.model import whole_weights
from tests.examples import run_example
from tests.integrations.frameworks import (
    as_if_launched,
    error_of,
    language_model,
    sequences,
    weights,
    with_adapters,
)
from tests.oracles import FormulaAdamMini, FormulaLamb, by_head, plain_blocks
from tests.training import assert_same_on_all_ranks, device, rank, world

STAGE_3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 50}}
AUTO = {
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu"), "auto"),
    **dict.fromkeys(("gradient_accumulation_steps", "gradient_clipping"), "auto"),
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(
            ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"
        ),
    },
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto", "cpu_offload": True},
}


class Run(NamedTuple):
    weights: torch.Tensor
    logs: dict  # Loss, norm and rate by step.


def arguments(folder, **changes):
    """An epoch is 3 steps, the last with one micro-batch instead of two."""
    settings = {
        "per_device_train_batch_size": 4 // world(),
        "gradient_accumulation_steps": 2,
        "max_steps": 7,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-5,  # Adam magnifies the rounding of small gradients by 1 / eps.
        "max_grad_norm": 0.1,
        "data_seed": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": device().type == "cpu",
        "disable_tqdm": True,
    }
    return transformers.TrainingArguments(str(folder), **settings | changes)


def build(kind, folder, model=None, args=None, **keywords):
    data = {"train_dataset": sequences(20), "eval_dataset": sequences(8)}
    trainer = kind(model or language_model(), arguments(folder, **args or {}), **data, **keywords)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def outcome(trainer, resume=None):
    trainer.train(resume and str(resume))
    if isinstance(trainer, ShardedTrainer):
        assert not isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    if world() > 1:
        torch.distributed.barrier()  # Rank 0 may still be writing.
    rows = [row for row in trainer.state.log_history if "grad_norm" in row]
    logs = {r["step"]: (r["loss"], r["grad_norm"], r["learning_rate"]) for r in rows}
    assert_same_on_all_ranks(weights(trainer.model).to(device()))
    return Run(weights(trainer.model), logs)


def assert_alike(mine, theirs, make_model=language_model):
    error = error_of(mine.weights, theirs.weights, weights(make_model()))
    assert error < 1e-5, f"off by {error:.1e} of the distance moved"
    assert list(mine.logs) == list(theirs.logs)
    for step, logged in theirs.logs.items():
        assert mine.logs[step] == pytest.approx(logged, rel=1e-5)
    assert sum(norm > 0.1 for _, norm, _ in theirs.logs.values()) > 3, "the clip hardly bites"


@as_if_launched()
def run(kind, folder, make_model=language_model, args=None, resume=None, keywords=None):
    return outcome(build(kind, folder, make_model(), args, **keywords or {}), resume)


def with_experts():
    """Its files have a tensor for each expert, and the model one for all of a layer's."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 37}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))


def with_its_own_adapter():
    import peft

    model = language_model()
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    return model


SAVING = {"save_strategy": "steps", "save_steps": 4}
SET_UPS = {
    "stage 1": {"options": {"sharding": so.Sharding(stage=1)}},
    "stage 2": {"options": {"sharding": so.Sharding(stage=2, bucket_mb=0.005)}},
    "stage 3": {"options": {"sharding": so.Sharding(stage=3, whole_below=40)}},
}


@pytest.fixture(scope="module")
def stock(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return ranks(2, run, transformers.Trainer, folder, language_model, SAVING)[0], folder


@pytest.mark.parametrize(
    "name", [pytest.param("stage 1", marks=pytest.mark.slow), "stage 2", "stage 3"]
)
def test_matches_the_stock_trainer_through_a_resume(ranks, stock, name, tmp_path):
    start = run, ShardedTrainer, tmp_path, language_model
    straight = ranks(2, *start, SAVING, None, SET_UPS[name])[0]
    assert_alike(straight, stock[0])
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-7")
    assert torch.equal(weights(saved), straight.weights)

    resumed = ranks(2, *start, None, tmp_path / "checkpoint-4", SET_UPS[name])[0]
    assert torch.equal(resumed.weights, straight.weights) and resumed.logs == straight.logs
    alone = run(*start[1:], resume=tmp_path / "checkpoint-4")
    assert_alike(alone, stock[0])


@pytest.mark.slow
def test_resumes_on_more_ranks_from_an_epochs_end_and_from_the_stock_trainer(
    ranks, stock, tmp_path
):
    run(ShardedTrainer, tmp_path, args={"save_strategy": "epoch"})
    for checkpoint in (tmp_path / "checkpoint-3", stock[1] / "checkpoint-4"):
        resumed = ranks(2, run, ShardedTrainer, tmp_path, language_model, None, checkpoint)
        assert_alike(resumed[0], stock[0])


@pytest.mark.parametrize("name", ["stage 2", pytest.param("stage 3", marks=pytest.mark.slow)])
def test_peft_matches_and_saves_only_the_adapters(ranks, name, tmp_path):
    expected = ranks(2, run, transformers.Trainer, tmp_path, with_adapters)[0]
    start = run, ShardedTrainer, tmp_path, with_adapters
    for args, resume in ((SAVING, None), (None, tmp_path / "checkpoint-4")):
        assert_alike(ranks(2, *start, args, resume, SET_UPS[name])[0], expected, with_adapters)
    names = manifest.read(tmp_path / "checkpoint-4/sharded_optim")["weights"]
    assert len(names) == 8 and all("lora_" in name for name in names)


def test_a_model_that_got_its_adapter_from_add_adapter_resumes(ranks, tmp_path):
    start = 2, run, ShardedTrainer, tmp_path, with_its_own_adapter
    straight, resumed = ranks(*start, SAVING)[0], ranks(*start, None, tmp_path / "checkpoint-4")[0]
    assert torch.equal(resumed.weights, straight.weights) and resumed.logs == straight.logs


class SkipsOurConstructor(ShardedTrainer, transformers.Seq2SeqTrainer):
    def __init__(self, *args, **kwargs):
        transformers.Trainer.__init__(self, *args, **kwargs)


def test_a_subclass_may_call_trainers_constructor_itself(ranks, stock, tmp_path):
    assert_alike(ranks(2, run, SkipsOurConstructor, tmp_path)[0], stock[0])


def prepared_at_stage_3():
    return so.prepare(language_model(), so.Sharding(stage=3))


def test_takes_a_model_that_the_script_has_prepared(ranks, stock, tmp_path):
    assert_alike(ranks(2, run, ShardedTrainer, tmp_path, prepared_at_stage_3)[0], stock[0])


@as_if_launched()
def with_an_optimizer_at_stage_3(folder):
    model, settings = language_model(), {"lr": 0.01, "eps": 1e-5, "max_grad_norm": 0.1}
    optimizer = so.AdamW(model.parameters(), weight_decay=0, sharding=so.Sharding(3), **settings)
    expected = outcome(build(transformers.Trainer, folder, args={"weight_decay": 0}))
    mine = outcome(build(ShardedTrainer, folder, model, optimizers=(optimizer, None)))
    assert_alike(mine, expected)


def test_takes_an_optimizer_that_has_divided_the_model(ranks, tmp_path):
    ranks(2, with_an_optimizer_at_stage_3, tmp_path)


@as_if_launched()
def generating_in_evaluation(folder):
    class Combined(ShardedTrainer, transformers.Seq2SeqTrainer):
        pass

    settings, found = arguments(folder), []
    settings.generation_config, settings.predict_with_generate = None, True
    settings.generation_num_beams = settings.generation_max_length = None
    for name in ("stage 2", "stage 3"):
        trainer = Combined(language_model(), settings, **SET_UPS[name])
        trainer.model.config.pad_token_id = 0
        # Rank 0 stops at its first token.
        ends = {"eos_token_id": list(range(37)) if rank() == 0 else 37, "pad_token_id": 0}
        found.append(trainer.predict(sequences(4), max_new_tokens=4, **ends).predictions.tolist())
    assert found[0] == found[1] and whole_weights.has_divided_weights(trainer.model)


def test_ranks_generate_to_other_lengths_in_evaluation(ranks, tmp_path):
    ranks(2, generating_in_evaluation, tmp_path)


@as_if_launched()
def best_and_newest_are_kept(folder, make_model, keywords):
    args = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    args |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "max_steps": 4}
    seen = []

    def score(_):
        seen.append(weights(trainer.model))
        return {"score": float(len(seen) == 2)}

    args["save_total_limit"] = 2
    trainer = build(ShardedTrainer, folder, make_model(), args, compute_metrics=score, **keywords)
    assert torch.equal(outcome(trainer).weights, seen[1]) and not torch.equal(seen[1], seen[3])
    assert sorted(path.name for path in folder.iterdir()) == ["checkpoint-2", "checkpoint-4"]


@pytest.mark.parametrize(
    ("make_model", "name"),
    [
        (language_model, "stage 1"),
        (with_experts, "stage 2"),
        (with_its_own_adapter, "stage 3"),
        pytest.param(language_model, "stage 3", marks=pytest.mark.slow),
        pytest.param(with_adapters, "stage 3", marks=pytest.mark.slow),
    ],
)
def test_the_best_model_is_loaded_and_old_checkpoints_go(ranks, make_model, name, tmp_path):
    ranks(2, best_and_newest_are_kept, tmp_path, make_model, SET_UPS[name])


@contextmanager
def counting_elements():
    """Those that each kind of collective is given, whether from Python or from DDP's C++."""
    counts = Counter()
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as profile:
        yield counts
    for event in profile.profiler.kineto_results.events():
        if event.name().startswith("gloo:") and event.shapes():
            is_bytes = event.dtypes()[0] == "unsigned char"
            counts[event.name()] += math.prod(event.shapes()[0]) // (4 if is_bytes else 1)


@as_if_launched()
def elements_reduced_in_a_step(kind, folder, keywords):
    trainer = build(kind, folder, args={"max_steps": 1}, **keywords)
    with counting_elements() as counts:
        trainer.train()
    return counts["gloo:all_reduce"], counts["gloo:send"]


def test_gradients_are_reduced_once(ranks, tmp_path):
    size = language_model().num_parameters()
    reduced, sent = ranks(2, elements_reduced_in_a_step, transformers.Trainer, tmp_path, {})[0]
    assert reduced >= size and sent == 0
    ours = 2, elements_reduced_in_a_step, ShardedTrainer, tmp_path
    reduced, sent = ranks(*ours, SET_UPS["stage 1"])[0]
    # A rank sends half of the two micro-batches' sum and half of the weights, with some padding.
    assert reduced < size / 20 and size <= sent < 1.5 * size
    # The default, stage 2, sends half of each micro-batch's gradients.
    assert ranks(*ours, {})[0] == (pytest.approx(reduced, abs=size / 20), 1.5 * sent)


def llama_blocks(name, squares):
    has_heads = "q_proj" in name or "k_proj" in name
    return by_head(squares, 6) if has_heads else plain_blocks(name, squares)


@as_if_launched()
def beside_a_formula(folder, rule):
    model = language_model()
    stock = build(transformers.Trainer, folder, model)
    groups = [
        {"params": g["params"], "weight_decay": g["weight_decay"]}
        for g in stock.create_optimizer().param_groups
    ]
    names = {param: name for name, param in model.named_parameters()}
    settings = {"lr": 0.01, "eps": 1e-5}
    is_lamb = rule is so.Lamb
    stock.optimizer = (
        FormulaLamb(groups, **settings)
        if is_lamb
        else FormulaAdamMini(groups, names, llama_blocks, **settings)
    )
    formula_step = stock.optimizer.step
    stock.optimizer.step = MethodType(lambda _, closure: formula_step(), stock.optimizer)
    assert_alike(outcome(build(ShardedTrainer, folder, rule=rule)), outcome(stock))


@pytest.mark.parametrize("rule", [so.Lamb, pytest.param(so.AdamMini, marks=pytest.mark.slow)])
def test_other_rules(ranks, rule, tmp_path):
    ranks(2, beside_a_formula, tmp_path, rule)


@as_if_launched()
def from_a_config(folder):
    with mock.patch.dict(sys.modules, deepspeed=None):
        trainer = build(ShardedTrainer, folder, config=folder / "ds_config.json")
    mine = outcome(trainer)
    assert trainer.optimizer.optimizer._setup.offload.compute == "cpu"
    model = language_model().to(device())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5, weight_decay=0.1)
    # DeepSpeed's WarmupDecayLR: a logarithmic warm-up that starts one step late.
    factors = [0, 0, 1, 1, 0.8, 0.6, 0.4, 0.2]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
    assert_alike(
        mine, outcome(build(transformers.Trainer, folder, model, optimizers=(optimizer, scheduler)))
    )


def test_a_deepspeed_config_is_filled_from_the_arguments(ranks, tmp_path):
    (tmp_path / "ds_config.json").write_text(json.dumps(AUTO))
    ranks(2, from_a_config, tmp_path)


@as_if_launched()
def overflowing_on_one_rank(folder, keywords, resume=None):
    args = {"fp16": True, **({} if resume else SAVING)}
    trainer = build(ShardedTrainer, folder, args=args, **keywords)

    def spoil(grad):
        return grad * math.inf if trainer.state.global_step == 1 and rank() == world() - 1 else grad

    trainer.model.model.norm.register_full_backward_pre_hook(lambda _, grads: (spoil(grads[0]),))
    result = outcome(trainer, resume)
    return result, trainer.accelerator.scaler.get_scale(), trainer.model.dtype


FP16 = {"fp16": {"enabled": True, "initial_scale_power": 8, "hysteresis": 1}}


def check_fp16(ranks, size, backend, keywords, scale, dtype, folder):
    start = size, overflowing_on_one_rank, folder, keywords
    result, *facts = ranks(*start, backend=backend)[0]
    assert facts == [scale, dtype] and not math.isfinite(result.logs[2][1])
    rates = [logged[2] for logged in result.logs.values()]
    assert rates == pytest.approx([0, 0.005, 0.005, 0.01, 0.008, 0.006, 0.004])
    resumed, *facts = ranks(*start, folder / "checkpoint-4", backend=backend)[0]
    assert facts == [scale, dtype]
    assert error_of(resumed.weights, result.weights, weights(language_model())) < 1e-3
    return result


@pytest.mark.parametrize(
    ("keywords", "scale", "dtype"),
    [
        pytest.param({}, 2.0**15, torch.float32, marks=pytest.mark.slow),
        ({"config": FP16}, 2.0**7, torch.float16),
    ],
)
def test_fp16_skips_an_overflow_on_all_ranks(ranks, stock, keywords, scale, dtype, tmp_path):
    result = check_fp16(ranks, 2, "gloo", keywords, scale, dtype, tmp_path)
    assert result.logs[1] == pytest.approx(stock[0].logs[1], rel=5e-3)


class Normalised(torch.nn.Module):
    """With buffers that move, and a frozen weight that each rank draws for itself."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(rank())
        self.embedding = torch.nn.Embedding(37, 8).requires_grad_(False)
        self.norm, self.head = torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 37)

    def forward(self, input_ids, labels):
        logits = self.head(self.norm(self.embedding(input_ids.flatten())))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels.flatten())}


@as_if_launched()
def with_buffers(folder):
    mine, theirs = (
        build(kind, folder, Normalised()) for kind in (ShardedTrainer, transformers.Trainer)
    )
    torch.testing.assert_close(outcome(mine).weights, outcome(theirs).weights, rtol=0, atol=1e-6)
    assert_same_on_all_ranks(mine.model.norm.running_var)
    if rank() == 0:
        torch.testing.assert_close(mine.model.state_dict(), theirs.model.state_dict())


def test_frozen_weights_and_buffers_follow_rank_0(ranks, tmp_path):
    ranks(2, with_buffers, tmp_path)


@as_if_launched()
def after_an_interrupted_step(folder):
    class Interrupt(transformers.TrainerCallback):
        def on_substep_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    trainer = build(ShardedTrainer, folder, callbacks=[Interrupt()], **SET_UPS["stage 2"])
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.remove_callback(Interrupt)
    return outcome(trainer)


def test_a_second_train_drops_what_the_first_left(ranks, stock, tmp_path):
    assert_alike(ranks(2, after_an_interrupted_step, tmp_path)[0], stock[0])


@as_if_launched()
def with_trainers_other_features(folder, keywords):
    class Combined(ShardedTrainer, transformers.Seq2SeqTrainer):
        pass

    settings = arguments(folder, gradient_checkpointing=True)
    settings.generation_config, settings.predict_with_generate = None, False
    data = {"train_dataset": sequences(20), "eval_dataset": sequences(8)}
    trainer = Combined(args=settings, model_init=lambda: language_model(), **data, **keywords)
    transformers.Trainer.evaluate(trainer)
    return outcome(trainer)


@pytest.mark.slow
def test_model_init_recomputation_and_another_subclass(ranks, stock, tmp_path):
    assert_alike(ranks(2, with_trainers_other_features, tmp_path, SET_UPS["stage 3"])[0], stock[0])


@as_if_launched()
def test_the_example_in_the_docs(tmp_path):
    given = {"model": language_model(), "args": arguments(tmp_path), "dataset": sequences(20)}
    trainer = run_example("transformers", "`ShardedTrainer`", **given)["trainer"]
    assert torch.equal(
        weights(trainer.model),
        run(ShardedTrainer, tmp_path, keywords={"rule": so.AdamMini}).weights,
    )


@as_if_launched()
def test_takes_an_optimizer_as_the_stock_trainer_does(tmp_path):
    model, settings = language_model(), {"lr": 0.02, "weight_decay": 0.0}
    optimizer = so.AdamW(model.parameters(), eps=1e-5, max_grad_norm=0.1, **settings)
    expected = run(transformers.Trainer, tmp_path, args={"learning_rate": 0.02, "weight_decay": 0})
    assert_alike(
        outcome(build(ShardedTrainer, tmp_path, model, optimizers=(optimizer, None))), expected
    )
    keywords = {"optimizer_cls_and_kwargs": (so.AdamW, settings)}
    assert_alike(run(ShardedTrainer, tmp_path, keywords=keywords), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("keywords", [{}, {"options": {"offload": so.Offload()}}])
def test_matches_the_stock_trainer_on_a_gpu(ranks, keywords, tmp_path):
    expected = ranks(1, run, transformers.Trainer, tmp_path, backend="nccl")[0]
    start = 1, run, ShardedTrainer, tmp_path, language_model
    for args, resume in ((SAVING, None), (None, tmp_path / "checkpoint-4")):
        assert_alike(ranks(*start, args, resume, keywords, backend="nccl")[0], expected)


@pytest.mark.gpu
def test_fp16_on_a_gpu(ranks, tmp_path):
    check_fp16(ranks, 1, "nccl", {"config": FP16}, 2.0**7, torch.float16, tmp_path)


@pytest.mark.gpu
def test_offloaded_parameters_on_a_gpu(ranks, tmp_path):
    config = {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}}
    expected = ranks(1, run, transformers.Trainer, tmp_path, backend="nccl")[0]
    start = 1, run, ShardedTrainer, tmp_path, language_model, SAVING, None, {"config": config}
    assert_alike(ranks(*start, backend="nccl")[0], expected)
