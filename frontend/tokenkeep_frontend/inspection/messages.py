"""A reply of Anthropic's Messages API, or an event of one, as the chat chunk that says the same."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from . import wire

_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls", "max_tokens": "length"}


class _Part(Struct):
    """A block, a block's delta, or the message's."""

    text: str | None = None
    thinking: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class _Usage(Struct):
    output_tokens: int | None = None


class _Document(_Part):
    type: str = ""
    index: int = 0
    message: "_Document | None" = None
    content: list[_Part] = msgspec.field(default_factory=list)
    content_block: _Part | None = None
    delta: _Part | None = None
    usage: _Usage | None = None
    error: Any = None
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None
    logprobs: list[wire.Entry | None] | None = None
    tokenkeep: wire.Ours | None = None


def is_of_messages(document: dict[str, Any]) -> bool:
    """Whether a reply that starts with this is one."""
    return document.get("type") in ("message", "message_start")


def as_chunk(fields: dict[str, Any]) -> wire.Chunk:
    document = msgspec.convert(fields, _Document)
    if document.message:
        return wire.Chunk([wire.Choice(delta=wire.Message())], prompt_token_ids=document.message.prompt_token_ids)
    parts = dict(enumerate(document.content))
    if part := document.content_block or document.delta:
        parts[document.index] = part
    calls = [
        wire.ToolCall(index, wire.Function(part.name, _arguments(part, whole=document.type == "message")))
        for index, part in parts.items()
        if part.name or part.partial_json
    ]
    message = wire.Message(
        content="".join(part.text or "" for part in parts.values()),
        reasoning="".join(part.thinking or "" for part in parts.values()),
        tool_calls=calls,
    )
    ending = document.delta or document
    choice = wire.Choice(
        delta=message,
        logprobs=wire.Logprobs(document.logprobs),
        token_ids=document.token_ids,
        finish_reason=_FINISH_REASONS.get(ending.stop_reason or "", ending.stop_reason),
        matched_stop=ending.stop_sequence,
        tokenkeep=document.tokenkeep,
    )
    usage = wire.Usage(document.usage.output_tokens) if document.usage else None
    return wire.Chunk([choice], usage, document.prompt_token_ids, error=document.error)


def _arguments(part: _Part, *, whole: bool) -> str | None:
    """A stream opens a call with an empty `input`, which is no part of its arguments."""
    return json.dumps(part.input, ensure_ascii=False) if whole else part.partial_json
