"""The harness's calls that reached an open episode, on any worker, within a transaction.

They tell whose reply a retry may have, and which episodes are in use. A call is in flight for as long as its worker
keeps saying so, since one that dies cannot say that it has ended.
"""

import sqlite3
import time
from collections.abc import Collection
from typing import NamedTuple

from msgspec import json

SCHEMA = (
    """CREATE TABLE calls (
        id TEXT PRIMARY KEY,
        episode INTEGER NOT NULL REFERENCES episodes ON DELETE CASCADE,
        body BLOB NOT NULL,
        idempotency_key BLOB NOT NULL,
        until REAL NOT NULL  -- it counts as in flight until then
    ) WITHOUT ROWID""",
    "CREATE INDEX calls_by_body ON calls (episode, body, idempotency_key)",
    # The episodes of calls that failed before they got a row above, as a 429 does. They may not exist yet.
    "CREATE TABLE turned_away (id TEXT PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID",
    "CREATE INDEX turned_away_by_age ON turned_away (at)",
)

LEASE_SECONDS = 15
_RETRY_SECONDS = 600  # far longer than any SDK waits before it tries again

_IS_ANSWERED = "EXISTS (SELECT 1 FROM prompts WHERE prompts.episode = calls.episode AND request = calls.id)"
_LISTED = "(SELECT value FROM json_each(?))"


class Call(NamedTuple):
    id: str
    episode_id: str
    arrived: float
    body: bytes
    """A digest, as is the next."""
    idempotency_key: bytes = b""
    is_retry: bool = False
    """By its SDK's count."""


class Attempt(NamedTuple):
    """An earlier call of which another is a repeat."""

    id: str
    is_answered: bool


def add(connection: sqlite3.Connection, episode: int, call: Call) -> None:
    row = [call.id, episode, call.body, call.idempotency_key, time.time() + LEASE_SECONDS]
    connection.execute("INSERT INTO calls VALUES (?, ?, ?, ?, ?)", row)


def with_same_key(connection: sqlite3.Connection, episode: int, call: Call) -> Attempt | None:
    """Another call with this body and key that is answered, or else is in flight."""
    query = f"""
        SELECT id, {_IS_ANSWERED} AS is_answered FROM calls
        WHERE episode = ? AND body = ? AND idempotency_key = ? AND id != ? AND (is_answered OR until > ?)
        ORDER BY is_answered DESC LIMIT 1
    """
    row = connection.execute(query, [episode, call.body, call.idempotency_key, call.id, time.time()]).fetchone()
    return Attempt(*row) if row else None


def only_attempt(connection: sqlite3.Connection, episode: int, call: Call) -> Attempt | None:
    """The one earlier call with this body, if it is answered. Of two, a count cannot tell which is being retried."""
    query = "SELECT 1 FROM turned_away WHERE id = ? AND at > ?"
    if connection.execute(query, [call.episode_id, time.time() - _RETRY_SECONDS]).fetchone():
        return None
    query = f"SELECT id, {_IS_ANSWERED} FROM calls WHERE episode = ? AND body = ? LIMIT 2"
    attempts = [Attempt(*row) for row in connection.execute(query, [episode, call.body])]
    return attempts[0] if len(attempts) == 1 and attempts[0].is_answered else None


def renew(connection: sqlite3.Connection, ids: Collection[str]) -> None:
    query = f"UPDATE calls SET until = ? WHERE id IN {_LISTED} AND until > 0"
    connection.execute(query, [time.time() + LEASE_SECONDS, listed(ids)])


def end(connection: sqlite3.Connection, ids: Collection[str]) -> None:
    """An episode's time without a call counts from now."""
    query = f"UPDATE episodes SET updated = ? WHERE key IN (SELECT episode FROM calls WHERE id IN {_LISTED})"
    connection.execute(query, [time.time(), listed(ids)])
    connection.execute(f"UPDATE calls SET until = 0 WHERE id IN {_LISTED}", [listed(ids)])


def turn_away(connection: sqlite3.Connection, episode_ids: Collection[str]) -> None:
    now = time.time()
    connection.execute("DELETE FROM turned_away WHERE at < ?", [now - _RETRY_SECONDS])
    connection.execute("REPLACE INTO turned_away SELECT value, ? FROM json_each(?)", [now, listed(episode_ids)])


def listed(values: Collection[object]) -> str:
    """For `json_each`."""
    return json.encode(list(values)).decode()
