"""The episodes in a file. Each method is one transaction, and may block."""

import hashlib
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from msgspec import json, msgpack

from tokenkeep import Vocabulary

from ..errors import ApiError
from .database import Database
from .records import Episode, Settings
from .tree import Tree

Result = TypeVar("Result")

_SELECT = "SELECT key, id, created, updated, status, reward, metadata, settings, vocabulary FROM episodes"
_REMEMBERED_SECONDS = 24 * 3600


def ended() -> ApiError:
    return ApiError(410, "episode_finished", "this episode is finished, or was removed")


@lru_cache(maxsize=4)
def fingerprint(vocabulary: Vocabulary) -> int:
    digest = hashlib.sha256(msgpack.encode(sorted(vocabulary.pieces.items()))).digest()
    return int.from_bytes(digest[:4])


class Store:
    def __init__(self, path: Path, *, writable: bool) -> None:
        self._database = Database(path, writable=writable)
        self._stored_pieces: dict[int, set[int]] = {}

    def close(self) -> None:
        self._database.close()

    def find(self, episode_id: str) -> Episode | None:
        with self._database.reading() as connection:
            return _find(connection, episode_id)

    def page(self, after: str = "", limit: int = -1) -> list[Episode]:
        """In the order of their IDs, so that a reader who removes what it has read misses none."""
        with self._database.reading() as connection:
            rows = connection.execute(f"{_SELECT} WHERE id > ? ORDER BY id LIMIT ?", [after, limit])
            return [_episode(*row) for row in rows]

    def still_open(self, keys: Collection[int]) -> set[int]:
        query = "SELECT key FROM episodes WHERE status = 'open' AND key IN (SELECT value FROM json_each(?))"
        with self._database.reading() as connection:
            return {key for (key,) in connection.execute(query, [_listed(keys)])}

    @contextmanager
    def reading(self, episode_id: str) -> Iterator[Tree]:
        with self._database.reading() as connection:
            yield Tree(connection, _get(connection, episode_id))

    def read_each(self, episodes: Iterable[Episode], read: Callable[[Tree], Result]) -> Iterator[Result]:
        """Of those that are still there. Each is read apart, since the log of writes grows while a read lasts."""
        for listed in episodes:
            with self._database.reading() as connection:
                episode = _find(connection, listed.id)
                if episode is None:
                    continue
                result = read(Tree(connection, episode))
            yield result

    @contextmanager
    def continuing(self, episode: Episode) -> Iterator[Tree]:
        """For reading an episode that must still be open."""
        with self._database.reading() as connection:
            yield Tree(connection, _still_open(connection, episode))

    @contextmanager
    def adding(self, episode: Episode, vocabulary: Vocabulary, tokens: set[int]) -> Iterator[Tree]:
        """For adding turns that hold these tokens."""
        known = fingerprint(vocabulary)
        stored = self._stored_pieces.setdefault(known, set())
        pieces = [(known, token, vocabulary.pieces[token]) for token in tokens - stored]
        with self._database.writing() as connection:
            episode = _still_open(connection, episode)
            check_vocabulary(episode, vocabulary)
            yield Tree(connection, episode)
            connection.executemany("INSERT OR IGNORE INTO pieces VALUES (?, ?, ?)", pieces)
            query = "UPDATE episodes SET updated = ?, vocabulary = ? WHERE key = ?"
            connection.execute(query, [time.time(), known, episode.key])
        stored.update(tokens)

    def open(self, episode_id: str) -> Episode:
        """As it is, if it exists."""
        with self._database.writing() as connection:
            # Its harness must not go on without its turns and its trainer's settings.
            if connection.execute("SELECT 1 FROM expired WHERE id = ?", [episode_id]).fetchone():
                raise ended()
            return _find(connection, episode_id) or _insert(connection, episode_id, Settings(), None)

    def put(self, episode_id: str, settings: Settings, metadata: Any) -> None:
        with self._database.writing() as connection:
            episode = _find(connection, episode_id)
            if episode and episode.status == "finished":
                raise ApiError(409, "episode_exists", "an episode with this ID is finished: choose another ID")
            if episode and episode.settings == settings:
                _update(connection, episode, episode.reward, episode.metadata if metadata is None else metadata)
                return
            if episode and Tree(connection, episode).nodes():
                raise ApiError(409, "episode_exists", "this episode has turns already, under other settings")
            # A call in flight was planned under the old settings, and with a new key its turn is not stored.
            connection.execute("DELETE FROM episodes WHERE id = ?", [episode_id])
            connection.execute("DELETE FROM expired WHERE id = ?", [episode_id])
            _insert(connection, episode_id, settings, metadata)

    def finish(self, episode_id: str, reward: float | None, metadata: Any) -> None:
        """What is not given stays. The keys of an object of metadata are added to those that there are."""
        with self._database.writing() as connection:
            episode = _get(connection, episode_id)
            if metadata is None:
                metadata = episode.metadata
            elif isinstance(metadata, dict) and isinstance(episode.metadata, dict):
                metadata = episode.metadata | metadata
            _update(connection, episode, episode.reward if reward is None else reward, metadata)
            connection.execute("UPDATE episodes SET status = 'finished' WHERE key = ?", [episode.key])

    def delete(self, episode_id: str) -> None:
        with self._database.writing() as connection:
            connection.execute("DELETE FROM episodes WHERE key = ?", [_get(connection, episode_id).key])

    def touch(self, keys: Collection[int]) -> None:
        query = "UPDATE episodes SET updated = ? WHERE key IN (SELECT value FROM json_each(?))"
        with self._database.writing() as connection:
            connection.execute(query, [time.time(), _listed(keys)])

    def expire_oldest(self, ttl: float) -> bool:
        """One only, so that turns wait briefly. Returns whether there was one."""
        now = time.time()
        with self._database.writing() as connection:
            row = connection.execute(f"{_SELECT} WHERE updated < ? ORDER BY updated LIMIT 1", [now - ttl]).fetchone()
            if row is None:
                connection.execute("DELETE FROM expired WHERE at < ?", [now - _REMEMBERED_SECONDS])
                return False
            episode = _episode(*row)
            connection.execute("DELETE FROM episodes WHERE key = ?", [episode.key])
            if episode.status == "open":
                connection.execute("INSERT OR REPLACE INTO expired VALUES (?, ?)", [episode.id, now])
            return True


def check_vocabulary(episode: Episode, vocabulary: Vocabulary) -> None:
    if episode.vocabulary not in (None, fingerprint(vocabulary)):
        raise ApiError(409, "other_tokenizer", "this episode began under a model with another tokenizer")


def _listed(keys: Collection[int]) -> str:
    return json.encode(list(keys)).decode()


def _find(connection: sqlite3.Connection, episode_id: str) -> Episode | None:
    row = connection.execute(f"{_SELECT} WHERE id = ?", [episode_id]).fetchone()
    return _episode(*row) if row else None


def _get(connection: sqlite3.Connection, episode_id: str) -> Episode:
    episode = _find(connection, episode_id)
    if episode is None:
        raise ApiError(404, "episode_not_found", f"there is no episode {episode_id}")
    return episode


def _still_open(connection: sqlite3.Connection, episode: Episode) -> Episode:
    now = _find(connection, episode.id)
    if now is None or now.key != episode.key or now.status != "open":
        raise ended()
    return now


def _insert(connection: sqlite3.Connection, episode_id: str, settings: Settings, metadata: Any) -> Episode:
    now = time.time()
    values = [episode_id, now, now, json.encode(metadata).decode(), json.encode(settings).decode()]
    connection.execute("INSERT INTO episodes VALUES (NULL, ?, ?, ?, 'open', NULL, ?, ?, NULL)", values)
    return _get(connection, episode_id)


def _update(connection: sqlite3.Connection, episode: Episode, reward: float | None, metadata: Any) -> None:
    values = [time.time(), reward, json.encode(metadata).decode(), episode.key]
    connection.execute("UPDATE episodes SET updated = ?, reward = ?, metadata = ? WHERE key = ?", values)


def _episode(*row: Any) -> Episode:
    key, episode_id, created, updated, status, reward, metadata, settings, vocabulary = row
    metadata, settings = json.decode(metadata), json.decode(settings, type=Settings)
    return Episode(key, episode_id, created, updated, status, reward, metadata, settings, vocabulary)
