"""An Accelerate script on `ShardedAccelerator`."""

from statistics import mean

import torch
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader

import sharded_optim as so
from sharded_optim.integrations.accelerate import ShardedAccelerator
from tests.front_ends.llama import SEQUENCES, torch_adamw
from tests.front_ends.scenarios import EPOCHS, STEPS_IN_AN_EPOCH, Step
from tests.front_ends.scripts import (
    launched,
    model_for,
    options_in_place_of_ddp,
    result_of,
    torch_scaler,
)


@launched()
def run(job):
    scenario, options = job.scenario, options_in_place_of_ddp(job)
    accelerator = ShardedAccelerator(
        gradient_accumulation_steps=scenario.micro_batches,
        mixed_precision="fp16" if scenario.dtype == torch.float16 else "no",
        scheduler_steps=1,
        options=options,
    )
    if scenario.dtype == torch.float16:  # Accelerate sets these up only on a GPU.
        accelerator.native_amp, accelerator.scaler = True, torch_scaler()
    model = model_for(job)
    if scenario.starts_on_meta:
        so.prepare(model, options["sharding"], options["offload"], weights=job.model_folder)
    if scenario.dtype == torch.bfloat16:
        so.prepare(model, options["sharding"], dtype=torch.bfloat16)
    optimizer = torch_adamw(model.parameters(), scenario)
    scheduler = LambdaLR(optimizer, scenario.rate_factor)
    model, optimizer, scheduler, loader = accelerator.prepare(
        model, optimizer, scheduler, DataLoader(SEQUENCES, job.micro_batch)
    )
    if job.resumes:
        accelerator.load_state(str(job.output))

    steps, losses = [], []
    for epoch in range(job.first_step // STEPS_IN_AN_EPOCH, EPOCHS):
        for rows in loader:
            with accelerator.accumulate(model):
                loss = model(input_ids=rows, labels=rows).loss
                losses.append(loss.item())
                accelerator.backward(loss)
                norm, rate = None, optimizer.param_groups[0]["lr"]
                if accelerator.sync_gradients and scenario.clip and job.stage >= 2:
                    norm = accelerator.clip_grad_norm_(model.parameters(), scenario.clip)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                norm = optimizer.optimizer.grad_norm if norm is None else norm
                steps.append(Step(mean(losses), norm.item(), rate))
                losses.clear()
        if epoch == 0:
            accelerator.save_state(str(job.output))
    return result_of(accelerator.unwrap_model(model), steps)
