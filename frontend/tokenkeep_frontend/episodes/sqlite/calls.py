"""The harness's calls that reached an open episode, on any worker, within a transaction.

They tell whose reply a retry may have, and which episodes are in use.
"""

import sqlite3
import time
from collections.abc import Collection

from msgspec import json

from ..records import Attempt, Call
from ..store import LEASE_SECONDS

SCHEMA = (
    """CREATE TABLE calls (
        id TEXT PRIMARY KEY,
        episode INTEGER NOT NULL REFERENCES episodes ON DELETE CASCADE,
        body BLOB NOT NULL,
        idempotency_key BLOB NOT NULL,
        until REAL NOT NULL  -- it counts as in flight until then
    ) WITHOUT ROWID""",
    "CREATE INDEX calls_by_body ON calls (episode, body, idempotency_key)",
)

_IS_ANSWERED = "EXISTS (SELECT 1 FROM prompts WHERE prompts.episode = calls.episode AND request = calls.id)"
_LISTED = "(SELECT value FROM json_each(?))"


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


def listed(values: Collection[object]) -> str:
    """For `json_each`."""
    return json.encode(list(values)).decode()
