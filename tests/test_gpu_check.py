import json
import os
import shlex
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from benchmarks import gpu_check
from tests.ranks import RankPool
from tests.training import STAGES, Twins, device, rank

# Collects the suite once, and prints what each command's -m and -k would select from it.
SELECT = """
import json, sys, pytest
from _pytest.mark import deselect_by_keyword, deselect_by_mark

class Select:
    def pytest_collection_finish(self, session):
        config, found = session.config, []
        for config.option.markexpr, config.option.keyword in json.loads(sys.argv[1]):
            items = list(session.items)
            deselect_by_mark(items, config)
            deselect_by_keyword(items, config)
            found.append([item.nodeid for item in items])
        open(sys.argv[2], "w").write(json.dumps(found))

sys.exit(pytest.main(["--co", "-qq", "--bare", "-p", "no:cacheprovider", "-m", ""], [Select()]))
"""


def talks_and_trains():
    """Torch's collectives come first, to tell a fault of the machine from one of ours."""
    values = torch.arange(4.0, device=device()) + 10 * rank()
    part, whole = values.new_empty(2), torch.empty_like(values)
    dist.reduce_scatter_tensor(part, values)
    dist.all_gather_into_tensor(whole, part)
    dist.all_reduce(values)
    assert whole.tolist() == values.tolist() == [10, 12, 14, 16]
    for stage in STAGES:
        Twins(stage).train(3).check()


@pytest.mark.gpu
@pytest.mark.nccl
def test_nccl_ranks_share_one_card(tmp_path, monkeypatch):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first)
    monkeypatch.setenv("NCCL_DEBUG", "INFO")  # Shown if it fails.
    pool = RankPool(2, "nccl", tmp_path)
    try:
        assert pool.run(torch.cuda.device_count) == [1, 1]
        pool.run(talks_and_trains)
    finally:
        pool.close()


def test_what_the_first_gpu_test_asks_holds_on_gloo(ranks):
    ranks(2, talks_and_trains)


def selection_of(command):
    words = shlex.split(command)
    return [words[words.index(flag) + 1] if flag in words else "" for flag in ("-m", "-k")]


@pytest.mark.slow  # It imports every test file.
def test_each_gpu_test_runs_once_and_what_has_never_run_comes_first(tmp_path):
    commands = [c for group in gpu_check.schedule(1, False) for c in group if "pytest" in c]
    selections = [["gpu or (triton and not slow)", ""], *map(selection_of, commands)]
    command = [sys.executable, "-c", SELECT, json.dumps(selections), tmp_path / "found"]
    subprocess.run(command, cwd=gpu_check.ROOT, check=True, timeout=400)
    everything, *parts = json.loads((tmp_path / "found").read_text())
    assert all(parts) and sorted(test for part in parts for test in part) == sorted(everything)

    first, features, on_nccl, kernels, *_ = parts
    assert [test.split("::")[1] for test in first] == ["test_nccl_ranks_share_one_card"]
    for word in gpu_check.FEATURES.split(" or "):
        assert any(word in test for test in features), f"no test is named after {word} any more"
    assert any("test_scenario_on_nccl" in test for test in on_nccl)
    assert any("test_stores_the_bits_of_the_plain_rule" in test for test in kernels)


def test_the_check_begins_on_one_card_and_ends_with_what_has_run_before():
    groups = [" ".join(group) for group in gpu_check.schedule(2, False)]
    signs = ["-k share_one_card", "lora or offload", "--cases graphs", "triton", "bandwidth"]
    places = [next(n for n, group in enumerate(groups) if sign in group) for sign in signs]
    assert places[0] == 0 and places == sorted(set(places))


def test_it_goes_on_past_a_failure_and_a_hang_and_records_both(tmp_path, monkeypatch):
    hang = "timeit -n 1 -r 1 'import time; time.sleep(600)'"
    run, limits = gpu_check.run, {}

    def impatient_with_the_hang(command, limit, is_alone):
        limits[command] = limit
        return run(command, 1 if command == hang else limit, is_alone)

    monkeypatch.setattr(gpu_check, "run", impatient_with_the_hang)
    report = tmp_path / "new/results.md"
    assert not gpu_check.check([["no_such_module", hang], ["calendar 2020"]], report, limit=300)
    text = report.read_text()
    assert "no_such_module: FAILED" in text and "No module named" in text
    assert "sleep(600)': TIMED OUT" in text
    assert "calendar 2020: passed" in text and "January" in text
    assert limits[hang] <= 180 < limits["calendar 2020"] < 300
    assert gpu_check.check([["calendar 2020"]], report, limit=300)


def test_the_time_to_stop_in_is_part_of_the_limit(monkeypatch):
    wait, waits = subprocess.Popen.wait, []

    def never_in_time(job, timeout=None):
        if timeout is None:
            return wait(job)
        waits.append(timeout)
        raise subprocess.TimeoutExpired(job.args, timeout)

    monkeypatch.setattr(subprocess.Popen, "wait", never_in_time)
    for limit in (4, 100):
        assert gpu_check.run("calendar", limit, is_alone=True).verdict == "TIMED OUT"
    assert waits == [2, 2, 95, 5]


def test_shares_cover_the_selected_tests_once_each():
    def collected(share):
        command = f"{gpu_check.PYTEST} --co tests/formats/test_formats.py -k int8 --share {share}"
        lines = gpu_check.run(command, 120, is_alone=False).output.splitlines()
        return [line for line in lines if "::" in line]

    whole = collected("1/1")
    assert len(whole) > 3 and collected("2/3") == whole[1::3]
