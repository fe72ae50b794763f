import json
import sys
from pathlib import Path

import pytest
from launching import finish, start
from test_kernels import VARIANTS

TARGETS = ["sm_80", "sm_90", "gfx942"]


@pytest.fixture(scope="module", params=["", pytest.param("--all", marks=pytest.mark.slow)])
def compilers(request):
    """All at once, since each takes one core."""
    pytest.importorskip("triton")
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py")]
    jobs = {t: start([*command, t, request.param], TRITON_INTERPRET="0") for t in TARGETS}
    yield jobs
    for job in jobs.values():
        job.kill()


@pytest.mark.parametrize("target", TARGETS)
def test_kernels_compile_to_wide_accesses_and_exact_arithmetic_with_no_spills(compilers, target):
    results = json.loads(finish(compilers[target])[0])
    assert len(results) > len(VARIANTS) // 3
    sound = {"loads_are_wide": True, "stores_are_wide": True, "spilled_bytes": 0, "inexact": []}
    assert {name: kernel for name, kernel in results.items() if kernel != sound} == {}
