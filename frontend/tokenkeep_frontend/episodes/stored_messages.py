"""Messages as a store has them: OpenAI's chat, with a digest for each image, as JSON in zlib."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import json

from ..core.messages import Assistant, Image, Message, from_chat

_WHERE = "previous_turn"


def store_asked(messages: Iterable[Message]) -> bytes:
    return compressed(list(map(_stored, messages)))


def store_reply(reply: Message) -> bytes:
    return compressed(_stored(reply))


def restore_reply(data: bytes) -> Assistant:
    reply = from_chat(json.decode(zlib.decompress(data)), _WHERE)
    assert isinstance(reply, Assistant)
    return reply


def compressed(value: Any) -> bytes:
    return zlib.compress(json.encode(value), 1)


def restore(
    turns: Iterable[tuple[bytes, bytes, bool]], read_image: Callable[[str], tuple[str, bytes]]
) -> list[Message]:
    """Each turn is its request's messages, its reply, and whether the request had changed the previous reply.

    `read_image` gives a digest's media type and bytes.
    """
    messages: list[Message] = []

    def restored_part(number: int, part: dict[str, Any]) -> str | Image:
        if part["type"] == "image":
            return Image.of(*read_image(part["digest"]), f"{_WHERE}[{len(messages)}].content[{number}]")
        return str(part["text"])

    for asked, reply, has_spelling in turns:
        while has_spelling and messages and isinstance(messages[-1], Assistant):
            messages.pop()
        for fields in *json.decode(zlib.decompress(asked)), json.decode(zlib.decompress(reply)):
            if isinstance(fields["content"], list):
                fields["content"] = [restored_part(*each) for each in enumerate(fields["content"])]
            messages.append(from_chat(fields, _WHERE))
    return messages


def _stored(message: Message) -> dict[str, Any]:
    fields = message.as_chat()
    if message.images:
        fields["content"] = list(map(_stored_part, message.parts()))
    return fields


def _stored_part(part: str | Image) -> dict[str, Any]:
    if isinstance(part, Image):
        return {"type": "image", "digest": part.digest}
    return {"type": "text", "text": part}
