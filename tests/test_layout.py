"""Buckets, at sizes that no test can start."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import scale
from benchmarks.common import Llama
from sharded_optim.layout.buckets import lay_out
from sharded_optim.sharding.exchange import _Window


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
        window = _Window(layout.window(begin, begin + width), grads, layout.shard_size)
        window.pack(rows, range(first, end))
        window.pack(rows, range(first, end), adds=True)
        assert torch.equal(rows, 2 * expected)


@pytest.mark.parametrize("world", [8, 1024])
def test_two_layers_of_llama_70b_are_even_and_send_little_more_than_they_must(world):
    counts = scale.count(Llama(8192, 28672, 2, 64, 8), world)
    assert 0 <= counts.padding < 0.01 and 0 <= counts.imbalance < 0.01
    assert counts.minimum <= counts.sent < 1.02 * counts.minimum
