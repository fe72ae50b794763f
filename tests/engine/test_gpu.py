"""The scenarios again, on one or two NCCL ranks, and the step in CUDA graphs."""

import pytest
import torch

import sharded_optim as so
from tests.engine import test_parameters
from tests.gradients import test_gradients
from tests.optimizers import test_scaler
from tests.state import test_state_dict
from tests.training import (
    PAIRLESS_RULES,
    STAGES,
    Net,
    Twins,
    assert_same_bits,
    batch,
    device,
    ours,
    plain_loss,
    rank,
    sharding,
    under_rule,
)

pytestmark = pytest.mark.gpu
MODULES = (test_gradients, test_parameters, test_state_dict, test_scaler)
SCENARIOS = [case for module in MODULES for case in module.SCENARIOS]
# Alone, a stage changes nothing. On two ranks the rules take turns at the stages.
CASES = [(rule, case, 1, 1) for rule in PAIRLESS_RULES for case in SCENARIOS] + [
    (PAIRLESS_RULES[(number + stage) % len(PAIRLESS_RULES)], case, 2, stage)
    for stage in STAGES
    for number, case in enumerate(SCENARIOS)
]


@pytest.mark.parametrize(("rule", "scenario", "size", "stage"), CASES)
def test_scenario_on_nccl(ranks, rule, scenario, size, stage):
    ranks(size, under_rule, rule, scenario, stage, backend="nccl")


def steps_without_waiting():
    model = Net().to(device(), torch.bfloat16)
    lr = torch.tensor(0.01, device=device())
    opt = ours(model, lr=lr, max_grad_norm=1.0, sharding=sharding(2))
    assert opt.backend == "triton"
    for step in range(3):
        plain_loss(model, batch(step, rank()), rank()).backward()
        torch.cuda.set_sync_debug_mode("error" if step else "default")
        try:
            opt.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        opt.zero_grad()
    assert opt.grad_norm.is_cuda and opt.skipped_steps == 0


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("rule", PAIRLESS_RULES)
def test_a_step_never_waits_for_the_device(ranks, rule, size):
    ranks(size, under_rule, rule, steps_without_waiting, backend="nccl")


def on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        Twins(2).train(5).check()


def test_training_on_a_side_stream(ranks):
    ranks(2, on_a_side_stream, backend="nccl")


def graph_twins():
    models = [Net().cuda() for _ in range(2)]
    rates = [torch.tensor(0.01, device="cuda") for _ in models]
    options = {"max_grad_norm": 0.1, "precision": so.Precision("int8", "fp32")}
    return [(m, ours(m, lr=lr, **options), lr) for m, lr in zip(models, rates, strict=True)]


def replays_equal_steps():
    """The whole training step is captured, so its gradients lie elsewhere than the warm-up's."""
    x = torch.empty(6, 13, device="cuda")

    def train(model, opt):
        opt.zero_grad()
        plain_loss(model, x, 0).backward()
        opt.step()

    (model, opt, lr), (twin, twin_opt, twin_lr) = graph_twins()
    x.copy_(batch(0, 0))
    train(twin, twin_opt)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(model, opt)
    with torch.cuda.graph(graph, stream=stream):
        train(model, opt)
    for step in range(1, 8):
        x.copy_(batch(step, 0) * (torch.inf if step == 2 else 1))
        for rate in (lr, twin_lr):
            rate.mul_(0.8)
        for each_model in (model, twin):
            each_model.gain.requires_grad_(step != 5)  # Makes that step rebuild its tables.
        graph.replay() if step not in (1, 4, 5) else train(model, opt)
        train(twin, twin_opt)
        assert_same_bits(list(model.parameters()), list(twin.parameters()))
    assert_same_bits(opt.state_dict()["state"], twin_opt.state_dict()["state"])
    assert opt.skipped_steps == twin_opt.skipped_steps == 1


@pytest.mark.parametrize("rule", PAIRLESS_RULES)
def test_replays_of_a_cuda_graph_equal_ordinary_steps(rule):
    under_rule(rule, replays_equal_steps)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_first_step_refuses_to_be_captured():
    model, opt, _ = graph_twins()[0]
    plain_loss(model, batch(0, 0).cuda(), 0).backward()
    with pytest.raises(RuntimeError, match="first take an ordinary step"):  # noqa: SIM117
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            opt.step()
    opt.step()
    assert opt.state[model.gain]["step"] == 1
