"""`save_checkpoint` and `load_checkpoint` of the engine of `so.initialize`."""

import pytest
import torch
from test_dropin import FP16, WARMUP, config, start, train, whole
from training import Net, batch, plain_loss, rank


def resume(stage, folder):
    settings = config(stage, fp16=FP16 | {"loss_scale_window": 2}, scheduler=WARMUP)
    engine = start(settings)[0]
    assert engine.load_checkpoint(folder) == (None, None)
    assert train(engine, 2).save_checkpoint(folder, client_state={"epoch": 7})
    saved = whole(engine)
    train(engine, 2).save_checkpoint(folder, tag=4, save_latest=False)
    assert (folder / "latest").read_text() == "global_step2"

    other = start(settings, Net(seed=1))[0]
    other.backward(plain_loss(other, batch(9, rank()), rank()))
    other.step()
    assert other.load_checkpoint(folder) == (str(folder / "global_step2"), {"epoch": 7})
    assert torch.equal(whole(train(other, 2)), whole(engine))
    assert (other.global_steps, other.loss_scale, other.get_lr()) == (4, 512, engine.get_lr())

    fresh = start(config(stage, "Lamb", fp16=FP16, scheduler=WARMUP), Net(seed=1))[0]
    fresh.load_checkpoint(folder, load_module_only=True)
    assert torch.equal(whole(fresh), saved) and not fresh.optimizer.state
    assert (fresh.global_steps, fresh.get_lr()) == (0, [0.001])
    with pytest.raises(FileNotFoundError):
        fresh.load_checkpoint(folder, "absent")
    with pytest.raises(ValueError, match="tag"):
        fresh.save_checkpoint(folder, tag=rank())
    return whole(engine)


@pytest.mark.parametrize("stage", [2, 3])
def test_checkpoints_resume_exactly_and_at_another_world_size(ranks, stage, tmp_path):
    weights = ranks(2, resume, stage, tmp_path)[0]
    engine = start(config(0, fp16=FP16, scheduler=WARMUP))[0]
    engine.load_checkpoint(tmp_path, tag=4, load_lr_scheduler_states=False)
    assert torch.equal(whole(engine), weights)
    assert (engine.global_steps, engine.get_lr()) == (4, [0.001])


def test_deepspeeds_own_checkpoint_is_named_as_such(tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/mp_rank_00_model_states.pt").touch()
    with pytest.raises(ValueError, match="was written by DeepSpeed"):
        start(config(1))[0].load_checkpoint(tmp_path, "old")
