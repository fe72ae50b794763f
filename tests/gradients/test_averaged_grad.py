"""Stage 2's `.grad` gives torch's result, on one rank alone too, or an error that names it."""

import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import sharded_optim as so
from sharded_optim.engine import engine, stepper
from sharded_optim.gradients import peers, reducer
from tests.gradients.test_nccl import PATHS, run_on
from tests.simulated_nccl import on_simulated_nccl, simulated_nccl
from tests.training import Net, Twins, batch, device, flat, ours, plain_loss, rank, sharding, world


def assert_shows_the_average(twins):
    for mine, theirs in zip(twins.model.parameters(), twins.twin.parameters(), strict=True):
        torch.testing.assert_close(mine.grad.clone(), theirs.grad, rtol=1e-4, atol=1e-6)


def reads_while_the_others_go_on():
    twins = Twins(2)

    def clip():
        for model in (twins.model, twins.twin):
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    def barrier():
        dist.all_reduce(torch.ones(1, device=device()))

    sequels = (
        [barrier],
        [twins.backward],
        [clip, twins.backward],
        [lambda: twins.zero_grad(False), twins.backward],
        [lambda: twins.zero_grad(False)],
        [twins.zero_grad, twins.backward],
    )
    for sequel in sequels:
        twins.backward()
        if rank() == 0:
            time.sleep(0.1)
            with mock.patch.object(peers, "_PATIENCE_SECONDS", 0.01):
                assert_shows_the_average(twins)
        for action in sequel:
            action()
        twins.step()
        twins.zero_grad()
    twins.check()


@pytest.mark.sampled(1)
@pytest.mark.parametrize("path", PATHS)
def test_one_rank_reads_while_the_others_go_on(ranks, path):
    run_on(path, ranks, 3, reads_while_the_others_go_on)


def all_read_at_once():
    with simulated_nccl(), mock.patch.object(peers, "_PATIENCE_SECONDS", 60):
        twins = Twins(2)
        twins.backward()
        with mock.patch.object(peers.GradientPeers, "read_sums", side_effect=AssertionError):
            assert_shows_the_average(twins)


def test_on_nccl_ranks_that_read_together_use_a_collective(ranks):
    ranks(3, all_read_at_once)


def after_edit(make, edit):
    a, b = (nn.Parameter(torch.zeros(20, 20)) for _ in "ab")
    t, values = nn.Parameter(torch.tensor(1.0)), torch.arange(400.0).view(20, 20) / 400
    opt = make([a, b, t], lr=1.0)
    ((a * values).sum() + (b * 10 * values.T).sum() + 3 * t).backward()
    names = {"a": a, "b": b, "t": t, "torch": torch, "seen": [], "rank": rank()}
    exec(edit, names)
    opt.step()
    return flat([a, b, t]), names["seen"]


EDITS = [
    "a.grad.data, b.grad.data = b.grad.data, a.grad.data",
    "old = a.grad.data; a.grad.data = old * 5; seen.append(a.grad.sum()); a.grad.data = old",
    "alias = a.grad.detach(); alias.data = alias * 2; seen.append(alias.sum())",
    "torch._foreach_mul_([a.grad, a.grad], 0.5)",
    "torch._foreach_add_([a.grad, a.grad], 0.5)",
    "g = [a.grad, t.grad]; torch._foreach_addcmul_(g, g, g, torch.tensor([2.0, 3.0]))",
    "wide = a.grad.double(); rank or wide.abs_().mul_(2); seen.append(wide.norm() + wide.max())",
    "seen += torch._foreach_pow(2.0, [a.grad])",
    "seen.append(float(f'{t.grad:.3f}'))",
    "a.grad.zero_(); a.grad += 2; b.grad.zero_(); seen.append(b.grad.max())",
    "kept = a.grad; a.grad = None; b.grad *= 3; a.grad = kept; seen.append(a.grad.max())",
]


def rare_edits():
    for edit in EDITS:
        found, expected = (after_edit(make, edit) for make in (so.SGD, torch.optim.SGD))
        torch.testing.assert_close(found, expected, msg=lambda text, edit=edit: f"{edit}: {text}")


def test_rare_edits_give_torchs_update(ranks):
    ranks(2, rare_edits)


REFUSED = {
    "a.grad.set_(a.grad * 2)": "at stage 2, .grad cannot be given another shape or memory",
    "a.grad.t_()": "at stage 2, .grad cannot be given another shape or memory",
    "a.grad += torch.full((20, 20), float(rank))": "differently on each rank",
    "a.grad *= torch.eye(20).roll(rank, 0)": "differently on each rank",
    "a.grad[:3] += torch.tensor(float(rank))": "differently on each rank",
    "a.grad.clamp_(max=rank)": "differently on each rank",
    "a.grad /= torch.tensor(rank + 1)": "did so differently",
}


def refused_edits():
    for edit, message in REFUSED.items():
        with pytest.raises(RuntimeError, match=message):
            after_edit(so.SGD, edit)


def test_edits_that_would_be_lost_or_mixed_are_refused(ranks):
    ranks(2, refused_edits)


def penalty_through_grad():
    def run(model, sources):
        total = [torch.zeros_like(param) for param in model.parameters()]
        for source in sources:
            model.zero_grad()
            plain_loss(model, batch(0, source), source).backward(create_graph=True)
            sum(param.grad.square().sum() for param in model.parameters()).backward()
            torch._foreach_add_(total, [param.grad.detach() for param in model.parameters()])
        return flat(total) / len(sources)

    twins = Twins(2)
    torch.testing.assert_close(
        run(twins.model, [rank()]), run(twins.twin, range(world())), rtol=1e-4, atol=1e-6
    )


def test_a_pass_with_create_graph_keeps_the_graph_of_its_own_gradient(ranks):
    ranks(2, penalty_through_grad)


@contextmanager
def capturing():
    with (
        mock.patch.object(engine, "is_capturing", lambda _: True),
        mock.patch.object(reducer, "is_capturing", lambda _: True),
    ):
        yield


def what_a_captured_step_reads():
    """A graph keeps addresses. This takes those of a step, and looks at them after later passes."""
    twins = Twins(2).train(1)
    twins.backward()
    averages, run = twins.opt._engine.gradients._averages, stepper.Stepper.run
    with capturing(), mock.patch.object(stepper.Stepper, "run", autospec=True, wraps=run) as spy:
        twins.opt.step()
    collected, factors = spy.call_args.args[3], averages.factors
    assert collected.factors is not None, "a replay would ignore a later clip"
    for limit in (0.01, None):
        twins.zero_grad()
        twins.twin.load_state_dict(twins.model.state_dict())
        twins.backward()
        if limit:
            for model in (twins.model, twins.twin):
                nn.utils.clip_grad_norm_(model.parameters(), limit)
        norms = torch.stack([param.grad.norm() for param in twins.twin.parameters()]).double()
        found = collected.squares.sqrt() * factors / world()
        torch.testing.assert_close(found, norms, rtol=1e-4, atol=0)


def test_the_norm_and_the_factors_stay_where_a_graph_reads_them(ranks):
    ranks(2, on_simulated_nccl, what_a_captured_step_reads)


def replays_after_eager_passes():
    twins = Twins(2, clip=0.001).train(3)
    twins.backward()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        twins.opt.step()
    for limit in (None, 0.01, None):
        twins.zero_grad()
        twins.backward()
        for model in (twins.model, twins.twin) if limit else ():
            nn.utils.clip_grad_norm_(model.parameters(), limit)
        with mock.patch.object(twins.opt, "step", graph.replay):
            twins.step()
    twins.check()


@pytest.mark.gpu
def test_replays_of_a_stage_2_step_use_each_passs_norm(ranks):
    ranks(2, replays_after_eager_passes, backend="nccl")


def refused_capture(message, shard):
    model = Net()
    opt = ours(model, sharding=sharding(2, **shard))
    with capturing(), pytest.raises(RuntimeError, match=f"cannot capture a step with {message}"):
        opt.step()


def test_a_capture_that_would_leave_out_the_hosts_work_is_refused(ranks):
    ranks(2, refused_capture, "ranks that communicate by gloo", {})
    ranks(2, on_simulated_nccl, refused_capture, "overlap_gather", {"overlap_gather": True})


def a_replaced_optimizer_meets():
    twins = Twins(2).train(2)
    head = so.SGD(twins.model.last.parameters(), lr=0.1)
    plain_loss(twins.model, batch(0, rank()), rank()).backward()
    own = twins.model.first.weight.grad
    twins.opt.consolidate_state_dict()
    assert twins.model.first.weight.grad is own and type(own) is torch.Tensor
    head.step()


def test_a_replaced_optimizer_leaves_the_gradients_alone(ranks):
    ranks(2, a_replaced_optimizer_meets)


def clip_with_a_plain_gradient():
    twins, plain = Twins(2), nn.Parameter(torch.ones(3))
    twins.backward()
    norms = []
    for model in (twins.model, twins.twin):
        plain.grad = torch.ones(3)
        with mock.patch.object(peers.GradientPeers, "agree", side_effect=AssertionError):
            norms.append(nn.utils.clip_grad_norm_([plain, *model.parameters()], 0.01))
    torch.testing.assert_close(*norms)
    twins.step()
    twins.check()


def test_a_clip_over_averaged_and_plain_gradients_gathers_nothing(ranks):
    ranks(2, clip_with_a_plain_gradient)


def cast_on_one_rank():
    twins = Twins(2)
    twins.backward()
    if rank() == 0:
        for model in (twins.model, twins.twin):
            model.half()
        for mine, theirs in zip(twins.model.parameters(), twins.twin.parameters(), strict=True):
            torch.testing.assert_close(mine.grad, theirs.grad)
    dist.barrier()


def test_one_rank_may_cast_a_model_that_has_gradients(ranks):
    ranks(2, cast_on_one_rank)


def backward_in_compiled_code():
    twins = Twins(2)

    @torch.compile(backend="eager")
    def run_backward(x):
        plain_loss(twins.model, x, 0).backward()

    for step in range(2):
        run_backward(batch(step, rank()))
        for source in range(world()):
            (plain_loss(twins.twin, batch(step, source), 0) / world()).backward()
        twins.step()
        twins.zero_grad()
    twins.check()
    torch.compiler.reset()


def test_a_compiled_function_may_call_backward(ranks):
    ranks(2, backward_in_compiled_code)
