"""Reads data as version 0.1.0 did, for the runs that it saved.

It dropped blank lines, added no BOS, and took all but JSON Lines for prose.
"""

from __future__ import annotations

import re
import zlib
from argparse import Namespace
from typing import Any

import numpy as np

from sharded_optim.cli.data import corpus, records, sources
from sharded_optim.cli.data.examples import reference_manual

VERSION = 1


def load(flags: Namespace, tokenizer: Any) -> corpus.Corpus | None:
    """Returns None for data that the run cannot have been started with."""
    if flags.eval_data or len(flags.data or ()) > 1:
        return None
    with sources.found(flags.data or (), sources.TRAINING_SPLITS) as files:
        texts = _texts(files[0], flags.text_field) if files else [reference_manual()]
    if not all(isinstance(text, str) for text in texts):
        return None
    if not (documents := list(filter(None, map(_without_blank_lines, texts)))):
        return None
    separator = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    encoded = tokenizer(documents, add_special_tokens=False, verbose=False)["input_ids"]
    tokens = np.array([token for ids in encoded for token in (*ids, *separator)], np.int32)
    sequences = corpus.packed(tokens, flags.seq_len, "the data", 2)
    train, held_out = corpus.hold_out(sequences, flags.held_out)
    checksum = zlib.crc32(tokens[: train.stops[-1]].astype(np.int64).data)
    description = corpus.describe_text(train)
    return corpus.Corpus(train, held_out, flags.seq_len, description, checksum, version=VERSION)


def _texts(file: sources.DataFile, field: str) -> list[Any]:
    first, lines = records.with_first_filled(sources.lines_of(file))
    if file.suffix in (".jsonl", ".ndjson", ".json") or records.is_json_record(first, [field]):
        values = (record.value for record in records.json_lines(file.label, lines))
        return [value.get(field) if isinstance(value, dict) else value for value in values]
    return ["".join(lines)]


def _without_blank_lines(text: str) -> str:
    lines = (line.removeprefix("\ufeff") for line in re.split(r"\r\n|\r|\n", text))
    return "\n".join(line for line in lines if line.strip())
