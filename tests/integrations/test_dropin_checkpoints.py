"""Saving and loading through the engine of `so.initialize`."""

import pytest
import torch
from torch import nn

from tests.integrations.test_dropin import FP16, WARMUP, config, start, train, whole
from tests.sharding.test_overlap import slowest_gathers
from tests.training import Net, assert_same_bits, batch, plain_loss, rank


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


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_checkpoints_resume_exactly_and_at_another_world_size(ranks, stage, tmp_path):
    weights = ranks(2, resume, stage, tmp_path)[0]
    engine = start(config(0, fp16=FP16, scheduler=WARMUP))[0]
    engine.load_checkpoint(tmp_path, tag=4, load_lr_scheduler_states=False)
    assert torch.equal(whole(engine), weights)
    assert (engine.global_steps, engine.get_lr()) == (4, [0.001])


def without_latest(folder):
    saved, engine = train(start(config(2))[0], 1), start(config(2), Net(seed=1))[0]
    (folder / "logs").mkdir(exist_ok=True)
    assert engine.load_checkpoint(folder) == engine.load_checkpoint(folder / "new") == (None, None)
    saved.save_checkpoint(folder, "best", save_latest=False)
    with pytest.raises(FileNotFoundError, match="pass tag=, as one of 'best'"):
        engine.load_checkpoint(folder)
    assert engine.load_checkpoint(folder / "best") == (str(folder / "best"), {})
    assert torch.equal(whole(engine), whole(saved))


def test_a_checkpoint_is_not_passed_over_for_want_of_latest(ranks, tmp_path):
    ranks(2, without_latest, tmp_path)


@pytest.mark.parametrize("shares_a_name", [False, True])
def test_a_load_that_is_not_strict_refuses_a_model_under_other_names(shares_a_name, tmp_path):
    start(config(2))[0].save_checkpoint(tmp_path)
    model = nn.ModuleDict({"backbone": Net(seed=1)})
    if shares_a_name:
        model["last"] = nn.Linear(67, 5)
    engine, before = start(config(2), model)[0], whole(model)
    with pytest.raises(ValueError, match=r"it has 'backbone\.gain', where .* has 'gain'"):
        engine.load_checkpoint(tmp_path, load_module_strict=False, load_module_only=True)
    assert torch.equal(whole(model), before)


def save_whole(stage, folder):
    settings = config(stage, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
    model = Net()
    model.first.bias.requires_grad_(False)
    engine = train(start(settings, model)[0], 1)
    if rank() == 0:  # Scripts often call it on one rank.
        assert engine.save_16bit_model(folder / "new")
        assert engine.save_16bit_model(folder, "trained.bin", exclude_frozen_parameters=True)
    return whole(engine)


@pytest.mark.parametrize("stage", [2, 3])
def test_save_16bit_model_writes_a_plain_state_dict(ranks, stage, tmp_path):
    weights = ranks(2, save_whole, stage, tmp_path)[0]
    saved, model = torch.load(tmp_path / "new/pytorch_model.bin"), Net(seed=1)
    model.load_state_dict(saved)
    assert torch.equal(whole(model), weights.bfloat16().double())
    assert saved["tied.weight"].data_ptr() == saved["middle.weight"].data_ptr()
    for tensor in saved.values():
        assert (tensor.dtype, tensor.untyped_storage().nbytes()) == (torch.bfloat16, tensor.nbytes)
    assert saved.keys() - torch.load(tmp_path / "trained.bin").keys() == {"first.bias"}


def resume_without_the_frozen_part(stage, folder):
    def engine_for(seed):
        model = Net(seed)
        model.first.load_state_dict(Net().first.state_dict())
        model.first.requires_grad_(False)
        trained = [param for param in model.parameters() if param.requires_grad]
        return start(config(stage), model, model_parameters=trained)[0]

    engine, other = train(engine_for(0), 1), engine_for(1)
    engine.save_checkpoint(folder, exclude_frozen_parameters=True)
    with pytest.raises(ValueError, match=r"the model has 'first\.weight'"):
        other.load_checkpoint(folder)
    other.load_checkpoint(folder, load_module_strict=False)
    assert torch.equal(whole(train(other, 1)), whole(train(engine, 1)))


def load_under_another_head(stage, folder):
    settings = config(stage, bf16={"enabled": True})
    saved = train(start(settings)[0], 1)
    saved.save_checkpoint(folder)
    for dropped in (["norm"], ["middle"], ["tied"], ["middle", "tied"]):
        model = Net(seed=1)
        model.last = nn.Sequential(model.last)
        for name in dropped:
            setattr(model, name, nn.Identity())
        engine = train(start(settings, model)[0], 1)
        head = whole(model.last)
        with pytest.raises(ValueError, match="pass load_optimizer_states=False"):
            engine.load_checkpoint(folder, load_module_strict=False)
        engine.load_checkpoint(folder, load_module_strict=False, load_module_only=True)
        engine.optimizer.param_groups[0]["lr"] = 0.0
        train(engine, 1)  # It must not bring back the old masters.
        assert torch.equal(whole(model.last), head)
        for name in {"first", "norm", "middle", "tied"}.difference(dropped):
            assert torch.equal(whole(model.get_submodule(name)), whole(getattr(saved, name)))


@pytest.mark.parametrize("scenario", [resume_without_the_frozen_part, load_under_another_head])
@pytest.mark.parametrize("stage", [pytest.param(2, marks=pytest.mark.slow), 3])
def test_a_load_that_is_not_strict_takes_what_matches(ranks, scenario, stage, tmp_path):
    ranks(2, scenario, stage, tmp_path)


def use_weights_right_after_steps(stage, overlaps, folder):
    own = {"sharding": {"overlap_gather": overlaps}}
    model = Net()
    model.register_buffer("counter", torch.tensor(rank()))
    engine = start(config(stage, fp16=FP16, sharded_optim=own), model)[0]

    def save_whole_on_one_rank():
        if rank() == 0:
            engine.save_16bit_model(folder)
            return torch.load(folder / "pytorch_model.bin")

    def load_under_a_renamed_head():
        model.last = nn.Sequential(model.last)
        engine.load_checkpoint(folder, load_module_strict=False, load_module_only=True)

    seen = []
    for use in (
        lambda: engine.save_checkpoint(folder),
        save_whole_on_one_rank,
        lambda: engine.load_checkpoint(folder)[1],
        lambda: engine.load_checkpoint(folder, load_module_only=True)[1],
        load_under_a_renamed_head,
    ):
        train(engine, 2)
        assert all((type(param) is not nn.Parameter) == overlaps for param in model.parameters())
        seen.append((use(), whole(engine)))
    assert engine.skipped_steps == 0
    return seen


def overlap_the_gather(stage, folder):
    expected = use_weights_right_after_steps(stage, False, folder / "waiting")
    with slowest_gathers():
        assert_same_bits(use_weights_right_after_steps(stage, True, folder / "overlap"), expected)


@pytest.mark.parametrize("stage", [1, 2])
def test_overlap_gather_changes_no_result(ranks, stage, tmp_path):
    ranks(2, overlap_the_gather, stage, tmp_path)


def load_to_evaluate(folder):
    saved = train(start(config(1))[0], 1)
    saved.save_checkpoint(folder, client_state={"epoch": 7})
    engine = start(config(3, None), Net(seed=1))[0]
    assert engine.load_checkpoint(folder)[1] == {"epoch": 7}
    assert torch.equal(whole(engine), whole(saved))


def test_an_engine_without_an_optimizer_loads_weights(ranks, tmp_path):
    ranks(2, load_to_evaluate, tmp_path)


@pytest.mark.gpu
def test_partial_loads_and_whole_weights_on_nccl(ranks, tmp_path):
    ranks(2, load_under_another_head, 3, tmp_path, backend="nccl")
    weights = ranks(2, save_whole, 3, tmp_path, backend="nccl")[0].cpu()
    (model := Net()).load_state_dict(torch.load(tmp_path / "new/pytorch_model.bin"))
    assert torch.equal(whole(model), weights.bfloat16().double())
