"""Parses a data file into records, each with its place in the file.

JSON and CSV are parsed from lines by Python's own modules. The loaders that `datasets` has for them
name no line, and guess types: the text "2024-01-01" becomes a date, and "NA" nothing.
"""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from sharded_optim.cli.data import sources
from sharded_optim.cli.data.sources import DataFile
from sharded_optim.cli.errors import UsageError

_BETWEEN_ITEMS = re.compile(r"[ \t\n,]*")
_NO_SEPARATOR = "\0"  # No line holds it.

csv.field_size_limit(2**31 - 1)  # A cell may hold a book.


class Record(NamedTuple):
    place: str
    value: Any  # A text file is one record, whose value is an iterator over its lines.


def records_of(file: DataFile, keys: Sequence[str], also: Sequence[str]) -> Iterator[Record]:
    """A record needs one of `keys`, by which a file of any name shows its format.

    Keys that are not among those or `also` may be left out.
    """
    if file.suffix in sources.COLUMNAR_SUFFIXES:
        rows = enumerate(sources.rows_of(file, [*keys, *also]), start=1)
        return (Record(f"{file.label}, row {number}", row) for number, row in rows)
    first, lines = _with_first_filled(sources.lines_of(file))
    if not first:
        return iter(())
    if file.suffix in sources.JSON_SUFFIXES:
        is_whole = first.lstrip().startswith("[") or first.strip() == "{"
        return (
            _json_whole(file.label, "".join(lines)) if is_whole else _json_lines(file.label, lines)
        )
    if _is_json_record(first, keys):
        return _json_lines(file.label, lines)
    # Spreadsheets give the name .txt to a table with tabs.
    if file.suffix in sources.TABLE_SUFFIXES or ("\t" in first and _columns(first, "\t", keys)):
        return _table(file.label, lines, keys)
    return iter([Record(file.label, lines)])


def _with_first_filled(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Returns the first line that is not blank, or "", and all of the lines."""
    head = []
    for line in lines:
        head.append(line)
        if line.strip():
            return line, chain(head, lines)
    return "", iter(head)


def _is_json_record(line: str, keys: Sequence[str]) -> bool:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and any(key in value for key in keys)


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


def _table(label: str, lines: Iterable[str], keys: Sequence[str]) -> Iterator[Record]:
    rest, above, header = iter(lines), 0, ""
    for header in rest:
        above += 1
        if not re.fullmatch(r'sep=.\n|[\s,;"]*', header):  # Excel's hint, or an empty row.
            break
    separator = next((each for each in "\t,;|" if _columns(header, each, keys)), None)
    if separator is None:
        raise UsageError(
            f"{label}, line {above} names no column {keys[0]!r} (it is "
            f"{header.strip()[:80]!r}): see --text-field, and remove any rows above the header"
        )
    names = _columns(header, separator, keys)
    for key in keys:
        if names.count(key) > 1:
            raise UsageError(f"{label}, line {above} has two columns {key!r}: rename one")
    reader = csv.reader(
        rest,
        delimiter=separator if len(names) > 1 else _NO_SEPARATOR,
        skipinitialspace=f"{separator} " in header,
        strict=True,
    )
    while True:
        place = f"{label}, line {above + reader.line_num + 1}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise UsageError(
                f"{place} has a stray or open quote: put the cell in quotes, and double those in it"
            ) from error
        if row is None:
            return
        if not any(map(str.strip, row)):
            continue
        if len(row) != len(names):
            raise UsageError(
                f"{place} has {len(row)} cell(s), and the header {len(names)}: put a cell in "
                f"quotes if it holds {separator!r} or a line break"
            )
        yield Record(place, dict(zip(names, row, strict=True)))


def _columns(header: str, separator: str, keys: Sequence[str]) -> list[str]:
    """The header's names, in the spelling of `keys`. The list is empty if none is a key."""
    cells = next(csv.reader([header], delimiter=separator, skipinitialspace=True), [])
    names = [cell.strip() for cell in cells]
    spelling = {key.strip().casefold(): key for key in keys if key not in names}
    names = [spelling.get(name.casefold(), name) for name in names]
    return names if any(key in names for key in keys) else []
