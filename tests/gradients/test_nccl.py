"""The code that runs on NCCL, with real data on gloo ranks and simulated streams."""

import copy
import time
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import sharded_optim as so
from sharded_optim._torch import process_groups
from sharded_optim.gradients import gloo, launch_gates, nccl
from sharded_optim.layout import buckets
from sharded_optim.sharding import channels, interface
from sharded_optim.sharding.communicator import Communicator
from tests.gradients import test_gradients
from tests.ranks import RankPool
from tests.sharding import test_splits
from tests.simulated_nccl import ComputeStream, on_simulated_nccl, simulated_nccl
from tests.splitting import SplitTwins
from tests.training import (
    STAGES,
    Net,
    Twins,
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

PATHS = ["gloo", "simulated", pytest.param("nccl", marks=pytest.mark.gpu)]


def run_on(path, ranks, size, function, *args):
    if path == "simulated":
        return ranks(size, on_simulated_nccl, function, *args)
    return ranks(size, function, *args, backend=path)


@pytest.mark.parametrize(("size", "stage"), [(2, 0), (2, 1), (2, 2), (3, 0), (3, 2)])
@pytest.mark.parametrize("scenario", test_gradients.SCENARIOS)
def test_equals_one_process(ranks, scenario, size, stage):
    ranks(size, on_simulated_nccl, scenario, stage)


@pytest.mark.parametrize("layout", [(4, "tp", 2, 1), (4, "megatron", 2, 2)], ids=str)
def test_split_models(ranks, layout):
    ranks(layout[0], on_simulated_nccl, test_splits.clipping_and_accumulation, *layout[1:])


@pytest.mark.parametrize("stage", STAGES)
def test_16_bit_gradients_are_summed_in_fp32(ranks, stage):
    case = torch.bfloat16, (1.0, 2**-9, 2**-10), None
    ranks(3, on_simulated_nccl, test_gradients.sixteen_bit_sums, stage, *case)


SIZES = (5000, 3, 12288, 700, *range(1, 12))  # With no gap, with a few, and with many.


def narrow_gradient(size, source, number):
    """Sums of these are exact in fp32, and not in bf16."""
    generator = torch.Generator().manual_seed(size + 100_000 * (source + 10 * number))
    return (torch.randint(-255, 256, (size,), generator=generator) * 8.0**-source).bfloat16()


def narrow_sums(machines, stage, ignored_wait=None, offload=None):
    """Two passes and a step. Returns whether that used the exact average, and the device."""
    params = [nn.Parameter(torch.zeros(size, dtype=torch.bfloat16)) for size in SIZES]
    shard = sharding(stage, bucket_mb=0.01, **({"whole_below": 1000} if stage == 3 else {}))
    poisoned = lambda _, nbytes, device: torch.full((nbytes,), 255, dtype=torch.uint8)  # noqa: E731
    with (
        simulated_nccl(0, ignored_wait, offload is not None, machines=machines) as link,
        mock.patch.object(nccl.NcclExchange, "_buffer", poisoned),
    ):
        opt = so.AdamW(params, betas=(0.0, 0.0), sharding=shard, offload=offload)
        link.launched.clear()
        passes = range(2 if stage > 1 else 1)  # Stage 1 accumulates in `.grad`, which rounds.
        for number in passes:
            gradients = [narrow_gradient(size, rank(), number) for size in SIZES]
            torch.autograd.backward(params, gradients)
        link.in_backward = link.bytes_by_collective()
        opt.step()
        state, buffers = whole_state(opt)["state"], opt._engine.gradients._sums._buffers.values()
    is_exact = all(sums is None or sums.isfinite().all() for sums in buffers)  # The padding too.
    for index, size in enumerate(SIZES):
        terms = [narrow_gradient(size, r, n).double() for r in range(world()) for n in passes]
        expected = (sum(terms) / world()).float()
        is_exact &= torch.allclose(state[index]["exp_avg"], expected, rtol=2e-7, atol=0)
    return is_exact, link


def narrow_traffic(machines, stage, offload=None):
    is_exact, link = narrow_sums(machines, stage, offload=offload)
    assert is_exact
    return link.in_backward["all_to_all_single"], link.in_backward["reduce_scatter"]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_16_bit_gradients_stay_so_within_a_node_and_only_their_sums_leave_it(ranks, stage):
    one_node, two_nodes, uneven, alone = (
        ranks(4, narrow_traffic, machines, stage)[0]
        for machines in ("aaaa", "aabb", "abbb", "abab")
    )
    nothing, in_fp32 = uneven
    assert nothing == 0 and alone == uneven
    assert one_node == (in_fp32 / 2, 0) and two_nodes == (in_fp32 / 2, in_fp32 / 2)


def test_sums_from_two_nodes_reach_the_host(ranks):
    ranks(4, narrow_traffic, "aabb", 2, so.Offload("cpu"))


def every_wait_across_nodes_is_needed():
    is_exact, link = narrow_sums("aabb", 2)
    waits = sorted(wait for wait in link.waits if wait[0] in ("nccl.py", "exchange.py"))
    assert is_exact and len(waits) == 5
    assert not [wait for wait in waits if narrow_sums("aabb", 2, wait)[0]]


def test_leaving_out_any_one_wait_across_nodes_changes_the_sums(ranks):
    ranks(4, every_wait_across_nodes_is_needed)


def final_weights(ignored_wait=None, **options):
    """Once with each way of gathering. Between steps the weights are used, or only copied."""
    results = []
    with simulated_nccl(0, ignored_wait, offloads="offload" in options) as link:
        for overlaps in (False, True):
            model = Net()
            shard = sharding(2, overlap_gather=overlaps)
            opt = ours(model, lr=0.01, skip_nonfinite=False, sharding=shard, **options)
            for step in range(2):
                plain_loss(model, batch(step, rank()), rank()).backward()
                opt.step(), opt.zero_grad()
            results.append(flat(copy.deepcopy(model).parameters()))
    return torch.cat(results), link.waits


def every_wait_is_needed():
    expected, waits = final_weights()
    assert expected.isfinite().all()
    assert {file for file, *_ in waits} == {"nccl.py", "exchange.py", "partition.py", "arrival.py"}
    needless = [wait for wait in sorted(waits) if torch.equal(final_weights(wait)[0], expected)]
    assert not needless and len(waits) == 8


def test_leaving_out_any_one_wait_changes_the_result(ranks):
    ranks(2, every_wait_is_needed)


def update_on_the_host():
    assert_same_bits(final_weights(offload=so.Offload("cpu"))[0], final_weights()[0])


def test_sums_reach_the_host_from_the_side_stream(ranks):
    ranks(2, update_on_the_host)


def buckets_in_another_order():
    with simulated_nccl():
        twins = Twins(1).train(1)
        if rank() == 1:
            twins.opt._engine.partition.forward_order.reverse()
        with pytest.raises(AssertionError, match="different orders"):
            twins.train(1)
        link = twins.opt._engine.everyone.link
        for queue in link.queues:
            queue.pending.clear()
            queue.done = queue.queued


def test_the_simulation_catches_a_different_launch_order(ranks):
    ranks(2, buckets_in_another_order)


def waits_during_backward(stage, overlap):
    with simulated_nccl() as link:
        twins = Twins(stage, shard={"overlap": overlap}).train(1)
        link.launched.clear(), link.compute.waited_for.clear()
        seen = []
        twins.model.first.weight.register_hook(
            lambda _: seen.append((len(link.launched), len(link.compute.waited_for)))
        )
        twins.backward()
        [(launches, waits)] = seen
        assert launches > 2 and waits == 0 and len(link.compute.waited_for) == 1


@pytest.mark.parametrize(("stage", "overlap"), [(0, True), (1, True), (2, True), (2, False)])
def test_backward_joins_the_side_stream_once_at_its_end(ranks, stage, overlap):
    ranks(2, waits_during_backward, stage, overlap)


class _SumsGradient(torch.autograd.Function):
    """Has a collective in backward, as SyncBatchNorm and a layer of experts do."""

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        dist.all_reduce(torch.ones(1, device=grad.device))
        return grad


def branch_beside_a_collective(stage, place):
    """The branch is the model's last layer, and only rank 0 takes it, at `place`."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(13, 96), *(nn.Linear(96, 96, bias=False) for _ in range(5)))
    twins = Twins(stage, model, shard={"bucket_mb": 0.04})

    def loss(layers, x, source):
        def branch(x, here):
            return layers[5](x) if here == place and source == 0 else x

        x = branch(layers[0](x), "before")
        x = _SumsGradient.apply(x) if layers is twins.model else x
        if place == "reentrant":
            x = checkpoint(branch, layers[1:5](x), place, use_reentrant=True)
        else:
            x = branch(layers[1:5](x), "after")
        return x.square().mean()

    with (
        mock.patch.object(gloo, "_PATIENCE_SECONDS", 0.05),
        mock.patch.object(launch_gates, "_PATIENCE_SECONDS", 0.05),
    ):
        twins.train(3, loss).check()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("place", ["before", "after", "reentrant"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_branch_beside_the_models_own_collective(ranks, stage, place, path):
    run_on(path, ranks, 2, branch_beside_a_collective, stage, place)


def without_gates():
    with (
        simulated_nccl() as link,
        mock.patch.object(launch_gates.LaunchGates, "release", lambda _, ready: ready),
        mock.patch.object(launch_gates, "_BATCHES", 1),
    ):
        with pytest.raises(AssertionError, match="different orders"):
            branch_beside_a_collective(2, "reentrant")
        for queue in link.queues:
            queue.pending.clear()
            queue.done = queue.queued


def test_the_simulation_catches_a_wrong_order_across_groups(tmp_path):
    pool = RankPool(2, "gloo", tmp_path)  # It is left with a round that never ended.
    try:
        pool.run(without_gates)
    finally:
        pool.close()


def launches_beside_a_collective():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(40, 40, bias=False) for _ in range(16)))
    with simulated_nccl() as link, mock.patch.object(launch_gates, "_PATIENCE_SECONDS", 60):
        opt, seen = ours(model, sharding=sharding(2, bucket_mb=0.007)), []
        for _ in range(3):
            link.launched.clear()
            hidden = model[0](batch(0, rank(), width=40))
            hidden.register_hook(lambda _: seen.append(len(link.launched)))
            model[8:](_SumsGradient.apply(model[1:8](hidden))).sum().backward()
            opt.step(), opt.zero_grad()
    return seen


def test_buckets_still_leave_during_a_pass_that_has_collectives(ranks):
    """Seven of eight batches have left when backward reaches the first layer."""
    assert ranks(2, launches_beside_a_collective) == [[14] * 3] * 2


def warmed_up(rule):
    sent, start = [], Communicator.start_messages

    def noting(comm, received, outgoing):
        sent.append({*received, *outgoing})
        return start(comm, received, outgoing)

    with simulated_nccl() as link, mock.patch.object(Communicator, "start_messages", noting):
        twins = under_rule(rule, Twins, 2)
        early, peers = list(link.launched), set().union(*sent)
        link.launched.clear(), sent.clear()
        under_rule(rule, twins.train, 2)
    largest = {name: max(n for its, _, n in early if its == name) for name, *_ in early}
    assert largest.keys() == {"all_reduce", "broadcast", "reduce_scatter", "all_gather"}
    assert min(largest.values()) >= 2 * twins.opt._engine.partition.bucket_bytes()
    assert set().union(*sent) <= peers
    return len(peers)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("rule", ["adamw", "muon", "lora-pro", "shard"])
def test_nccl_takes_its_buffers_when_the_optimizer_is_built(ranks, rule):
    assert (max(ranks(3, warmed_up, rule)) > 0) == (rule != "adamw")


def gradients_held_behind_an_unused_layer():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(40, 40, bias=False) for _ in range(5)))
    opt, held = ours(model, sharding=sharding(2)), []
    for layers in (model, model[:4]):
        hidden = layers[0](batch(0, rank(), width=40))
        hidden.register_hook(
            lambda _: held.append([type(p.grad) is torch.Tensor for p in model.parameters()])
        )
        layers[1:](hidden).sum().backward()
        opt.step()
        opt.zero_grad()
    assert held == [[False] * 5] * 2


def test_an_unused_layer_does_not_hold_back_the_other_buckets(ranks):
    ranks(2, gradients_held_behind_an_unused_layer)


def a_peer_that_is_slow():
    twins = Twins(2).train(1)
    if rank() == 1:
        twins.model.norm.weight.register_hook(lambda _: time.sleep(0.05))
        twins.model.last.bias.register_hook(lambda _: time.sleep(0.05))
    with mock.patch.object(gloo, "_PATIENCE_SECONDS", 0.001):
        for _ in range(2):
            twins.backward()
            twins.train(1)
    twins.check()


def test_windows_that_backward_did_not_wait_for_are_still_summed(ranks):
    ranks(3, a_peer_that_is_slow)


def uneven_numbers_of_passes(stage):
    """Rank 1 leaves out passes that the last steps had, and passes beyond those."""
    twins = Twins(stage)

    def on_rank_0(model, x, source):
        return plain_loss(model, x, source) if source == 0 else x.requires_grad_().sum()

    for pattern in ("aa", "aa", "a0", "00", "aa0", "a", "a0", "aaa"):
        for who in pattern:
            twins.backward(plain_loss if who == "a" else on_rank_0)
        twins.step()
        twins.zero_grad()
    twins.check()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("stage", [1, 2])
def test_a_rank_catches_up_with_the_passes_that_it_left_out(ranks, stage, path):
    run_on(path, ranks, 2, uneven_numbers_of_passes, stage)


def host_traffic(layout, tp, folder):
    """The gloo groups that an optimizer and a background save make, and a steady step's votes."""
    for pool in channels._pools.get(dist.group.WORLD, {}).values():
        pool.channels.clear()  # Or those of an earlier optimizer would be reused.
    with simulated_nccl():
        with mock.patch.object(
            process_groups, "new_gloo_group", wraps=process_groups.new_gloo_group
        ) as made:
            twins = SplitTwins(layout, tp, 2, clip=0.01).train(2, pieces=2)
            so.save(folder, twins.model, twins.opt, background=True).result()
        host = twins.opt._engine.everyone.host
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
            mock.patch.object(dist, "all_gather_object", side_effect=AssertionError),
        ):
            twins.train(1, pieces=2)
        votes = [call.args[0].numel() for call in all_reduce.mock_calls if host in call.args[1:]]
    return made.call_count, votes


def test_one_gloo_group_and_one_small_vote_for_each_pass_and_step(ranks, tmp_path):
    assert ranks(2, host_traffic, "", 1, tmp_path) == [(1, [6, 6, 6])] * 2


def test_a_split_model_needs_no_second_gloo_group(ranks, tmp_path):
    assert [made for made, _ in ranks(4, host_traffic, "tp", 2, tmp_path)] == [1] * 4


def an_edit_that_leaves_the_version_alone():
    twins = SplitTwins("tp", 2, 1).train(1)
    before = copy.deepcopy(twins.weights())
    twins.backward()
    if rank() == 3:
        torch._foreach_add_([twins.model.up.weight.grad], 0.5)
    with pytest.raises(RuntimeError, match=r"was changed after backward"):
        twins.opt.step()
    assert_same_bits(twins.weights(), before)
    twins.opt.zero_grad(), twins.oracle.zero_grad()
    twins.train(2).check()


@pytest.mark.parametrize("path", PATHS[1:])
def test_an_edited_dtensor_gradient_is_refused(ranks, path):
    run_on(path, ranks, 4, an_edit_that_leaves_the_version_alone)


def stage_0_bytes(reduce_dtype):
    with simulated_nccl() as link:
        param = nn.Parameter(torch.zeros(world() * 2560, dtype=torch.bfloat16))
        opt = so.AdamW([param], sharding=sharding(0, reduce_dtype=reduce_dtype))
        link.launched.clear()
        param.sum().backward()
        sent = link.bytes_by_collective()
        opt.step()
    assert sent == {"all_reduce": param.numel() * (reduce_dtype or torch.float32).itemsize}


@pytest.mark.parametrize("reduce_dtype", [None, torch.bfloat16])
def test_stage_0_is_one_all_reduce_of_the_gradients(ranks, reduce_dtype):
    ranks(3, stage_0_bytes, reduce_dtype)


class Backwards(nn.Module):
    """Its layers run in the opposite order to that in which they were made."""

    def __init__(self, is_reversed):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(40, 40) for _ in range(4))
        self.used = list(self.layers)[:: -1 if is_reversed else 1]

    def forward(self, x):
        return nn.Sequential(*self.used)(x)


def order_of_gathers(is_reversed, overlap):
    with simulated_nccl() as link:
        model = Backwards(is_reversed)
        groups = [{"params": [p for p in model.parameters() if p.ndim == n]} for n in (2, 1)]
        opt = so.AdamW(groups, sharding=sharding(1, overlap=overlap))
        model(batch(0, rank(), width=40)).sum().backward()
        link.launched.clear()
        opt.step()
    gathered = [range(at, at + size) for name, at, size in link.launched if name == "all_gather"]

    def turn(param):
        return next(n for n, span in enumerate(gathered) if param.data_ptr() in span)

    turns = [turn(layer.weight) for layer in model.used]
    assert turns == sorted(set(turns)) and turn(model.used[0].bias) < turns[1]


@pytest.mark.parametrize(("is_reversed", "overlap"), [(False, False), (False, True), (True, True)])
def test_weights_are_gathered_in_the_order_of_the_forward_pass(ranks, is_reversed, overlap):
    ranks(2, order_of_gathers, is_reversed, overlap)


def each_stream_waits():
    with simulated_nccl() as link:
        model = Net()
        opt = ours(model, sharding=sharding(1, overlap_gather=True))
        plain_loss(model, batch(0, rank()), 0).backward()
        opt.step()
        for _ in range(2):
            with link.using(ComputeStream(link)) as stream:
                assert model.first.weight.sum().isfinite() and stream.waited_for


def test_every_stream_that_uses_a_weight_waits_for_its_gather(ranks):
    ranks(2, each_stream_waits)


def compiled_as_one_graph(first_compiled_step, by_layer):
    torch.compiler.reset()
    graphs = []

    def count(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(13, 13), nn.Tanh()) for _ in range(12)))
    twins = Twins(2, model, shard={"overlap_gather": True}).train(first_compiled_step)
    forward = torch.compile(lambda layer, x: layer(x), backend=count, fullgraph=True)

    def loss(model, x, source):
        x = x.requires_grad_()
        for layer in model if by_layer else [model]:
            x = forward(layer, x) if model is twins.model else layer(x)
        return x.square().mean()

    twins.train(4, loss).check()
    assert len(graphs) == 1
    torch.compiler.reset()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("first_compiled_step", "by_layer"), [(0, True), (2, False), (2, True)])
def test_overlap_gather_under_a_full_graph(ranks, first_compiled_step, by_layer, path):
    run_on(path, ranks, 2, compiled_as_one_graph, first_compiled_step, by_layer)


def bucket_counts(bucket_mb):
    params = [nn.Parameter(torch.zeros(2**18, device=device())) for _ in range(4)]
    with mock.patch.object(buckets, "_DEFAULT_BYTES", 2**19):
        opt = so.AdamW(params, sharding=so.Sharding(bucket_mb=bucket_mb))
    return len(opt._engine.partition.buckets)


def test_only_the_default_bucket_size_grows_and_only_on_nccl(ranks):
    assert ranks(2, on_simulated_nccl, bucket_counts, None) == [2, 2]
    assert ranks(2, on_simulated_nccl, bucket_counts, 0.5) == [4, 4]
    assert ranks(2, bucket_counts, None) == [4, 4]


@contextmanager
def cluster(monkeypatch, backend="cuda:nccl"):
    """A node with two networks, of which the second reaches the others."""
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    cards = {"lo": "127.0.0.1", "docker0": "192.0.2.1", "eth1": "198.51.100.7"}
    listed = {name: [SimpleNamespace(address=address)] for name, address in cards.items()}
    with (
        mock.patch.object(dist, "get_backend_config", return_value=backend),
        mock.patch("psutil.net_if_addrs", return_value=listed),
        mock.patch.object(interface, "_address_towards", return_value=cards["eth1"]),
    ):
        yield


@pytest.mark.parametrize(
    ("own", "others", "backend", "expected"),
    [
        ("198.51.100.7", "198.51.100.8", "cuda:nccl", "eth1"),
        ("127.0.0.1", "198.51.100.8", "cuda:nccl", "eth1"),
        ("127.0.0.1", "127.0.0.1", "cuda:nccl", "lo"),
        ("198.51.100.7", "198.51.100.8", "cpu:gloo,cuda:nccl", None),
        (None, None, "cuda:nccl", None),
    ],
)
def test_gloo_binds_where_the_store_is_reached(monkeypatch, own, others, backend, expected):
    environment = interface.os.environ
    with cluster(monkeypatch, backend), interface.gloo_reaching(own, [own, others]):
        assert environment.get("GLOO_SOCKET_IFNAME") == expected
    assert "GLOO_SOCKET_IFNAME" not in environment


@pytest.mark.parametrize("chosen", [None, "ib0"])
def test_a_failure_to_connect_names_the_variable(monkeypatch, chosen):
    with (
        cluster(monkeypatch),
        mock.patch.dict("os.environ", {"GLOO_SOCKET_IFNAME": chosen}) if chosen else nullcontext(),
    ):
        message = rf"tried on {chosen or 'eth1'}\. Set GLOO_SOCKET_IFNAME.*refused"
        with (
            pytest.raises(RuntimeError, match=message),
            interface.gloo_reaching("198.51.100.7", ["198.51.100.7"]),
        ):
            raise RuntimeError("refused")


def test_the_store_is_found_under_its_prefixes():
    store = dist.PrefixStore("a", dist.PrefixStore("b", dist.TCPStore("127.0.0.1", 0, 1, True)))
    assert interface.address_towards_store(store) == "127.0.0.1"
    assert interface.address_towards_store(dist.HashStore()) is None
