"""A pytest plugin that leaves out the tests that have passed, and records each other one's outcome.

xdist's workers choose and order the tests. Its controller writes the record.
"""

from __future__ import annotations

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from benchmarks.gpu_check.record import COMMAND, Entry, Record, Verdict

# Characters kept from the end of each. With these, a record stays small even if all tests fail.
TRACEBACK, PRINTED = 4000, 3000


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--part", help="the name under which these tests are recorded")
    parser.addoption("--record", help="the file to record them in")
    # A worker that replaces a crashed one must choose the same tests as the others did.
    parser.addoption("--earlier", help="a copy of that file from before this run")


def pytest_configure(config: pytest.Config) -> None:
    if not hasattr(config, "workerinput"):
        record = Record.read(Path(config.getoption("--record")))
        config.pluginmanager.register(Recorder(record, config.getoption("--part")))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """Orders the tests so that a run that is cut off has still tried as many kinds as it could.

    What was tried before comes last, so a test that hangs cannot keep the others from running.
    """
    yield
    earlier = Record.read(Path(config.getoption("--earlier")))
    entries, cases = earlier.entries_of(config.getoption("--part")), Counter[str]()
    turns: dict[pytest.Item, tuple[bool, int, int]] = {}
    for item in sorted(items, key=lambda item: item.get_closest_marker("slow") is not None):
        entry, function = entries.get(item.nodeid, Entry()), item.nodeid.partition("[")[0]
        if entry.verdict != Verdict.PASSED:
            cases[function] += 1
            turns[item] = entry.verdict == Verdict.OUTDATED, entry.tries, cases[function]
    items[:] = sorted(turns, key=turns.__getitem__)


def pytest_runtest_teardown() -> None:
    """Ends a worker whose GPU is broken. xdist then fails this test and starts another worker."""
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:  # After an illegal access, every later call of the process fails too.
            os._exit(1)


class Recorder:
    def __init__(self, record: Record, part: str) -> None:
        self._record, self._part = record, part
        self._reports: defaultdict[str, list[pytest.TestReport]] = defaultdict(list)
        self._current = {COMMAND}  # The names that this run has met.

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._current.add(report.nodeid)
            verdict = Verdict.FAILED if report.failed else Verdict.SKIPPED
            self._record.finish(self._part, report.nodeid, verdict, 0, _describe(report))

    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        """Lists the tests that are still to run, and forgets failures of what no longer exists."""
        self._current.update(ids)
        entries = self._record.entries_of(self._part)
        for name, entry in list(entries.items()):
            if entry.verdict != Verdict.PASSED and name not in self._current:
                del entries[name]
        for name in ids:
            entries.setdefault(name, Entry())
        self._record.write()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._record.start(self._part, nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A test passes only once its teardown has."""
        reports = self._reports[report.nodeid]
        reports.append(report)
        if faults := [each for each in reports if not each.passed]:
            verdict = Verdict.FAILED if any(each.failed for each in faults) else Verdict.SKIPPED
        elif report.when == "teardown":
            verdict = Verdict.PASSED
        else:
            return
        seconds, output = sum(each.duration for each in reports), "\n".join(map(_describe, faults))
        self._record.finish(self._part, report.nodeid, verdict, seconds, output)


def _describe(report: pytest.TestReport | pytest.CollectReport) -> str:
    printed = report.capstdout + report.capstderr
    return f"{str(report.longrepr)[-TRACEBACK:]}\n{printed[-PRINTED:]}"
