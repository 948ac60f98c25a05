"""A reply of the Responses API, or an event of one, as the chat chunk that says the same."""

from typing import Any

import msgspec
from msgspec import Struct

from . import wire

_ENDS = ("completed", "incomplete", "failed", "cancelled")
_CALLS = ("function_call", "custom_tool_call")


class _TextPart(Struct):
    text: str | None = None
    logprobs: list[wire.Entry | None] | None = None


class _OutputItem(Struct):
    type: str = ""
    content: list[_TextPart] | None = None
    summary: list[_TextPart] | None = None
    name: str | None = None
    arguments: Any = None
    input: Any = None


class _Incomplete(Struct):
    reason: str | None = None


class _Response(wire.TopLevel):
    status: str | None = None
    incomplete_details: _Incomplete | None = None
    output: list[_OutputItem] | None = None


class _ResponsesEvent(Struct):
    type: str = ""
    output_index: int = 0
    item: _OutputItem | None = None
    delta: str | None = None
    logprobs: list[wire.Entry | None] | None = None
    response: _Response | None = None
    message: str | None = None
    error: Any = None


def is_of_responses(document: dict[str, Any]) -> bool:
    """Whether a reply that starts with this document is of the Responses API."""
    return document.get("object") == "response" or str(document.get("type")).startswith("response.")


class ResponsesReader:
    """A stream sends each item twice: in deltas, and whole at the end. The end is used only if it had no deltas."""

    def __init__(self, last: dict[str, Any]) -> None:
        final = last.get("response", last)
        self.has_all_logprobs = isinstance(final, dict) and isinstance(final.get("logprobs"), list)
        self._named: set[int] = set()
        self._streamed: set[int] = set()

    def as_chunk(self, fields: dict[str, Any]) -> wire.Chunk:
        if fields.get("object") == "response":
            return self._ending(msgspec.convert(fields, _Response))
        event = msgspec.convert(fields, _ResponsesEvent)
        if event.response and event.response.status in _ENDS:
            return self._ending(event.response)
        if event.type == "error" or event.error:
            return wire.Chunk(error=event.message or event.error or "with no message")
        if event.type == "response.output_item.added" and event.item and event.item.type in _CALLS:
            self._named.add(event.output_index)
            return wire.Chunk([_call(event.output_index, event.item.type, event.item.name, None)])
        return wire.Chunk([self._delta(event) if event.type.endswith(".delta") else wire.ChunkChoice()])

    def _delta(self, event: _ResponsesEvent) -> wire.ChunkChoice:
        self._streamed.add(event.output_index)
        kind = event.type.removeprefix("response.")
        if kind.startswith(_CALLS):
            return _call(event.output_index, kind, None, event.delta)
        if kind.startswith("reasoning"):
            return wire.ChunkChoice(delta=wire.ChunkMessage(reasoning=event.delta))
        if kind.startswith("output_text"):
            return self._answer(_TextPart(event.delta, event.logprobs))
        return wire.ChunkChoice()

    def _answer(self, part: _TextPart) -> wire.ChunkChoice:
        """An empty list of logprobs counts as none, since the API sends one when no logprobs were asked for."""
        logprobs = wire.Logprobs(part.logprobs) if part.logprobs and not self.has_all_logprobs else None
        return wire.ChunkChoice(delta=wire.ChunkMessage(part.text), logprobs=logprobs)

    def _whole(self, index: int, item: _OutputItem) -> list[wire.ChunkChoice]:
        if item.type in _CALLS:
            return [_call(index, item.type, None if index in self._named else item.name, item.arguments or item.input)]
        if item.type == "reasoning":
            parts = item.content or item.summary or ()
            return [wire.ChunkChoice(delta=wire.ChunkMessage(reasoning=part.text)) for part in parts]
        return [self._answer(part) for part in item.content or ()]

    def _ending(self, response: _Response) -> wire.Chunk:
        items = [(index, item) for index, item in enumerate(response.output or ()) if index not in self._streamed]
        choices = [choice for index, item in items for choice in self._whole(index, item)]
        return response.chunk(*choices, wire.ChunkChoice(finish_reason=_finish_reason(response)))


def _call(index: int, kind: str, name: str | None, arguments: Any) -> wire.ChunkChoice:
    if kind.startswith("custom"):
        call = wire.ToolCall(index, custom=wire.Custom(name, arguments))
    else:
        call = wire.ToolCall(index, wire.Function(name, arguments))
    return wire.ChunkChoice(delta=wire.ChunkMessage(tool_calls=[call]))


def _finish_reason(response: _Response) -> str | None:
    if response.status == "completed":
        return "tool_calls" if any(item.type in _CALLS for item in response.output or ()) else "stop"
    if response.status == "incomplete":
        reason = (response.incomplete_details or _Incomplete()).reason
        return "length" if reason in (None, "max_output_tokens") else reason
    return None
