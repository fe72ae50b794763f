"""Parses a data file into records, each with its place in the file.

JSON and CSV are parsed from lines by Python's own modules. The loaders that `datasets` has for them
name no line, and guess types: the text "2024-01-01" becomes a date, and "NA" nothing.
"""

from __future__ import annotations

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from typing import Any, NamedTuple

from sharded_optim import migrations
from sharded_optim.cli.data import sources
from sharded_optim.cli.data.sources import DataFile
from sharded_optim.cli.errors import UsageError

_BETWEEN_ITEMS = re.compile(r"[ \t\n,]*")
_NO_SEPARATOR = "\0"  # No line holds it.
_HEAD = 10  # The lines in which a file of any name is to show its format.
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_OTHER_JSON_KEYS = ("role", "from", "content", "question", "answer", "response", "chosen")
_NAMES = re.compile(r'"?\w[\w .-]*"?(?:([\t,;])"?\w[\w .-]*"?)+\s*')  # As in a header.

csv.field_size_limit(2**31 - 1)  # A cell may hold a book.


class Record(NamedTuple):
    place: str
    value: Any  # A text file is one record, whose value is an iterator over its lines.
    is_table_row: bool = False  # Then all of its values are strings.


@dataclass
class RecordReader:
    keys: Sequence[str]  # A record needs one, so by these a file of any name shows its format.
    extra_keys: Sequence[str]  # The values of all others may be left out.
    version: int  # That of the data. Version 2 took more for text, and for a row of a table.
    notes: Counter[str]

    def records_of(self, file: DataFile) -> Iterator[Record]:
        if file.suffix in sources.COLUMNAR_SUFFIXES:
            rows = sources.rows_of(file, [*self.keys, *self.extra_keys])
            if self.version > 2:
                rows = ({key: _without_nulls(value) for key, value in row.items()} for row in rows)
            return (Record(f"{file.label}, row {n}", row) for n, row in enumerate(rows, start=1))
        head, lines = _with_head(sources.lines_of(file))
        if not head:
            return iter(())
        is_json = file.suffix in sources.JSON_SUFFIXES
        if is_json or self._is_json(head):
            if head[0].lstrip().startswith("[") or head[0].strip() == "{":
                return _json_whole(file.label, "".join(lines))
            return _json_lines(file.label, lines)
        if file.suffix in sources.TABLE_SUFFIXES or self._is_table(head):
            return self._table(file.label, lines)
        return iter([Record(file.label, lines)])

    def _is_json(self, head: list[str]) -> bool:
        if self.version == 2:
            return migrations.is_json_to_data_version_2(head[0], self.keys)
        text, keys = "".join(head), (*self.keys, *self.extra_keys, *_OTHER_JSON_KEYS)
        return bool(_JSON_START.match(text)) and any(f'"{key}"' in text for key in keys)

    def _is_table(self, head: list[str]) -> bool:
        """Spreadsheets give the name .txt to a table, which may have a title above it."""
        if "\t" in head[0] and self._columns(head[0], "\t"):
            return True
        headers = (_NAMES.fullmatch(line) for line in head if len(line) < 1000)
        return self.version > 2 and any(
            self._columns(header[0], header[1]) for header in headers if header
        )

    def _table(self, label: str, lines: Iterable[str]) -> Iterator[Record]:
        rest, above, header = iter(lines), 0, ""
        for header in rest:
            above += 1
            if not re.fullmatch(r'sep=.\n|[\s,;"]*', header):  # Excel's hint, or an empty row.
                break
        separator = next((each for each in "\t,;|" if self._columns(header, each)), None)
        if separator is None:
            raise UsageError(
                f"{label}, line {above} names no column {self.keys[0]!r} (it is "
                f"{header.strip()[:80]!r}): see --text-field, and remove any rows above the header"
            )
        names = self._columns(header, separator)
        for key in self._spelled_keys():
            if names.count(key) > 1:
                raise UsageError(f"{label}, line {above} has two columns {key!r}: rename one")
        parsed, written = tee(rest)
        reader = csv.reader(
            parsed,
            delimiter=separator if len(names) > 1 else _NO_SEPARATOR,
            skipinitialspace=f"{separator} " in header,
            strict=True,
        )
        while True:
            before = reader.line_num
            place = f"{label}, line {above + before + 1}"
            try:
                row = next(reader, None)
            except csv.Error as error:
                raise _open_quote(place) from error
            if row is None:
                return
            own_lines = list(islice(written, reader.line_num - before))
            if not any(map(str.strip, row)):
                continue
            if len(row) != len(names):
                raise UsageError(
                    f"{place} has {len(row)} cell(s), and the header {len(names)}: put a cell in "
                    f"quotes if it holds {separator!r} or a line break"
                )
            if self.version > 2:
                self._check_quotes(place, own_lines, separator, len(names))
                if _is_header(place, row, names):
                    self.notes["repeated header(s), which are skipped"] += 1
                    continue
            yield Record(place, dict(zip(names, row, strict=True)), is_table_row=True)

    def _check_quotes(self, place: str, lines: list[str], separator: str, width: int) -> None:
        """Two stray quotes make one cell of the rows between them, in a file that is still valid.

        The sign is a row of several lines, of which each could be a row. Only TSV is written both
        with quoting and without, so only there is that an error.
        """
        if len(lines) == 1 or width == 1:
            return
        if all(line.count(separator) == width - 1 for line in lines if line.strip()):
            if separator == "\t":
                raise _open_quote(place)
            if not any(f"{separator} " in line for line in lines):  # As it would be in prose.
                self.notes["row(s) that a stray quote may have joined: see --show-data"] += 1

    def _spelled_keys(self) -> Sequence[str]:
        return [*self.keys, *self.extra_keys] if self.version > 2 else self.keys

    def _columns(self, header: str, separator: str) -> list[str]:
        """The header's names, in the spelling of the keys. The list is empty if none is a key."""
        cells = next(csv.reader([header], delimiter=separator, skipinitialspace=True), [])
        names = [cell.strip() for cell in cells]
        spelling = {key.strip().casefold(): key for key in self._spelled_keys() if key not in names}
        names = [spelling.get(name.casefold(), name) for name in names]
        return names if any(key in names for key in self.keys) else []


def _open_quote(place: str) -> UsageError:
    return UsageError(
        f"{place} has a stray or open quote: put the cell in quotes and double those in it, or "
        "use JSON Lines"
    )


def _is_header(place: str, row: list[str], names: list[str]) -> bool:
    """Files that were joined have a header each."""
    found, expected = ([cell.strip().casefold() for cell in cells] for cells in (row, names))
    if found != expected and sorted(found) == sorted(expected):
        raise UsageError(f"{place} is a header in another order: give each table a file")
    return found == expected


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object in a column the keys of all, such as other calls' arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _with_head(lines: Iterator[str]) -> tuple[list[str], Iterator[str]]:
    """Returns the first lines that are not blank, and all of the lines."""
    ahead, every = tee(lines)
    return list(islice(filter(str.strip, ahead), _HEAD)), every


def _json_lines(label: str, lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            yield Record(f"{label}, line {number}", _parsed(label, line.rstrip("\n"), number))


def _json_whole(label: str, text: str) -> Iterator[Record]:
    """An array of records, or one record that takes several lines."""
    value = _parsed(label, text, 1)
    if not isinstance(value, list):
        yield Record(label, value)
        return
    decoder, line, start, end = json.JSONDecoder(), 1, 0, text.index("[") + 1
    for number, item in enumerate(value, start=1):
        gap = _BETWEEN_ITEMS.match(text, end)
        assert gap is not None
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        yield Record(f"{label}, line {line} (record {number})", item)
        end = decoder.raw_decode(text, start)[1]


def _parsed(label: str, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise UsageError(
            f"{label}, line {line} is not JSON ({getattr(error, 'msg', error)}): give one object "
            "a line, or one array of them"
        ) from error
