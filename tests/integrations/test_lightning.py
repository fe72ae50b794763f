"""ShardedStrategy against DDPStrategy, on trainers that differ only in that argument."""

import os
import shutil
import subprocess
import sys
import warnings
from functools import partial
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    EMAWeightAveraging,
    LearningRateFinder,
    ModelCheckpoint,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import sharded_optim as so
from sharded_optim.integrations.lightning import ShardedStrategy
from sharded_optim.optimizers.base import ShardedOptimizer
from tests.examples import ROOT, run_example
from tests.integrations.frameworks import as_if_launched
from tests.integrations.under_ddp import (
    CLIP,
    DATA,
    Network,
    adamw,
    assert_equal_runs,
    counting_sends,
    snapshot,
)
from tests.training import assert_same_bits, rank, world

ddp = partial(DDPStrategy, find_unused_parameters=True)


def sharded(**options):
    return partial(ShardedStrategy, options=options)


class Module(lightning.LightningModule):
    def __init__(self, seed=0, normalizes=True):
        super().__init__()
        self.network, self.logged = Network(seed, normalizes), []

    def on_train_start(self):
        self.start = snapshot(self)

    def training_step(self, batch):
        loss = self.network(batch)
        self.logged.append(loss.item())
        return loss

    def on_before_optimizer_step(self, optimizer):
        norm = grad_norm(self, 2)["grad_2.0_norm_total"]
        self.logged += [norm.nan_to_num(-1, -1).item(), optimizer.param_groups[0]["lr"]]

    def validation_step(self, batch):
        self.logged.append((loss := self.network(batch)).item())
        self.log("loss", loss, sync_dist=True)

    def configure_optimizers(self):
        optimizer = self.build_optimizer()
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def build_optimizer(self):
        return adamw(self)


def loader(data):
    """Lightning would add a sampler that shuffles."""
    return DataLoader(data, 12 // world(), sampler=DistributedSampler(data, shuffle=False))


def quiet_settings():
    off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return {"accelerator": "cpu", "devices": world(), **dict.fromkeys(off, False)}


def trainer_with(strategy, **settings):
    defaults = {"max_epochs": 1, "accumulate_grad_batches": 2, "gradient_clip_val": CLIP}
    return lightning.Trainer(strategy=strategy(), **quiet_settings() | defaults | settings)


@as_if_launched()
def fit(strategy, kind=Module, load=None, save=None, **settings):
    """Each epoch ends on an incomplete accumulation."""
    module, trainer = kind(seed=load is not None), trainer_with(strategy, **settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", r"Seems like `optimizer\.step|this step's gradients")
        trainer.fit(module, loader(DATA[:60]), loader(DATA[60:]), ckpt_path=load)
    if save:
        trainer.save_checkpoint(save)
    assert all(isinstance(o, ShardedOptimizer) == (strategy is not ddp) for o in trainer.optimizers)
    return module.start, snapshot(module), torch.tensor(module.logged)


def fit_with_checkpoints(strategy, folder, **settings):
    keeper = ModelCheckpoint(folder, monitor="loss", save_top_k=1, save_last=True)
    return fit(strategy, callbacks=keeper, enable_checkpointing=True, **settings), keeper


def first_epochs(folder):
    theirs, their_keeper = fit_with_checkpoints(ddp, folder / "ddp", max_epochs=2)
    mine, keeper = fit_with_checkpoints(ShardedStrategy, folder / "ours", max_epochs=2)
    ours, ddps = ({path.name for path in (folder / name).iterdir()} for name in ("ours", "ddp"))
    assert ours == ddps | {f"{name}.state" for name in ddps} and len(ddps) == 2
    assert len(list(folder.glob("ours/*.state/*"))) == 2, "a replaced file's state was kept"
    whole = partial(ShardedStrategy, saves_in_parts=False)
    fit_with_checkpoints(whole, folder / "whole", max_epochs=2)
    best, their_best = (
        snapshot(Module.load_from_checkpoint(each.best_model_path, seed=5))
        for each in (keeper, their_keeper)
    )
    assert_equal_runs((None, best, 0), (theirs[0], their_best, 0))
    assert_equal_runs(mine, theirs)


def later_epoch(folder):
    def resumed(strategy, name):
        return fit(strategy, load=folder / name / "last.ckpt", max_epochs=3)

    theirs = resumed(ddp, "ddp")
    assert_equal_runs(resumed(ShardedStrategy, "ddp"), theirs)
    assert_equal_runs(resumed(ddp, "whole"), theirs)
    assert_equal_runs(resumed(ShardedStrategy, "ours"), theirs)


@pytest.mark.parametrize("worlds", [(2, 1), pytest.param((2, 3), marks=pytest.mark.slow)], ids=str)
def test_equals_ddp_through_a_resume_on_other_ranks(ranks, tmp_path, worlds):
    ranks(worlds[0], first_epochs, tmp_path)
    ranks(worlds[1], later_epoch, tmp_path)


class StaysDivided(Module):
    def validation_step(self, batch):
        assert self.network.middle.weight.shard.whole is None
        super().validation_step(batch)

    def cpu(self):
        raise AssertionError("on a GPU, the module would become whole")


@as_if_launched()
def at_stage_3(folder):
    ours = sharded(sharding=so.Sharding(stage=3))
    assert_equal_runs(fit(ours, StaysDivided, save=folder / "ours"), fit(ddp, save=folder / "ddp"))
    saved = torch.load(folder / "ours")["state_dict"]
    assert saved["network.tied.weight"].is_set_to(saved["network.middle.weight"])
    mine, theirs = (
        fit(strategy, EditsWhatItLoads, load=folder / name, max_epochs=2)
        for strategy, name in ((ours, "ours"), (ddp, "ddp"))
    )
    assert_equal_runs(mine, theirs)
    mine, theirs = (
        trainer_with(strategy).validate(kind(), loader(DATA), folder / "ddp", verbose=False)
        for strategy, kind in ((ours, StaysDivided), (ddp, Module))
    )
    assert mine == theirs


def test_stage_3_equals_ddp_and_stays_divided(ranks, tmp_path):
    ranks(2, at_stage_3, tmp_path)


class EditsWhatItLoads(Module):
    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"]["network.last.weight"] *= 0.5


def moves_and_edits(folder):
    runs = []
    for strategy, name in ((ShardedStrategy, "ours"), (ddp, "ddp")):
        fit(strategy, save=folder / name)
        if rank() == 0:
            (folder / f"{name}-link").symlink_to(name)
            shutil.copy(folder / name, folder / f"{name}-copy")
        torch.distributed.barrier()
        runs.append(fit(strategy, EditsWhatItLoads, load=folder / f"{name}-link", max_epochs=2))
    assert_equal_runs(*runs)
    with pytest.raises(FileNotFoundError, match=r"file and its \.state folder together"):
        fit(ShardedStrategy, load=folder / "ours-copy", max_epochs=2)


def test_a_checkpoints_file_decides_the_weights_and_finds_its_state(ranks, tmp_path):
    ranks(2, moves_and_edits, tmp_path)


class ClipsMoreThanItTrains(Module):
    def build_optimizer(self):
        return adamw(self.network.last)

    def on_after_backward(self):
        if not self.trainer.fit_loop._should_accumulate():
            nn.utils.clip_grad_norm_(self.parameters(), CLIP)


class ReplacesItsOptimizer(Module):
    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers = [adamw(self, torch.optim.Adam)]


class Adversarial(Module):
    """Manual optimization, with accumulation for one optimizer and a closure for the other."""

    def __init__(self, seed):
        super().__init__(seed, normalizes=False)
        self.generator = nn.Sequential(nn.Linear(13, 13, bias=False), nn.BatchNorm1d(13))
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        first, second = self.optimizers()
        with first.toggle_model(sync_grad=batch_idx % 2 == 0):
            self.manual_backward(-self.network(self.generator(batch)))
            if batch_idx % 2 == 0:
                self.clip_gradients(first, CLIP, "norm")
                first.step()
                first.zero_grad()

        def closure():
            second.zero_grad()
            self.manual_backward(loss := self.network(self.generator(batch).detach()))
            self.logged.append(loss.item())

        second.step(closure)
        self.lr_schedulers().step()

    def on_before_optimizer_step(self, optimizer):
        """The other optimizer's gradients may be this rank's own."""

    def configure_optimizers(self):
        first, second = adamw(self.generator), adamw(self.network, torch.optim.Adam)
        return [first, second], [torch.optim.lr_scheduler.ExponentialLR(second, 0.9)]


def fp16():
    """On a CPU, Lightning takes fp16 only as a plug-in. The first steps overflow."""
    scaler = torch.amp.GradScaler("cpu", 2.0**22, backoff_factor=0.25)
    return {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}


# 16-bit activations turn a last bit of a weight into 2**-8 or 2**-11 of a value.
NARROW = {"tolerance": 2e-3}
SETTINGS = {
    "clip by value": lambda: {"gradient_clip_val": 0.003, "gradient_clip_algorithm": "value"},
    "validation between accumulated batches": lambda: {"val_check_interval": 3},
    "weights outside the optimizer": lambda: {"kind": ClipsMoreThanItTrains},
    "a new optimizer": lambda: {"kind": ReplacesItsOptimizer},
    "manual": lambda: {
        "kind": Adversarial,
        "accumulate_grad_batches": 1,
        "gradient_clip_val": None,
    },
    "averaged weights": lambda: {"callbacks": EMAWeightAveraging(decay=0.5)},
    "a search for the rate": lambda: {
        "callbacks": LearningRateFinder(max_lr=0.01, num_training_steps=3, update_attr=False)
    },
    "fp64": lambda: {"precision": "64-true"},
    "bf16": lambda: {"precision": "bf16-mixed"},
    "fp16": fp16,
    "manual fp16": lambda: SETTINGS["manual"]() | fp16(),
}


def with_setting(name, folder):
    for epochs in (1, 2):
        mine, theirs = (
            fit(
                strategy,
                save=at,
                load=at if epochs > 1 else None,
                max_epochs=epochs,
                default_root_dir=folder,
                **settings,
            )
            for strategy, at, settings in (
                (ShardedStrategy, folder / "ours.ckpt", SETTINGS[name]()),
                (ddp, folder / "ddp.ckpt", SETTINGS[name]()),
            )
        )
        assert_equal_runs(mine, theirs, **NARROW if name.endswith("16") else {})
        if name == "fp16" and epochs == 1:
            assert -1 in theirs[2], "no step overflowed"


USUAL = ("weights outside the optimizer", "a new optimizer", "manual", "fp16")


@pytest.mark.parametrize(
    "name", [n if n in USUAL else pytest.param(n, marks=pytest.mark.slow) for n in SETTINGS]
)
def test_setting_equals_ddp_through_a_save_after_the_fit(ranks, tmp_path, name):
    ranks(2, with_setting, name, tmp_path)


def resumes_exactly(folder):
    small = {"precision": so.Precision("bf16", "bf16")}
    on_disk, path = sharded(offload=so.Offload(directory=folder), **small), folder / "1.ckpt"
    whole = fit(sharded(**small), precision="bf16-true", max_epochs=2)
    fit(on_disk, precision="bf16-true", save=path)
    assert_same_bits(fit(on_disk, precision="bf16-true", load=path, max_epochs=2)[1], whole[1])
    assert not torch.equal(
        fit(ShardedStrategy, precision="bf16-true", max_epochs=2)[1][0], whole[1][0]
    )


def test_bf16_weights_with_offload_resume_bit_for_bit(ranks, tmp_path):
    ranks(2, resumes_exactly, tmp_path)


class Unfreezing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.network.first)

    def finetune_function(self, module, epoch, optimizer):
        if epoch >= 1:  # A resumed run starts frozen too.
            self.unfreeze_and_add_param_group(module.network.first, optimizer, initial_denom_lr=1)


class Finetuned(Module):
    def __init__(self, seed):
        super().__init__(seed, normalizes=False)

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], 1e-2, eps=1e-6)


def finetune(is_ours, **settings):
    run = fit(ShardedStrategy if is_ours else ddp, Finetuned, callbacks=Unfreezing(), **settings)
    return run[0], run[1], 0


def finetunes_through_a_resume(path):
    start, *_ = finetune(True, save=path, max_epochs=2)
    return start, *finetune(True, load=path, max_epochs=3)[1:]


def test_unfrozen_weights_are_averaged_through_a_resume(ranks, tmp_path):
    """DDP never averages them, so the oracle is one process."""
    (theirs,) = ranks(1, partial(finetune, False, max_epochs=3))
    for mine in ranks(2, finetunes_through_a_resume, tmp_path / "2.ckpt"):
        assert_equal_runs(mine, theirs)


def traffic():
    def sends(strategy, batches):
        with counting_sends() as send:
            fit(strategy, accumulate_grad_batches=batches, limit_train_batches=2 * batches)
        return send.call_count

    once = sends(ShardedStrategy, 1)
    assert once > 0
    assert sends(ShardedStrategy, 2) == once
    assert sends(partial(ShardedStrategy, sync_each_batch=True), 2) == 2 * once


def test_accumulation_sends_once_a_step(ranks):
    ranks(2, traffic)


@as_if_launched()
def goes_on(strategy, folder):
    module, trainer = Module(), trainer_with(strategy)
    # On a GPU, the move to the host gives every weight and gradient other memory.
    with mock.patch.object(Module, "cpu", lambda self: self._apply(torch.clone)):
        trainer.fit(module, loader(DATA))
    if rank() == 0:
        module.network.eval()(DATA).backward()
        module.train().zero_grad()
    trainer.validate(module, loader(DATA), verbose=False)
    trainer.save_checkpoint(folder / "1.ckpt")
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader(DATA))
    trainer_with(strategy, max_epochs=2).fit(module, loader(DATA), ckpt_path=folder / "1.ckpt")
    return module.start, snapshot(module), torch.tensor(module.logged)


def after_a_fit(folder):
    assert_equal_runs(goes_on(ShardedStrategy, folder), goes_on(ddp, folder))


def test_after_a_fit_a_script_can_use_the_module_alone_and_fit_again(ranks, tmp_path):
    ranks(2, after_a_fit, tmp_path)


class Fails(Module):
    def on_before_optimizer_step(self, optimizer):
        raise ZeroDivisionError


class SharesWeights(Adversarial):
    def configure_optimizers(self):
        return adamw(self), adamw(self.network)


def refusals():
    with pytest.raises(RuntimeError, match="A parameter has one optimizer at a time"):
        fit(ShardedStrategy, **SETTINGS["manual"]() | {"kind": SharesWeights})
    with pytest.raises(TypeError, match="no DDP to take 'stage'"):
        ShardedStrategy(stage=2)
    with pytest.raises(ValueError, match="reduce_dtype"):
        ShardedStrategy(ddp_comm_hook=print)
    with pytest.raises(RuntimeError, match="passing max_grad_norm"):
        fit(sharded(sharding=so.Sharding(stage=0)))
    with pytest.raises(ZeroDivisionError):
        fit(ShardedStrategy, Fails)


def test_refusals(ranks):
    ranks(2, refusals)


@as_if_launched()
def example():
    module, settings = Module(), quiet_settings() | {"max_epochs": 1}
    names = {"module": module, "loader": loader(DATA[:60]), "checkpoint": None}
    run_example("frameworks", "Lightning", settings=settings, **names)
    theirs = fit(ddp, gradient_clip_val=1.0, limit_val_batches=0)
    assert_equal_runs((None, snapshot(module), torch.tensor(module.logged)), theirs)


def test_the_manuals_example(ranks):
    ranks(2, example)


LAUNCHED = """
import sys, torch
from tests.integrations.test_lightning import *

if __name__ == "__main__":
    strategy = partial(ShardedStrategy, start_method=sys.argv[1])
    module, batches = Module(normalizes=False), DataLoader(DATA[:12], 6)
    trainer = trainer_with(strategy, devices=2, max_epochs=3, accumulate_grad_batches=1)
    trainer.fit(module, batches)
    if trainer.is_global_zero:
        torch.save(snapshot(module), "trained.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", ["popen", "spawn"])
def test_lightning_starts_the_ranks_itself(tmp_path, method):
    (tmp_path / "script.py").write_text(LAUNCHED)
    env = os.environ | {"PYTHONPATH": str(ROOT), "MASTER_ADDR": "127.0.0.1"}
    subprocess.run(
        [sys.executable, "script.py", method], cwd=tmp_path, env=env, timeout=400, check=True
    )
    twin = Network(normalizes=False)
    start, optimizer = snapshot(twin), adamw(twin)
    for _ in range(3):
        twin(DATA[:12]).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        for group in optimizer.param_groups:
            group["lr"] *= 0.95
    assert_equal_runs((start, torch.load(tmp_path / "trained.pt"), 0), (start, snapshot(twin), 0))
