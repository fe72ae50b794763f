"""Turns examples into rows of tokens, a little at a time.

A row is an int32 array. A token that the loss leaves out is stored as its complement, `~token`.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from sharded_optim.cli.data.chat_template import ChatTemplate, shared_length
from sharded_optim.cli.data.conversations import Conversation
from sharded_optim.cli.data.examples import Document, Example, Reading
from sharded_optim.cli.errors import UsageError

TokenRow = NDArray[np.int32]

# In characters. A tokenizer takes a few hundred bytes for each that it is given at once.
_PIECE, _BATCH = 2**13, 2**16
_MARGIN = 256  # How far on each side of a cut the text is taken to affect its tokens.


class _TextChunk(NamedTuple):
    place: str
    context: str  # The text before it, which is empty for a document's first piece.
    text: str
    is_last: bool


def token_ids(row: TokenRow) -> TokenRow:
    return np.where(row < 0, ~row, row)


def first_target(row: TokenRow) -> int:
    """The place of the first token with a loss. Nothing predicts that at place 0."""
    return 1 + int(np.argmax(np.append(row[1:] >= 0, True)))


def tokenized(
    examples: Iterable[Example], tokenizer: Any, reading: Reading
) -> tuple[bool, Iterator[TokenRow]]:
    """Returns whether these are conversations, whose rows stand alone. Rows of text are joined."""
    rest = iter(examples)
    first = next(rest)
    every = chain([first], rest)
    if isinstance(first, Document):
        return False, _text_rows(cast(Iterator[Document], every), tokenizer)
    return True, _chat_rows(cast(Iterator[Conversation], every), reading, tokenizer)


def _encode(tokenizer: Any, *texts: str) -> list[list[int]]:
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    return tokenizer(list(texts), **options)["input_ids"]


def _frame(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens before and after a document: BOS where the tokenizer adds it, and EOS."""
    bos, eos = tokenizer.bos_token_id, tokenizer.eos_token_id
    adds_bos = tokenizer("a")["input_ids"][:1] == [bos]
    return ([bos] if adds_bos else []), ([] if eos is None else [eos])


def _opened(ids: list[int], opening: list[int]) -> list[int]:
    return ids if ids[: len(opening)] == opening else opening + ids


def _text_rows(documents: Iterable[Document], tokenizer: Any) -> Iterator[TokenRow]:
    opening, closing = _frame(tokenizer)
    pieces = (piece for document in documents for piece in _pieces(document, tokenizer))
    for batch in _batched(pieces):
        contexts = _encode(tokenizer, *(piece.context for piece in batch))
        wholes = _encode(tokenizer, *(piece.context + piece.text for piece in batch))
        for piece, context, whole in zip(batch, contexts, wholes, strict=True):
            if whole[: len(context)] != context:
                raise UsageError(
                    f"{piece.place} cannot be tokenized in pieces near {piece.text[:40]!r}: "
                    "shorten that word"
                )
            ids = whole[len(context) :] if piece.context else _opened(whole, opening)
            yield np.array(ids + closing if piece.is_last else ids, np.int32)


def _batched(pieces: Iterable[_TextChunk]) -> Iterator[list[_TextChunk]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + _MARGIN
        if size >= _BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _pieces(document: Document, tokenizer: Any) -> Iterator[_TextChunk]:
    """Cuts only between tokens, so the pieces have the tokens that the whole text would have."""
    context = pending = ""
    for part in document.parts:
        for start in range(0, len(part), _PIECE):
            pending += part[start : start + _PIECE]
            tail = pending[-3 * _MARGIN :] if len(pending) > _PIECE else None
            if tail and (cut := _token_boundary(tail, tokenizer)):
                yield _TextChunk(document.place, context, pending[: cut - len(tail)], False)
                context, pending = tail[:cut], tail[cut:]
    yield _TextChunk(document.place, context, pending, True)


def _token_boundary(text: str, tokenizer: Any) -> int | None:
    """Finds one in the middle third of the text. The likeliest are before spaces."""
    (whole,) = _encode(tokenizer, text)
    for cut in sorted(range(_MARGIN, 2 * _MARGIN), key=lambda at: not text[at].isspace()):
        (head,) = _encode(tokenizer, text[:cut])
        if whole[: len(head)] == head:
            return cut
    return None


def _chat_rows(
    conversations: Iterable[Conversation], reading: Reading, tokenizer: Any
) -> Iterator[TokenRow]:
    """An answer is what the template adds to the prompt that would have asked for it.

    Some templates rewrite an answer once another follows, to drop its reasoning for one. Then the
    conversation gives several rows, so that each answer is trained as the model is to write it.
    """
    opening, closing = _frame(tokenizer)
    template = ChatTemplate(tokenizer)
    render = template.unchecked_turns if reading.version == 2 else template.turns
    longest = reading.longest or math.inf
    for conversation in conversations:
        turns: Iterable[list[list[int]]]
        if conversation.is_plain_pair and not tokenizer.chat_template:
            asked, answer = (message["content"] for message in conversation.messages)
            prompt, whole = _encode(tokenizer, asked, asked + answer)
            turns = [[_opened(prompt, opening), _opened(whole, opening) + closing]]
        else:  # One at a time, since each holds all of the turns before it.
            turns = (_encode(tokenizer, *texts) for texts in render(conversation))
        row = np.zeros(0, np.int32)
        for prompt, whole in turns:
            if len(whole) > longest and not reading.may_cut:
                raise UsageError(
                    f"{conversation.place} is over the model's limit of {longest} tokens: shorten "
                    f"it, or give --seq-len {longest} to cut such conversations"
                )
            longer = np.array(whole, np.int32)
            longer[: shared_length(prompt, whole)] ^= -1
            if np.array_equal(token_ids(row), whole[: len(row)]):
                longer[: len(row)] = row
            else:
                yield row
            row = longer
            if len(prompt) >= longest:  # No later answer could be reached.
                break
        yield row
