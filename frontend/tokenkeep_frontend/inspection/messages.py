"""A reply of Anthropic's Messages API, or an event of one, as the chat chunk that says the same."""

import json
from typing import Any

import msgspec
from msgspec import Struct

from . import wire

_FINISH_REASONS = {"end_turn": "stop", "stop_sequence": "stop", "tool_use": "tool_calls", "max_tokens": "length"}


class _Block(Struct):
    """A content block, the delta of one, or the delta of the whole message."""

    text: str | None = None
    thinking: str | None = None
    name: str | None = None
    input: Any = None
    partial_json: str | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


class _MessagesEvent(wire.TopLevel):
    type: str = ""
    index: int = 0
    message: "_MessagesEvent | None" = None
    content: list[_Block] = msgspec.field(default_factory=list)
    content_block: _Block | None = None
    delta: _Block | None = None
    stop_reason: str | None = None
    stop_sequence: str | None = None


def is_of_messages(document: dict[str, Any]) -> bool:
    """Whether a reply that starts with this document is of the Messages API."""
    return document.get("type") in ("message", "message_start", "ping")


def as_chunk(fields: dict[str, Any]) -> wire.Chunk:
    document = msgspec.convert(fields, _MessagesEvent)
    if document.message:
        return wire.Chunk([wire.ChunkChoice()], prompt_token_ids=document.message.prompt_token_ids)
    parts = dict(enumerate(document.content))
    if part := document.content_block or document.delta:
        parts[document.index] = part
    calls = [
        wire.ToolCall(index, wire.Function(part.name, _arguments(part, whole=document.type == "message")))
        for index, part in parts.items()
        if part.name or part.partial_json
    ]
    message = wire.ChunkMessage(
        content="".join(part.text or "" for part in parts.values()),
        reasoning="".join(part.thinking or "" for part in parts.values()),
        tool_calls=calls,
    )
    ending = document.delta or document
    reason = _FINISH_REASONS.get(ending.stop_reason or "", ending.stop_reason)
    return document.chunk(wire.ChunkChoice(delta=message, finish_reason=reason, matched_stop=ending.stop_sequence))


def _arguments(part: _Block, *, whole: bool) -> str | None:
    """A stream opens a call with an empty `input`, which is no part of its arguments."""
    return json.dumps(part.input, ensure_ascii=False) if whole else part.partial_json
