"""Keeps tokens on disk, so that data is tokenized once and never held in memory."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import numpy as np
import transformers
from numpy.typing import NDArray
from tqdm import tqdm

from sharded_optim.checkpoint.locks import locked
from sharded_optim.cli.data.chat_template import stop_tokens
from sharded_optim.cli.data.examples import Examples, reference_manual
from sharded_optim.cli.data.tokenizing import TokenRow, first_target, tokenized
from sharded_optim.cli.errors import UsageError

_PARTS = ("values", "spans", "facts.json")
_SEAL = "digests"  # Those of the parts, by which damage to any of them shows.


class Tokens(NamedTuple):
    values: TokenRow  # All rows, end to end.
    spans: NDArray[np.int64]  # Each conversation's start, first target and stop. Text has none.
    checksum: int
    files: int
    notes: dict[str, int]  # See `Examples`.


def tokens_of(examples: Examples, tokenizer: Any) -> Tokens:
    """The ranks of a machine take turns, so the first tokenizes and the others find its entry."""
    with _cache_folder() as cache:
        try:
            folder = cache / _entry_name(examples, tokenizer)
            folder.mkdir(exist_ok=True)
            with locked(folder, exclusive=True):
                with suppress(OSError):
                    if (folder / _SEAL).read_bytes() == _seal_of(folder):
                        return _mapped(folder)
                _write(folder, examples, tokenizer)
                return _mapped(folder)
        except OSError as error:
            raise UsageError(
                f"cannot keep the data's tokens in {cache}: {error.strerror}. Make room, or name "
                "another folder in HF_ASSETS_CACHE"
            ) from error


@contextmanager
def _cache_folder() -> Iterator[Path]:
    folder = Path(huggingface_hub.constants.HF_ASSETS_CACHE, "sharded_optim", "tokens")
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        yield folder
    else:  # A container may have no home to write to. Mapped files outlive their names.
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)


def _entry_name(examples: Examples, tokenizer: Any) -> str:
    """It follows from contents, since a file can change and keep its name, size and time."""
    facts: list[object] = [transformers.__version__, examples.reading, stop_tokens(tokenizer)]
    facts += [(file.suffix, file.compression, _digest(file.path)) for file in examples.files]
    facts += [] if examples.files else [reference_manual()]
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        facts += [_digest(path) for path in sorted(Path(scratch).rglob("*")) if path.is_file()]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _seal_of(folder: Path) -> bytes:
    return " ".join(_digest(folder / part) for part in _PARTS).encode()


def _write(folder: Path, examples: Examples, tokenizer: Any) -> None:
    """Files are renamed into place, since a job without working locks may have mapped the old."""
    with tempfile.TemporaryDirectory(dir=folder) as name:
        draft, count, conversations, checksum = Path(name), 0, 0, 0
        with (
            (draft / "values").open("wb") as values,
            (draft / "spans").open("wb") as spans,
            tqdm(desc="tokenizing", unit="token", unit_scale=True, delay=2, disable=None) as bar,
        ):
            are_conversations, rows = tokenized(examples, tokenizer, examples.reading)
            for row in rows:
                values.write(row.data)
                checksum = zlib.crc32(row.data, checksum)
                if are_conversations:
                    spans.write((count + np.array([0, first_target(row), len(row)], np.int64)).data)
                    conversations += 1
                count += len(row)
                bar.update(len(row))
        facts: dict[str, object] = {"values": count, "spans": conversations, "checksum": checksum}
        facts |= {"files": len(examples.files), "notes": examples.notes}
        (draft / "facts.json").write_text(json.dumps(facts))
        (draft / _SEAL).write_bytes(_seal_of(draft))
        for part in (*_PARTS, _SEAL):
            os.replace(draft / part, folder / part)


def _mapped(folder: Path) -> Tokens:
    facts = json.loads((folder / "facts.json").read_text())

    def mapped(name: str, dtype: type, *width: int) -> Any:
        shape = facts[name], *width
        return (
            np.memmap(folder / name, dtype, "r", 0, shape) if shape[0] else np.zeros(shape, dtype)
        )

    values, spans = mapped("values", np.int32), mapped("spans", np.int64, 3)
    return Tokens(values, spans, facts["checksum"], facts["files"], facts["notes"])
