"""Decides what each record is, a text or a conversation, and refuses what is neither."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from sharded_optim.cli.data.records import Record, records_of
from sharded_optim.cli.data.sources import DataFile
from sharded_optim.cli.errors import UsageError

DEFAULT_FIELD = "text"
_CHAT_KEYS = ("messages", "prompt", "completion")
_TEMPLATE_KEYS = ("tools", "chat_template_kwargs")
# A misspelt "assistant" would otherwise go untrained, and nobody would know.
_ROLES = ("system", "user", "assistant", "tool", "developer", "function", "ipython")
_SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, Any]


class Document(NamedTuple):
    place: str
    parts: Iterable[str]  # To be joined, but perhaps too many to hold at once.


class Conversation(NamedTuple):
    place: str
    messages: list[Message]
    answers: list[int]  # The messages that are trained.
    template_options: dict[str, Any]
    is_plain_pair: bool  # A prompt and a completion as strings, which can do without a template.


Example = Document | Conversation


class Examples:
    """Iterates over the examples of some files, or with none over Python's reference manual."""

    def __init__(self, files: Sequence[DataFile], text_field: str) -> None:
        self.files, self.text_field = files, text_field
        self.empty_records = 0

    def __iter__(self) -> Iterator[Example]:
        if not self.files:
            yield Document("Python's reference manual", [reference_manual()])
        keys, first = [self.text_field, *_CHAT_KEYS], None
        for file in self.files:
            is_empty = True
            for record in records_of(file, keys, _TEMPLATE_KEYS):
                example = _example_of(record, self.text_field)
                if example is None:
                    self.empty_records += 1
                    continue
                first, is_empty = first or example, False
                if type(example) is not type(first):
                    raise UsageError(
                        f"one of {first.place} and {example.place} is text, and the other a "
                        "conversation: train on one kind at a time"
                    )
                yield example
            if is_empty:
                raise UsageError(f"the data file {file.label} is empty, or all its records are")


def reference_manual() -> str:
    from pydoc_data.topics import topics

    # Topics share paragraphs, which would otherwise be both trained on and held out.
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    text = "\n".join(dict.fromkeys(part.strip("\n") for part in paragraphs))
    return "\n".join(line for line in text.split("\n") if line.strip())


def _example_of(record: Record, text_field: str) -> Example | None:
    """Returns None if the record is empty."""
    place, value = record
    if isinstance(value, Iterator):
        return Document(place, value)
    fields = value if isinstance(value, dict) else {text_field: value}
    shapes: list[tuple[str, ...]] = [(text_field,)]
    if text_field == DEFAULT_FIELD:
        shapes += [("messages",), ("prompt", "completion")]
    shapes = [shape for shape in shapes if all(key in fields for key in shape)]
    if not shapes:
        raise UsageError(
            f"{place} has no string under {text_field!r}, no 'messages', and no 'prompt' with a "
            f"'completion' (it has {', '.join(map(repr, fields)) or 'no key'}): see --text-field"
        )
    shape = next((shape for shape in shapes if not _is_empty(fields[shape[-1]])), None)
    if shape is None:
        return None
    values = [fields[key] for key in shape]
    if _SURROGATE.search(json.dumps(values, ensure_ascii=False, default=str)):
        raise UsageError(f"{place} holds half of a surrogate pair, which is not a character")
    prompt: list[Message] = []
    if len(shape) == 2:
        prompt = _messages(place, "prompt", values[0], "user")
        messages = prompt + _messages(place, "completion", values[1], "assistant")
    elif shape == ("messages",) or isinstance(values[0], list):
        messages = _messages(place, shape[0], _decoded(place, shape[0], values[0]))
    elif isinstance(values[0], str):
        return Document(place, values)
    else:
        raise UsageError(
            f"{place} has no string under {text_field!r}, but {values[0]!r:.40}: see --text-field"
        )
    answers = [
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("weight") != 0
        if number >= max(1, len(prompt))
    ]
    if not answers:
        raise UsageError(f"{place} has no answer to train on, from the role 'assistant'")
    is_plain_pair = len(shape) == 2 and all(isinstance(value, str) for value in values)
    return Conversation(place, messages, answers, _template_options(place, fields), is_plain_pair)


def _is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def _decoded(place: str, key: str, value: Any) -> Any:
    """A table's cell can hold a list or an object only as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place} has a string under {key!r} that is not JSON") from error


def _messages(place: str, key: str, value: Any, role_of_string: str | None = None) -> list[Message]:
    if isinstance(value, str) and role_of_string:
        return [{"role": role_of_string, "content": value}]
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        wanted = "a string or " * bool(role_of_string) + "a list of messages"
        raise UsageError(f"{place} has {value!r:.40} under {key!r}, which is not {wanted}")
    return [_message(f"{place}: message {n} of {key!r}", each) for n, each in enumerate(value, 1)]


def _message(place: str, given: Message) -> Message:
    # Parquet gives each message the keys of all, and templates ask only whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    if message.get("role") not in _ROLES:
        found = f"the role {message['role']!r}" if "role" in message else "no 'role'"
        raise UsageError(f"{place} has {found}: use {', '.join(_ROLES[:3])} or tool")
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UsageError(f"{place} has no text under 'content'")
    return message | {"content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _template_options(place: str, fields: dict[str, Any]) -> dict[str, Any]:
    tools, options = (_decoded(place, key, fields.get(key) or None) for key in _TEMPLATE_KEYS)
    if not isinstance(options, dict | None):
        raise UsageError(f"{place} has no object under 'chat_template_kwargs'")
    return {"tools": tools or None, **{k: v for k, v in (options or {}).items() if v is not None}}
