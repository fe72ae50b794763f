"""A script as Accelerate's users write them. It knows nothing of sharded_optim."""

import json
import sys
from pathlib import Path

import peft
import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM

base, output, tuning, *resumed = sys.argv[1:]
accelerator = Accelerator(gradient_accumulation_steps=2)
torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(base)
if tuning == "lora":
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
tokens = torch.randint(200, (32, 16), generator=torch.Generator().manual_seed(1))
loader = torch.utils.data.DataLoader(tokens, batch_size=2)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2, eps=1e-5)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)

step, losses = 0, {}
if resumed:
    accelerator.load_state(resumed[0])
    step, loader = 2, accelerator.skip_first_batches(loader, 4)
for batch in loader:
    with accelerator.accumulate(model):
        loss = model(batch, labels=batch).loss
        accelerator.backward(loss)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        step += 1
        losses[step] = accelerator.reduce(loss.detach(), "mean").item()
        if step == 2:
            accelerator.save_state(f"{output}/checkpoint-2")

weights = accelerator.get_state_dict(model)
if accelerator.is_main_process:
    accelerator.unwrap_model(model).save_pretrained(output, state_dict=weights)
    Path(output, "losses.json").write_text(json.dumps(losses))
accelerator.end_training()
