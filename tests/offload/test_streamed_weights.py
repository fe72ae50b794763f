"""Weights and gradients that live with the state, and an update that a thread makes."""

import copy
import errno
import os
import signal
import threading
import time
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim import waits
from sharded_optim.streams import files
from sharded_optim.weights import is_divided
from tests.gradients import test_habits
from tests.offload.test_offload import FORMATS, on_host, open_files
from tests.simulated import simulated_device
from tests.simulated_nccl import simulated_nccl
from tests.training import (
    RULES,
    adapted,
    assert_same_bits,
    batch,
    device,
    flat,
    ours,
    plain_loss,
    rank,
    sharding,
    under_rule,
    whole_state,
    world,
)
from tests.weights.dividing import FEW, Deep
from tests.weights.test_training import trained_in_format

# With a GPU or without one, and in the host's memory or in files.
PLACES = ["no device", "memory", "files"]
ALL_FORMATS = [
    *FORMATS,
    (torch.float16, so.Precision("fp16", "fp16")),
    (torch.bfloat16, so.Precision("bf16", "int8", "remainder8")),
    (torch.bfloat16, so.Precision("fp8", "fp32", "none")),
]


def streaming(place, folder):
    return so.Offload(params=True, directory=None if place == "memory" else folder, staging_mb=0.1)


def streams(place, seed=0, ignored_wait=None):
    if place == "no device" or device().type == "cuda":
        return nullcontext(mock.Mock())
    if world() > 1:
        return simulated_nccl(seed, ignored_wait, offloads=True)
    return simulated_device(seed, ignored_wait)


def build(dtype=torch.float32, precision=None, offload=None, wide=False, **options):
    model = Deep()
    adapted(model.first)
    if wide:  # It passes in several windows.
        model.layers[2] = nn.Sequential(nn.Linear(61, 9001), nn.Tanh(), nn.Linear(9001, 61))
    model.to(device(), dtype).layers[3][0].requires_grad_(False)
    split = sharding(3, **FEW, bucket_mb=0.5 if wide else 0.005)
    options |= {"precision": precision, "offload": offload, "sharding": split}
    opt = ours(model, lr=0.01, max_grad_norm=0.01, **options)
    assert offload is None or is_divided(model.layers[3][0].weight)
    return model, opt


def train(model, opt, link=None, steps=range(4)):
    """One step accumulates, one leaves a layer out, and one is skipped."""
    losses = []
    for step in steps:
        for piece in range(1 + (step == 1)):
            x = batch(step + 10 * piece, rank()).to(model.last.bias.dtype)
            loss = model(x, skipped={4} if step == 3 else ()).float().square().mean()
            link and link.device_works()
            (loss * (torch.inf if step == 2 else 1)).backward()
            losses.append(loss.detach())
        opt.step(), opt.zero_grad(set_to_none=step != 0)
        losses.append(opt.grad_norm.nan_to_num())
    return on_host((losses, flat(model.parameters()), whole_state(opt)["state"]))


def has_the_bits_of_a_run_in_memory(place, folder, formats):
    for seed, (dtype, precision) in enumerate(formats):
        backend = "reference" if device().type == "cuda" else "auto"
        options = {"wide": seed == 1, "backend": backend, "ema_decay": 0.9 if seed else None}
        with streams(place if world() > 1 else "no device"):
            expected = train(*build(dtype, precision, **options))
        with streams(place, seed) as link:
            made = build(dtype, precision, streaming(place, folder), **options)
            assert_same_bits(train(*made, link), expected)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_has_the_bits_of_a_run_in_memory(ranks, rule, place, size, tmp_path):
    ranks(size, under_rule, rule, has_the_bits_of_a_run_in_memory, place, tmp_path, FORMATS[:2])


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.sampled(1, at_most=1)
def test_every_format_has_the_bits_of_a_run_in_memory(rule, tmp_path):
    under_rule(rule, has_the_bits_of_a_run_in_memory, "no device", tmp_path, ALL_FORMATS)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("place", PLACES[1:])
def test_bits_on_real_streams(ranks, place, size, tmp_path):
    ranks(size, has_the_bits_of_a_run_in_memory, place, tmp_path, FORMATS[:2], backend="nccl")


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("scheme", ["a8w8", "w4+group8"])
@pytest.mark.sampled(1)
def test_quantized_weights_stream_too(scheme, place, tmp_path):
    setup = scheme, torch.bfloat16, so.Precision("int8", "int8")
    expected = trained_in_format(2, *setup)
    with streams(place):
        assert_same_bits(trained_in_format(3, *setup, "", streaming(place, tmp_path)), expected)


def habits(stage, place, folder, seeds):
    offload = streaming(place, folder) if stage == 3 else so.Offload("cpu")
    with streams(place, seeds[0]):
        assert all(test_habits.play(stage, None, seed, offload=offload) for seed in seeds)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize(("stage", "place"), [(2, "memory"), (3, "no device"), (3, "memory")])
def test_scripts_habits_end_in_torchs_result(ranks, stage, place, size, tmp_path):
    first = 9000 + 100 * stage + 10 * size
    ranks(size, habits, stage, place, tmp_path, range(first, first + 8))


def test_removing_any_one_wait_changes_the_result(tmp_path):
    def run(place, seed, ignored_wait=None):
        with streams(place, seed, ignored_wait) as link:
            result = train(*build(offload=streaming(place, tmp_path)), link, range(2))
        return torch.cat([torch.stack(result[0]), result[1]]), link.waits

    def differs(wait):
        tries = (run(place, seed, wait)[0] for seed in range(6) for place in PLACES[:0:-1])
        return any(not torch.equal(result, expected) for result in tries)

    with mock.patch("sharded_optim.offload.residence._RING_BYTES", 4096):
        expected, found = run("files", 0)
        found = {wait for wait in found if wait[0] in ("residence.py", "away.py", "transport.py")}
        # One bounds the gradients that wait on the device, and one only tells waits apart.
        extras = [min(wait for wait in found if wait[1] == name) for name in ("add", "finish")]
        found = found.difference(extras)
        assert len(found) == 8, found
        assert [wait for wait in sorted(found) if not differs(wait)] == []


@pytest.mark.parametrize(("stage", "nbytes"), [(2, 2), (3, 6)])
def test_a_micro_batch_moves_few_bytes_and_leaves_no_gradient_on_the_device(stage, nbytes):
    with simulated_device(0) as link:
        model = Deep().bfloat16()
        offload = so.Offload("cpu", params=stage == 3)
        shard = so.Sharding(stage, **(FEW if stage == 3 else {}))
        opt = so.AdamW(model.parameters(), sharding=shard, offload=offload)
        for step in range(3):
            before = link.bytes_moved
            plain_loss(model, batch(step, 0), 0).backward()
            moved = link.bytes_moved - before
            opt.step() if step == 0 else None
    count = sum(param.numel() for param in model.parameters())
    assert nbytes / 2 * count < moved <= nbytes * count
    assert all(type(param.grad) is not torch.Tensor for param in model.parameters())


@contextmanager
def before_each_write_of(weights, action):
    """`weights` is a list that may still be filled."""
    transfer = files.transfer

    def watched(extents, buffer, writes):
        for own in files.extents([(weight.shard.rows, 0) for weight in weights]) * writes:
            if any(e.file is own.file and 0 <= own.offset - e.offset < e.nbytes for e in extents):
                action()
        transfer(extents, buffer, writes)

    with mock.patch.object(files, "transfer", watched):
        yield


def test_the_update_runs_beside_the_forward_pass_and_no_use_sees_a_stale_weight(tmp_path):
    twin, twins_opt = build()
    model, opt = build(offload=so.Offload(params=True, directory=tmp_path, staging_mb=0.01))
    gate, last = threading.Event(), model.last.weight
    with before_each_write_of([last], lambda: gate.wait(60)):
        for each, its_opt in ((twin, twins_opt), (model, opt)):
            plain_loss(each, batch(0, 0), 0).backward()
            its_opt.step(), its_opt.zero_grad()
        assert torch.equal(model.first.weight, twin.first.weight)
        before = waits.seconds["the disk"]
        threading.Timer(0.2, gate.set).start()
        assert_same_bits(opt.state[last]["exp_avg"], twins_opt.state[twin.last.weight]["exp_avg"])
        assert gate.is_set() and waits.seconds["the disk"] > before
        assert torch.equal(last, twin.last.weight)

    kept = opt.state_dict()["state"]
    for _ in range(2):
        plain_loss(model, batch(1, 0), 0).backward()
        opt.step(), opt.zero_grad()
        assert opt._engine.state.offloader.update is None and kept


def test_a_failed_update_is_raised_and_never_saved(tmp_path):
    expected = train(*build(), steps=range(2))
    model, opt = build(offload=streaming("files", tmp_path))
    full, doomed = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")), []
    with before_each_write_of(doomed, full):
        model(batch(0, 0)).square().mean().backward()
        opt.step(), opt.zero_grad(set_to_none=False)
        so.save(tmp_path / "good", model, opt)

        with mock.patch("os.pwritev", full), pytest.raises(OSError, match="No space"):
            plain_loss(model, batch(1, 0), 0).backward()
        with pytest.raises(OSError, match=f"cannot write .* in {tmp_path}"):
            opt.step()
        opt.zero_grad()

        plain_loss(model, batch(1, 0), 0).backward()
        doomed.append(model.layers[2][0].weight)
        opt.step()
        for call in (lambda: model(batch(1, 0)), lambda: so.save(tmp_path / "torn", model)):
            with pytest.raises(OSError, match="No space"):
                call()
        for call in (opt.step, opt.state_dict, lambda: so.save(tmp_path / "torn", model, opt)):
            with pytest.raises(RuntimeError, match=r"failed halfway.*load a checkpoint"):
                call()
        assert not (tmp_path / "torn").exists()
        doomed.clear()
    so.load(tmp_path / "good", model, opt)
    assert_same_bits(train(model, opt, steps=[1])[1:], expected[1:])


def test_neither_a_cast_nor_an_edit_of_plain_gradients_overtakes_the_update(tmp_path):
    results = []
    for offload, reduces in ((None, True), *((streaming("files", tmp_path), x) for x in (1, 0))):
        model, shard = Deep(), so.Sharding(3, reduce_grads=bool(reduces))
        opt = so.AdamW(model.parameters(), lr=0.1, sharding=shard, offload=offload)
        plain_loss(model, batch(0, 0), 0).backward()
        with before_each_write_of([model.first.weight] if offload else [], lambda: time.sleep(0.1)):
            opt.step(), opt.zero_grad(set_to_none=False)
            results.append(flat(so.prepare(model, dtype=torch.bfloat16).parameters()))
    assert_same_bits(results[1:], 2 * results[:1])


def test_a_signal_leaves_a_whole_step(tmp_path):
    expected = train(*build(), steps=range(2))
    model, opt = build(offload=streaming("files", tmp_path))
    model(batch(0, 0)).square().mean().backward()
    write, main = os.pwritev, threading.main_thread().ident

    def interrupt_once(*args):
        if not interrupted.is_set():
            interrupted.set(), signal.pthread_kill(main, signal.SIGINT)
        return write(*args)

    interrupted = threading.Event()
    with mock.patch("os.pwritev", interrupt_once), pytest.raises(KeyboardInterrupt):
        opt.step()
        opt.state_dict(), threading.Event().wait(60)
    opt.zero_grad(set_to_none=False)
    assert_same_bits(train(model, opt, steps=[1])[1:], expected[1:])


def test_a_meta_model_is_loaded_into_files_which_vanish_with_it(tmp_path):
    so.save(tmp_path / "saved", source := Deep())
    with torch.device("meta"):
        model = Deep()
    offload = so.Offload(params=True, directory=tmp_path / "scratch")
    so.prepare(model, offload=offload, weights=tmp_path / "saved")
    assert files.file_of(model.first.weight.shard.rows) is not None
    assert_same_bits(copy.deepcopy(model.state_dict()), source.state_dict())
    train(model, so.AdamW(model.parameters()), steps=[0])
    del model
    assert not open_files(tmp_path / "scratch")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sharding": so.Sharding(2)}, "needs stage 3"),
        ({"sharding": so.Sharding(3, weight_ranks=2)}, "leave out weight_ranks"),
    ],
)
def test_options_that_do_not_go_with_it_are_refused(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        so.AdamW(Deep().parameters(), offload=streaming("files", tmp_path), **options)
