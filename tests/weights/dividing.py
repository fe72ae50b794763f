"""A model deep enough for weights to come and go, and ways to see how they came."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from sharded_optim.weights import fetcher, is_divided
from sharded_optim.weights.transport import Transport
from tests.training import Twins

# Two of `Deep`'s matrices are fetched ahead.
FEW = {"prefetch_mb": 0.02}


class Deep(nn.Module):
    def __init__(self, activation=nn.Tanh):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(13, 61), nn.Linear(61, 13)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(61, 41), activation(), nn.Linear(41, 61)) for _ in range(5)
        )

    def forward(self, x, skipped=(), run=lambda layer, x: layer(x)):
        x = self.first(x)
        for number, layer in enumerate(self.layers):
            if number not in skipped:
                x = x + run(layer, x)
        return self.last(x)


def divided_twins(model=None, shard=None, **options):
    twins = Twins(3, model or Deep(), shard=FEW | (shard or {}), **options)
    assert any(map(is_divided, twins.model.parameters()))
    return twins


@contextmanager
def counting(method):
    """Yields the mock of one of the transport's methods, which goes on working."""
    real = getattr(Transport, method)
    with mock.patch.object(Transport, method, autospec=True, side_effect=real) as calls:
        yield calls


def without_lone_reads():
    """Ranks wait for each other however busy the machine is, so a rank that is left alone hangs."""
    return mock.patch.multiple(fetcher, _PATIENCE_SECONDS=300, _PATIENCE_AFTER_BACKWARD=300)
