"""One rank alone writes the whole state dict, whatever the others are doing."""

import copy
import gc
import time
import weakref
from contextlib import contextmanager, nullcontext
from itertools import chain
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import sharded_optim as so
from sharded_optim.sharding import staging
from sharded_optim.state import whole_tensor
from tests.simulated import Device
from tests.splitting import SplitTwins
from tests.state.test_state_dict import FORMATS, build, through_a_file, train
from tests.training import (
    BITWISE_RULES,
    RULES,
    Net,
    Twins,
    assert_same_bits,
    device,
    ours,
    rank,
    sharding,
    under_rule,
    whole_state,
)


def written_by_rank_0(value):
    """The others go on at once."""
    if rank() == 0:
        time.sleep(0.05)
        return through_a_file(value() if callable(value) else value)


def saved_in_mid_run():
    twins = Twins(2).train(3)
    saved = written_by_rank_0(lambda: (twins.model.state_dict(), twins.opt.state_dict()))
    oracles = copy.deepcopy(twins.oracle.state_dict())
    twins.train(2).check()
    return saved, oracles


def resumed(weights, state):
    model = Net()
    model.load_state_dict(weights)
    twins = Twins(2, model)
    twins.opt.load_state_dict(state)
    twins.oracle.load_state_dict(copy.deepcopy(state))
    twins.train(3).check()


def test_what_rank_0_of_3_wrote_resumes_in_torch_and_on_2_ranks(ranks):
    ((weights, state), oracles), *_ = ranks(3, saved_in_mid_run)
    assert state.keys() == oracles.keys()
    torch.testing.assert_close(dict(state["state"]), oracles["state"], rtol=1e-3, atol=1e-7)
    ranks(2, resumed, weights, state)


def file_of_fixed_gradients(dtype, precision):
    model, opt = build(dtype, precision, stage=2, reduce_grads=False)
    train(model, opt, range(3), same_data=True)
    with mock.patch.object(staging, "_PIECE_BYTES", 1024):
        return written_by_rank_0(opt.state_dict)


@pytest.mark.parametrize(("dtype", "precision"), FORMATS)
@pytest.mark.parametrize("name", BITWISE_RULES)
def test_the_file_is_the_one_that_a_single_process_writes(ranks, name, dtype, precision):
    run = under_rule, name, file_of_fixed_gradients, dtype, precision
    alone, found = ranks(1, *run)[0], ranks(3, *run)[0]
    assert_same_bits(
        (found["state"], found["param_groups"]), (alone["state"], alone["param_groups"])
    )
    assert found.keys() == alone.keys()


def loads_as_the_consolidated_one(twins):
    expected = whole_state(twins.opt)
    twins.opt.load_state_dict(twins.opt.local_state_dict())  # It is no longer consolidated.
    box = [written_by_rank_0(twins.opt.state_dict)]
    dist.broadcast_object_list(box)
    assert all(type(x) is torch.Tensor for e in box[0]["state"].values() for x in _tensors(e))
    twins.train(1)
    twins.opt.load_state_dict(box[0])
    return whole_state(twins.opt), expected


def _tensors(entry):
    return [value for value in entry.values() if isinstance(value, torch.Tensor)]


def of_any_rule():
    assert_same_bits(*loads_as_the_consolidated_one(Twins(2).train(2)))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", [*RULES, "shard"])
def test_every_rules_state_is_whole(ranks, name):
    ranks(3, under_rule, name, of_any_rule)


def of_a_split_model(layout, tp, moments):
    twins = SplitTwins(layout, tp, 2, precision=so.Precision(moments, moments))

    def without_the_oracle(steps):
        for _ in range(steps):
            twins.backward()
            twins.opt.step(), twins.opt.zero_grad()

    twins.train = without_the_oracle
    twins.train(2)
    found, expected = loads_as_the_consolidated_one(twins)
    for index, entry in expected["state"].items():
        for key, value in entry.items():
            # Blocks are formed anew, which can move a value by half a code.
            bound = 2**-5 * value.abs().max() if moments == "int8" else 0
            assert (found["state"][index][key] - value).abs().max() <= bound


@pytest.mark.sampled(2)
@pytest.mark.parametrize("moments", ["fp32", "int8"])
@pytest.mark.parametrize("layout", [(2, "fsdp", 1), (4, "tp", 2), (4, "megatron", 2)], ids=str)
def test_a_split_models_state_is_whole(ranks, layout, moments):
    ranks(layout[0], of_a_split_model, *layout[1:], moments)


@contextmanager
def without_any_read():
    with mock.patch.multiple(
        whole_tensor, read_into=mock.Mock(side_effect=AssertionError), _PATIENCE_SECONDS=60
    ):
        yield


def rolling_back():
    from accelerate import Accelerator

    model, opt = build(torch.bfloat16, stage=2)
    train(model, opt, range(2))
    with without_any_read():
        weights, kept = copy.deepcopy((model.state_dict(), opt.state_dict()))
        Accelerator(cpu=True).prepare(opt)
        local = copy.deepcopy(opt.local_state_dict())
    expected = written_by_rank_0(opt.state_dict)
    train(model, opt, range(2, 4))
    assert_same_bits(written_by_rank_0(kept), expected)
    model.load_state_dict(weights), opt.load_state_dict(kept)
    assert_same_bits(opt.local_state_dict(), local)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("name", ["adamw", "lora-pro", "shard"])
def test_a_copy_costs_only_this_ranks_part_and_can_still_be_written(ranks, name):
    ranks(2, under_rule, name, rolling_back)


def others_run_ahead():
    twins = Twins(2).train(2)
    earlier = copy.deepcopy(twins.opt.local_state_dict())
    twins.train(1)
    expected = written_by_rank_0(twins.opt.state_dict)
    dist.barrier()
    assert_same_bits(written_by_rank_0(twins.opt.state_dict), expected)
    twins.opt.load_state_dict(earlier)
    dist.barrier()

    expected = written_by_rank_0(twins.opt.state_dict)
    dist.barrier()
    stored = twins.opt._engine.state.store.fields[1].values()
    memory = [weakref.ref(each.codes) for each in stored]
    opt = twins.opt if rank() == 0 else None
    del twins, stored
    gc.collect()
    dist.barrier()
    assert all(ref() is not None for ref in memory)
    assert_same_bits(written_by_rank_0(lambda: opt.state_dict()), expected)
    opt = None
    gc.collect()
    deadline = time.monotonic() + 30
    while any(ref() is not None for ref in memory):
        assert time.monotonic() < deadline, "the state outlives the optimizer on all ranks"
        time.sleep(0.01)


def test_the_others_may_load_or_drop_their_optimizer_meanwhile(ranks):
    ranks(2, others_run_ahead)


def what_cannot_be_had():
    twins = Twins(2).train(1)
    stale = twins.opt.state_dict()
    twins.train(1)
    with pytest.raises(RuntimeError, match="from before a step"):
        through_a_file(stale)
    with pytest.raises(RuntimeError, match="cannot be edited"):
        twins.opt.state_dict()["state"][1]["exp_avg"][0].zero_()
    if rank() == 1:
        for entry in twins.opt.state.values():
            entry["exp_avg"].zero_()
    dist.barrier()
    with pytest.raises(RuntimeError, match="has edited the optimizer's state"):
        through_a_file(twins.opt.state_dict())
    dist.barrier()


def edited_on_all_ranks():
    def in_place(entry):
        entry["exp_avg"].zero_()

    def by_assignment(entry):
        entry["exp_avg"] = torch.zeros_like(entry["exp_avg"])

    twins = Twins(2)
    for edit in (in_place, by_assignment):
        twins.backward()
        twins.opt.step(), twins.opt.zero_grad()
        kept = copy.deepcopy(twins.opt.state_dict())
        expected = through_a_file(kept)
        dist.barrier()
        edit(twins.opt.state[twins.model.last.bias])
        with pytest.raises(RuntimeError, match="has edited the optimizer's state"):
            twins.opt.state_dict()  # Before torch.save has emptied the last good file.
        assert_same_bits(through_a_file(kept), expected)


def test_an_edit_of_the_state_is_never_passed_over(ranks):
    ranks(2, edited_on_all_ranks)


def best_so_far_on_one_rank():
    twins = Twins(2).train(1)
    expected = written_by_rank_0(twins.opt.state_dict)
    with mock.patch.object(whole_tensor, "_PATIENCE_SECONDS", 0.05):
        best = copy.deepcopy(twins.opt.state_dict()) if rank() == 0 else None
    twins.train(2)
    assert_same_bits(written_by_rank_0(best), expected)


def test_a_copy_that_one_rank_makes_alone_is_whole(ranks):
    ranks(2, best_so_far_on_one_rank)


def in_inference_mode():
    twins = Twins(2).train(1)
    twins.backward()
    whole = through_a_file(twins.opt.state_dict())["state"][1]["exp_avg"]
    grad = twins.model.first.weight.grad

    def uses(x):
        return [x[:, :2].contiguous(), x.t().reshape(-1), x.cpu(), x.double(), x.detach()]

    expected = uses(whole), uses(grad.clone())
    with torch.inference_mode():
        found = uses(twins.opt.state_dict()["state"][1]["exp_avg"]), uses(grad)
        for mine, theirs in zip(chain(*found), chain(*expected), strict=True):
            torch.testing.assert_close(mine.clone(), theirs, rtol=1e-6, atol=0)
    dist.barrier()


def test_values_are_the_same_in_inference_mode(ranks):
    ranks(2, in_inference_mode)


def test_parts_of_different_versions_are_never_mixed(ranks):
    ranks(2, what_cannot_be_had)


def edited_before_loading():
    twins = Twins(2).train(2)
    for opt in (twins.opt, twins.oracle):
        state = opt.state_dict()
        state["state"][1] = {**state["state"][1], "exp_avg": state["state"][1]["exp_avg"] * 3}
        del state["state"][2]
        opt.load_state_dict(state)
    twins.train(2).check()


def test_a_script_may_replace_tensors_and_load_the_result(ranks):
    ranks(3, edited_before_loading)


def through_the_devices_streams():
    link = Device(seed=0) if device().type == "cpu" else None
    with mock.patch.object(staging, "open_link", lambda _: link) if link else nullcontext():
        model = Net().to(device())
        opt = ours(model, sharding=sharding(2))
    train(model, opt, range(2))
    found = written_by_rank_0(opt.state_dict)
    expected = whole_state(opt)
    if rank() == 0:
        assert_same_bits(found["state"], expected["state"])
    assert link is None or link.bytes_moved > 0


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_state_on_a_device_is_read_through_a_stream_of_its_own(ranks, backend):
    ranks(2, through_the_devices_streams, backend=backend)
