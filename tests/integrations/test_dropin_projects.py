"""What projects expect of the engine: plain backward passes, monitors and `zero_to_fp32.py`."""

import csv
import runpy
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import sharded_optim as so
from sharded_optim.integrations.deepspeed import zero_to_fp32
from sharded_optim.integrations.deepspeed.config import Config
from tests.integrations.inside_deepspeed import engine_for, with_deepspeed
from tests.integrations.test_dropin import FP16, PARAMS, WARMUP, config, start, train, whole
from tests.training import Net, batch, plain_loss, rank


def penalized_loss(engine, micro):
    penalty = engine.module.last.weight.float().square().sum()
    return plain_loss(engine, batch(micro, rank()), rank()) + 0.1 * penalty


def backward_plainly(stage, keys):
    """SGD shows any wrong factor. A step may mix both kinds of pass."""
    settings = config(stage, None, **keys, optimizer={"type": "SGD", "params": {"lr": 0.01}})
    ours, reference = start(settings)[0], start(settings)[0]
    for micro, is_plain in enumerate([True, True, True, False, False, True]):
        reference.backward(penalized_loss(reference, micro)), reference.step()
        loss = penalized_loss(ours, micro)
        if stage >= 2:  # As in DeepSpeed, it drops nothing in the middle of a step.
            ours.zero_grad()
        with mock.patch.object(dist, "isend", wraps=dist.isend) as sends:
            ours.scale(loss).backward() if is_plain else ours.backward(loss)
        assert stage == 3 or sends.called == (stage == 2 or micro % 2 == 1)
        ours.step()
    assert ours.skipped_steps == 0 and torch.equal(whole(ours), whole(reference))


@pytest.mark.parametrize(
    ("stage", "keys"), [(0, {}), (1, {}), (2, {}), (3, {}), (2, {"fp16": FP16})]
)
def test_a_plain_backward_pass_is_the_engines(ranks, stage, keys):
    ranks(2, backward_plainly, stage, keys)


def test_only_the_engines_own_plain_passes_get_the_factor():
    model, twin = Net(), Net()
    plain_loss(twin, batch(0, 0), 0).backward()
    earlier, engine, other = (
        start(config(1), model)[0],
        start(config(1), model)[0],
        start(config(1))[0],
    )
    earlier(batch(0, 0))
    (asked,) = torch.autograd.grad(plain_loss(engine, batch(0, 0), 0), model.last.weight)
    assert torch.equal(asked, twin.last.weight.grad)
    for backward in (torch.Tensor.backward, other.backward):
        model.zero_grad()
        backward(plain_loss(engine, batch(0, 0), 0))
        assert torch.equal(model.last.weight.grad, twin.last.weight.grad / 2)


def test_a_plain_backward_pass_without_the_loss_scale_is_an_error():
    engine = start(config(1, fp16=FP16))[0]
    with pytest.raises(RuntimeError, match=r"engine.scale\(loss\).backward"):
        plain_loss(engine, batch(0, 0), 0).backward()


def logged_by(initialize, folder):
    place = {"enabled": True, "output_path": str(folder), "job_name": "job"}
    settings = config(1, scheduler=WARMUP, tensorboard=place, csv_monitor=place)
    settings["optimizer"]["params"] = PARAMS | {"torch_adam": True}
    settings["wandb"] = {"enabled": True, "team": "us"}
    wandb = mock.Mock(__spec__=mock.Mock())
    with mock.patch("gc.collect"), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "wandb", wandb)
        with engine_for(settings, start=initialize) as engine:
            train(engine, 3)
    if rank() > 0:
        assert not wandb.init.called
        return {}
    assert wandb.init.call_args == mock.call(project="deepspeed", group=None, entity="us")
    board = EventAccumulator(str(folder / "job")).Reload()
    logged = {(n, e.step): e.value for n in board.Tags()["scalars"] for e in board.Scalars(n)}
    for call in wandb.log.call_args_list:
        logged |= {("wandb", name, call.kwargs["step"]): x for name, x in call.args[0].items()}
    for file in folder.glob("job/*.csv"):
        heading, *rows = csv.reader(file.read_text().splitlines())
        logged |= {(file.name, *heading, step): float(value) for step, value in rows}
    return logged


def compare_monitors(folder):
    import deepspeed

    ours = logged_by(lambda model, config: start(config, model), folder / "ours")
    assert ours == pytest.approx(logged_by(deepspeed.initialize, folder / "theirs"), rel=1e-5)
    assert len(ours) == (18 if rank() == 0 else 0)


def test_monitors_write_what_deepspeeds_do(ranks, tmp_path):
    ranks(2, with_deepspeed, compare_monitors, tmp_path)


def test_a_monitor_that_writes_nothing_says_so(caplog, monkeypatch):
    Config(config(1, csv_monitor={"enabled": True}, wandb={"teem": "us"})).require_usable()
    assert "csv_monitor (only the engine" in caplog.text and "logged: wandb.teem" in caplog.text
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match="pip install wandb"):
        start(config(1, wandb={"enabled": True}))


def test_a_saved_folder_has_a_script_for_its_fp32_weights(tmp_path, monkeypatch):
    engine = train(start(config(2, bf16={"enabled": True}))[0], 1)
    engine.save_checkpoint(tmp_path, "first")
    masters = {n: so.safe_get_full_fp32_param(p) for n, p in engine.module.named_parameters()}
    train(engine, 1).save_checkpoint(tmp_path)
    monkeypatch.chdir(tmp_path)
    for flags in (["-t", "first"], ["--tag=first", "--safe_serialization"]):
        monkeypatch.setattr(sys, "argv", ["zero_to_fp32.py", ".", "out", *flags])
        runpy.run_path("zero_to_fp32.py")
    loaded = zero_to_fp32.load_state_dict_from_zero_checkpoint(Net(seed=1), ".", "first")
    written = torch.load("out/pytorch_model.bin"), load_file("out/model.safetensors")
    for weights in (*written, loaded.state_dict()):
        assert all(torch.equal(weights[name], master) for name, master in masters.items())
    with pytest.raises(ValueError, match="to save_checkpoint instead"):
        zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(".", "first", True)


def test_the_members_that_projects_use():
    (model := Net()).last.weight.requires_grad_(False)
    engine = train(start(config(2, zero={"offload_optimizer": {"device": "cpu"}}), model)[0], 1)
    assert engine.get_batch_info() == (12, 6, 2) and engine.mpu is None
    assert engine.zero_offload_optimizer().device == "cpu" and engine.zero_offload_param() is None
    names = model.state_dict().keys()
    assert engine._consolidated_16bit_state_dict().keys() == names
    assert names - engine.module_state_dict(exclude_frozen_parameters=True).keys() == {
        "last.weight"
    }
    with mock.patch.object(so.AdamW, "offload_state") as offload:
        engine.optimizer.offload_states(include=["optim_states"], device="cpu")
    assert offload.called
