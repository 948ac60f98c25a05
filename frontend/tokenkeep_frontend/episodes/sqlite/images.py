"""The images of turns, within a transaction. Each is stored once, however many turns and episodes have it."""

import base64
import sqlite3
from collections.abc import Iterable
from functools import cache

from msgspec import DecodeError

from ...core.messages import ImageSpan
from ...core.sample import StoredImage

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
        read = cache(self.read)
        query = f"SELECT prompt, turn_images.digest, start, start + tokens {_OF_EPISODE} ORDER BY start"
        for prompt, digest, start, end in self._connection.execute(query, [self._episode]):
            images.setdefault(prompt, []).append(StoredImage(*read(digest), start, end))
        return images

    def read(self, digest: str) -> tuple[str, bytes]:
        row = self._connection.execute("SELECT media_type, bytes FROM images WHERE digest = ?", [digest]).fetchone()
        if row is None:
            raise DecodeError(f"the image {digest} is missing")
        return row[0], row[1]
