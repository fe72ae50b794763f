import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from test_kernels import VARIANTS


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_kernels_compile_with_wide_loads_and_exact_arithmetic(target):
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("compile_kernels.py"), target],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert len(results) > len(VARIANTS)
    for name, kernel in results.items():
        assert kernel["binary_bytes"] > 0, name
        assert kernel["wide_loads"] > 0, name
        assert kernel["inexact"] == [], name
