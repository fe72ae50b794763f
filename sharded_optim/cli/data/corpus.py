"""The training and held-out sequences that the flags ask for."""

from __future__ import annotations

import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from sharded_optim import migrations
from sharded_optim.cli.data import sources
from sharded_optim.cli.data.cache import Tokens, tokens_of
from sharded_optim.cli.data.examples import DEFAULT_FIELD, Examples, reference_manual
from sharded_optim.cli.data.sequences import Sequences
from sharded_optim.cli.data.tokenizing import TokenRow, token_ids, tokenized
from sharded_optim.cli.errors import UsageError

# Saved with a run, which resumes with the reading that it began with.
VERSION = 2
_FEWEST_TOKENS = 8


class Corpus(NamedTuple):
    train: Sequences
    held_out: Sequences
    seq_len: int  # The limit, which the sequences of a short text stay under.
    description: str
    fingerprint: object  # It changes when the training sequences do.
    eval_fingerprint: object = None  # The same for --eval-data.
    warnings: Sequence[str] = ()
    version: int = VERSION


def load(flags: Namespace, tokenizer: Any, longest: int | None) -> Corpus:
    """`longest` is the most tokens that the model takes."""
    if flags.eval_data and "held_out" in flags.given:
        raise UsageError("--held-out has no effect with --eval-data: leave it out")
    tokens = _tokens(flags.data or (), sources.TRAINING_SPLITS, flags.text_field, tokenizer)
    limit = _length_limit(flags, tokens, longest, "the data")
    train, warnings = _sequences(tokens, limit, "the data", 1 if flags.eval_data else 2)
    if flags.eval_data:
        other = _tokens(flags.eval_data, sources.EVALUATION_SPLITS, flags.text_field, tokenizer)
        other_limit = _length_limit(flags, other, longest, "--eval-data")
        held_out, more = _sequences(other, other_limit, "--eval-data", 1)
        warnings += more
    else:
        train, held_out = hold_out(train, flags.held_out)
    description = describe_text(train)
    if len(tokens.spans):
        length = np.max(train.stops - train.starts)
        description = f"{len(train):,} conversations of up to {length} tokens"
    if tokens.files > 1 or any(map(os.path.isdir, flags.data or ())):
        description += f" from {tokens.files:,} file(s)"  # A folder may have more than it gives.
    fingerprint = [tokens.checksum, len(train)]
    eval_fingerprint = other.checksum if flags.eval_data else None
    return Corpus(train, held_out, limit, description, fingerprint, eval_fingerprint, warnings)


def load_version_1(flags: Namespace, tokenizer: Any) -> Corpus | None:
    """For the runs that began with it. Returns None for data that they cannot have had."""
    if flags.eval_data or len(flags.data or ()) > 1:
        return None
    with sources.found(flags.data or (), sources.TRAINING_SPLITS) as files:
        lines = sources.lines_of(files[0]) if files else [reference_manual()]
        suffix = files[0].suffix if files else ""
        tokens = migrations.tokens_of_data_version_1(lines, suffix, flags.text_field, tokenizer)
    if not tokens:
        return None
    sequences = packed(np.array(tokens, np.int32), flags.seq_len, "the data", 2)
    train, held_out = hold_out(sequences, flags.held_out)
    fingerprint = migrations.fingerprint_of_data_version_1(tokens[: train.stops[-1]])
    return Corpus(train, held_out, flags.seq_len, describe_text(train), fingerprint, version=1)


def default_text(tokenizer: Any, seq_len: int, held_out: float) -> tuple[Sequences, Sequences]:
    """Returns the training and held-out sequences of a run without --data."""
    tokens = tokens_of(Examples((), DEFAULT_FIELD), tokenizer)
    return hold_out(packed(tokens.values, seq_len, "the data", 2), held_out)


def show(flags: Namespace, tokenizer: Any, longest: int | None) -> None:
    """Prints the first examples. It reads no further, and does not use the cache."""

    def decode(row: TokenRow) -> str:
        return tokenizer.decode(token_ids(row).tolist(), clean_up_tokenization_spaces=False)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # That is JSON's, whatever the locale.
    with sources.found(flags.data or (), sources.TRAINING_SPLITS) as files:
        are_conversations, rows = tokenized(Examples(files, flags.text_field), tokenizer)
        limit = flags.seq_len if "seq_len" in flags.given else longest
        for row in islice(rows, flags.show_data):
            kept = row[:limit] if are_conversations else row
            answers = np.split(kept, np.flatnonzero(np.diff(kept < 0)) + 1)
            trained = "".join(decode(part) for part in answers if (part >= 0).all())
            print(json.dumps({"text": decode(kept), "trained": trained}, ensure_ascii=False))


def _tokens(names: Sequence[str], splits: Sequence[str], field: str, tokenizer: Any) -> Tokens:
    with sources.found(names, splits) as files:
        return tokens_of(Examples(files, field), tokenizer)


def _length_limit(flags: Namespace, tokens: Tokens, longest: int | None, name: str) -> int:
    """Conversations are cut only at a length that the command line names."""
    if not len(tokens.spans) or "seq_len" in flags.given:
        return flags.seq_len
    lengths = tokens.spans[:, 2] - tokens.spans[:, 0]
    if longest is not None and lengths.max() > longest:
        raise UsageError(
            f"{np.sum(lengths > longest):,} conversation(s) in {name} are over the model's limit "
            f"of {longest} tokens: shorten them, or give --seq-len {longest} to cut them"
        )
    return int(lengths.max())


def _sequences(tokens: Tokens, limit: int, name: str, fewest: int) -> tuple[Sequences, list[str]]:
    """Also returns a warning for each way in which data was left out."""
    warnings = [f"{name} has {tokens.empty_records:,} empty record(s), which are skipped"]
    warnings *= tokens.empty_records > 0
    if not len(tokens.spans):
        return packed(tokens.values, limit, name, fewest), warnings
    starts, targets, stops = np.asarray(tokens.spans).T
    is_kept = targets < np.minimum(stops, starts + limit)
    remedy = f"--seq-len {np.max(stops - starts)} would hold them all"
    if is_kept.sum() < fewest:
        raise UsageError(
            f"{name} has {is_kept.sum()} conversation(s) with an answer in the first {limit} "
            f"tokens, and needs {fewest}: "
            + (remedy if len(starts) >= fewest else "add another to hold out, or give --eval-data")
        )
    if too_long := np.sum(stops - starts > limit):
        warnings.append(
            f"{too_long:,} of the {len(starts):,} conversations in {name} are cut at {limit} "
            f"tokens, and {np.sum(~is_kept):,} of those are left out, since no answer remains: "
            + remedy
        )
    stops = np.minimum(stops, starts + limit)
    return Sequences(tokens.values, starts[is_kept], stops[is_kept]), warnings


def packed(tokens: TokenRow, seq_len: int, name: str, fewest: int) -> Sequences:
    """Sequences get shorter if there would be fewer than `fewest`."""
    if len(tokens) < _FEWEST_TOKENS:
        raise UsageError(f"{name} has {len(tokens)} tokens: at least {_FEWEST_TOKENS} are needed")
    return Sequences.packed(tokens, min(seq_len, len(tokens) // fewest))


def hold_out(sequences: Sequences, share: float) -> tuple[Sequences, Sequences]:
    kept_back = min(max(1, round(len(sequences) * share)), len(sequences) - 1)
    return sequences[:-kept_back], sequences[-kept_back:]


def describe_text(sequences: Sequences) -> str:
    return f"{len(sequences):,} sequences of {len(sequences.row(0))} tokens"
