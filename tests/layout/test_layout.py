"""Buckets, at sizes that no test can start."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sharded_optim as so
from benchmarks import scale
from sharded_optim.gradients.exchange import BucketWindow
from sharded_optim.layout.buckets import lay_out


@given(
    numels=st.lists(st.integers(0, 9000), min_size=1, max_size=5),
    world=st.integers(1, 12),
    width=st.sampled_from([256, 512, 4096]),
    data=st.data(),
)
def test_windows_and_fragments_hold_each_ranks_part_of_the_bucket(numels, world, width, data):
    layout, grads = lay_out(numels, world), [torch.rand(n + 1)[1:] + 1 for n in numels]
    bucket = torch.zeros(layout.size)
    for offset, grad in zip(layout.offsets, grads, strict=True):
        bucket[offset : offset + len(grad)] = grad
    shards = bucket.view(world, -1)
    for shard, fragments in zip(shards, layout.shards, strict=True):
        assert sum(f.stop - f.start for f in fragments) == shard.count_nonzero()
        assert all(
            torch.equal(shard[f.in_shard], grads[f.member][f.start : f.stop]) for f in fragments
        )
    first, end = sorted(data.draw(st.integers(0, world)) for _ in range(2))
    for begin in range(0, layout.shard_size, width):
        expected = shards[first:end, begin : begin + width]
        rows = torch.zeros(expected.shape)
        window = BucketWindow(
            layout.window(begin, begin + width), grads, layout.shard_size, rows, False
        )
        window.pack(rows, range(first, end))
        window.pack(rows, range(first, end), adds=True)
        assert torch.equal(rows, 2 * expected)


@pytest.mark.parametrize("world", [8, 512])
def test_llama_70b_is_cut_evenly_into_few_collectives_that_backward_does_not_wait_for(world):
    llama = scale.MODELS["70B"]
    counts = scale.count(llama, world, scale.Rates(), so.Sharding(2))
    assert counts.collectives <= 1000 and counts.waited_for == 0 and 0 <= counts.waste < 0.01
    # Sums travel in fp32 and weights in bf16.
    minimum = 6 * sum(map(math.prod, llama.shapes().values())) * (world - 1) / world
    assert minimum <= counts.sent < 1.01 * minimum
