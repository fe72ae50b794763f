"""A model and data on which a framework's own DDP is the oracle for ours."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch import nn

from sharded_optim.gradients.gloo import GlooExchange
from tests.integrations.frameworks import error_of
from tests.training import assert_same_on_all_ranks, flat, rank

DATA = torch.randn(72, 13, generator=torch.Generator().manual_seed(1))
CLIP = 0.05  # Below every step's norm.
# fp32 sums in another order. A wrong clip, rate or average shows as 1e-2 and more.
ROUNDING = 2e-5


class Network(nn.Module):
    """Ranks build it with different weights, which a wrapper would make equal."""

    def __init__(self, seed=0, normalizes=True, by_rank=True):
        super().__init__()
        torch.manual_seed(10 * seed + rank() * by_rank)
        self.frozen = nn.Linear(13, 13).requires_grad_(False)
        self.first = nn.Linear(13, 40, bias=False)
        self.norm = nn.BatchNorm1d(40) if normalizes else nn.Identity()
        self.middle, self.tied = nn.Linear(40, 40), nn.Linear(40, 40)
        self.tied.weight = self.middle.weight
        self.last, self.rare, self.unused = (nn.Linear(40, 5) for _ in range(3))

    def forward(self, x):
        hidden = self.tied(self.middle(self.norm(self.first(self.frozen(x))).tanh()).tanh())
        output = self.last(hidden)
        if isinstance(self.norm, nn.BatchNorm1d) and x[0, 0] > 0.5:  # Ranks take other branches.
            output = output + self.rare(hidden)
        return (output.float() - x[:, :5].sin()).square().mean()


def adamw(model, kind=torch.optim.AdamW, **options):
    matrices, others = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
    return kind(groups, lr=1e-2, eps=1e-6, weight_decay=0.1, **options)


def snapshot(model):
    return flat(model.parameters()), flat([torch.zeros(1), *model.buffers()])


def assert_equal_runs(mine, theirs, tolerance=ROUNDING):
    """Each is a snapshot from before a run, one from after it, and the numbers that it logged."""
    (start, _), (weights, buffers), logged = theirs
    error = error_of(mine[1][0], weights, start)
    assert error < tolerance, error
    assert_same_on_all_ranks(mine[1][0])
    torch.testing.assert_close(mine[2], logged, rtol=10 * tolerance, atol=0)
    if rank() == 0:  # DDP hands them out before a forward pass, and we do after a step.
        torch.testing.assert_close(mine[1][1], buffers, rtol=0, atol=10 * tolerance)


@contextmanager
def counting_sends():
    """Of buckets of gradients."""
    with mock.patch.object(GlooExchange, "send", autospec=True, side_effect=GlooExchange.send) as m:
        yield m
