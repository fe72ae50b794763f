"""A Lightning script on `ShardedStrategy`."""

from statistics import mean

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, DistributedSampler

import sharded_optim as so
from sharded_optim.integrations.lightning import ShardedStrategy
from tests.front_ends.llama import SEQUENCES, torch_adamw
from tests.front_ends.scenarios import EPOCHS, Step
from tests.front_ends.scripts import (
    launched,
    model_for,
    options_in_place_of_ddp,
    result_of,
    torch_scaler,
)


class Module(lightning.LightningModule):
    def __init__(self, model, scenario):
        super().__init__()
        self.model, self.scenario = model, scenario
        self.steps, self.losses = [], []

    def configure_optimizers(self):
        optimizer = torch_adamw(self.parameters(), self.scenario)
        scheduler = LambdaLR(optimizer, self.scenario.rate_factor)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def training_step(self, rows):
        loss = self.model(input_ids=rows, labels=rows).loss
        self.losses.append(loss.item())
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.norm = None
        if self.trainer.gradient_clip_val:  # The optimizer would then report the clipped norm.
            self.norm = torch.nn.utils.get_total_norm([param.grad for param in self.parameters()])

    def optimizer_step(self, *args, **kwargs):
        (optimizer,) = self.trainer.optimizers
        rate = optimizer.param_groups[0]["lr"]
        super().optimizer_step(*args, **kwargs)
        norm = optimizer.grad_norm if self.norm is None else self.norm
        self.steps.append(Step(mean(self.losses), norm.item(), rate))
        self.losses.clear()

    def on_train_end(self):
        self.result = result_of(self.model, self.steps)


def precision_of(scenario):
    if scenario.dtype == torch.float16:  # On a CPU, Lightning takes fp16 only as a plug-in.
        return {"plugins": MixedPrecision("16-mixed", "cpu", torch_scaler())}
    return {"precision": "bf16-true" if scenario.dtype == torch.bfloat16 else "32-true"}


@launched()
def run(job):
    scenario, options, model = job.scenario, options_in_place_of_ddp(job), model_for(job)
    if scenario.starts_on_meta:
        so.prepare(model, options["sharding"], options["offload"], weights=job.model_folder)
    trainer = lightning.Trainer(
        strategy=ShardedStrategy(options=options),
        accelerator="cpu",
        devices=torch.distributed.get_world_size(),
        max_epochs=EPOCHS,
        accumulate_grad_batches=scenario.micro_batches,
        gradient_clip_val=scenario.clip if job.stage >= 2 else None,
        callbacks=ModelCheckpoint(job.output, "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **precision_of(scenario),
    )
    module, sampler = Module(model, scenario), DistributedSampler(SEQUENCES, shuffle=False)
    checkpoint = job.output / "epoch=0.ckpt" if job.resumes else None
    trainer.fit(
        module, DataLoader(SEQUENCES, job.micro_batch, sampler=sampler), ckpt_path=checkpoint
    )
    return module.result
