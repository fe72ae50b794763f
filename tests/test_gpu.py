"""The scenarios again on GPUs and NCCL. The kernel tests use a GPU whenever there is one."""

import pytest
import test_gradients
import test_parameters
import test_scaler
import test_state_dict
import torch
from training import (
    RULES,
    STAGES,
    Net,
    Twins,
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


def require_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs")


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("scenario", [case for module in MODULES for case in module.SCENARIOS])
@pytest.mark.parametrize("rule", RULES)
def test_scenario_on_nccl(ranks, rule, scenario, size, stage):
    require_gpus(size)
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
@pytest.mark.parametrize("rule", RULES)
def test_a_step_never_waits_for_the_device(ranks, rule, size):
    require_gpus(size)
    ranks(size, under_rule, rule, steps_without_waiting, backend="nccl")


def on_a_side_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        Twins(2).train(5).check()


def test_training_on_a_side_stream(ranks):
    ranks(min(2, torch.cuda.device_count()), on_a_side_stream, backend="nccl")
