"""One message, in the keys and types that a template reads."""

import json
from dataclasses import dataclass, field
from typing import Any

import msgspec

from ..core.messages import Message, join_texts
from .reshaping.veil import VEIL

AS_PART = "content part"

_decode_object = msgspec.json.Decoder(dict[str, Any]).decode


@dataclass(frozen=True, kw_only=True)
class Spelling:
    takes_objects: bool
    """As a call's arguments."""
    takes_text: bool
    """Any text as a call's arguments, JSON or not."""
    no_content: Message = field(default_factory=lambda: {"content": ""})
    """For a message that has only calls."""
    reasoning_key: str = "reasoning_content"
    no_reasoning: Message = field(default_factory=dict)
    """For an assistant's message that has none."""
    one_text_beside_calls: bool = False
    """Reasoning or content, but not both."""
    never_empty: frozenset[str] = frozenset()
    """The roles whose messages must have some text."""

    def of(self, message: Message) -> Message:
        message = dict(message)
        reasoning = message.pop("reasoning_content", "")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [self._call(call) for call in calls]
            if reasoning and self.one_text_beside_calls:
                reasoning, message["content"] = join_texts(reasoning, message["content"]), ""
            if not message["content"]:
                del message["content"]
                message |= self.no_content
        elif not message["content"] and message["role"] in self.never_empty:
            message["content"] = VEIL
        if not reasoning:
            return message | self.no_reasoning if message["role"] == "assistant" else message
        if self.reasoning_key != AS_PART:
            return message | {self.reasoning_key: reasoning}
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": message.get("content") or ""}]
        return message | {"content": parts}

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        return {**call, "function": {**call["function"], "arguments": self._arguments(call["function"]["arguments"])}}

    def _arguments(self, given: str | dict[str, Any]) -> str | dict[str, Any]:
        parsed = parse_arguments(given)
        if parsed is None:
            if self.takes_text:
                return given
            return {} if self.takes_objects else "{}"
        return parsed if self.takes_objects else arguments_text(given)


def parse_arguments(arguments: str | dict[str, Any]) -> dict[str, Any] | None:
    """Nothing if they are cut short, or are not an object."""
    if isinstance(arguments, dict):
        return arguments
    try:
        return _decode_object(arguments)
    except (msgspec.DecodeError, RecursionError):
        return None


def arguments_text(arguments: str | dict[str, Any]) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
