"""`make gpu-check`: its first test on a GPU, its groups, and its record of made-up tests."""

import ast
import json
import os
import subprocess
import sys
import time
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import groups, running
from benchmarks.gpu_check.groups import GROUPS, Benchmark
from benchmarks.gpu_check.record import COMMAND, Record
from benchmarks.gpu_check.running import ROOT, run_parts
from tests.ranks import RankPool
from tests.training import STAGES, Twins, device, rank

TEST_PARTS = [part for parts in GROUPS.values() for part in parts if isinstance(part, groups.Tests)]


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


def test_every_gpu_test_is_in_exactly_one_group():
    arguments = [sys.executable, "-m", "pytest", "--co", "-qq", "-p", "no:cacheprovider"]
    collected = subprocess.check_output([*arguments, *groups.GPU_TESTS], cwd=ROOT, timeout=400)
    files = [line.split(":")[0] for line in collected.decode().splitlines() if ".py: " in line]
    listed = Counter(file for part in TEST_PARTS for file in part.files)
    assert listed == Counter(files), "correct the files in benchmarks/gpu_check/groups.py"
    assert all(part.selection == groups.GPU_TESTS for part in TEST_PARTS)


def packages_imported_by(file):
    """At its top, and at the top of the tests' modules that it imports."""
    for node in ast.parse((ROOT / file).read_text()).body:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.split(".")[0]
            for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names)):
                other = ROOT / f"{name.replace('.', '/')}.py"
                if name.startswith("tests.") and other.exists():
                    yield from packages_imported_by(other)


@pytest.mark.parametrize("part", TEST_PARTS, ids=lambda part: part.name)
def test_a_part_lists_the_packages_that_its_files_import(part):
    imported = {name for file in part.files for name in packages_imported_by(file)}
    at_hand = {"benchmarks", "sharded_optim", "tests", *sys.stdlib_module_names}
    assert "torch" in imported and imported - at_hand <= set(groups.packages_for([part]))


def test_the_chosen_groups_packages_are_listed_with_those_that_are_missing(capsys):
    with mock.patch.dict(sys.modules, deepspeed=None):
        assert command.main(["--packages", "--groups", "kernels"]) == 0
        assert "deepspeed" not in capsys.readouterr().out
        assert command.main(["--packages", "--groups", "kernels", "integrations"]) == 1
    needed, missing = capsys.readouterr().out.splitlines()
    assert "hypothesis" in needed and "deepspeed" in needed
    assert missing == "Packages missing: deepspeed"


def test_it_does_not_start_without_the_cpu_kernels(tmp_path):
    with (
        mock.patch.dict(sys.modules, {"sharded_optim.kernels.cpu._native": None}),
        pytest.raises(SystemExit, match=r"C\+\+ extension did not load.*pip install"),
    ):
        command.main(["--rehearse", "--output", str(tmp_path)])
    assert not any(tmp_path.iterdir())


def test_a_rehearsal_starts_afresh_and_never_counts_for_a_gpu(tmp_path):
    arguments = ["--rehearse", "--groups", "quick", "--output", str(tmp_path)]
    with mock.patch.dict(GROUPS, quick=[Benchmark("calendar", "", "2020")]):
        assert command.main(arguments) == 0
        assert command.main([*arguments, "--limit", "0"]) == 1
    assert {file.name for file in tmp_path.iterdir()} == {"rehearsal.json", "rehearsal.md"}


# Each test notes that it has begun, and misbehaves for as long as the file "broken" exists.
PRELUDE = """
import os, pathlib, sys, time, pytest
from unittest import mock
HERE = pathlib.Path(__file__).parent
IS_BROKEN = (HERE / "broken").exists()

@pytest.fixture(autouse=True)
def noted(request):
    with open(HERE / "begun", "a") as file:
        print(request.node.name, file=file)
"""


class MadeUp:
    """Test files in a folder of their own, and calls of the check on them."""

    def __init__(self, folder, **sources):
        self.folder, self.path = folder, folder / "gpu-check.json"
        (folder / "pytest.ini").touch(), (folder / "broken").touch()
        for name, source in sources.items():
            (folder / f"{name}.py").write_text(PRELUDE + source)
        files = [str(folder / f"{name}.py") for name in sources]
        self.part = groups.Tests("made up", files, workers=1, selection=())

    def call(self, source="first", keeps_passes=False):
        """Returns whether all has passed, and the tests that were begun."""
        (self.folder / "begun").write_text("")
        Record.read(self.path).begin_call(source, "a machine", keeps_passes)
        return run_parts([self.part], self.path, 120, cores=1), self.begun()

    def begun(self):
        return (self.folder / "begun").read_text().split()

    def verdicts(self):
        entries = json.loads(self.path.read_text())["parts"]["made up"]
        return {name.split("::")[-1]: entry["verdict"] for name, entry in entries.items()}


FAULTS = """
@pytest.fixture
def bad_ending():
    yield
    assert not IS_BROKEN

def test_wrong():
    assert not IS_BROKEN, "a wrong sum"

def test_ends_badly(bad_ending): pass

def test_breaks_the_gpu():
    if IS_BROKEN:
        sys.modules["torch"] = mock.Mock(**{"cuda.synchronize.side_effect": RuntimeError})

def test_sound():
    assert "torch" not in sys.modules
"""


def test_it_goes_on_past_faults_and_the_next_call_runs_only_those(tmp_path):
    check = MadeUp(tmp_path, faults=FAULTS, bare="if IS_BROKEN: import absent\ndef test_late(): 0")
    assert not check.call()[0]
    failed = ["test_wrong", "test_ends_badly", "test_breaks_the_gpu"]
    expected = dict.fromkeys([COMMAND, "bare.py", *failed], "failed") | {"test_sound": "passed"}
    assert check.verdicts() == expected
    report = (tmp_path / "gpu-check.md").read_text()
    assert "a wrong sum" in report and "No module named 'absent'" in report
    (tmp_path / "broken").unlink()
    assert check.call() == (True, ["test_late", *failed])
    assert check.call() == (True, [])


@pytest.mark.parametrize(
    "source",
    ["def test_it(): pytest.skip('no card')", "pytest.importorskip('absent')", ""],
    ids=["test", "file", "nothing"],
)
def test_a_skip_fails_the_check_and_so_does_finding_no_test(tmp_path, source):
    check = MadeUp(tmp_path, skips=source)
    assert not check.call()[0]
    verdict = "skipped" if source else "failed"
    assert f"| made up | {verdict} |" in (tmp_path / "gpu-check.md").read_text()


HANGS = """
@pytest.mark.parametrize("case", "ab")
def test_first(case): pass

def test_hangs():
    if IS_BROKEN:
        time.sleep(100)
"""


def test_a_test_that_is_cut_off_has_not_passed_and_is_tried_after_the_others(tmp_path):
    check, wait = MadeUp(tmp_path, hangs=HANGS), subprocess.Popen.wait

    def until_it_hangs(job, timeout=None):
        if timeout is None:
            return wait(job)
        while check.verdicts().get("test_hangs") != "cut off" and job.poll() is None:
            time.sleep(0.02)
        raise subprocess.TimeoutExpired(job.args, timeout)

    Record.read(check.path).begin_call("first", "a machine", False)
    with mock.patch.object(subprocess.Popen, "wait", until_it_hangs):
        assert running.run_part(check.part, check.path, 120, cores=1) == "cut off"
    verdicts = {"test_first[a]": "passed", "test_hangs": "cut off", "test_first[b]": "not run"}
    assert check.verdicts() == {COMMAND: "cut off", **verdicts}
    (tmp_path / "broken").unlink()
    assert check.call() == (True, ["test_first[b]", "test_hangs"])


def test_a_pass_with_other_source_code_counts_only_on_request(tmp_path):
    check = MadeUp(tmp_path, sound="def test_old(): pass")
    assert check.call() == (True, ["test_old"])
    (tmp_path / "sound.py").write_text(PRELUDE + "def test_old(): pass\ndef test_new(): pass")
    assert check.call("second", keeps_passes=True) == (True, ["test_new"])
    assert "| 2 passed | 1 |" in (tmp_path / "gpu-check.md").read_text()
    assert check.call("second") == (True, ["test_old"])


def test_a_file_that_is_gone_fails_its_part(tmp_path):
    check = MadeUp(tmp_path, gone="")
    (tmp_path / "gone.py").unlink()
    assert not check.call()[0] and "gone.py not found" in (tmp_path / "gpu-check.md").read_text()


def test_benchmarks_go_on_past_a_failure_and_a_hang_and_are_not_repeated(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "LARGEST_SHARE", 0.005)
    hang = Benchmark("timeit", "-n 1 -r 1 'import time; time.sleep(600)'")
    broken, sound = Benchmark("no_such_module", ""), Benchmark("calendar", "2020")
    path = tmp_path / "gpu-check.json"
    assert not run_parts([hang, sound], path, 200, cores=1)
    assert not run_parts([sound, broken], path, 200, cores=1)
    assert run_parts([sound], path, 200, cores=1)
    entries = [its[COMMAND] for its in Record.read(path).parts.values()]
    found = [(entry.verdict, entry.tries) for entry in entries]
    assert found == [("cut off", 1), ("passed", 1), ("failed", 1)]
    report = (tmp_path / "gpu-check.md").read_text()
    assert "January" in report and "No module named" in report


def test_no_part_takes_the_whole_call_and_tests_get_the_time_that_is_left(tmp_path):
    now, limits = [0], []
    needs = {"long": 80, "short": 10}

    def run_part(part, path, limit, cores):
        limits.append((part.name, limit))
        now[0] += min(limit, needs[part.name])
        needs[part.name] -= limit
        return "cut off" if needs[part.name] > 0 else "passed"

    parts = [groups.Tests(name, [], workers=1) for name in needs]
    with mock.patch.multiple(running, run_part=run_part, time=mock.Mock(monotonic=lambda: now[0])):
        run_parts(parts, tmp_path / "gpu-check.json", 100, cores=1)
    assert limits == [("long", 60), ("short", 40), ("long", 30)]
