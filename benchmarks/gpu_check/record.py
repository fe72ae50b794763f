"""Keeps the outcome of each test and benchmark in a file, from which a later call goes on."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path

COMMAND = "the command"  # A part has an entry for the process that runs it, and one for each test.


class Verdict(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"
    CUT_OFF = "cut off"  # Written before the work starts, so it stands however that is stopped.
    NOT_RUN = "not run"
    OUTDATED = "outdated"  # It passed, and the source has changed since.


@dataclass
class Entry:
    verdict: str = Verdict.NOT_RUN
    tries: int = 0
    seconds: float = 0
    output: str = ""
    source: str = ""
    machine: str = ""


@dataclass
class Record:
    """One process at a time writes the file, and replaces it whole."""

    path: Path
    source: str = ""  # A digest of the code that runs now.
    machine: str = ""
    parts: dict[str, dict[str, Entry]] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> Record:
        if not path.exists():
            return cls(path)
        saved = json.loads(path.read_text())
        parts = {
            part: {name: Entry(**entry) for name, entry in entries.items()}
            for part, entries in saved["parts"].items()
        }
        return cls(path, saved["source"], saved["machine"], parts)

    def write(self) -> None:
        saved = {key: value for key, value in asdict(self).items() if key != "path"}
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps(saved))
        draft.replace(self.path)

    def begin_call(self, source: str, machine: str, keeps_passes: bool) -> None:
        """Decides whether what passed with other source code still counts."""
        self.source, self.machine = source, machine
        for entries in self.parts.values():
            for name, entry in entries.items():
                if entry.verdict in (Verdict.PASSED, Verdict.OUTDATED):
                    # pytest must look for new tests, whatever is kept.
                    is_pytest = name == COMMAND and len(entries) > 1
                    counts = entry.source == source or (keeps_passes and not is_pytest)
                    entry.verdict = Verdict.PASSED if counts else Verdict.OUTDATED
        self.write()

    def entries_of(self, part: str) -> dict[str, Entry]:
        return self.parts.setdefault(part, {COMMAND: Entry()})

    def has_passed(self, part: str) -> bool:
        return all(entry.verdict == Verdict.PASSED for entry in self.entries_of(part).values())

    def start(self, part: str, name: str) -> None:
        entries = self.entries_of(part)
        tries = entries.get(name, Entry()).tries + 1
        entries[name] = Entry(Verdict.CUT_OFF, tries, source=self.source, machine=self.machine)
        self.write()

    def finish(self, part: str, name: str, verdict: Verdict, seconds: float, output: str) -> None:
        entry = self.entries_of(part).setdefault(name, Entry())
        entry.verdict, entry.seconds, entry.output = verdict, seconds, output
        self.write()
