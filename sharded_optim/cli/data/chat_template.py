"""Turns a conversation into text by the model's chat template, which must lose nothing of it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import transformers

from sharded_optim.cli.data.conversations import REASONING_KEYS, Conversation, Message
from sharded_optim.cli.errors import UsageError, first_line

_MARK = re.compile(r"Zq\d+qZ")
_CLOSING_TAG = re.compile(r"<[^<>/]+>\s*\Z")


def stop_tokens(tokenizer: Any) -> list[str]:
    """The tokens at which generation ends, by the tokenizer and by the configs beside it."""
    ids = [tokenizer.eos_token_id]
    if tokenizer.name_or_path:
        for kind in (transformers.GenerationConfig, transformers.AutoConfig):
            with suppress(OSError, ValueError):
                config = kind.from_pretrained(tokenizer.name_or_path, trust_remote_code=False)
                listed = getattr(config, "eos_token_id", None)
                ids += listed if isinstance(listed, list) else [listed]
    added = tokenizer.added_tokens_decoder
    return [added[each].content for each in dict.fromkeys(ids) if each in added]


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differences = (at for at, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


class _Part(NamedTuple):
    """Something in a conversation that the template has to print."""

    description: str
    message: int  # It is -1 for a tool.
    is_passing: bool  # A template may drop it from an answer once others follow.


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._stops = tokenizer, stop_tokens(tokenizer)

    def unchecked_turns(self, conversation: Conversation) -> Iterator[tuple[str, str]]:
        """For each answer, its prompt, and the conversation up to its end."""
        for answer in conversation.answers:
            yield self._text(conversation, answer, True), self._text(conversation, answer + 1)

    def turns(self, conversation: Conversation) -> Iterator[tuple[str, str]]:
        """The same, but each answer ends in a stop token, and a part that is lost is an error."""
        if any("tool_calls" in each for each in conversation.messages) and self._takes_json:
            conversation = _with_json_arguments(conversation)
        marked, parts = _marked(conversation)
        turns = self.unchecked_turns(conversation)
        for answer, (prompt, whole) in zip(conversation.answers, turns, strict=True):
            shared = len(prompt)
            if not whole.startswith(prompt):
                # The cue to answer may differ from how an answer begins, but not what is before it.
                shared = shared_length(prompt, whole)
                if shared < shared_length(prompt, self._text(conversation, answer)):
                    raise UsageError(
                        f"{conversation.place}: the chat template rewrites the messages before an "
                        "answer, so the answer cannot be told from them. A system message is the "
                        "usual cause"
                    )
            with_marks = self._text(marked, answer + 1)
            _require_parts(conversation.place, parts, answer, with_marks)
            if not any(stop in whole[shared:] for stop in self._stops):
                whole += self._ending(marked, answer, with_marks)
            yield prompt, whole

    def _text(self, conversation: Conversation, count: int, asks: bool = False) -> str:
        place, messages = conversation.place, conversation.messages[:count]
        if not self._tokenizer.chat_template:
            raise UsageError(
                f"{place} is a conversation, and the model's tokenizer has no chat template: use "
                "an instruction-tuned --model, or put a chat_template.jinja in the model's folder"
            )
        options = {**conversation.template_options, "add_generation_prompt": asks}
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template may raise anything.
            raise UsageError(f"the chat template refuses {place}: {first_line(error)}") from error

    def _ending(self, marked: Conversation, answer: int, text: str) -> str:
        """What to add to an answer that has no stop token. `text` is `marked` up to its end."""
        role = "tool" if "tool_calls" in marked.messages[answer] else "user"
        follower = {"role": role, "content": "a"}
        followed = marked._replace(messages=[*marked.messages[: answer + 1], follower])
        tail = text[text.rindex(_MARK.findall(text)[-1]) :]
        with suppress(UsageError):  # In GLM's template, the next turn's header is the stop token.
            after = self._text(followed, answer + 2).partition(tail)[2]
            for stop in self._stops:
                if after.lstrip().startswith(stop):
                    return after[: after.index(stop)] + stop
        # A base model often has its chat model's template, whose closing tag does not stop it. The
        # last answer teaches it to stop after that tag, and the others can stay in one sequence.
        if _CLOSING_TAG.search(tail) and answer != marked.answers[-1]:
            return ""
        if not self._stops:
            raise UsageError(
                f"{marked.place}: the model has no stop token to end an answer with: give its "
                "tokenizer an eos_token"
            )
        return self._stops[0]

    @cached_property
    def _takes_json(self) -> bool:
        """Whether a call's arguments must be a string, as in some of DeepSeek's templates."""
        call = {"id": "123456789", "type": "function"}
        function = {"function": {"name": "f", "arguments": {"key": 1}}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call | function]}
        trial = Conversation("", [{"role": "user", "content": "a"}, answer], [1], {}, False)
        try:
            return "{'key'" in self._text(trial, 2)
        except UsageError:
            return True


def _with_json_arguments(conversation: Conversation) -> Conversation:
    def with_json(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        return call | {"function": call["function"] | {"arguments": arguments}}

    messages = [message.copy() for message in conversation.messages]
    for message in messages:
        if "tool_calls" in message:
            message["tool_calls"] = list(map(with_json, message["tool_calls"]))
    return conversation._replace(messages=messages)


def _marked(conversation: Conversation) -> tuple[Conversation, dict[str, _Part]]:
    """A copy with a mark in each part, which shows in the text however the part is formatted."""
    parts: dict[str, _Part] = {}

    def mark(description: str, message: int, is_passing: bool = False) -> str:
        parts[name := f"Zq{len(parts)}qZ"] = _Part(description, message, is_passing)
        return name

    def renamed(tool: dict[str, Any], description: str, message: int) -> dict[str, Any]:
        name = tool["function"]["name"] + mark(description, message)
        return tool | {"function": tool["function"] | {"name": name}}

    def with_marks(number: int, given: Message) -> Message:
        message, role, calls = given.copy(), given["role"], given.get("tool_calls")
        if given.get("reasoning_content"):
            reasoning = given["reasoning_content"] + mark("the reasoning", number, True)
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        thought, closing, text = given["content"].rpartition("</think>")
        if role == "assistant" and thought.replace("<think>", "").strip():
            thought += mark("the reasoning", number, True)
        if text.strip() or (role == "assistant" and not calls):
            whose = "the answer's text" if role == "assistant" else f"the {role} message"
            text += mark(whose, number, bool(calls))
        if calls:
            message["tool_calls"] = [renamed(call, "the tool call", number) for call in calls]
        return message | {"content": thought + closing + text}

    options = conversation.template_options
    if tools := options.get("tools"):
        options = options | {"tools": [renamed(tool, "the list of tools", -1) for tool in tools]}
    messages = [with_marks(*each) for each in enumerate(conversation.messages)]
    return conversation._replace(messages=messages, template_options=options), parts


def _require_parts(place: str, parts: dict[str, _Part], answer: int, text: str) -> None:
    printed = set(_MARK.findall(text))
    for mark, part in parts.items():
        is_needed = part.message == answer or (part.message < answer and not part.is_passing)
        if is_needed and mark not in printed:
            raise UsageError(
                f"{place}: the model's chat template leaves out {part.description}. Use a --model "
                "whose template takes it, or remove it from the data"
            )
