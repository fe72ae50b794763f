"""Weights that arrive during the next forward pass."""

import copy
import io
from unittest import mock

import pytest
import torch
from torch import nn

import sharded_optim as so
from sharded_optim.sharding.communicator import Communicator
from tests.training import Net, assert_same_bits, batch, device, ours, plain_loss, rank, sharding

BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]


def slowest_gathers():
    """Others' parts are NaN until somebody waits for them."""
    start_gather = Communicator.start_gather

    def start(comm, flat, **options):
        arriving = flat.clone()
        works = start_gather(comm, arriving, **options)
        for owner, part in enumerate(flat.chunk(comm.world)):
            if owner != comm.rank:
                part.fill_(torch.nan)
        return [
            mock.Mock(wait=lambda: ([works.pop().wait() for _ in works[:]], flat.copy_(arriving)))
        ]

    return mock.patch.object(Communicator, "start_gather", start)


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def train(overlaps, compiles, folder):
    """After each step the weights are read or written in another way."""
    model, seen = Net().to(device()), []
    opt = ours(model, lr=0.01, sharding=sharding(2, overlap_gather=overlaps))
    forward = torch.compile(model, backend="aot_eager") if compiles else model
    uses = [
        lambda: [],
        lambda: [value.clone() for value in model.state_dict().values()],
        lambda: [param.data.clone() for param in model.parameters()],
        lambda: torch._foreach_mul(list(model.parameters()), 2),
        lambda: list(copy.deepcopy(model).parameters()),
        lambda: saved_and_loaded(list(model.parameters())),
        lambda: model.load_state_dict(Net(seed=1).state_dict()).missing_keys,
        lambda: [so.save(folder, model, opt), so.load(folder, model, opt)],
        lambda: [opt.step()],
        lambda: [ours(model).state_bytes(), *(param.clone() for param in model.parameters())],
    ]
    for step, use in enumerate(uses[:1] * 3 + uses[1:2] if compiles else uses):
        loss = plain_loss(forward, batch(step, rank()), 0)
        loss.backward()
        opt.step(), opt.zero_grad(), model.zero_grad()
        assert compiles or all(
            (type(p) is not nn.Parameter) == overlaps for p in model.parameters()
        )
        seen.append((loss, use()))
    return seen


def equals_waiting(compiles, folder):
    expected = train(False, compiles, folder)
    assert_same_bits(train(True, compiles, folder), expected)
    with slowest_gathers():
        assert_same_bits(train(True, compiles, folder), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("compiles", [False, True])
def test_overlap_changes_no_result(ranks, compiles, backend, tmp_path):
    ranks(2, equals_waiting, compiles, tmp_path, backend=backend)


def first_layer_waits_only_for_its_own():
    model = Net()
    opt = ours(model, sharding=sharding(1, overlap_gather=True))
    plain_loss(model, batch(0, rank()), 0).backward()
    opt.step()
    model.first(batch(1, 0))
    assert type(model.first.weight) is nn.Parameter is not type(model.last.weight)
    model(batch(1, 0))
    assert all(type(param) is nn.Parameter for param in model.parameters())


def test_a_layer_waits_only_for_its_own_bucket(ranks):
    ranks(2, first_layer_waits_only_for_its_own)
