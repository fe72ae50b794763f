"""Buckets, at sizes that no test can start."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sharded_optim as so
from benchmarks.scale import MODELS, ONE_CARD
from benchmarks.simulation import Case, Rates, simulate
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
        window = BucketWindow(layout.window(begin, begin + width), grads, rows, False)
        window.pack(rows, range(first, end))
        window.pack(rows, range(first, end), adds=True)
        assert torch.equal(rows, 2 * expected)
        rows = shards[:, begin : begin + width].clone()
        for gap in window.padding(rows):
            gap -= 1
        assert rows.count_nonzero() == rows.numel() and set(rows[rows < 1].tolist()) <= {-1}
        assert torch.equal(rows.clamp(min=0), shards[:, begin : begin + width])


@pytest.mark.parametrize("world", [8, 512])
def test_llama_70b_is_cut_evenly_into_few_collectives_with_little_waiting(world):
    counts = simulate(Case(MODELS["70B"], world, so.Sharding(2)), Rates())
    assert counts.collectives <= 1000 and 0 <= counts.padding < 0.01
    assert counts.idle < 0.11  # Nearly all of that is the gather of the new weights.
    # Within a node, gradients and weights travel in bf16. Sums cross nodes in fp32.
    assert counts.sent["node"] == pytest.approx(4 * counts.parameters * 7 / 8, rel=0.01)
    assert counts.sent["card"] <= (world > 8) * 6 * counts.parameters * (world - 1) / world / 8


@pytest.mark.parametrize("checkpointing", [False, True])
def test_streamed_weights_cross_the_bus_once_a_pass_beside_the_update(checkpointing):
    llama = MODELS["8B"]
    counts = simulate(Case(llama, 1, so.Sharding(3), 32768, 1, checkpointing, True), ONE_CARD)
    table = llama.vocabulary * llama.dim  # Backward needs no embedding, and still has the head.
    assert counts.sent["up"] <= 4 * (counts.parameters - table)
    assert counts.sent["down"] == 2 * counts.parameters and counts.idle < 0.15
