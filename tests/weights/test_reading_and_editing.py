"""A divided weight means what a whole one does, also to a rank that uses it alone."""

import copy
import ctypes
import io

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import sharded_optim as so
from sharded_optim.weights import is_divided
from tests.simulated_nccl import on_simulated_nccl
from tests.training import (
    assert_same_bits,
    batch,
    flat,
    ours,
    plain_loss,
    rank,
    sharding,
    whole_state,
)
from tests.weights.dividing import Deep, divided_twins, without_lone_reads


def close(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=1e-6)


def one_rank_reads(folder, shard):
    twins = divided_twins(shard=shard).train(2)
    model, expected = twins.model, twins.twin.state_dict()
    if rank() == 1:
        torch.save(model.state_dict(), file := io.BytesIO())
        close(torch.load(io.BytesIO(file.getvalue())), expected)
        safetensors.torch.save_file(model.state_dict(), folder / "file")
        close(safetensors.torch.load_file(folder / "file"), dict(expected))
        with torch.no_grad():
            close(model(batch(0, 0)), twins.twin(batch(0, 0)))
        twin = copy.deepcopy(model)
        assert {type(param) for param in twin.parameters()} == {nn.Parameter}
        close(twin.state_dict(), expected)
        close(torch.from_numpy(model.first.weight.detach().numpy()), expected["first.weight"])
        close(model.last.weight.full_tensor()[3:, ::2], expected["last.weight"][3:, ::2])
    dist.barrier()
    twins.train(2).check()
    assert all(param.shard.whole is None for param in model.parameters() if is_divided(param))


@pytest.mark.parametrize(
    ("size", "shard", "is_nccl"), [(2, {}, True), (4, {"weight_ranks": 2}, False)], ids=str
)
def test_one_rank_saves_and_evaluates_while_the_others_wait(ranks, tmp_path, size, shard, is_nccl):
    ranks(size, *[on_simulated_nccl] * is_nccl, one_rank_reads, tmp_path, shard)


@torch.no_grad()
def _edits(model):
    torch.manual_seed(5)
    first, last = model.first.weight, model.last.weight
    nn.init.normal_(model.layers[0][0].weight, std=0.1)
    first.T[2:5].mul_(-1), last.data.add_(first.T, alpha=0.1)
    torch._foreach_mul_(list(model.parameters()), 0.9)
    torch.clamp(last, -0.1, 0.1, out=last)
    before = first.data
    first.data = first.data * 2
    model.layers[1][0].weight.data = model.layers[2][0].weight.data.clone()
    state = {name: value * 0.5 for name, value in model.layers[3].state_dict().items()}
    model.layers[3].load_state_dict(state)
    model.double().float().to("cpu")
    return before.clone(), [tensor.sum() for tensor in torch._foreach_abs([first, last])]


def all_ranks_edit():
    twins = divided_twins().train(1)
    with without_lone_reads():
        close(_edits(twins.model), _edits(twins.twin))
        held = [param for param in twins.model.parameters() if is_divided(param)]
        assert len(held) == 12 and sum(param.shard.whole is not None for param in held) <= 2
        twins.start = flat(twins.twin.parameters())
        close(flat(twins.model.parameters()), twins.start)
    twins.train(2).check()


@pytest.mark.parametrize("is_nccl", [False, True])
def test_edits_go_to_the_owners(ranks, is_nccl):
    ranks(2, *[on_simulated_nccl] * is_nccl, all_ranks_edit)


def one_rank_edits(folder):
    twins = divided_twins().train(1)
    weight = twins.model.layers[2][0].weight
    if rank() == 0:
        kept, weight.data = weight.data, torch.zeros(41, 61)
        assert not weight.any() and kept.any()
        weight.data = kept
    twins.train(1).check()

    with torch.no_grad():
        weight[-1, -1] += rank()
    twins.backward()
    for call in (twins.opt.step, lambda: so.save(folder, twins.model, twins.opt)):
        with pytest.raises(RuntimeError, match="differs among ranks"):
            call()


def test_an_edit_on_one_rank_is_its_own_until_it_is_undone_or_refused(ranks, tmp_path):
    ranks(2, one_rank_edits, tmp_path)


def edits_in_gathered():
    twins = divided_twins().train(1)
    model, twin = twins.model, twins.twin
    with so.gathered(model), torch.no_grad():
        assert type(model.first.weight.data) is torch.Tensor
        for each in (model, twin) if rank() == 1 else (twin,):
            each.first.weight.detach().numpy()[0] = 0.25
            each.last.bias.fill_(0.5)
        model.last.weight[1] = rank()
        twin.last.weight[1] = 0
    with so.gathered(model.last.weight, modifier_rank=2), torch.no_grad():
        model.last.weight[2] = rank() / 8
        twin.last.weight[2] = 0.25
    with pytest.raises(KeyError), so.gathered(model), torch.no_grad():
        model.first.weight.zero_(), model.first.bias.zero_()
        raise KeyError
    twins.start = flat(twin.parameters())
    close(flat(model.parameters()), twins.start)
    twins.opt.param_groups[0]["ema_decay"] = 0.5  # The step makes a new plan in the block.
    with so.gathered(model):
        alias = model.first.weight.detach()
        twins.train(2)
        close(alias, twin.first.weight.detach())
    twins.train(1).check()


def test_in_gathered_one_rank_edits_for_all_and_training_goes_on(ranks):
    ranks(3, edits_in_gathered)


class _Kernel(torch.autograd.Function):
    """Reads weights through their addresses, as a grouped product in Triton does."""

    @staticmethod
    def forward(context, *weights):
        addresses = [weight.data_ptr() + 4 * 700 for weight in weights]
        litter = [torch.zeros(size) for size in (1024, 2560) * 10]  # It would take freed memory.
        return (
            torch.tensor([ctypes.c_float.from_address(at).value for at in addresses]) + litter[0][0]
        )


def addresses():
    twins = divided_twins()
    model, weights = twins.model, [p for p in twins.model.parameters() if is_divided(p)]
    matrices = (param for param in twins.twin.parameters() if param.ndim == 2)
    assert _Kernel.apply(*weights).tolist() == [each.flatten()[700].item() for each in matrices]
    assert all(weight.shard.whole is None for weight in weights)
    assert len({weight.data_ptr() for weight in weights}) == len(weights)
    assert model.first.weight.detach().data_ptr() == model.first.weight.data_ptr()
    with torch.autocast("cpu"):
        snapshot = model.first.weight.detach().to(torch.bfloat16)
    expected = twins.twin.first.weight.detach().to(torch.bfloat16)
    twins.train(1).check()
    assert all(weight.shard.whole is None for weight in weights) and torch.equal(snapshot, expected)


def test_addresses_are_real_and_a_cast_does_not_follow_its_weight(ranks):
    ranks(2, addresses)


@torch.no_grad()
def _follow(teacher, student):
    teacher.load_state_dict(student.state_dict())
    for ours_, theirs in zip(teacher.parameters(), student.parameters(), strict=True):
        ours_.mul_(0.5).lerp_(theirs, 0.25)
        ours_.data, theirs.data = theirs.data, ours_.data
    return flat(teacher.parameters()), flat(student.parameters())


def two_models():
    teacher, twins = (
        so.prepare(Deep(), sharding(3)),
        divided_twins(shard={"prefetch_mb": 9}).train(1),
    )
    close(_follow(teacher, twins.model), _follow(Deep(), twins.twin))
    twins.start = flat(twins.twin.parameters())
    twins.train(1).check()
    teacher.first.weight.data = twins.model.first.weight.data
    with pytest.raises(RuntimeError, match="cannot make two weights share memory"):
        twins.train(1)


def test_weights_are_edited_from_other_divided_weights(ranks):
    ranks(2, two_models)


def unfrozen_edited_and_sent():
    model = Deep()
    model.first.requires_grad_(False)
    twins = divided_twins(model).train(1)
    for each in (model, twins.twin):
        each.first.requires_grad_()
    twins.backward()
    for each in (model, twins.twin):
        each.first.weight.data.mul_(0.5)
    twins.step(), twins.check()
    sending, received = dist.isend(model.last.weight.data, 1 - rank()), torch.empty(13, 61)
    dist.recv(received, 1 - rank()), sending.wait()
    close(received, twins.twin.last.weight.detach())


def test_a_weight_may_be_unfrozen_edited_and_sent_to_another_rank(ranks):
    ranks(2, unfrozen_edited_and_sent)


def _build(stage, **options):
    model = Deep().bfloat16()
    model.layers[0].requires_grad_(False)
    precision = so.Precision("int8", "bf16")
    return model, ours(model, lr=0.01, precision=precision, sharding=sharding(stage, **options))


def _train(model, opt, steps):
    for step in steps:
        plain_loss(model, batch(step, rank()), rank()).backward()
        opt.step(), opt.zero_grad()
    return flat(model.parameters()), whole_state(opt)["state"]


def resumes(folder):
    expected = _train(*_build(3), range(4))
    for number, (saving, loading) in enumerate([(3, 2), (2, 3), (3, 3)]):
        model, opt = _build(saving)
        _train(model, opt, range(2))
        so.save(folder / str(number), model, opt)
        weights, share = copy.deepcopy((model.state_dict(), opt.local_state_dict()))
        model, opt = _build(loading)
        nn.init.zeros_(model.layers[0][0].weight)
        with so.gathered(model if number == 2 else []):
            so.load(folder / str(number), model, opt)
        assert_same_bits(_train(model, opt, range(2, 4)), expected)
        model, opt = _build(loading)
        model.load_state_dict(weights)
        if saving != loading:
            with pytest.raises(ValueError, match="divided by stage 3 in only one"):
                opt.load_state_dict(share)
    opt.load_state_dict(share)
    assert_same_bits(_train(model, opt, range(2, 4)), expected)


def test_checkpoints_move_between_stages_with_their_bits(ranks, tmp_path):
    ranks(2, resumes, tmp_path)
