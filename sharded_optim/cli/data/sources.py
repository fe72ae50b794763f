"""Finds the files that `--data` names, and reads their lines or their rows."""

from __future__ import annotations

import io
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import fsspec

from sharded_optim.cli.errors import UsageError, trying_to

TRAINING_SPLITS, EVALUATION_SPLITS = ("train",), ("validation", "test")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jl")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
COLUMNAR_SUFFIXES = (".parquet", ".arrow")
_COMPRESSIONS = (".gz", ".bz2", ".xz")
_SUFFIXES = (".txt", ".md", *JSON_SUFFIXES, *TABLE_SUFFIXES, *COLUMNAR_SUFFIXES, *_COMPRESSIONS)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class DataFile(NamedTuple):
    label: str  # What messages call it.
    path: Path  # A link or a copy, in a scratch folder.
    suffix: str  # That of its content, in lower case.
    compression: str  # The suffix after that, or "".


@contextmanager
def found(names: Sequence[str], splits: Sequence[str]) -> Iterator[list[DataFile]]:
    """A data set that is named without a split gives the first of `splits` that it has."""
    with tempfile.TemporaryDirectory() as scratch:
        files: list[DataFile] = []
        for label, path in (pair for name in names for pair in _files_of(name, splits)):
            compression = path.suffix.lower() if path.suffix.lower() in _COMPRESSIONS else ""
            suffix = Path(path.stem if compression else path).suffix.lower()
            # Libraries take a name for a pattern or a URL, and a pipe can be read only once.
            plain = Path(scratch, f"{len(files)}.txt{compression}")
            with trying_to(f"read the data file {label}"), path.open("rb") as file:
                if path.is_file():
                    plain.symlink_to(path.resolve())
                else:
                    with plain.open("wb") as copy:
                        shutil.copyfileobj(file, copy)
            files.append(DataFile(label, plain, suffix, compression))
        yield files


def _files_of(name: str, splits: Sequence[str]) -> list[tuple[str, Path]]:
    """`name` is a file, or a data set as `NAME`, `NAME:SPLIT` or `NAME:SUBSET:SPLIT`."""
    base, *choices = [name] if os.path.exists(name) else name.rsplit(":", 2)
    is_on_hub = (
        _HUB_NAME.fullmatch(base)
        and not base.lower().endswith(_SUFFIXES)
        and not os.path.exists(os.path.dirname(base))
    )
    if not (is_on_hub or os.path.isdir(base)):
        return [(name, Path(name))]
    *_, subset, split = None, None, *choices
    with trying_to(f"read the data set {name}"):
        by_split = _files_by_split(base, subset)
    chosen = next((each for each in ([split] if split else splits) if each in by_split), None)
    if chosen is None:
        raise UsageError(
            f"the data set {base} has no split {split or ' or '.join(splits)} (it has "
            f"{', '.join(by_split)}): name one, as in {base}:{next(iter(by_split))}"
        )
    paths = list(map(Path, by_split[chosen]))
    return [(f"{name} ({path.name})" if is_on_hub else str(path), path) for path in paths]


def _files_by_split(name: str, subset: str | None) -> dict[str, list[str]]:
    datasets = _datasets()
    if not os.path.isdir(name):
        loaded = datasets.load_dataset(name, subset)
    elif any(Path(name, mark).exists() for mark in ("state.json", "dataset_dict.json")):
        loaded = datasets.load_from_disk(name)
    else:  # Its files are read as they would be if they were named one by one.
        with tempfile.TemporaryDirectory() as scratch:
            # With no slash, a folder called "text" or "json" would be taken for that loader.
            folder = os.path.abspath(name)
            builder = datasets.load_dataset_builder(folder, subset, cache_dir=scratch)
        return {str(split): list(files) for split, files in builder.config.data_files.items()}
    parts = loaded if isinstance(loaded, dict) else {"train": loaded}
    return {key: [file["filename"] for file in part.cache_files] for key, part in parts.items()}


def _decompressed(file: DataFile) -> Any:
    return fsspec.open(str(file.path), compression="infer")


def lines_of(file: DataFile) -> Iterator[str]:
    """The file's lines, each of which ends in a line feed, if in anything."""
    number = 0
    with trying_to(f"read the data file {file.label}"), _decompressed(file) as raw:
        lines = io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)[:4]))
        try:
            for number, line in enumerate(lines, start=1):
                if "\0" in line:
                    raise UsageError(f"{file.label}, line {number} holds a NUL, so it is not text")
                yield line.removeprefix("\ufeff")  # Files that were joined have one each.
        except UnicodeDecodeError as error:
            number += len(error.object[: error.start + 1].splitlines())
            raise UsageError(
                f"{file.label}, line {number} is not {error.encoding} text: save it as UTF-8"
            ) from error


def rows_of(file: DataFile, columns: Collection[str]) -> Iterator[dict[str, Any]]:
    """Reads Parquet or Arrow. Values are None outside `columns`, unless it has none of those."""
    with trying_to(f"read the data file {file.label}"), tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, file.path.stem) if file.compression else file.path
        if file.compression:  # These formats are not read from start to end.
            with _decompressed(file) as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        # Even streaming leaves a lock in its cache, so that is the scratch folder.
        stream = _datasets().load_dataset(
            file.suffix[1:], data_files=str(path), split="train", cache_dir=scratch, streaming=True
        )
        wanted = [name for name in stream.column_names if name in columns]
        blank = dict.fromkeys(stream.column_names)
        for row in (stream.select_columns(wanted) if wanted else stream).decode(False):
            yield blank | row


def _datasets() -> Any:
    """Importing it takes a second, which a run on text, or on cached tokens, can spare."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or a local file would cost a web request.
    datasets.logging.set_verbosity(logging.CRITICAL)  # It logs what it then raises.
    if not os.isatty(2):
        datasets.disable_progress_bars()
    return datasets
