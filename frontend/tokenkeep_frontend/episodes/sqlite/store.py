"""The operations of `Store`, in SQL."""

import sqlite3
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import json

from tokenkeep import Vocabulary
from tokenkeep.vocabulary import Pieces

from ...core.messages import Message
from ...errors import ApiError
from ..records import Attempt, Call, Episode, FailedCall, Lineage, NewTurns, Node, Settings, StoredReply, StoredTurn
from ..store import Store, already_answered, check_vocabulary, ended, fingerprint, not_found
from ..tree import Nearest, Outline, Tree
from . import calls, errors
from .database import Database
from .schema import FORMAT
from .turned_away import TurnedAway
from .turns import Turns

_SELECT = "SELECT key, id, created, updated, status, reward, metadata, settings, vocabulary, format FROM episodes"
_REMEMBERED_SECONDS = 24 * 3600


class SqliteStore(Store):
    def __init__(self, path: Path, *, writable: bool) -> None:
        self._database = Database(path, writable=writable)
        self._turned_away = TurnedAway(path.resolve()) if writable else None
        self._stored_pieces: dict[int, set[int]] = {}

    def close(self) -> None:
        self._database.close()
        if self._turned_away:
            self._turned_away.close()

    def page(self, after: str = "", limit: int | None = None) -> list[Episode]:
        with self._database.reading() as connection:
            rows = connection.execute(
                f"{_SELECT} WHERE id > ? ORDER BY id LIMIT ?", [after, -1 if limit is None else limit]
            )
            return [_episode(*row) for row in rows]

    def still_open(self, keys: Collection[int]) -> set[int]:
        query = "SELECT key FROM episodes WHERE status = 'open' AND key IN (SELECT value FROM json_each(?))"
        with self._database.reading() as connection:
            return {key for (key,) in connection.execute(query, [calls.listed(keys)])}

    def outline(self, episode_id: str) -> Outline | None:
        with self._database.reading() as connection:
            episode = _find(connection, episode_id)
            return Turns(connection, episode).outline() if episode else None

    def tree(self, episode_id: str) -> Tree | None:
        with self._database.reading() as connection:
            episode = _find(connection, episode_id)
            if episode is None:
                return None
            turns = Turns(connection, episode)
            return Tree(**vars(turns.outline()), turns=turns.read())

    def pieces(self, episode: Episode) -> dict[int, bytes]:
        with self._database.reading() as connection:
            return Pieces(
                connection.execute("SELECT token, bytes FROM pieces WHERE vocabulary = ?", [episode.vocabulary])
            )

    def answering(self, episode: Episode, digests: Sequence[bytes], tools: bytes) -> dict[bytes, list[Node]]:
        with self._turns_of(episode) as turns:
            return turns.answering(digests, tools)

    def is_continued(self, episode: Episode, turn: int) -> bool:
        with self._turns_of(episode) as turns:
            return turns.is_continued(turn)

    def issued(self, episode: Episode, call_ids: Collection[str]) -> set[str]:
        with self._turns_of(episode) as turns:
            return turns.issued(call_ids)

    def replies_to(self, episode: Episode, request_id: str) -> list[Node]:
        with self._turns_of(episode) as turns:
            return turns.replies_to(request_id)

    def stored_replies(self, episode: Episode, request_id: str) -> list[StoredTurn]:
        with self._turns_of(episode) as turns:
            return [turn for _, turn in sorted(turns.read(request_id).items())]

    def first_replies(self, episode: Episode, request_ids: Collection[str]) -> dict[str, StoredReply]:
        with self._turns_of(episode) as turns:
            return turns.first_replies(request_ids)

    def ancestry(self, episode: Episode, turn: int) -> list[Node]:
        with self._turns_of(episode) as turns:
            return turns.ancestry(turn)

    def lineage(self, episode: Episode, turn: int) -> Lineage:
        with self._turns_of(episode) as turns:
            return turns.lineage(turn)

    def messages_through(self, episode: Episode, turn: int) -> list[Message]:
        with self._turns_of(episode) as turns:
            return turns.messages_through(turn)

    def joinable(self, episode_id: str, arrived: float) -> Episode | None:
        with self._database.reading() as connection:
            return _joinable(connection, episode_id, arrived)

    def begin(self, call: Call, *, opens: bool) -> tuple[Episode, Attempt | None] | None:
        with self._database.writing() as connection:
            episode = _joinable(connection, call.episode_id, call.arrived)
            if episode is None and not opens:
                return None
            episode = episode or _insert(connection, call.episode_id, Settings(), None)
            earlier = None
            if call.idempotency_key:
                earlier = calls.with_same_key(connection, episode.key, call)
            elif call.is_retry and self._turned_away and not self._turned_away.has(call.episode_id):
                earlier = calls.only_attempt(connection, episode.key, call)
            if earlier is None or earlier.is_answered:
                calls.add(connection, episode.key, call)
            return episode, earlier

    def add(self, episode: Episode, call: Call, new: NewTurns, vocabulary: Vocabulary) -> tuple[list[int], Nearest]:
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
            turns = Turns(connection, episode)
            nearest = turns.nearest_sibling(new.position)
            keys = turns.add(new)
            connection.executemany("INSERT OR IGNORE INTO pieces VALUES (?, ?, ?)", pieces)
            if episode.vocabulary is None:
                connection.execute("UPDATE episodes SET vocabulary = ? WHERE key = ?", [known, episode.key])
            calls.end(connection, [call.id])
        stored.update(unstored)
        return keys, nearest

    def report(self, in_flight: Collection[str], ended: Collection[str]) -> None:
        with self._database.writing() as connection:
            calls.renew(connection, in_flight)
            calls.end(connection, ended)

    def add_errors(self, failed: Sequence[FailedCall]) -> None:
        with self._database.writing() as connection:
            for call in failed:
                try:
                    episode = _joinable(connection, call.episode_id, call.arrived)
                except ApiError:
                    continue
                if episode is None and call.opens:
                    episode = _insert(connection, call.episode_id, Settings(), None)
                if episode:
                    errors.add(connection, episode.key, call)

    def turn_away(self, episode_id: str) -> None:
        assert self._turned_away
        with suppress(OSError):  # on a full disk, no retry begins
            self._turned_away.add(episode_id)

    def put(self, episode_id: str, settings: Settings, metadata: Any) -> None:
        with self._database.writing() as connection:
            episode = _find(connection, episode_id)
            if episode and episode.status == "finished":
                raise ApiError(409, "episode_exists", "an episode with this ID is finished: choose another ID")
            if episode and episode.settings == settings:
                _update(connection, episode, episode.reward, episode.metadata if metadata is None else metadata)
                return
            if episode and not Turns(connection, episode).is_empty():
                raise ApiError(409, "episode_exists", "this episode has turns already, under other settings")
            # A call in flight was planned under the old settings, and with a new key its turn is not stored.
            connection.execute("DELETE FROM episodes WHERE id = ?", [episode_id])
            _insert(connection, episode_id, settings, metadata)

    def finish(self, episode_id: str, reward: float | None, metadata: Any) -> None:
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
        query = f"""
            {_SELECT} WHERE updated < ?1 AND NOT EXISTS (SELECT 1 FROM calls WHERE episode = key AND until > ?1)
            ORDER BY updated LIMIT 1
        """
        with self._database.writing() as connection:
            row = connection.execute(query, [time.time() - ttl]).fetchone()
            if row:
                _remove(connection, _episode(*row))
            return row is not None

    @contextmanager
    def _turns_of(self, episode: Episode) -> Iterator[Turns]:
        with self._database.reading() as connection:
            yield Turns(connection, _still_open(connection, episode))


def _find(connection: sqlite3.Connection, episode_id: str) -> Episode | None:
    row = connection.execute(f"{_SELECT} WHERE id = ?", [episode_id]).fetchone()
    return _episode(*row) if row else None


def _get(connection: sqlite3.Connection, episode_id: str) -> Episode:
    episode = _find(connection, episode_id)
    if episode is None:
        raise not_found(episode_id)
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
    values = [episode_id, now, now, json.encode(metadata).decode(), json.encode(settings).decode(), FORMAT]
    connection.execute("INSERT INTO episodes VALUES (NULL, ?, ?, ?, 'open', NULL, ?, ?, NULL, ?)", values)
    return _get(connection, episode_id)


def _update(connection: sqlite3.Connection, episode: Episode, reward: float | None, metadata: Any) -> None:
    values = [time.time(), reward, json.encode(metadata).decode(), episode.key]
    connection.execute("UPDATE episodes SET updated = ?, reward = ?, metadata = ? WHERE key = ?", values)


def _episode(*row: Any) -> Episode:
    key, episode_id, created, updated, status, reward, metadata, settings, vocabulary, format = row
    metadata, settings = json.decode(metadata), json.decode(settings, type=Settings)
    return Episode(key, episode_id, created, updated, status, reward, metadata, settings, vocabulary, format)
