import json
import sys

import pytest

from tests.kernels.test_kernels import VARIANTS
from tests.launching import ROOT, finish, start

TARGETS = ["sm_80", "sm_90", "gfx942"]
COMMAND = [sys.executable, "-m", "tests.kernels.compile_kernels"]
# Instructions an element in the loop over full tiles, on sm_90.
BUDGETS = {"fp32-int8": 68, "bf16-int8-remainder8": 85, "bf16-fp8": 95}


@pytest.fixture(scope="module", params=["", pytest.param("--all", marks=pytest.mark.slow)])
def compilers(request):
    """All at once, since each takes one core."""
    pytest.importorskip("triton")
    jobs = {t: start([*COMMAND, t, request.param], ROOT, TRITON_INTERPRET="0") for t in TARGETS}
    yield jobs
    for job in jobs.values():
        job.kill()


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_compile_to_wide_accesses_and_intended_arithmetic_with_no_spills(compilers, target):
    results = json.loads(finish(compilers[target])[0])
    assert len(results) > len(VARIANTS) // 3
    sound = {"loads_are_wide": True, "stores_are_wide": True, "spilled_bytes": 0, "inexact": []}
    assert {name: kernel for name, kernel in results.items() if kernel != sound} == {}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.sampled(1, at_most=1)
def test_the_grouped_product_compiles_to_int8_matrix_units_with_no_spills(target):
    pytest.importorskip("triton")
    job = start([*COMMAND, "products", target], ROOT, TRITON_INTERPRET="0")
    results = json.loads(finish(job)[0])
    assert len(results) == 9
    for name, kernel in results.items():
        assert kernel == {"spilled_bytes": 0, "multiplies_int8": name.startswith("product")}, name


def test_kernels_with_8_bit_moments_keep_to_their_instructions_and_registers():
    pytest.importorskip("triton")
    costs = json.loads(finish(start([*COMMAND, "costs"], ROOT, TRITON_INTERPRET="0"))[0])
    for name, budget in BUDGETS.items():
        cost = costs[name]
        assert cost["instructions"] <= budget, (name, cost)
        assert cost["registers"] <= 64 and cost["spilled_bytes"] == 0, (name, cost)
        assert cost["converts_fp8"] == ("fp8" in name), (name, cost)


def test_the_norm_widens_partial_sums_and_not_elements():
    pytest.importorskip("triton")
    shares = json.loads(finish(start([*COMMAND, "widenings"], ROOT, TRITON_INTERPRET="0"))[0])
    assert len(shares) == 6 and 0 < min(shares) <= max(shares) <= 0.25, shares


def test_a_cached_kernel_skips_binding_and_assumes_nothing_of_its_arguments():
    pytest.importorskip("triton")
    launches = json.loads(finish(start([*COMMAND, "launches"], ROOT, TRITON_INTERPRET="0"))[0])
    expected = [(True, 1, "*fp32"), (False, 1, "*fp32"), (False, 3, "*fp32"), (True, 1, "*fp64")]
    assert launches == [
        {
            "was_bound": was_bound,
            "grid_and_stream": [programs, 1, 1, stream],
            "has_own_arguments": True,
            "types": [scale, "i64", "i32"],
            "assumptions": [],
        }
        for stream, (was_bound, programs, scale) in enumerate(expected)
    ]
