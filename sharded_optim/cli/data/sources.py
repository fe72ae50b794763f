"""Finds the files that `--data` names, and reads their lines or their rows."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import json
import logging
import lzma
import os
import re
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from sharded_optim.cli.errors import UsageError, trying_to

TRAINING_SPLITS, EVALUATION_SPLITS = ("train",), ("validation", "test")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson", ".jl")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
COLUMNAR_SUFFIXES = (".parquet", ".arrow")
_COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_SUFFIXES = (".txt", ".md", *JSON_SUFFIXES, *TABLE_SUFFIXES, *COLUMNAR_SUFFIXES, *_COMPRESSIONS)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")

# Decoding reads ahead, so an exception could not say in which line the bytes were.
_AS_NUL = "sharded_optim.as_nul"
codecs.register_error(_AS_NUL, lambda error: ("\0", getattr(error, "end")))  # noqa: B009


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
            # `datasets` takes a name for a pattern or a URL, and reads a file more than once.
            plain = Path(scratch, f"{len(files)}.txt")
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


def lines_of(file: DataFile) -> Iterator[str]:
    """Each line ends in a line feed, if in anything."""
    opener = _COMPRESSIONS.get(file.compression, io)
    with trying_to(f"read the data file {file.label}"):
        with opener.open(file.path, "rb") as raw:
            encoding = json.detect_encoding(raw.read(4))
        with opener.open(file.path, "rt", encoding=encoding, errors=_AS_NUL) as lines:
            for number, line in enumerate(lines, start=1):
                if "\0" in line:
                    raise UsageError(
                        f"{file.label}, line {number} is not {encoding} text, or holds a NUL: "
                        "save it as UTF-8"
                    )
                yield line.removeprefix("\ufeff")  # Files that were joined have one each.


def rows_of(file: DataFile, columns: Collection[str]) -> Iterator[dict[str, Any]]:
    """Reads Parquet or Arrow. Other columns are left out, unless it has none of `columns`."""
    with trying_to(f"read the data file {file.label}"), tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, file.path.name) if file.compression else file.path
        if file.compression:  # These formats are not read from start to end.
            with _COMPRESSIONS[file.compression].open(file.path) as source, path.open("wb") as copy:
                shutil.copyfileobj(source, copy)
        # Even streaming leaves a lock in its cache, so that is the scratch folder.
        stream = _datasets().load_dataset(
            file.suffix[1:], data_files=str(path), split="train", cache_dir=scratch, streaming=True
        )
        wanted = [name for name in stream.column_names if name in columns]
        yield from stream.select_columns(wanted) if wanted else stream


def _datasets() -> Any:
    """Importing it takes a second, which a run on text, or on cached tokens, can spare."""
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Or a local file would cost a web request.
    datasets.logging.set_verbosity(logging.CRITICAL)  # It logs what it then raises.
    if not os.isatty(2):
        datasets.disable_progress_bars()
    return datasets
