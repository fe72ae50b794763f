"""Our optimizer under the stock Accelerator and DDPStrategy, with their wrapper left out."""

import lightning
import torch
from accelerate import Accelerator
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

import sharded_optim as so
from tests.integrations.frameworks import as_if_launched
from tests.integrations.test_lightning import loader, quiet_settings
from tests.integrations.under_ddp import CLIP, DATA, Network, adamw, assert_equal_runs, snapshot
from tests.training import world


def network():
    """Nothing makes frozen weights equal here, so every rank builds rank 0's."""
    return Network(normalizes=False, by_rank=False)


def assert_trained_like_one_process(model):
    twin = network()
    start, optimizer = snapshot(twin), adamw(twin)
    for batch in DATA.split(24):
        twin(batch).backward()
        assert torch.nn.utils.clip_grad_norm_(twin.parameters(), CLIP) > CLIP
        optimizer.step()
        optimizer.zero_grad()
    assert_equal_runs((start, snapshot(model), 0), (start, snapshot(twin), 0))


@as_if_launched()
def accelerate_recipe():
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model = accelerator.prepare_model(network(), evaluation_mode=True)
    optimizer = adamw(model, so.AdamW, max_grad_norm=CLIP)
    accelerator.scaler = so.GradScaler(accelerator.device, enabled=False)
    for batch in accelerator.prepare(DataLoader(DATA, 12 // world())):
        with accelerator.accumulate():
            accelerator.backward(model(batch))
        if accelerator.sync_gradients:
            accelerator.scaler.step(optimizer)
            accelerator.scaler.update()
            optimizer.zero_grad()
    assert_trained_like_one_process(model)


def test_accelerate(ranks):
    ranks(2, accelerate_recipe)


class WithoutWrapper(DDPStrategy):
    def configure_ddp(self):
        """The optimizer averages the gradients."""


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch):
        return self.network(batch)

    def configure_optimizers(self):
        return adamw(self, so.AdamW, max_grad_norm=CLIP)


@as_if_launched()
def lightning_recipe(path, epochs, samples):
    module, settings = Module(), {"accumulate_grad_batches": 2, **quiet_settings()}
    trainer = lightning.Trainer(strategy=WithoutWrapper(), max_epochs=epochs, **settings)
    trainer.fit(module, loader(DATA[samples]), ckpt_path=path if path.exists() else None)
    trainer.save_checkpoint(path)
    if epochs > 1:
        assert_trained_like_one_process(module)


def test_lightning_through_a_resume_on_fewer_ranks(ranks, tmp_path):
    ranks(2, lightning_recipe, tmp_path / "last.ckpt", 1, slice(48))
    ranks(1, lightning_recipe, tmp_path / "last.ckpt", 2, slice(48, 72))
