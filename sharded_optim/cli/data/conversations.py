"""Brings the records of OpenAI, TRL, ShareGPT and Alpaca into the form that templates take."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

from sharded_optim.cli.data.records import Record
from sharded_optim.cli.errors import UsageError

Message = dict[str, Any]

# The keys that make a record a conversation. The last of each holds what is trained.
LAYOUTS = (("messages",), ("prompt", "completion"), ("conversations",), ("instruction", "output"))
PREFERENCE_KEYS = ("rejected", "rejected_messages")
SYSTEM_KEYS = ("system", "system_prompt")
# These would bear on the answer, so the messages must hold their text.
CONTEXT_KEYS = ("instruction", "input", "context")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates differ.
_MEDIA_KEYS = ("image", "images", "video", "videos", "audio", "audios")
_LABEL_KEYS = ("label", "kto_tag")
_TOOL_KEYS = ("tools", "functions")
EXTRA_KEYS = (
    *(*SYSTEM_KEYS, "history", *_TOOL_KEYS, "chat_template_kwargs"),
    *(*CONTEXT_KEYS, *REASONING_KEYS, *_MEDIA_KEYS, *_LABEL_KEYS, *PREFERENCE_KEYS),
)
MOST_MESSAGES = 2000  # The template is applied once for each answer.

_WEIGHT_KEYS = ("weight", "loss_weight", "loss", "train")
# A misspelt "assistant" would otherwise go untrained, and nobody would know.
_ROLES = {
    **{role: role for role in ("system", "user", "assistant", "tool", "developer", "ipython")},
    **{"human": "user", "gpt": "assistant", "function_call": "assistant"},
    **{"observation": "tool", "function": "tool"},
}
_LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


class Conversation(NamedTuple):
    place: str
    messages: list[Message]
    answers: list[int]  # The messages that are trained.
    template_options: dict[str, Any]
    is_plain_pair: bool  # A prompt and a completion as strings, which can do without a template.


def is_empty(value: Any) -> bool:
    return value is None or value == [] or (isinstance(value, str) and not value.strip())


def conversation_of(record: Record, layout: tuple[str, ...]) -> Conversation:
    """Uses every key of the record that bears on training, or refuses it."""
    place = record.place
    fields = {key: value for key, value in record.value.items() if not is_empty(value)}
    context, is_plain_pair = 0, False
    if len(layout) == 1:
        own = _messages(place, layout[0], _decoded(place, layout[0], fields.pop(layout[0])))
    else:
        prompt, completion = (_side(record, key) for key in layout)
        if isinstance(prompt, str) and "input" in fields:
            prompt = "\n".join(filter(None, [prompt, _text(place, fields, "input")]))
        own = _messages(place, layout[0], prompt, "user")
        if layout[0] == "prompt":
            context = len(own)
            is_plain_pair = isinstance(prompt, str) and isinstance(completion, str)
        own += _messages(place, layout[1], completion, "assistant")
    start = int(bool(own) and own[0]["role"] == "system")
    messages = [*own[:start], *_history(place, fields.get("history")), *own[start:]]
    for key in SYSTEM_KEYS:
        if key in fields and (not messages or messages[0]["role"] != "system"):
            messages.insert(0, {"role": "system", "content": _text(place, fields, key)})
    if context:  # With a completion, what has been added is part of the prompt.
        context += len(messages) - len(own)
    if len(messages) > MOST_MESSAGES:
        raise UsageError(
            f"{place} has {len(messages):,} messages, and the limit is {MOST_MESSAGES:,}: split it"
        )
    _require_nothing_lost(place, fields, messages)
    answers = [
        number
        for number, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("weight", 1) and number >= max(1, context)
    ]
    if not answers:
        raise UsageError(f"{place} has no answer to train on, from the role 'assistant'")
    options = _template_options(place, fields)
    is_plain_pair = is_plain_pair and len(messages) == 2 and not options["tools"]
    return Conversation(place, messages, answers, options, is_plain_pair)


def preference_refusal(place: str) -> UsageError:
    return UsageError(
        f"{place} is a preference pair, and `train` only imitates answers: use a DPO trainer, or "
        "make the chosen answer the conversation's last message"
    )


def _require_nothing_lost(place: str, fields: dict[str, Any], messages: list[Message]) -> None:
    is_answered = bool(messages) and messages[-1]["role"] == "assistant"
    if fields.keys() & PREFERENCE_KEYS and not is_answered:
        raise preference_refusal(place)
    for key in _LABEL_KEYS:
        if str(fields.get(key)).strip().lower() in ("false", "0", "0.0"):
            raise UsageError(
                f"{place} has {fields[key]!r} under {key!r}, which marks an answer to avoid, and "
                "`train` only imitates answers: remove such records, or rename a key that means "
                "something else"
            )
    for key in _MEDIA_KEYS:
        if key in fields:
            raise UsageError(f"{place} has {key!r}, and `train` takes only text")
    texts = [each.get(key, "") for each in messages for key in ("content", "reasoning_content")]
    for key in (*SYSTEM_KEYS, *CONTEXT_KEYS, *REASONING_KEYS):
        if key in fields and not any(str(fields[key]).strip() in text for text in texts):
            raise UsageError(
                f"{place} has {fields[key]!r:.40} under {key!r}, which its messages lack: move it "
                "into them, or remove the key"
            )


def _text(place: str, fields: dict[str, Any], key: str) -> str:
    if not isinstance(fields[key], str):
        raise UsageError(f"{place} has {fields[key]!r:.40} under {key!r}, which is not a string")
    return fields[key]


def _decoded(place: str, key: str, value: Any) -> Any:
    """Parses a string, since a table's cell can hold a list or an object only as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{place} has a string under {key!r} that is not JSON") from error


def _side(record: Record, key: str) -> Any:
    """The prompt or the completion, which is a string or a list of messages."""
    value = record.value[key]
    if record.is_table_row and _LIST_OF_MESSAGES.match(value):
        return _decoded(record.place, key, value)
    return "" if value is None and not is_empty(record.value.get("input")) else value


def _history(place: str, value: Any) -> list[Message]:
    """Alpaca's earlier turns, which are pairs of a question and its answer."""
    turns = _decoded(place, "history", value) or []
    if isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        roles = "user", "assistant"
        turns = [{"role": roles[n], "content": turn[n]} for turn in turns for n in range(2)]
    return _messages(place, "history", turns)


def _messages(place: str, key: str, value: Any, role_of_string: str | None = None) -> list[Message]:
    if isinstance(value, str) and role_of_string:
        return [{"role": role_of_string, "content": value}]
    if not _is_list_of_objects(value):
        wanted = "a string or a list of messages" if role_of_string else "a list of messages"
        raise UsageError(f"{place} has {value!r:.40} under {key!r}, which is not {wanted}")
    return [_message(f"{place}: message {n} of {key!r}", each) for n, each in enumerate(value, 1)]


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _message(place: str, given: Message) -> Message:
    # Templates ask only whether a key is there.
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role", message.pop("from", None))
    if not isinstance(role, str) or role not in _ROLES:
        found = "no 'role'" if role is None else f"the role {role!r}"
        raise UsageError(f"{place} has {found}: use system, user, assistant or tool")
    content = message.pop("content", message.pop("value", None))
    parts = content if isinstance(content, list) else [{"text": content}]
    if role == "function_call":
        parts = [{"type": "tool_call", "value": content}]
    calls = _calls(place, message.pop("tool_calls", None))
    calls += _calls(place, message.pop("function_call", None))
    thoughts = [_text(place, message, key) for key in REASONING_KEYS if message.get(key)][:1]
    if content is None and calls:
        parts = []
    texts = []
    for part in parts:
        kind = str(part.get("type") or "text") if isinstance(part, dict) else None
        value = kind and next((part[key] for key in ("text", "value", kind) if key in part), None)
        if kind == "tool_call" and value:
            calls += _calls(place, value)
        elif kind in REASONING_KEYS and isinstance(value, str):
            thoughts.append(value)
        elif kind in ("text", "input_text", "output_text") and isinstance(value, str):
            texts.append(value)
        else:
            raise UsageError(f"{place} has no text under 'content', but {content!r:.60}")
    message |= {"role": _ROLES[role], "content": "".join(texts)}
    if calls:
        message["tool_calls"] = calls
    if reasoning := "".join(thoughts):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    return message | _weight(place, message)


def _weight(place: str, message: Message) -> dict[str, int]:
    """Whether an answer is trained, under any of the names that this has."""
    if message["role"] != "assistant":
        if message.get("loss_weight"):
            raise UsageError(f"{place} has a 'loss_weight', and only answers are trained")
        return {}
    weights = {key: message[key] for key in _WEIGHT_KEYS if key in message}
    for key, weight in weights.items():
        if weight not in (0, 1):
            raise UsageError(f"{place} has {weight!r:.40} under {key!r}: give 0 or 1")
    return {"weight": min(weights.values())} if weights else {}


def _calls(place: str, value: Any) -> list[dict[str, Any]]:
    """Tool calls with their arguments as an object, which a template would otherwise quote."""
    calls = _functions(place, "tool_calls", value)
    for call in calls:
        arguments = _decoded(place, "arguments", call["function"].get("arguments") or {})
        call["function"] = call["function"] | {"arguments": arguments}
    return calls


def _functions(place: str, key: str, value: Any) -> list[dict[str, Any]]:
    """Tools or calls, each as `{"type": "function", "function": {"name": ...}}`."""
    value = _decoded(place, key, value or None) or []
    items = [value] if isinstance(value, dict) else value
    if _is_list_of_objects(items):
        items = [
            {"type": "function", **item} if "function" in item else _wrapped(item) for item in items
        ]
        functions = [item["function"] for item in items]
        if _is_list_of_objects(functions) and all(
            isinstance(function.get("name"), str) for function in functions
        ):
            return items
    raise UsageError(f"{place} has {value!r:.40} under {key!r}: each tool or call needs a 'name'")


def _wrapped(function: dict[str, Any]) -> dict[str, Any]:
    call_id = {"id": function["id"]} if "id" in function else {}
    return {"type": "function", "function": function, **call_id}


def _template_options(place: str, fields: dict[str, Any]) -> dict[str, Any]:
    options = _decoded(place, "chat_template_kwargs", fields.get("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise UsageError(f"{place} has no object under 'chat_template_kwargs'")
    options = {key: value for key, value in options.items() if value is not None}
    tools = [tool for key in _TOOL_KEYS for tool in _functions(place, key, fields.get(key))]
    return options | {"tools": tools + _functions(place, "tools", options.get("tools")) or None}
