"""A Transformers script on `ShardedTrainer`."""

import torch
import transformers

import sharded_optim as so
from sharded_optim.integrations.transformers import ShardedTrainer
from tests.front_ends.llama import SEQUENCES
from tests.front_ends.scenarios import EPOCHS, EPS, STEPS_IN_AN_EPOCH, WEIGHT_DECAY, Step
from tests.front_ends.scripts import CONFIG_BLOCKS, launched, model_for, result_of, weights_for


@launched()
def run(job):
    scenario = job.scenario
    args = transformers.TrainingArguments(
        str(job.output),
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=job.micro_batch,
        gradient_accumulation_steps=scenario.micro_batches,
        learning_rate=scenario.rate,
        lr_scheduler_type="linear" if scenario.has_schedule else "constant",
        adam_epsilon=EPS,
        weight_decay=WEIGHT_DECAY,
        max_grad_norm=scenario.clip or 0,
        bf16=scenario.dtype == torch.bfloat16,
        fp16=scenario.dtype == torch.float16,
        data_seed=1,
        save_strategy="no" if job.resumes else "epoch",
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
    )
    if job.scratch:
        keywords = {"options": {"offload": so.Offload(directory=job.scratch, params=True)}}
    elif scenario.dtype != torch.float32:  # Only a config casts the weights.
        zero = {"zero_optimization": {"stage": job.stage}}
        keywords = {"config": zero | CONFIG_BLOCKS[scenario.dtype]}
    else:
        keywords = {"options": {"sharding": so.Sharding(stage=job.stage)}}
    data = [{"input_ids": row, "labels": row} for row in SEQUENCES]
    trainer = ShardedTrainer(
        model_for(job), args, train_dataset=data, weights=weights_for(job), **keywords
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(str(job.output / f"checkpoint-{STEPS_IN_AN_EPOCH}") if job.resumes else None)

    logs = [row for row in trainer.state.log_history if "grad_norm" in row][job.first_step :]
    steps = [Step(row["loss"], row["grad_norm"], row["learning_rate"]) for row in logs]
    return result_of(trainer.model, steps)
