"""The images of turns, within a transaction. Each is stored once, however many turns and episodes have it."""

import base64
import sqlite3
from collections.abc import Iterable
from functools import cache
from typing import Any

from msgspec import DecodeError

from ..core.conversation import Conversation
from ..core.messages import Message
from ..errors import bad_request
from ..model.images import Image, ImageSpan, PlacedImage, contents_of, data_url, with_images_as_text
from .records import StoredImage

SCHEMA = (
    "CREATE TABLE images (digest TEXT PRIMARY KEY, media_type TEXT NOT NULL, bytes BLOB NOT NULL)",
    """CREATE TABLE turn_images (
        turn INTEGER REFERENCES turns ON DELETE CASCADE,  -- the first choice of the prompt that added it
        start INTEGER,  -- in the turn's whole prompt, and so in any sample that has the turn
        tokens INTEGER NOT NULL,
        digest TEXT NOT NULL,
        PRIMARY KEY (turn, start)
    ) WITHOUT ROWID""",
    "CREATE INDEX turn_images_by_digest ON turn_images (digest)",
    """CREATE TRIGGER remove_unused_image AFTER DELETE ON turn_images
        WHEN NOT EXISTS (SELECT 1 FROM turn_images WHERE digest = old.digest)
        BEGIN DELETE FROM images WHERE digest = old.digest; END""",
)

_OF_EPISODE = "FROM turns CROSS JOIN turn_images ON turn = key WHERE episode = ?"


class Images:
    def __init__(self, connection: sqlite3.Connection, episode: int) -> None:
        self._connection = connection
        self._episode = episode

    def add(self, turn: int, spans: Iterable[ImageSpan]) -> None:
        for image, start, end in spans:
            if not self._connection.execute("SELECT 1 FROM images WHERE digest = ?", [image.digest]).fetchone():
                media_type, _, encoded = image.url.removeprefix("data:").partition(";base64,")
                row = [image.digest, media_type, base64.b64decode(encoded)]
                self._connection.execute("INSERT INTO images VALUES (?, ?, ?)", row)
            place = [turn, start, end - start, image.digest]
            self._connection.execute("INSERT INTO turn_images VALUES (?, ?, ?, ?)", place)

    def exist(self) -> bool:
        return self._connection.execute(f"SELECT 1 {_OF_EPISODE}", [self._episode]).fetchone() is not None

    def by_prompt(self) -> dict[int, list[StoredImage]]:
        """By the key of the prompt that added them."""
        images: dict[int, list[StoredImage]] = {}
        read = cache(self._read)
        query = f"SELECT prompt, turn_images.digest, start, start + tokens {_OF_EPISODE} ORDER BY start"
        for prompt, digest, start, end in self._connection.execute(query, [self._episode]):
            images.setdefault(prompt, []).append(StoredImage(*read(digest), start, end))
        return images

    def restored(self, message: Message) -> Message:
        """A message from `with_image_references`, as a request has it."""
        if isinstance(message["content"], str):
            return message
        return message | {"content": list(map(self._restored_part, message["content"]))}

    def _restored_part(self, part: dict[str, Any]) -> dict[str, Any] | Image:
        if part["type"] != "image":
            return part
        return Image(data_url(*self._read(part["digest"])), part["digest"], part["tokens"])

    def _read(self, digest: str) -> tuple[str, bytes]:
        row = self._connection.execute("SELECT media_type, bytes FROM images WHERE digest = ?", [digest]).fetchone()
        if row is None:
            raise DecodeError(f"the image {digest} is missing")
        return row[0], row[1]


def refuse_web_images(images: list[PlacedImage]) -> None:
    for each in images:
        if not each.image.digest:
            raise bad_request(each.param, "an episode keeps each image's bytes: send a data: URL, not a web URL")


def with_image_digests(conversation: Conversation) -> list[Message]:
    """Its messages for matching, in which another image is another text."""
    return with_images_as_text(conversation.messages, conversation.images, lambda each: f"\0{each.image.digest}\0")


def with_image_references(conversation: Conversation) -> list[Message]:
    """Its messages for the store."""
    messages = list(conversation.messages)
    for index, pieces in contents_of(messages, conversation.images).items():
        messages[index] = messages[index] | {"content": list(map(_stored_part, pieces))}
    return messages


def _stored_part(piece: str | PlacedImage) -> dict[str, Any]:
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    return {"type": "image", "digest": piece.image.digest, "tokens": piece.image.tokens}
