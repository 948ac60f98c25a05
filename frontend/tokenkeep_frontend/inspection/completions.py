"""A reply of the Completions API, or an event of one, as the chat chunk that says the same."""

import re
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec import Struct

from . import wire
from .received import Received

# How tokenkeep and OpenAI name a token that has part of a character.
_ESCAPED_BYTE = re.compile(rb"\\x([89a-f][0-9a-f])")


class _Logprobs(Struct):
    tokens: list[str | None] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None
    content: list[wire.Entry | None] | None = None
    """Some servers use chat's shape."""


class _TextChoice(Struct):
    text: str | None = None
    logprobs: _Logprobs | None = None


class _Completion(Struct):
    choices: list[_TextChoice] | None = None


def as_chunk(fields: dict[str, Any]) -> wire.Chunk:
    chunk = msgspec.convert(fields, wire.Chunk)
    for choice, own in zip(chunk.choices or (), msgspec.convert(fields, _Completion).choices or (), strict=True):
        choice.delta = wire.ChunkMessage(own.text)
        if own.logprobs and own.logprobs.content is None:
            lists = own.logprobs
            rows = zip_longest(lists.tokens or (), lists.token_logprobs or (), lists.top_logprobs or ())
            choice.logprobs = wire.Logprobs([_entry(*row) for row in rows])
    return chunk


def set_echo_apart(received: Received) -> None:
    """With `echo`, the logprobs begin with those of the prompt. The sign is that the first one is null."""
    for choice in received.choices.values():
        if not choice.entries or choice.entries[0].logprob is not None:
            continue
        generated = len(choice.ids) or (received.completion_tokens if len(received.choices) == 1 else None)
        echoed = len(choice.prompt_ids) or 1  # with no count, only the first is sure to be the prompt's
        if generated is not None:
            echoed = max(0, len(choice.entries) - generated)
        choice.echo, choice.entries = choice.entries[:echoed], choice.entries[echoed:]


def _entry(name: str | None, logprob: float | None, best: dict[str, float | None] | None = None) -> wire.Entry:
    entry = wire.Entry(name, logprob=logprob, top_logprobs=[_entry(*other) for other in (best or {}).items()])
    if name and _ESCAPED_BYTE.search(name.encode()):
        escaped = name.removeprefix("bytes:").encode()
        entry.raw = list(_ESCAPED_BYTE.sub(lambda byte: bytes.fromhex(byte[1].decode()), escaped))
    return entry
