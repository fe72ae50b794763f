"""Each scenario through each front end at each of its stages, against one process."""

import math
from dataclasses import replace

import pytest
import torch

from tests.front_ends import (
    accelerate_driver,
    initialize_driver,
    lightning_driver,
    train_driver,
    trainer_driver,
)
from tests.front_ends.llama import SEQUENCES, write_model
from tests.front_ends.oracle import one_process
from tests.front_ends.scenarios import SCENARIOS, STEPS, STEPS_IN_AN_EPOCH, Job
from tests.front_ends.witness import batches_of, run_watched

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the scripts are for CPU ranks")

DRIVERS = {
    "initialize": initialize_driver,
    "trainer": trainer_driver,
    "accelerate": accelerate_driver,
    "lightning": lightning_driver,
    "train": train_driver,
}
AUTOCAST_FP16 = "accelerate", "lightning"  # The others cast the weights.
SET_UPS = [(name, stage) for name in DRIVERS for stage in range(4)]
# As a share of a loss or a norm, and of the distance that a tensor has moved. Rounding gives up to
# 2.5e-6 of that distance in fp32, and about twice the type's epsilon at most in 16 bits.
TOLERANCES = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def cases():
    """A front end resumes each scenario on 3 ranks at some stages, and on 1 at the others."""
    for front_end, stage in SET_UPS:
        for number, scenario in enumerate(SCENARIOS):
            if front_end == "train" and scenario.frozen:
                continue  # It freezes only the base of an adapter.
            if scenario.has_weights_in_files and stage < 3:
                continue
            world = 3 if (stage + number) % 2 else 1
            name = f"{front_end}-stage{stage}-{scenario.name}-2to{world}"
            yield pytest.param(front_end, stage, scenario, world, id=name)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    write_model(folder)
    return folder


def assert_same_reports(results, expected, tolerance):
    """`results` has each rank's, and `expected` the oracle's steps."""
    reports = torch.tensor([result.steps for result in results], dtype=torch.float64)
    losses, norms, rates = reports.unbind(-1)
    their_losses, their_norms, their_rates = map(list, zip(*expected, strict=True))
    assert losses.mean(0).tolist() == pytest.approx(their_losses, rel=tolerance)
    for norm, rate in zip(norms.nan_to_num(math.nan, math.nan), rates, strict=True):
        assert norm.tolist() == pytest.approx(their_norms, rel=tolerance, nan_ok=True)
        assert rate.tolist() == pytest.approx(their_rates, rel=1e-12)


def assert_same_weights(results, expected, start, tolerance):
    """A frozen tensor has moved no distance, so it must keep its bits."""
    first, *others = results
    for other in others:
        torch.testing.assert_close(other.weights, first.weights, rtol=0, atol=0)
    assert first.weights.keys() == expected.weights.keys()
    masters = first.masters or first.weights
    for name, theirs in expected.masters.items():
        weight, master = first.weights[name], masters[name]
        assert (weight.dtype, master.dtype) == (expected.weights[name].dtype, torch.float32)
        error, moved = (master - theirs).norm().item(), (theirs - start[name]).norm().item()
        assert error <= tolerance * moved, f"{name} is off by {error:.1e}, and moved {moved:.1e}"
        nearest = master.to(weight.dtype)  # A master midway between two values may take either.
        assert torch.equal((weight - master).abs(), (nearest - master).abs()), f"{name} is stale"


def assert_scale_halves_after_each_bad_step(passes, job, first_factor):
    scenario = job.scenario
    factors = [each.loss_factor / first_factor for each in passes[:: scenario.micro_batches]]
    halvings = [sum(bad < step for bad in scenario.bad_steps) for step in range(STEPS)]
    assert first_factor > 2, "the loss is not scaled"
    assert factors == pytest.approx([0.5**n for n in halvings[job.first_step :]], rel=1e-5)


@pytest.mark.sampled(2, at_most=18)
@pytest.mark.parametrize(("front_end", "stage", "scenario", "later_world"), list(cases()))
def test_equals_one_process_through_a_resume_on_other_ranks(
    ranks, model_folder, tmp_path, front_end, stage, scenario, later_world
):
    run, job = DRIVERS[front_end].run, Job(scenario, stage, model_folder, tmp_path)
    results, passes = zip(*ranks(2, run_watched, run, job), strict=True)

    # Each front end has its own order, so the oracle takes the batches that the model has seen.
    batches = batches_of(passes, scenario.micro_batches)
    assert len(batches) == STEPS
    for epoch in (batches[:STEPS_IN_AN_EPOCH], batches[STEPS_IN_AN_EPOCH:]):
        assert sorted(torch.cat(epoch).tolist()) == sorted(SEQUENCES.tolist())
    has_scale, first_factor = scenario.dtype == torch.float16, passes[0][0].loss_factor
    autocasts = has_scale and front_end in AUTOCAST_FP16
    start, expected = one_process(scenario, model_folder, batches, results[0].drawn, autocasts)
    if scenario.clip:
        assert not any(step.norm < 2 * scenario.clip for step in expected.steps), "it hardly bites"

    def check(job, results, passes):
        seen = batches_of(passes, scenario.micro_batches)
        torch.testing.assert_close(seen, batches[job.first_step :], rtol=0, atol=0)
        assert_same_reports(results, expected.steps[job.first_step :], TOLERANCES[scenario.dtype])
        assert_same_weights(results, expected, start, TOLERANCES[scenario.dtype])
        if has_scale:
            for own in passes:
                assert_scale_halves_after_each_bad_step(own, job, first_factor)

    check(job, results, passes)
    resumed = replace(job, resumes=True)
    check(resumed, *zip(*ranks(later_world, run_watched, run, resumed), strict=True))


@pytest.mark.parametrize(("front_end", "stage"), SET_UPS)
def test_each_rank_writes_a_part_of_the_checkpoint(ranks, model_folder, tmp_path, front_end, stage):
    ranks(2, DRIVERS[front_end].run, Job(SCENARIOS[0], stage, model_folder, tmp_path))
    sizes = {file: file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()}
    manifests = [file for file in sizes if file.name == "manifest.json"]
    assert manifests, f"there is no checkpoint in parts, only {sorted(f.name for f in sizes)}"

    # Of the weights and two moments, a rank writes about half.
    weights = (model_folder / "model.safetensors").stat().st_size
    for manifest in manifests:
        parts = [sizes.pop(file) / weights for file in manifest.parent.glob("*.data")]
        assert len(parts) == 2 and all(0.9 < part < 2.2 for part in parts), parts
    # A framework's own files may have the whole weights, but not the moments too.
    assert not [file.name for file, size in sizes.items() if size > 1.5 * weights]
