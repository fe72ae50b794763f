"""Writes a record as Markdown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from benchmarks.gpu_check.record import COMMAND, Record, Verdict


def summary(record: Record, parts: Iterable[str]) -> str:
    """Returns a table with a row for each of these parts."""
    rows = ["| part | verdict | tests | passes with other source code |", "|---|---|---|---|"]
    for part in parts:
        entries = record.entries_of(part)
        faults = (entry.verdict for entry in entries.values() if entry.verdict != Verdict.PASSED)
        verdict = next(faults, Verdict.PASSED)
        counts = Counter(entry.verdict for name, entry in entries.items() if name != COMMAND)
        tests = ", ".join(f"{count} {its_verdict}" for its_verdict, count in counts.items())
        kept = sum(
            entry.verdict == Verdict.PASSED and entry.source != record.source
            for entry in entries.values()
        )
        rows.append(f"| {part} | {verdict} | {tests} | {kept} |")
    return "\n".join(rows)


def report(record: Record) -> str:
    """Returns the summary of all calls so far, each command's output, and what went wrong."""
    sections = ["# GPU check", summary(record, record.parts)]
    for part, entries in record.parts.items():
        for name, entry in entries.items():
            if entry.output or entry.verdict == Verdict.CUT_OFF:
                title = f"## {part}" if name == COMMAND else f"### {name}"
                sections.append(f"{title}: {entry.verdict} after {entry.seconds:.0f} s")
                sections += [entry.machine, f"```\n{entry.output.strip()}\n```"]
    return "\n\n".join(filter(None, sections)) + "\n"
