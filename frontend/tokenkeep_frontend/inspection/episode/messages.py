"""Messages as text that is equal where an episode takes them to be the same, so that a diff shows only what counts."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from ...core.messages import parse_object
from .reading import Function, StoredMessage

_DIGEST_SHOWN = 12
_KINDS = {
    "system": "the system prompt",
    "developer": "a developer's message",
    "user": "a user's message",
    "assistant": "a reply",
    "tool": "a tool's result",
}


class Message(NamedTuple):
    role: str
    text: str
    """With its calls and images, and without its reasoning."""
    name: str | None = None
    call_id: str = ""

    @property
    def kind(self) -> str:
        return _KINDS[self.role]


def comparable(messages: Iterable[StoredMessage]) -> Iterator[Message]:
    """Neighbouring messages of the assistant's become one reply."""
    for role, neighbours in groupby(messages, key=lambda message: message.role):
        if role == "assistant":
            yield _reply(list(neighbours))
        else:
            yield from (Message(role, _text(each), each.name, each.tool_call_id) for each in neighbours)


def _reply(parts: list[StoredMessage]) -> Message:
    text = "".join(map(_text, parts)).strip()
    calls = [_call(call.function) for part in parts for call in part.tool_calls]
    return Message("assistant", "\n".join(filter(None, [text, *calls])))


def _call(function: Function) -> str:
    arguments = parse_object(function.arguments)
    if arguments is None:
        return f"{function.name}({function.arguments})"
    return f"{function.name}({as_json(arguments)})"


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def _text(message: StoredMessage) -> str:
    if isinstance(message.content, str):
        return message.content
    return "".join(map(_part, message.content))


def _part(part: dict[str, Any]) -> str:
    if part["type"] == "image":
        return f"[image {part['digest'][:_DIGEST_SHOWN]}]"
    return str(part["text"])
