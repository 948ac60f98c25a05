"""Images, and where they stand in a conversation.

A request's messages hold each as an `Image` among their parts. A `Conversation` has them apart, so that every message
has a string as its content.
"""

import base64
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from ..core.messages import Message


@dataclass
class Image:
    url: str = field(repr=False)
    """As the engine is given it: a `data:` URL in our own spelling, or a web URL."""
    digest: str | None = None
    """Of its bytes. A web URL has none, since what lies behind it may change."""
    tokens: int | None = None
    """How many the engine makes of it. It is set once the engine has been asked."""

    @classmethod
    def of(cls, media_type: str, data: bytes) -> Self:
        return cls(data_url(media_type, data), hashlib.sha256(data).hexdigest())


class PlacedImage(NamedTuple):
    image: Image
    message: int
    part: int
    offset: int
    """In the message's text."""

    @property
    def param(self) -> str:
        return f"messages[{self.message}].content[{self.part}]"


class ImageSpan(NamedTuple):
    """An image's pad tokens in a prompt."""

    image: Image
    start: int
    end: int


def data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def images_in(messages: list[Message]) -> list[PlacedImage]:
    """For messages that are not cleaned yet, and so may be malformed."""
    images = []
    for index, message in enumerate(messages):
        if not isinstance(parts := message.get("content"), list):
            continue
        offset = 0
        for number, part in enumerate(parts):
            if isinstance(part, Image):
                images.append(PlacedImage(part, index, number, offset))
            elif isinstance(part, dict) and isinstance(part.get("text"), str):
                offset += len(part["text"])
    return images


def without_images(messages: list[Message], images: list[PlacedImage]) -> list[Message]:
    """Each gives way to an empty text, so that an error names the other parts by their own index."""
    messages = list(messages)
    for index in {each.message for each in images}:
        parts = [{"type": "text", "text": ""} if isinstance(p, Image) else p for p in messages[index]["content"]]
        messages[index] = messages[index] | {"content": parts}
    return messages


def contents_of(messages: list[Message], images: Iterable[PlacedImage]) -> dict[int, list[str | PlacedImage]]:
    """The texts and images in order, by the index of each cleaned message that has any image."""
    contents: dict[int, list[str | PlacedImage]] = {}
    taken: dict[int, int] = {}
    for each in images:
        text = messages[each.message]["content"][taken.get(each.message, 0) : each.offset]
        contents.setdefault(each.message, []).extend([text, each])
        taken[each.message] = each.offset
    for index, pieces in contents.items():
        pieces.append(messages[index]["content"][taken[index] :])
    return contents


def with_images_as_text(
    messages: list[Message], images: list[PlacedImage], text_for: Callable[[PlacedImage], str]
) -> list[Message]:
    messages = list(messages)
    for index, pieces in contents_of(messages, images).items():
        text = "".join(piece if isinstance(piece, str) else text_for(piece) for piece in pieces)
        messages[index] = messages[index] | {"content": text}
    return messages
