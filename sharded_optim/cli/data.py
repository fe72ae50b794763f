"""Reads text, and cuts it into training and held-out sequences."""

from __future__ import annotations

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sharded_optim.cli.errors import UsageError

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FEWEST_TOKENS = 8


class Corpus(NamedTuple):
    train: Tensor  # [sequences, tokens]
    held_out: Tensor


def read_documents(path: Path | None, text_field: str = "text") -> list[str]:
    if path is None:
        return [_reference_manual()]
    lines = _lines(_decode(path))
    if _is_json_lines(path, lines, text_field):
        documents = [
            _clean(_lines(_text_of(line, f"{path}, line {number}", text_field)))
            for number, line in enumerate(lines, start=1)
            if line.strip()
        ]
    else:
        documents = [_clean(lines)]
    if not any(documents):
        raise UsageError(f"the data file {path} is empty")
    return [document for document in documents if document]


def _reference_manual() -> str:
    from pydoc_data.topics import topics

    # Topics share paragraphs, which would otherwise be both trained on and held out.
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return _clean(_lines("\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs))))


def _decode(path: Path) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the data file {path}: {error.strerror}") from error
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line} is not {encoding} text: save it as UTF-8") from error
    if "\0" in text:
        raise UsageError(f"{path} holds NUL bytes, so it is not text: save it as UTF-8")
    return text


def _lines(text: str) -> list[str]:
    # Not splitlines(): it also splits at characters that JSON allows inside a string.
    return [line.removeprefix("\ufeff") for line in re.split(r"\r\n|\r|\n", text)]


def _clean(lines: Sequence[str]) -> str:
    return "\n".join(line for line in lines if line.strip())


def _is_json_lines(path: Path, lines: Sequence[str], text_field: str) -> bool:
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json"):
        return True
    try:
        first = json.loads(next((line for line in lines if line.strip()), ""))
    except (ValueError, RecursionError):
        return False
    return isinstance(first, dict) and text_field in first


def _text_of(line: str, where: str, text_field: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not JSON: give one object a line") from error
    text = record.get(text_field) if isinstance(record, dict) else record
    if not isinstance(text, str):
        keys = f" (it has {', '.join(map(repr, record))})" if isinstance(record, dict) else ""
        raise UsageError(f"{where} has no string under {text_field!r}{keys}: see --text-field")
    if re.search("[\ud800-\udfff]", text):
        raise UsageError(f"{where} holds half of a surrogate pair, which is not a character")
    return text


def tokenize(documents: Sequence[str], tokenizer: Any, seq_len: int, held_out: float) -> Corpus:
    """Hold out the end of the text. Sequences get shorter if there would be fewer than two."""
    separator = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    encoded = tokenizer(list(documents), add_special_tokens=False, verbose=False)["input_ids"]
    tokens = torch.tensor([token for ids in encoded for token in (*ids, *separator)])
    if len(tokens) < _FEWEST_TOKENS:
        raise UsageError(f"the data has {len(tokens)} tokens: at least {_FEWEST_TOKENS} are needed")
    seq_len = min(seq_len, len(tokens) // 2)
    sequences = tokens[: len(tokens) // seq_len * seq_len].view(-1, seq_len)
    kept_back = min(max(1, round(len(sequences) * held_out)), len(sequences) - 1)
    return Corpus(sequences[:-kept_back], sequences[-kept_back:])


def batches(sequences: Tensor, size: int, seed: int, used: int = 0) -> Iterator[Tensor]:
    """Endless shuffled batches, after `used` sequences. They are the same at every world size."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(used // len(sequences) + 1):
        queue = torch.randperm(len(sequences), generator=generator)
    queue = queue[used % len(sequences) :]
    while True:
        while len(queue) < size:
            queue = torch.cat([queue, torch.randperm(len(sequences), generator=generator)])
        yield sequences[queue[:size]]
        queue = queue[size:]
