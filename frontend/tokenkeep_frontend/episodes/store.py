"""The episodes in a file. Each method is one transaction, and may block."""

import hashlib
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from msgspec import json, msgpack

from tokenkeep import Vocabulary

from ..errors import ApiError
from . import calls
from .branches import Nearest
from .calls import Attempt, Call
from .database import Database
from .records import Episode, Settings
from .tree import NewTurns, Tree

Result = TypeVar("Result")

_SELECT = "SELECT key, id, created, updated, status, reward, metadata, settings, vocabulary FROM episodes"
_REMEMBERED_SECONDS = 24 * 3600


def ended() -> ApiError:
    return ApiError(410, "episode_finished", "this episode is finished, or was removed")


def already_answered(problem: str) -> ApiError:
    return ApiError(409, "already_answered", f"this Idempotency-Key has its turn, but {problem}")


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

    def page(self, after: str = "", limit: int = -1) -> list[Episode]:
        """In the order of their IDs, so that a reader who removes what it has read misses none."""
        with self._database.reading() as connection:
            rows = connection.execute(f"{_SELECT} WHERE id > ? ORDER BY id LIMIT ?", [after, limit])
            return [_episode(*row) for row in rows]

    def still_open(self, keys: Collection[int]) -> set[int]:
        query = "SELECT key FROM episodes WHERE status = 'open' AND key IN (SELECT value FROM json_each(?))"
        with self._database.reading() as connection:
            return {key for (key,) in connection.execute(query, [calls.listed(keys)])}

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

    def joinable(self, episode_id: str, arrived: float) -> Episode | None:
        """The episode that a call would join, or None if it would open one. Raises if it would get a 410."""
        with self._database.reading() as connection:
            return _joinable(connection, episode_id, arrived)

    def begin(self, call: Call) -> tuple[Episode, Attempt | None]:
        """Opens the call's episode if need be, and finds the attempt that the call repeats.

        If that attempt is still in flight, the call has not begun, and is to ask again.
        """
        with self._database.writing() as connection:
            episode = _joinable(connection, call.episode_id, call.arrived)
            episode = episode or _insert(connection, call.episode_id, Settings(), None)
            earlier = None
            if call.idempotency_key:
                earlier = calls.with_same_key(connection, episode.key, call)
            elif call.is_retry:
                earlier = calls.only_attempt(connection, episode.key, call)
            if earlier is None or earlier.is_answered:
                calls.add(connection, episode.key, call)
            return episode, earlier

    def add(self, episode: Episode, call: Call, new: NewTurns, vocabulary: Vocabulary) -> Nearest:
        """Stores the call's turns and ends it. Returns how near its first turn is to an earlier sibling."""
        known = fingerprint(vocabulary)
        stored = self._stored_pieces.setdefault(known, set())
        tokens = np.unique(np.concatenate([new.prompt.added, *(turn.tokens.ids for turn in new.turns)]))
        unstored = set(tokens.tolist()) - stored
        pieces = [(known, token, vocabulary.pieces[token]) for token in unstored]
        with self._database.writing() as connection:
            episode = _still_open(connection, episode)
            check_vocabulary(episode, vocabulary)
            twin = calls.with_same_key(connection, episode.key, call) if call.idempotency_key else None
            if twin and twin.is_answered:  # this worker was silent for so long that it was taken for dead
                raise already_answered("another request got the reply")
            tree = Tree(connection, episode)
            nearest = tree.nearest_sibling(new.place)
            tree.add(new)
            connection.executemany("INSERT OR IGNORE INTO pieces VALUES (?, ?, ?)", pieces)
            if episode.vocabulary is None:
                connection.execute("UPDATE episodes SET vocabulary = ? WHERE key = ?", [known, episode.key])
            calls.end(connection, [call.id])
        stored.update(unstored)
        return nearest

    def report(self, in_flight: Collection[str], ended: Collection[str], turned_away: Collection[str]) -> None:
        """A worker's news: two lists of its calls, and the episodes of calls that failed before they began."""
        with self._database.writing() as connection:
            calls.renew(connection, in_flight)
            calls.end(connection, ended)
            calls.turn_away(connection, turned_away)

    def put(self, episode_id: str, settings: Settings, metadata: Any) -> None:
        with self._database.writing() as connection:
            episode = _find(connection, episode_id)
            if episode and episode.status == "finished":
                raise ApiError(409, "episode_exists", "an episode with this ID is finished: choose another ID")
            if episode and episode.settings == settings:
                _update(connection, episode, episode.reward, episode.metadata if metadata is None else metadata)
                return
            if episode and not Tree(connection, episode).is_empty():
                raise ApiError(409, "episode_exists", "this episode has turns already, under other settings")
            # A call in flight was planned under the old settings, and with a new key its turn is not stored.
            connection.execute("DELETE FROM episodes WHERE id = ?", [episode_id])
            _insert(connection, episode_id, settings, metadata)

    def finish(self, episode_id: str, reward: float | None, metadata: Any) -> None:
        """What is not given stays. The keys of an object of metadata are added to those that there are."""
        with self._database.writing(durably=True) as connection:
            episode = _get(connection, episode_id)
            if metadata is None:
                metadata = episode.metadata
            elif isinstance(metadata, dict) and isinstance(episode.metadata, dict):
                metadata = episode.metadata | metadata
            _update(connection, episode, episode.reward if reward is None else reward, metadata)
            connection.execute("UPDATE episodes SET status = 'finished' WHERE key = ?", [episode.key])
            connection.execute("DELETE FROM calls WHERE episode = ?", [episode.key])

    def delete(self, episode_id: str) -> None:
        with self._database.writing() as connection:
            _remove(connection, _get(connection, episode_id))

    def expire_oldest(self, ttl: float) -> bool:
        """One only, so that turns wait briefly. Returns whether there was one."""
        query = f"""
            {_SELECT} WHERE updated < ?1 AND NOT EXISTS (SELECT 1 FROM calls WHERE episode = key AND until > ?1)
            ORDER BY updated LIMIT 1
        """
        with self._database.writing() as connection:
            row = connection.execute(query, [time.time() - ttl]).fetchone()
            if row:
                _remove(connection, _episode(*row))
            return row is not None


def check_vocabulary(episode: Episode, vocabulary: Vocabulary) -> None:
    if episode.vocabulary not in (None, fingerprint(vocabulary)):
        raise ApiError(409, "other_tokenizer", "this episode began under a model with another tokenizer")


def _find(connection: sqlite3.Connection, episode_id: str) -> Episode | None:
    row = connection.execute(f"{_SELECT} WHERE id = ?", [episode_id]).fetchone()
    return _episode(*row) if row else None


def _get(connection: sqlite3.Connection, episode_id: str) -> Episode:
    episode = _find(connection, episode_id)
    if episode is None:
        raise ApiError(404, "episode_not_found", f"there is no episode {episode_id}")
    return episode


def _joinable(connection: sqlite3.Connection, episode_id: str, arrived: float) -> Episode | None:
    episode = _find(connection, episode_id)
    if episode and episode.status != "open":
        raise ended()
    if episode and episode.created <= arrived:
        return episode
    # The harness of a removed episode must neither open it again, nor join the one that its trainer has opened since.
    query = "SELECT 1 FROM removed WHERE id = ? AND at > ?"
    if connection.execute(query, [episode_id, time.time() - _REMEMBERED_SECONDS]).fetchone():
        raise ended()
    return episode


def _remove(connection: sqlite3.Connection, episode: Episode) -> None:
    now = time.time()
    connection.execute("DELETE FROM episodes WHERE key = ?", [episode.key])
    connection.execute("DELETE FROM removed WHERE at < ?", [now - _REMEMBERED_SECONDS])
    connection.execute("REPLACE INTO removed VALUES (?, ?)", [episode.id, now])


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
