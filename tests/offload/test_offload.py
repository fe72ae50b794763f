"""Offload changes no bit, whatever order the streams run in. On a GPU the streams are real."""

import contextlib
import copy
import errno
import gc
import itertools
import os
import re
import resource
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.offload import memory
from tests.engine import test_parameters
from tests.gradients import test_gradients
from tests.simulated import simulated_device
from tests.splitting import SplitTwins
from tests.state import test_state_dict
from tests.training import (
    PAIRLESS_RULES,
    assert_same_bits,
    device,
    momentum_name,
    ours,
    rank,
    under_rule,
    whole_state,
)

BF16, F32 = torch.bfloat16, torch.float32
FORMATS = [
    (F32, so.Precision()),
    (BF16, so.Precision()),
    (BF16, so.Precision("int8", "fp8", "fp16")),
]
MODES = list(itertools.product(["device", "cpu"], ["memory", "files"]))
# The second is cut into three pieces, the last of them ragged.
SHAPES = [(37, 21), (523, 1031), (5,), *[(90, 70)] * 7]


def offload(mode, folder, select=None, staging_mb=0.25):
    return so.Offload(
        mode[0], select, folder if mode[1] == "files" else None, staging_mb=staging_mb
    )


def streams(seed, ignored_wait=None):
    """Real ones on a GPU, and with no seed none at all."""
    if device().type == "cuda" or seed is None:
        return contextlib.nullcontext(mock.Mock())
    return simulated_device(seed, ignored_wait)


def build(dtype=F32, precision=None, shapes=SHAPES, **options):
    torch.manual_seed(0)
    params = [nn.Parameter(torch.randn(shape).to(device(), dtype)) for shape in shapes]
    return params, ours(params, lr=0.01, precision=precision, amsgrad=dtype == F32, **options)


def train(params, opt, link, steps=range(4)):
    """Weights and state are read straight after each step. One step is skipped."""
    seen = []
    for step in steps:
        torch.manual_seed(10 * step + rank())
        used = params[: -1 if step == 1 else None]
        link.device_works()
        sum((p * torch.randn(p.shape).to(p)).sum() for p in used).mul(
            1 if step != 2 else torch.inf
        ).backward()
        link.device_works()
        opt.step()
        seen.append(
            copy.deepcopy(
                ([p.detach() for p in params], opt.state_dict(), opt.grad_norm.nan_to_num())
            )
        )
        opt.zero_grad()
    return on_host(seen)


def on_host(nest):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, nest)


def matches_resident(mode, folder, seeds, stage=1):
    for (dtype, precision), seed in zip(FORMATS, seeds, strict=True):
        options = {"max_grad_norm": 1.0, "sharding": so.Sharding(stage, bucket_mb=0.1)}
        if (device().type, mode[0], precision.exp_avg) == ("cuda", "cpu", "int8"):
            # Triton is within a code of the host here, and a race would hide in that margin.
            options["backend"] = "reference"
        expected = train(*build(dtype, precision, **options), mock.Mock())
        with streams(seed) as link:
            choice = offload(mode, folder, select=None if dtype == F32 else 0.95)
            assert_same_bits(
                train(*build(dtype, precision, offload=choice, **options), link), expected
            )


@pytest.mark.parametrize(
    ("size", "stage"), [(1, 1), pytest.param(2, 0, marks=pytest.mark.slow), (2, 2)]
)
@pytest.mark.parametrize("mode", MODES, ids="-".join)
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
def test_bit_identical_to_resident_under_adversarial_schedules(
    ranks, rule, mode, size, stage, tmp_path
):
    first = 100 * PAIRLESS_RULES.index(rule) + 10 * size + 3 * stage
    ranks(size, under_rule, rule, matches_resident, mode, tmp_path, range(first, first + 3), stage)


@pytest.mark.parametrize("mode", MODES, ids="-".join)
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
@pytest.mark.sampled(1)
def test_bit_identical_on_a_machine_with_no_device(rule, mode, tmp_path):
    under_rule(rule, matches_resident, mode, tmp_path, [None] * 3)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES, ids="-".join)
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
def test_bit_identical_on_real_streams(ranks, rule, mode, tmp_path):
    ranks(2, under_rule, rule, matches_resident, mode, tmp_path, range(3), 2, backend="nccl")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "backend", ["reference", pytest.param("triton", marks=pytest.mark.interpreted)]
)
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
@pytest.mark.sampled(1)
def test_bit_identical_on_the_other_backends(rule, backend, tmp_path):
    shapes = SHAPES[:3] if backend == "reference" else [(37, 71), (5,)]

    def run(link, **options):
        made = build(*FORMATS[2], shapes, backend=backend, skip_nonfinite=False, **options)
        return train(*made, link, range(2))

    expected = under_rule(rule, run, mock.Mock())
    with streams(0) as link:
        choice = offload(("device", "files"), tmp_path, staging_mb=0.01)
        assert_same_bits(under_rule(rule, lambda: run(link, offload=choice)), expected)


def test_removing_any_one_wait_changes_the_result(tmp_path):
    """At stage 1. test_streamed_weights.py has the waits of gradients that leave the device."""

    def run(mode, seed, ignored_wait=None):
        with simulated_device(seed, ignored_wait) as link:
            options = {"offload": offload(mode, tmp_path), "sharding": so.Sharding(1)}
            params, opt = build(shapes=SHAPES[2:], **options)
            return train(params, opt, link, range(2)), link.waits

    def differs(mode, seed, wait):
        try:
            assert_same_bits(run(mode, seed, wait)[0], expected)
        except AssertionError:
            return True
        return False

    expected = train(*build(shapes=SHAPES[2:]), mock.Mock(), range(2))
    waits = set().union(*(run(mode, 0)[1] for mode in MODES))
    # These only keep memory from being freed under a copy, which changes no value here.
    waits = {wait for wait in waits if wait[1] not in ("forget", "_copy_for")}
    assert len(waits) == 7
    for wait in waits:
        assert any(differs(mode, seed, wait) for seed in range(20) for mode in MODES), wait
    assert not any(differs(mode, seed, None) for seed in range(20) for mode in MODES)


def test_no_buffer_is_given_up_under_a_copy(tmp_path):
    with simulated_device(0) as link:
        link.download.eagerness = 0
        params, opt = build(offload=so.Offload("cpu"), sharding=so.Sharding(1))
        params[0].sum().backward()
        assert link.download.pending
        opt.zero_grad()
        assert not link.download.pending
        params[0].sum().backward()
        first = link.download.queued
        opt._engine.state.offloader.mirror.send(0, torch.ones(3))  # As after a new partition.
        assert link.download.done >= first


def offloading(mode, folder, scenario, *args):
    """Every optimizer that the scenario builds is offloaded."""
    init = so.AdamW.__init__

    def with_offload(self, *positional, **options):
        init(self, *positional, **options, offload=offload(mode, folder))

    with streams(1), mock.patch.object(so.AdamW, "__init__", with_offload):
        scenario(*args)


@pytest.mark.parametrize(("size", "stage"), [(1, 1), (2, 2)])
@pytest.mark.parametrize("mode", MODES, ids="-".join)
@pytest.mark.parametrize(
    "scenario",
    [
        test_gradients.biting_clip_with_a_tied_weight,
        test_gradients.accumulation_of_varying_length,
        test_gradients.branches_that_some_ranks_take,
        test_gradients.every_way_of_clearing_gradients,
        test_parameters.weights_written_from_outside_stay,
        test_parameters.empty_frozen_and_tiny_parameters,
        test_parameters.mixed_dtypes_in_one_group,
        test_parameters.weights_and_gradients_with_other_strides,
        test_parameters.a_discarded_optimizer_leaves_nothing,
        test_state_dict.resuming_is_bit_exact,
        test_state_dict.state_edited_as_torch_allows,
    ],
)
def test_scenario(ranks, scenario, mode, size, stage, tmp_path):
    ranks(size, offloading, mode, tmp_path, scenario, stage)


def on_a_split_model(mode, folder, layout):
    def run(**options):
        twins = SplitTwins(*layout, clip=0.01, **options).train(3, pieces=2)
        twins.check()
        return on_host((twins.weights(), whole_state(twins.opt)))

    expected = run()
    with streams(2):
        assert_same_bits(run(offload=offload(mode, folder, staging_mb=0.01)), expected)


@pytest.mark.parametrize("layout", [(3, "fsdp", 1, 1), (4, "tp", 2, 2)], ids=str)
@pytest.mark.parametrize("mode", MODES, ids="-".join)
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
def test_dtensors(ranks, rule, mode, layout, tmp_path):
    ranks(layout[0], under_rule, rule, on_a_split_model, mode, tmp_path, layout[1:])


@pytest.mark.parametrize("stage", [1, 2])
def test_gradients_go_down_during_backward_and_again_if_edited_on_the_device(stage):
    results = []
    for choice in (None, so.Offload("cpu")):
        with simulated_device(3) as link:
            options = {"offload": choice, "sharding": so.Sharding(stage), "eps": 0.1}
            params, opt = build(BF16, None, [(32, 64), (5,)], **options)
            sum(param.square().sum() for param in params).backward()
            if away := opt._engine.gradients._away:
                away.join()
            in_backward = link.bytes_moved
            link.download.record().synchronize()
            params[0].grad.data.mul_(0.5)
            opt.step()
            results.append([param.detach() for param in params])
    nbytes, again = sum(param.nbytes for param in params), params[0].nbytes if stage == 1 else 0
    assert (in_backward, link.bytes_moved) == (nbytes, 3 * nbytes + again)
    assert_same_bits(*results)


def test_exactly_the_selected_state_is_pinned_and_staging_is_bounded():
    with simulated_device(0) as link:
        params, opt = build(offload=so.Offload(select=lambda _, p: p.ndim == 2, staging_mb=16))
        assert sum(link.pinned) == opt.state_bytes() == 12 * (sum(p.numel() for p in params) - 5)
        train(params, opt, link, [0])
    buffers = opt._engine.state.offloader._buffers["device"]
    assert sum(buffer.nbytes for buffer in buffers) <= 16 * 2**20
    assert sum(link.pinned) == opt.state_bytes() - 12 * 5


@pytest.mark.gpu
def test_pinning_takes_what_it_needs_on_a_gpu():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    param = nn.Parameter(torch.zeros(int(1.1 * 2**27), device="cuda"))
    so.AdamW([nn.Parameter(param[:1].clone())], offload=so.Offload())
    before, on_device = resident(), torch.cuda.memory_allocated()
    opt = so.AdamW([param], offload=so.Offload())
    opt.preinitialize()
    assert opt.state[param]["exp_avg"].is_pinned()
    assert resident() - before < 1.2 * 2**30 and torch.cuda.memory_allocated() - on_device < 2**20


@pytest.mark.parametrize(("fraction", "count"), [(0, 0), (0.5, 2), (0.51, 3), (1, 4)])
def test_a_fraction_is_rounded_up_to_whole_tensors(fraction, count, tmp_path):
    _, opt = build(shapes=[(100,)] * 4, offload=so.Offload(select=fraction, directory=tmp_path))
    assert opt.state_bytes() == count * 1200


@pytest.mark.parametrize("place", [None, "memory", "files"])
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
@pytest.mark.sampled(1, at_most=6)
def test_state_goes_out_and_comes_back_by_hand(rule, place, tmp_path):
    def run():
        expected = train(*build(*FORMATS[2]), mock.Mock())
        with streams(4) as link:
            params, opt = build(*FORMATS[2], offload=place and offload(("cpu", place), tmp_path, 0))
            seen, away = train(params, opt, link, [0]), opt._engine.state.store.away
            key = f"{momentum_name(opt.state[params[1]])}_codes"
            codes = opt.state[params[1]][key]
            opt.offload_state(params[1])
            assert away == {1} and opt.state[params[1]][key].data_ptr() != codes.data_ptr()
            seen += train(params, opt, link, [1])
            opt.offload_state()
            assert len(away) == len(params)
            seen += train(params, opt, link, [2])
            opt.reload_state(params[:2]), opt.reload_state()
            assert not away and not open_files(tmp_path)
            assert_same_bits(seen + train(params, opt, link, [3]), expected)
            with pytest.raises(ValueError, match="not one of this optimizer's"):
                opt.offload_state([torch.ones(1)])

    under_rule(rule, run)


def test_a_predicate_on_names_is_refused_if_there_are_none():
    with pytest.raises(ValueError, match="named_parameters"):
        build(offload=so.Offload(select=lambda name, _: "weight" in name))


def open_files(folder):
    gc.collect()
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    return {link.stat().st_ino: link.stat() for link in links if str(folder) in os.readlink(link)}


def test_scratch_files_are_private_do_not_pile_up_and_vanish(tmp_path):
    params, opt = build(offload=so.Offload(directory=tmp_path / "new"))
    ((inode, file),) = open_files(tmp_path).items()
    assert file.st_blocks * 512 >= opt.state_bytes() and file.st_mode & 0o077 == 0
    assert list((tmp_path / "new").iterdir()) == []
    train(params, opt, mock.Mock(), [0])
    opt.load_state_dict(opt.state_dict())
    assert open_files(tmp_path).keys() == {inode}
    opt.load_state_dict(whole_state(opt))
    train(params, opt, mock.Mock(), [1])
    assert len(open_files(tmp_path)) == 1
    del opt
    assert not open_files(tmp_path)


def lack_of_room(folder):
    def refused(kind, message, patch, directory=None):
        with patch if rank() == 1 else contextlib.nullcontext(), pytest.raises(kind) as error:
            build(shapes=[(1024, 1024)], offload=so.Offload("cpu", directory=directory))
        assert re.search(message, str(error.value))

    full = OSError(errno.ENOSPC, "No space left on device")
    refused(
        OSError,
        "6,291,456 bytes.*No space",
        mock.patch("os.posix_fallocate", side_effect=full),
        folder,
    )
    usage = mock.patch("shutil.disk_usage", return_value=mock.Mock(free=1000))
    refused(OSError, "6,291,456 bytes.*only 1,000 are free", usage, folder)
    refused(
        OSError, "6,291,456 bytes.*Not a directory", contextlib.nullcontext(), folder / "file/x"
    )
    little = mock.patch.object(memory, "available_bytes", return_value=10**7)
    refused(MemoryError, "12,582,912 bytes of host memory.*10,000,000", little)


def test_a_lack_of_room_is_an_error_on_every_rank_at_construction(ranks, tmp_path):
    (tmp_path / "file").touch()
    ranks(2, lack_of_room, tmp_path)
    assert 0 < memory.available_bytes() <= os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()


@pytest.mark.parametrize(
    ("call", "action"), [("pwritev", "write"), ("preadv", "read"), ("fdatasync", "write")]
)
def test_a_failed_transfer_names_the_directory(call, action, tmp_path):
    params, opt = build(offload=offload(("cpu", "files"), tmp_path))
    broken = mock.patch(f"os.{call}", side_effect=OSError(errno.EIO, "Input/output error"))
    with broken, pytest.raises(OSError) as error:
        train(params, opt, mock.Mock(), [0])
    assert f"cannot {action} offloaded tensors in {tmp_path}: Input/output" in str(error.value)
    assert error.value.errno == errno.EIO


def test_after_a_failed_write_only_loading_goes_on(tmp_path):
    expected = train(*build(), mock.Mock(), range(2))
    params, opt = build(offload=offload(("cpu", "files"), tmp_path))
    ((weights, saved, _),) = train(params, opt, mock.Mock(), [0])
    broken = mock.patch("os.pwritev", side_effect=OSError(errno.EIO, "Input/output error"))
    with broken, pytest.raises(OSError, match="Input/output"):
        train(params, opt, mock.Mock(), [1])
    for use in (opt.step, opt.state_dict):
        with pytest.raises(RuntimeError, match=r"failed halfway.*load a checkpoint"):
            use()
    opt.zero_grad(), opt.load_state_dict(saved)
    for param, weight in zip(params, weights, strict=True):
        param.data.copy_(weight)
    assert_same_bits(train(params, opt, mock.Mock(), [1]), expected[1:])


@pytest.mark.parametrize(
    "options",
    [
        {"compute": "gpu"},
        {"select": 1.5},
        {"select": True},
        {"select": "all"},
        {"directory": 3},
        {"staging_mb": 0},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        so.Offload(**options)
