"""The training and held-out sequences that the flags ask for."""

from __future__ import annotations

import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from sharded_optim import migrations
from sharded_optim.cli.data import sources
from sharded_optim.cli.data.cache import Tokens, tokens_of
from sharded_optim.cli.data.examples import VERSION, Examples, Reading, reference_manual
from sharded_optim.cli.data.sequences import Sequences
from sharded_optim.cli.data.tokenizing import TokenRow, token_ids, tokenized
from sharded_optim.cli.errors import UsageError, warn

_FEWEST_TOKENS = 8
_MOST_NOTES = 10


class Corpus(NamedTuple):
    train: Sequences
    held_out: Sequences  # Those that are scored.
    seq_len: int  # The limit, which the sequences of a short text stay under.
    description: str
    fingerprint: object  # It changes when the training sequences do.
    eval_fingerprint: object = None  # The same for --eval-data.
    warnings: Sequence[str] = ()
    version: int = VERSION


def load(flags: Namespace, tokenizer: Any, longest: int | None, version: int = VERSION) -> Corpus:
    """Reads the data as `version` did. `longest` is the most tokens that the model takes."""
    if flags.eval_data and "held_out" in flags.given:
        raise UsageError("--held-out has no effect with --eval-data: leave it out")
    reading = _reading(flags, longest if version > 2 else None, version)
    tokens = _tokens(flags.data or (), sources.TRAINING_SPLITS, reading, tokenizer)
    limit = _length_limit(flags, tokens)
    train, warnings = _sequences(tokens, limit, longest, "the data", 1 if flags.eval_data else 2)
    if flags.eval_data:
        other = _tokens(flags.eval_data, sources.EVALUATION_SPLITS, reading, tokenizer)
        held_out, more = _sequences(other, _length_limit(flags, other), longest, "--eval-data", 1)
        held_out = _sample(held_out, flags.eval_sequences)
        warnings += more
    elif flags.data and version > 2:
        train, held_out = _hold_out_scored(train, flags, are_conversations=len(tokens.spans) > 0)
    else:
        train, held_out = hold_out(train, flags.held_out)
        held_out = _sample(held_out, flags.eval_sequences)
    description = describe_text(train)
    if len(tokens.spans):
        length = np.max(train.stops - train.starts)
        description = f"{len(train):,} conversations of up to {length} tokens"
    if tokens.files > 1 or any(map(os.path.isdir, flags.data or ())):
        description += f" from {tokens.files:,} file(s)"  # A folder may have more than it gives.
    fingerprint = [tokens.checksum, len(train)]
    eval_fingerprint = other.checksum if flags.eval_data else None
    return Corpus(
        train, held_out, limit, description, fingerprint, eval_fingerprint, warnings, version
    )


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
    held_out = _sample(held_out, flags.eval_sequences)
    return Corpus(train, held_out, flags.seq_len, describe_text(train), fingerprint, version=1)


def default_text(tokenizer: Any, seq_len: int, held_out: float) -> tuple[Sequences, Sequences]:
    """Returns the training and held-out sequences of a run without --data."""
    tokens = tokens_of(Examples((), Reading()), tokenizer)
    return hold_out(packed(tokens.values, seq_len, "the data", 2), held_out)


def show(flags: Namespace, tokenizer: Any, longest: int | None) -> None:
    """Prints the first examples. It reads no further, and does not use the cache."""

    def decode(row: TokenRow) -> str:
        return tokenizer.decode(token_ids(row).tolist(), clean_up_tokenization_spaces=False)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # That is JSON's, whatever the locale.
    with sources.found(flags.data or (), sources.TRAINING_SPLITS) as files:
        examples = Examples(files, _reading(flags, longest, VERSION))
        are_conversations, rows = tokenized(examples, tokenizer, examples.reading)
        limit = flags.seq_len if "seq_len" in flags.given else None
        for row in islice(rows, flags.show_data):
            kept = row[:limit] if are_conversations else row
            answers = np.split(kept, np.flatnonzero(np.diff(kept < 0)) + 1)
            trained = "".join(decode(part) for part in answers if (part >= 0).all())
            print(json.dumps({"text": decode(kept), "trained": trained}, ensure_ascii=False))
    for warning in _warnings(examples.notes, "the data that was read"):
        warn(warning)


def _reading(flags: Namespace, longest: int | None, version: int) -> Reading:
    """Conversations are cut only at a length that the command line names."""
    return Reading(flags.text_field, version, longest, may_cut="seq_len" in flags.given)


def _tokens(
    names: Sequence[str], splits: Sequence[str], reading: Reading, tokenizer: Any
) -> Tokens:
    with sources.found(names, splits) as files:
        return tokens_of(Examples(files, reading), tokenizer)


def _length_limit(flags: Namespace, tokens: Tokens) -> int:
    if not len(tokens.spans) or "seq_len" in flags.given:
        return flags.seq_len
    return int(np.max(tokens.spans[:, 2] - tokens.spans[:, 0]))


def _warnings(notes: Mapping[str, int], name: str) -> list[str]:
    lines = [f"{name} has {count:,} {note}" for note, count in islice(notes.items(), _MOST_NOTES)]
    if len(notes) > _MOST_NOTES:
        lines.append(f"{name} has {len(notes) - _MOST_NOTES:,} more such warning(s)")
    return lines


def _sequences(
    tokens: Tokens, limit: int, longest: int | None, name: str, fewest: int
) -> tuple[Sequences, list[str]]:
    """Also returns a warning for each way in which data was left out."""
    warnings = _warnings(tokens.notes, name)
    if not len(tokens.spans):
        return packed(tokens.values, limit, name, fewest), warnings
    starts, targets, stops = np.asarray(tokens.spans).T
    is_kept = targets < np.minimum(stops, starts + limit)
    remedy = f"--seq-len {np.max(stops - starts)} would hold them all"
    if longest and np.max(stops - starts) > longest:
        remedy = f"some are over the model's limit of {longest}"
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


def _count_of(sequences: Sequences, share: float) -> int:
    return min(max(1, round(len(sequences) * share)), len(sequences) - 1)


def hold_out(sequences: Sequences, share: float) -> tuple[Sequences, Sequences]:
    count = _count_of(sequences, share)
    return sequences[:-count], sequences[-count:]


def _hold_out_scored(
    sequences: Sequences, flags: Namespace, are_conversations: bool
) -> tuple[Sequences, Sequences]:
    """Holds out no more than is scored. A share that is named is all scored by default."""
    count = _count_of(sequences, flags.held_out)
    if "eval_sequences" in flags.given or "held_out" not in flags.given:
        count = min(count, flags.eval_sequences)
    if not are_conversations:  # A sequence from the middle would share sentences with trained ones.
        return sequences[:-count], sequences[-count:]
    is_held = np.zeros(len(sequences), bool)  # Evenly spaced, since files are often sorted.
    is_held[np.arange(1, count + 1) * len(sequences) // count - 1] = True
    return sequences[~is_held], sequences[is_held]


def _sample(sequences: Sequences, most: int) -> Sequences:
    return sequences[:: max(1, len(sequences) // most)][:most]


def describe_text(sequences: Sequences) -> str:
    return f"{len(sequences):,} sequences of {len(sequences.row(0))} tokens"
