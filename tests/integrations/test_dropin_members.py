"""The engine's lesser members and the `safe_get_full_*` functions, against one process of torch."""

import gc
import logging
import math
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import sharded_optim as so
from tests.integrations.test_dropin import FP16, PARAMS, config, start, train, whole
from tests.training import Net, batch, device, plain_loss, rank, world


def backward_on_all_data(model, micro_steps, factor):
    for micro in micro_steps:
        for source in range(world()):
            (plain_loss(model, batch(micro, source), source) * factor / world()).backward()


def reference():
    model = Net().to(device())
    return model, torch.optim.AdamW(model.parameters(), **PARAMS)


def assert_near(mine, theirs):
    assert mine.shape == theirs.shape and type(mine) is torch.Tensor
    assert (mine - theirs).norm() <= 1e-5 * theirs.norm()


def hold_back(stage):
    engine, (model, optimizer) = start(config(stage, gradient_accumulation_steps=1))[0], reference()
    for is_last_held in (False, True):
        with engine.no_sync(), mock.patch.object(dist, "isend", wraps=dist.isend) as sends:
            engine.backward(plain_loss(engine, batch(0, rank()), rank()))
        assert sends.called == (stage >= 2)
        if not is_last_held:
            engine.backward(plain_loss(engine, batch(1, rank()), rank()))
        engine.step()
        backward_on_all_data(model, range(2 - is_last_held), 1)
        optimizer.step(), optimizer.zero_grad()
        assert_near(whole(engine), whole(model))


@pytest.mark.parametrize("stage", range(4))
def test_no_sync_changes_no_update(ranks, stage):
    ranks(2, hold_back, stage)


def look_at_everything(stage):
    """Looking must not change the updates either."""
    engine, (model, optimizer) = start(config(stage))[0], reference()
    pairs = list(zip(engine.module.parameters(), model.parameters(), strict=True))
    assert so.safe_get_full_optimizer_state(pairs[0][0], "max_exp_avg_sq") is None
    for micro in range(4):
        assert micro % 2 or so.safe_get_full_grad(pairs[0][0]) is None
        engine.backward(plain_loss(engine, batch(micro, rank()), rank()))
        backward_on_all_data(model, [micro], 0.5)
        for ours, theirs in pairs:
            assert_near(grad := so.safe_get_full_grad(ours), theirs.grad)
            grad.zero_()
        engine.step()
        if micro % 2:
            optimizer.step(), optimizer.zero_grad()
            for ours, theirs in pairs:
                assert_near(weight := so.safe_get_full_fp32_param(ours), theirs.detach())
                weight.zero_()
                for key in ("exp_avg", "exp_avg_sq"):
                    assert_near(
                        so.safe_get_full_optimizer_state(ours, key), optimizer.state[theirs][key]
                    )
    with pytest.raises(ValueError, match=r"has \['exp_avg', .* not 'momentum'"):
        so.safe_get_full_optimizer_state(pairs[0][0], "momentum")
    assert so.safe_get_full_fp32_param(pairs[0][1]) is None


@pytest.mark.parametrize("stage", range(4))
def test_full_values_are_those_of_one_process(ranks, stage):
    ranks(2, look_at_everything, stage)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_full_values_on_nccl(ranks, stage):
    ranks(2, look_at_everything, stage, backend="nccl")


def look_at_narrow_formats():
    model = Net().to(device(), torch.bfloat16)
    precision = so.Precision(exp_avg="int8", exp_avg_sq="fp8")
    optimizer = so.AdamW(model.parameters(), precision=precision, sharding=so.Sharding(stage=2))
    plain_loss(model, batch(0, rank()), rank()).backward()
    with optimizer.no_sync():
        plain_loss(model, batch(1, rank()), rank()).backward()
    with pytest.raises(RuntimeError, match="only a part of the gradient"):
        so.safe_get_full_grad(model.last.weight)
    optimizer.step()
    keys, param = ("exp_avg", "exp_avg_sq"), model.middle.weight
    values = {key: so.safe_get_full_optimizer_state(param, key) for key in keys}
    values["master_param"] = so.safe_get_full_fp32_param(param)
    assert not torch.equal(values["master_param"], param.float())
    optimizer.consolidate_state_dict()
    if rank() == 0:
        entry = optimizer.state_dict()["state"][
            [p is param for p in model.parameters()].index(True)
        ]
        assert all(torch.equal(value.cpu(), entry[key]) for key, value in values.items())
    with pytest.raises(RuntimeError, match=r"one rank is in step\(\) and another in safe_get_full"):
        so.safe_get_full_fp32_param(param) if rank() == 0 else optimizer.step()


def test_full_values_are_decoded_and_need_all_ranks(ranks):
    ranks(2, look_at_narrow_formats)


def test_the_batch_size_changes_between_updates():
    engine, (model, optimizer) = train(start(config(1))[0], 1), reference()
    engine.set_train_batch_size(18)
    for micro in range(2, 5):
        assert engine.global_steps == 1
        engine.backward(plain_loss(engine, batch(micro, 0), 0))
        with pytest.raises(RuntimeError, match="right after an update"):
            engine.set_train_batch_size(6)
        engine.step()
    for micro_steps in (range(2), range(2, 5)):
        backward_on_all_data(model, micro_steps, 1 / len(micro_steps))
        optimizer.step(), optimizer.zero_grad()
    assert_near(whole(engine), whole(model))
    engine.set_train_micro_batch_size(2)
    assert (engine.global_samples, engine.train_batch_size()) == (30, 6)
    with pytest.raises(ValueError, match="a multiple of 2"):
        engine.set_train_batch_size(7)


def test_the_timer_leaves_out_the_first_updates_and_the_monitor_logs(caplog):
    engine = start(config(1))[0]
    with mock.patch("sharded_optim.integrations.deepspeed.engine.reporting.time") as clock:
        clock.perf_counter.side_effect = [10, 50, 52, 53]
        assert train(engine, 2).tput_timer.avg_samples_per_sec() == -math.inf
        assert train(engine, 2).tput_timer.avg_samples_per_sec() == 24 / 3
    engine.tput_timer.update_epoch_count()
    assert engine.tput_timer.epoch_count == 1
    with caplog.at_level(logging.INFO, "sharded_optim"):
        engine.monitor.write_events([("Train/loss", 0.5, 48)])
    assert "Train/loss is 0.5 at 48" in caplog.text


def test_the_optimizer_shows_overflows_and_the_scale():
    engine, optimizer, *_ = start(config(2, fp16=FP16))
    assert (optimizer.overflow, optimizer.cur_scale) == (False, 256)
    train(engine, 1, lambda *args: plain_loss(*args) * math.inf)
    assert optimizer.overflow and optimizer.loss_scaler.cur_scale == optimizer.loss_scale == 128
    assert not train(engine, 1).optimizer.overflow


def use_the_rest():
    engine = train(start(config(3, steps_per_print=5, gradient_clipping=2))[0], 1)
    assert (engine.dp_world_size, engine.mp_world_size, engine.steps_per_print()) == (2, 1, 5)
    assert engine.data_parallel_group is dist.group.WORLD and engine.gradient_clipping() == 2
    assert engine.zero_optimization_partition_weights() and engine.get_mom() == [(0.9, 0.999)]
    engine.empty_partition_cache()
    engine.offload_states(non_blocking=True), engine.reload_states()
    weights, expected = engine._zero3_consolidated_16bit_state_dict(), whole(engine)
    assert (weights is None) == (rank() > 0)
    if rank() == 0:
        (model := Net(seed=1)).load_state_dict(weights)
        assert torch.equal(whole(model), expected)
    optimizer = weakref.ref(engine.optimizer)
    engine.destroy()
    gc.collect()
    assert optimizer() is None and engine(batch(0, 0)).isfinite().all()


def test_the_other_members(ranks):
    ranks(2, use_the_rest)


def test_compile_takes_deepspeeds_arguments():
    engine, graphs = start(config(1))[0], []
    expected = engine(batch(0, 0))
    engine.compile(lambda graph, _: graphs.append(graph) or graph, {"dynamic": False})
    assert torch.equal(engine(batch(0, 0)), expected) and graphs


def read_every_gradient(folder):
    model, (twin, oracle) = Net(), reference()
    offload = so.Offload(select=0.0, directory=folder)
    opt = so.AdamW(model.parameters(), offload=offload, **PARAMS)
    reducer = opt._engine.gradients
    for step in range(3):
        plain_loss(model, batch(step, rank()), rank()).backward()
        backward_on_all_data(twin, [step], 1)
        with mock.patch.object(reducer, "_send", wraps=reducer._send) as send:
            for mine, theirs in zip(model.parameters(), twin.parameters(), strict=True):
                assert_near(so.safe_get_full_grad(mine), theirs.grad)
        assert send.call_count <= len(opt._engine.partition.forward_order)
        opt.offload_state(), opt.reload_state()  # It must keep the sums that the step needs.
        opt.step(), opt.zero_grad(), oracle.step(), oracle.zero_grad()
    assert_near(whole(model), whole(twin))
    for step in range(2):  # Steady steps, after which a call expects a round.
        plain_loss(model, batch(step, rank()), rank()).backward(), opt.step(), opt.zero_grad()
    with mock.patch.object(reducer, "_send", wraps=reducer._send) as send:
        list(map(so.safe_get_full_fp32_param, model.parameters()))
    assert send.call_count == 2 * len(opt._engine.partition.forward_order)


def test_reading_every_parameter_does_not_send_the_buckets_for_each(ranks, tmp_path):
    ranks(2, read_every_gradient, tmp_path)


def test_a_full_master_follows_a_load_and_is_refused_beside_the_average():
    model, other = (so.quantize_linears(torch.nn.Linear(8, 4), "w8", group_size=8) for _ in "ab")
    opt = so.AdamW(model.parameters(), ema_decay=0.5)
    model(torch.ones(8)).sum().backward(), opt.step()
    model.load_state_dict(other.state_dict())
    assert torch.equal(so.safe_get_full_fp32_param(model.weight), other.weight.dequantize())
    with opt.averaged_weights(), pytest.raises(RuntimeError, match="holds its averaged weights"):
        so.safe_get_full_fp32_param(model.weight)
