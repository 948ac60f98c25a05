"""The SQLite file: its schema, its version, its transactions and its failures."""

import os
import sqlite3
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from ..errors import ApiError, CommandError
from ..model.cancelling import stop_if_abandoned
from . import arrays, images

FORMAT = 1
LOCK_SECONDS = 5

_APPLICATION = int.from_bytes(b"tkep")
_MAGIC = b"SQLite format 3\0"
_SCHEMA = (
    """CREATE TABLE episodes (
        key INTEGER PRIMARY KEY AUTOINCREMENT,
        id TEXT NOT NULL UNIQUE,
        created REAL NOT NULL,
        updated REAL NOT NULL,
        status TEXT NOT NULL,
        reward REAL,
        metadata TEXT NOT NULL,  -- JSON
        settings TEXT NOT NULL,  -- JSON
        vocabulary INTEGER
    )""",
    "CREATE INDEX episodes_by_age ON episodes (updated)",
    "CREATE TABLE expired (id TEXT PRIMARY KEY, at REAL NOT NULL) WITHOUT ROWID",
    # SQLite reads a row from its start, so the long columns come last.
    """CREATE TABLE turns (
        key INTEGER PRIMARY KEY,
        episode INTEGER NOT NULL REFERENCES episodes ON DELETE CASCADE,
        parent INTEGER,
        answered BLOB NOT NULL,  -- the digest by which a later request finds it
        body BLOB NOT NULL,  -- the digest by which a retry finds it
        origin TEXT NOT NULL,  -- JSON
        place TEXT NOT NULL,  -- JSON
        outcome TEXT NOT NULL,  -- JSON
        added BLOB NOT NULL,  -- little-endian uint32
        ids BLOB NOT NULL,  -- little-endian uint32
        logprobs BLOB NOT NULL,  -- little-endian float64
        alternatives BLOB NOT NULL,  -- MessagePack
        messages BLOB NOT NULL  -- JSON in zlib: the request's new messages, and the reply
    )""",
    "CREATE INDEX turns_by_digest ON turns (episode, answered)",
    "CREATE INDEX turns_by_parent ON turns (episode, parent)",
    # So that an episode can be read without its model.
    """CREATE TABLE pieces (
        vocabulary INTEGER, token INTEGER, bytes BLOB NOT NULL, PRIMARY KEY (vocabulary, token)
    ) WITHOUT ROWID""",
    *arrays.SCHEMA,
    *images.SCHEMA,
    f"PRAGMA application_id = {_APPLICATION}",
    f"PRAGMA user_version = {FORMAT}",
)


def is_database(path: Path) -> bool:
    if not os.access(path, os.R_OK) or not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


class Database:
    """Any thread may use it. Once it is open, its failures are `ApiError`s."""

    def __init__(self, path: Path, *, writable: bool) -> None:
        self._uri = f"{path.resolve().as_uri()}?mode={'rwc' if writable else 'rw'}"
        self._writable = writable
        self._idle: list[sqlite3.Connection] = []
        if not writable and not path.exists():
            raise CommandError(f"{path} does not exist")
        try:
            self._check_or_create(path)
        except ApiError as error:
            self.close()
            raise CommandError(f"cannot open {path}: {error.message}") from None
        except CommandError:
            self.close()
            raise

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """Sees one state throughout, and waits for no writer."""
        with self._connection() as connection, connection:
            connection.execute("BEGIN")
            yield connection

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """All or nothing."""
        with self._connection() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            stop_if_abandoned()  # the lock may have taken longer than the client would wait
            yield connection

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _check_or_create(self, path: Path) -> None:
        with self.reading() as connection:
            is_new = self._is_empty(connection)
        if is_new and self._writable:
            with self._connection() as connection:
                connection.execute("PRAGMA journal_mode = WAL")
            with self.writing() as connection:
                if self._is_empty(connection):  # another server may have been quicker
                    for statement in _SCHEMA:
                        connection.execute(statement)
        with self.reading() as connection:
            (application,) = connection.execute("PRAGMA application_id").fetchone()
            (version,) = connection.execute("PRAGMA user_version").fetchone()
        if application != _APPLICATION:
            raise CommandError(f"{path} is not a store of episodes, as `serve --episodes` makes")
        if version != FORMAT:
            raise CommandError(f"{path} is in format {version}, and this release reads {FORMAT}: upgrade tokenkeep")

    @staticmethod
    def _is_empty(connection: sqlite3.Connection) -> bool:
        return connection.execute("SELECT 1 FROM sqlite_master").fetchone() is None

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        try:
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect()
            try:
                yield connection
            finally:
                self._idle.append(connection)
        except sqlite3.Error as error:
            raise _failure(error) from None
        except (msgspec.DecodeError, struct.error, zlib.error) as error:
            raise ApiError(500, "store_failed", f"the store of episodes is damaged: {error}") from None

    def _connect(self) -> sqlite3.Connection:
        connection = sqlite3.connect(self._uri, LOCK_SECONDS, uri=True, isolation_level=None, check_same_thread=False)
        connection.execute("PRAGMA foreign_keys = ON")
        # A commit outlives its process. Only a loss of power can undo the latest ones, and it damages nothing.
        connection.execute("PRAGMA synchronous = NORMAL")
        connection.execute(f"PRAGMA query_only = {int(not self._writable)}")
        return connection


def locked() -> ApiError:
    return ApiError(503, "store_locked", f"the store of episodes stayed locked for {LOCK_SECONDS} s")


def _failure(error: sqlite3.Error) -> ApiError:
    kind = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if kind in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return locked()
    if kind == sqlite3.SQLITE_FULL:
        return ApiError(507, "store_full", "the disk that holds the store of episodes is full")
    if kind == sqlite3.SQLITE_NOTADB:
        return ApiError(500, "store_failed", "this is not a store of episodes, as `serve --episodes` makes")
    advice = "; is the disk full?" if kind == sqlite3.SQLITE_IOERR else ""
    return ApiError(500, "store_failed", f"the store of episodes failed: {error}{advice}")
