"""Where a message becomes a template's dict, in the keys and types that this template reads."""

from dataclasses import dataclass, field
from typing import Any

from ..core.messages import Assistant, Message, ToolCall, join_texts
from .escaping import INVISIBLE
from .samples import TemplateMessage

AS_PART = "content part"


@dataclass(frozen=True, kw_only=True)
class Spelling:
    takes_objects: bool = True
    """Whether the template takes a call's arguments as an object."""
    takes_text: bool = True
    """Whether the template takes any text as a call's arguments, JSON or not."""
    no_content: TemplateMessage = field(default_factory=lambda: {"content": ""})
    """The content field of a message that has only calls."""
    reasoning_key: str = "reasoning_content"
    no_reasoning: TemplateMessage = field(default_factory=dict)
    """The fields to add to an assistant's message that has no reasoning."""
    one_text_beside_calls: bool = False
    """Whether a message with calls may have reasoning or content, but not both."""
    never_empty: frozenset[str] = frozenset()
    """The roles whose messages must have some text."""

    def of(self, message: Message) -> TemplateMessage:
        fields = message.as_chat()
        if not message.text and message.role in self.never_empty and "tool_calls" not in fields:
            fields["content"] = INVISIBLE
        return self._assistant(message, fields) if isinstance(message, Assistant) else fields

    def _assistant(self, message: Assistant, fields: TemplateMessage) -> TemplateMessage:
        reasoning = fields.pop("reasoning_content", "")
        if message.calls:
            fields["tool_calls"] = [call.as_chat(self._arguments(call)) for call in message.calls]
            if reasoning and self.one_text_beside_calls:
                reasoning, fields["content"] = join_texts(reasoning, message.text), ""
            if not fields["content"]:
                del fields["content"]
                fields |= self.no_content
        if not reasoning:
            return fields | self.no_reasoning
        if self.reasoning_key != AS_PART:
            return fields | {self.reasoning_key: reasoning}
        parts = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": fields.get("content") or ""}]
        return fields | {"content": parts}

    def _arguments(self, call: ToolCall) -> str | dict[str, Any]:
        parsed = call.parsed_arguments()
        if parsed is not None:
            return parsed if self.takes_objects else call.arguments
        if self.takes_text:
            return call.arguments
        return {} if self.takes_objects else "{}"
