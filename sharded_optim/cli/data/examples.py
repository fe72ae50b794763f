"""Decides what each record is, a text or a conversation, and refuses what is neither."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sharded_optim import migrations
from sharded_optim.cli.data import conversations
from sharded_optim.cli.data.conversations import Conversation, is_empty
from sharded_optim.cli.data.records import Record, RecordReader
from sharded_optim.cli.data.sources import DataFile
from sharded_optim.cli.errors import UsageError, as_usage_errors

# Saved with a run, which resumes with the reading that it began with. Raise it when the same data
# would give other tokens.
VERSION = 3
DEFAULT_FIELD = "text"
_LAYOUT_KEYS = tuple(key for layout in conversations.LAYOUTS for key in layout)
_CHAT_KEYS = {*_LAYOUT_KEYS, *conversations.SYSTEM_KEYS, *conversations.CONTEXT_KEYS, "history"}
_IDENTIFIER = re.compile(r"((.*_)?id)?", re.IGNORECASE)
_SURROGATE = re.compile("[\ud800-\udfff]")


class Document(NamedTuple):
    place: str
    parts: Iterable[str]  # To be joined, but perhaps too many to hold at once.


Example = Document | Conversation


class Reading(NamedTuple):
    """What decides the tokens of some files, beside the tokenizer."""

    text_field: str = DEFAULT_FIELD
    version: int = VERSION
    longest: int | None = None  # The most tokens that the model takes.
    may_cut: bool = False  # Whether a conversation may be longer than that.


class Examples:
    """Iterates over the examples of some files, or with none over Python's reference manual."""

    def __init__(self, files: Sequence[DataFile], reading: Reading) -> None:
        self.files, self.reading = files, reading
        self.notes = Counter[str]()  # What the user is to hear of, as in "3 empty record(s)".

    def __iter__(self) -> Iterator[Example]:
        if not self.files:
            yield Document("Python's reference manual", [reference_manual()])
        field, first = self.reading.text_field, None
        if self.reading.version == 2:
            keys, extra_keys = migrations.KEYS_OF_DATA_VERSION_2
        else:
            keys, extra_keys = _LAYOUT_KEYS, conversations.EXTRA_KEYS
        reader = RecordReader([field, *keys], extra_keys, self.reading.version, self.notes)
        for file in self.files:
            has_examples = False
            for record in reader.records_of(file):
                example = self._example_of(record)
                if example is None:
                    self.notes["empty record(s), which are skipped"] += 1
                    continue
                first, has_examples = first or example, True
                if type(example) is not type(first):
                    raise UsageError(
                        f"one of {first.place} and {example.place} is text, and the other a "
                        "conversation: train on one kind at a time"
                    )
                yield example
            if not has_examples:
                raise UsageError(f"the data file {file.label} is empty, or all its records are")

    def _example_of(self, record: Record) -> Example | None:
        """Returns None if the record is empty."""
        place, value, field = record.place, record.value, self.reading.text_field
        if isinstance(value, Iterator):
            return Document(place, value)
        fields = value if isinstance(value, dict) else {field: value}
        if self.reading.version == 2:
            with as_usage_errors(Exception, prefix=f"{place} is not what the run began with: "):
                old = migrations.example_of_data_version_2(fields, field)
            if isinstance(old, str):
                return Document(place, [old])
            return None if old is None else Conversation(place, *old)
        layout = _layout_of(place, fields, field)
        if layout is None:
            return None
        example: Example
        if layout != (field,) or isinstance(fields[field], list) or layout in conversations.LAYOUTS:
            example = conversations.conversation_of(record._replace(value=fields), layout)
            read = {*layout, *conversations.EXTRA_KEYS}
            unread = [key for key in fields if key not in read and not _IDENTIFIER.fullmatch(key)]
        elif isinstance(fields[field], str):
            example = Document(place, [fields[field]])
            unread = [key for key in fields if key in _CHAT_KEYS and field == DEFAULT_FIELD]
        else:
            raise UsageError(
                f"{place} has no string under {field!r}, but {fields[field]!r:.40}: "
                "see --text-field"
            )
        if _SURROGATE.search(json.dumps(example[1:], ensure_ascii=False, default=str)):
            raise UsageError(f"{place} holds half of a surrogate pair, which is not a character")
        for key in unread:
            self.notes[f"record(s) whose {key!r:.40} is not read: see --show-data"] += 1
        return example


def _layout_of(place: str, fields: dict[str, object], field: str) -> tuple[str, ...] | None:
    """The keys that hold the record's text or conversation, or None if they are empty."""
    layouts = [(field,), *conversations.LAYOUTS] if field == DEFAULT_FIELD else [(field,)]
    present = [layout for layout in layouts if all(key in fields for key in layout)]
    if present:
        return next((layout for layout in present if not is_empty(fields[layout[-1]])), None)
    if fields.keys() & conversations.PREFERENCE_KEYS and field == DEFAULT_FIELD:
        raise conversations.preference_refusal(place)
    raise UsageError(
        f"{place} has no string under {field!r}, no 'messages' or 'conversations', no 'prompt' "
        "with a 'completion', and no 'instruction' with an 'output' (it has "
        f"{', '.join(map(repr, fields)) or 'no key'}): rename its keys, or see --text-field"
    )


def reference_manual() -> str:
    from pydoc_data.topics import topics

    # Topics share paragraphs, which would otherwise be both trained on and held out.
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = "\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs))
    return "\n".join(line for line in text.split("\n") if line.strip())
