"""Trains with the stock Trainer, TRL and Accelerate, under DDP and with a DeepSpeed config.

It runs on each rank under `sharded-optim run`. Rank 0 writes the results to `results.json`.
"""

import json
import os
import sys
from pathlib import Path

import accelerate
import datasets
import deepspeed
import peft
import torch
import transformers
import trl
from trl.models.utils import unwrap_model_for_generation

from sharded_optim.integrations.deepspeed import batches
from sharded_optim.weights import is_divided
from tests.front_ends.llama import SEQUENCES

STAGES = list(map(int, sys.argv[2:]))  # The launcher puts --local_rank first.
STAGE_3 = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
TEXTS = [" ".join(map(str, row)) for row in SEQUENCES.tolist()]
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 4,
    "save_steps": 2,
    "logging_steps": 1,
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-5,
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
}


def model():
    return transformers.AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)


def stock_trainer(**arguments):
    rows = [{"input_ids": row, "labels": row} for row in SEQUENCES]
    arguments = transformers.TrainingArguments(**arguments)
    return transformers.Trainer(model(), arguments, train_dataset=rows)


def dpo_trainer(**arguments):
    """Its reference model gets an engine without an optimizer."""
    columns = {"prompt": [f"{text} " for text in TEXTS], "chosen": TEXTS[::-1], "rejected": TEXTS}
    arguments, rows = trl.DPOConfig(**arguments), datasets.Dataset.from_dict(columns)
    tokenizer = transformers.AutoTokenizer.from_pretrained("model")
    return trl.DPOTrainer(
        model(), model(), arguments, train_dataset=rows, processing_class=tokenizer
    )


def with_trainer(build, stage, resumes=False):
    automatic = "train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"
    config = dict.fromkeys(automatic.split(), "auto") | {"zero_optimization": {"stage": stage}}
    folder = f"{build.__name__}-{stage}"
    way = {"deepspeed": config} if stage else {"use_cpu": True, "ddp_backend": "gloo"}
    trainer = build(output_dir=folder, **ARGUMENTS, **way)
    assert is_divided(trainer.model.lm_head.weight) == (stage == 3)
    trainer.train(f"{folder}/checkpoint-2" if resumes else None)
    assert isinstance(trainer.model_wrapped, deepspeed.DeepSpeedEngine) == bool(stage)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_accelerator(_, stage, resumes=False):
    """With offload, Accelerate replaces the optimizer by DeepSpeedCPUAdam."""
    plugin = None
    if stage:
        plugin = accelerate.DeepSpeedPlugin(
            zero_stage=stage,
            zero3_init_flag=stage == 3,
            gradient_clipping=0.0,
            offload_optimizer_device="cpu",
        )
    accelerator = accelerate.Accelerator(cpu=not stage, deepspeed_plugin=plugin)
    optimizer = torch.optim.AdamW((net := model()).parameters(), 1e-2, eps=1e-5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    loader = torch.utils.data.DataLoader(SEQUENCES[:16], batch_size=2)
    net, optimizer, loader, scheduler = accelerator.prepare(net, optimizer, loader, scheduler)
    losses = []
    if resumes:
        accelerator.load_state(f"state-{stage}")
        loader = accelerator.skip_first_batches(loader, 2)
    for batch in loader:
        accelerator.backward(loss := net(batch, labels=batch).loss)
        optimizer.step(), scheduler.step(), optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean").item())
        if len(losses) == 2 and not resumes:
            accelerator.save_state(f"state-{stage}")
    return losses


def build_models(is_divided_now):
    """Yields what each way to a model gives. Divided, only rank 0 has the plain run's seed."""

    def seeded(build):
        torch.manual_seed(torch.distributed.get_rank() if is_divided_now else 0)
        return build()

    def outcome(net):
        assert any(map(is_divided, net.parameters())) == is_divided_now
        if is_divided_now:
            net = deepspeed.initialize(model=net, config=STAGE_3)[0]
        return net.eval()(SEQUENCES[:2]).logits.flatten()[::7].tolist()

    yield "loaded", outcome(model())
    classifier = transformers.AutoModelForSequenceClassification
    yield "new head", outcome(seeded(lambda: classifier.from_pretrained("model", pad_token_id=0)))
    config = transformers.AutoConfig.from_pretrained("model", tie_word_embeddings=True)
    net = seeded(lambda: transformers.AutoModelForCausalLM.from_config(config))
    spread = net.model.layers[0].mlp.up_proj.weight.std() / config.initializer_range
    yield (
        "from a config",
        [round(spread.item(), 1), net.lm_head.weight is net.model.embed_tokens.weight],
    )
    net = model()
    seeded(lambda: net.resize_token_embeddings(net.config.vocab_size + 9, mean_resizing=False))
    yield "resized", outcome(net)
    lora = peft.LoraConfig(init_lora_weights=False, use_dora=True, modules_to_save=["lm_head"])
    net = model()
    yield "adapted", outcome(seeded(lambda: peft.get_peft_model(net, lora)))
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=dict(STAGE_3)) if is_divided_now else None
    accelerator, net, tokens = (
        accelerate.Accelerator(cpu=not plugin, deepspeed_plugin=plugin),
        model(),
        [],
    )
    for keys in ({}, {"optimizer": {"type": "AdamW"}}):
        engine = deepspeed.initialize(model=net, config=STAGE_3 | keys)[0] if plugin else net
        with unwrap_model_for_generation(engine, accelerator) as whole:
            tokens += whole.generate(SEQUENCES[:1], max_new_tokens=3, do_sample=False).tolist()
    yield "generated", tokens


def forget_settings():
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


batches._SMALLEST_BATCH_BYTES = 1 << 14  # Or a tiny model would be one batch.
results = {}
for name, run, build in (
    ("Trainer", with_trainer, stock_trainer),
    ("TRL", with_trainer, dpo_trainer),
    ("Accelerate", with_accelerator, None),
):
    for stage, resumes in [(None, False), *((s, r) for s in STAGES for r in (False, True))]:
        forget_settings()
        results[f"{name} {stage or 'DDP'}{' resumed' if resumes else ''}"] = run(
            build, stage, resumes
        )
forget_settings()
results |= {f"{case} plain": result for case, result in build_models(False)}
forget_settings()
kept = transformers.integrations.HfDeepSpeedConfig(STAGE_3)
results |= {f"{case} divided": result for case, result in build_models(True)}
if torch.distributed.get_rank() == 0:
    Path("results.json").write_text(json.dumps(results))
