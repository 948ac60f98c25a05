"""What an episode's latest calls were refused or failed with, within a transaction."""

import sqlite3

from ..records import Error, FailedCall
from ..store import KEPT_ERRORS

SCHEMA = (
    """CREATE TABLE errors (
        episode INTEGER REFERENCES episodes ON DELETE CASCADE,
        time REAL,
        call TEXT,
        status INTEGER NOT NULL,
        code TEXT NOT NULL,
        message TEXT NOT NULL,
        PRIMARY KEY (episode, time, call)
    ) WITHOUT ROWID""",
)


def add(connection: sqlite3.Connection, episode: int, call: FailedCall) -> None:
    error = call.error
    row = [episode, error.time, call.id, error.status, error.code, error.message]
    connection.execute("INSERT OR IGNORE INTO errors VALUES (?, ?, ?, ?, ?, ?)", row)
    latest = "SELECT call FROM errors WHERE episode = ?1 ORDER BY time DESC LIMIT ?2"
    connection.execute(f"DELETE FROM errors WHERE episode = ?1 AND call NOT IN ({latest})", [episode, KEPT_ERRORS])
    connection.execute("UPDATE episodes SET updated = max(updated, ?) WHERE key = ?", [error.time, episode])


def read(connection: sqlite3.Connection, episode: int) -> list[Error]:
    query = "SELECT status, code, message, time FROM errors WHERE episode = ? ORDER BY time"
    return [Error(*row) for row in connection.execute(query, [episode])]
