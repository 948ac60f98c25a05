"""The SQLite file: opening it, its transactions and its failures.

All of our processes take turns to write, by a lock on a file beside it. That does three things:

- Writers sleep until their turn comes, where SQLite's own lock would have them poll, and let some starve.
- If SQLite's lock is taken all the same, it is another program that has it.
- No write overlaps a checkpoint, since those happen within a writer's turn. Before 3.51.3, SQLite can lose a
  transaction that does.
"""

import fcntl
import os
import sqlite3
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from ....core.cancellation import stop_if_abandoned
from ....errors import ApiError, CommandError
from ....files import make_private
from ..database import reporting_damage
from ..schema import FORMAT, check_format
from .upgrading import APPLICATION, upgrade

LOCK_SECONDS = 5
LOG_BYTES = 64 << 20

_MAGIC = b"SQLite format 3\0"
_POLL_SECONDS = 0.02


def is_database(path: Path) -> bool:
    if not os.access(path, os.R_OK) or not path.is_file():  # a pipe can be read only once
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


class File:
    """Any thread may use it. Once it is open, its failures are `ApiError`s."""

    def __init__(self, path: Path, *, writable: bool) -> None:
        if not writable and not path.exists():
            raise CommandError(f"{path} does not exist")
        self._path = path.resolve()
        self._readers: list[sqlite3.Connection] = []
        self._resources = ExitStack()
        self._resources.callback(self._close_readers)
        try:
            self._open(path, writable)
        except (ApiError, OSError) as error:
            self.close()
            cause = error.message if isinstance(error, ApiError) else error.strerror
            raise CommandError(f"cannot open {path}: {cause}") from None
        except CommandError:
            self.close()
            raise

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """Sees one state throughout, and waits for no writer."""
        with _as_api_errors():
            try:
                connection = self._readers.pop()
            except IndexError:
                connection = _connect(self._path)
                connection.execute("PRAGMA query_only = ON")
            try:
                with connection:
                    connection.execute("BEGIN")
                    yield connection
            finally:
                self._readers.append(connection)

    @contextmanager
    def writing(self, *, durably: bool = False) -> Iterator[sqlite3.Connection]:
        """All or nothing. A commit outlives its process, and if it is made `durably`, a loss of power too."""
        with _as_api_errors(), self._writer.transaction(durably) as connection:
            yield connection

    def close(self) -> None:
        self._resources.close()

    def _open(self, path: Path, writable: bool) -> None:
        if writable:
            with suppress(FileExistsError):
                self._path.touch(0o600, exist_ok=False)
        version = self._version(path, may_be_empty=writable)
        if not writable and version == FORMAT:
            return
        if not writable:  # a reader changes nothing, and an earlier release may still be serving this file
            self._move_to_copy()
        for suffix in "", "-wal", "-shm":
            make_private(Path(f"{self._path}{suffix}"))
        with _as_api_errors(), reporting_damage():
            self._writer = self._resources.enter_context(closing(_Writer(self._path)))
            if version < FORMAT:
                self._writer.upgrade()

    def _version(self, path: Path, *, may_be_empty: bool) -> int:
        with self.reading() as connection:
            if may_be_empty and not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                return 0
            (application,) = connection.execute("PRAGMA application_id").fetchone()
            (version,) = connection.execute("PRAGMA user_version").fetchone()
        if application != APPLICATION:
            raise CommandError(f"{path} is not a store of episodes, as `serve --episodes` makes")
        check_format(path, version)
        return int(version)

    def _move_to_copy(self) -> None:
        copy = Path(self._resources.enter_context(tempfile.TemporaryDirectory(prefix="tokenkeep-")), "store")
        with self.reading() as connection, closing(sqlite3.connect(copy)) as target:
            connection.backup(target)
        self._close_readers()
        self._path = copy

    def _close_readers(self) -> None:
        while self._readers:
            self._readers.pop().close()


class _Writer:
    """The one connection with which this process writes."""

    def __init__(self, path: Path) -> None:
        self._log = Path(f"{path}-wal")
        self._log_limit = LOG_BYTES
        self._thread_lock = threading.Lock()
        self._process_lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        self._connection = _connect(path)
        with self._turn():
            self._connection.execute("PRAGMA journal_mode = WAL")
        self._connection.execute("PRAGMA busy_timeout = 0")
        self._connection.execute("PRAGMA foreign_keys = ON")
        self._set_durable(False)
        self._first_refusal = self._last_refusal = -float("inf")
        """When a write first and last found that another program held the store."""

    def upgrade(self) -> None:
        self._connection.execute("PRAGMA foreign_keys = OFF")
        with self.transaction(durably=True) as connection:
            upgrade(connection)
        self._connection.execute("PRAGMA foreign_keys = ON")

    @contextmanager
    def transaction(self, durably: bool) -> Iterator[sqlite3.Connection]:
        while True:
            with self._turn():
                stop_if_abandoned()  # the wait may have been longer than the client's
                if durably != self._is_durable:
                    self._set_durable(durably)
                if self._begin():
                    with self._connection:
                        yield self._connection
                    self._bound_log()
                    return
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        with self._thread_lock:
            self._connection.close()
            os.close(self._process_lock)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._thread_lock:
            fcntl.flock(self._process_lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(self._process_lock, fcntl.LOCK_UN)

    def _set_durable(self, durable: bool) -> None:
        self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
        self._is_durable = durable

    def _begin(self) -> bool:
        """False while another program holds the store. After `LOCK_SECONDS`, each waiting write fails at once."""
        try:
            self._connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            now = time.monotonic()
            if now - self._last_refusal > LOCK_SECONDS:
                self._first_refusal = now
            self._last_refusal = now
            if _kind(error) != sqlite3.SQLITE_BUSY or now - self._first_refusal > LOCK_SECONDS:
                raise
            return False
        self._last_refusal = -float("inf")
        return True

    def _bound_log(self) -> None:
        """SQLite starts its log afresh only at a moment without readers, which a busy server never has."""
        with suppress(sqlite3.Error, OSError):  # the transaction stands, whatever happens here
            if self._log.stat().st_size <= self._log_limit:
                return
            self._connection.execute("PRAGMA busy_timeout = 100")
            try:
                # Each try waits for the reads that have begun. One long try could wait for a slot that new reads share.
                for _ in range(20):
                    is_busy, _, _ = self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
                    if not is_busy:
                        break
            finally:
                self._connection.execute("PRAGMA busy_timeout = 0")
                # A read that never ends must not slow each write.
                self._log_limit = self._log.stat().st_size + LOG_BYTES


def _connect(path: Path) -> sqlite3.Connection:
    uri = f"{path.as_uri()}?mode=rw"
    return sqlite3.connect(uri, LOCK_SECONDS, uri=True, isolation_level=None, check_same_thread=False)


@contextmanager
def _as_api_errors() -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise _failure(error) from None


def _kind(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _failure(error: sqlite3.Error) -> ApiError:
    kind = _kind(error)
    if kind in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):
        return ApiError(503, "store_locked", f"another program has held the store of episodes for {LOCK_SECONDS} s")
    if kind == sqlite3.SQLITE_FULL:
        return ApiError(507, "store_full", "the disk that holds the store of episodes is full")
    if kind == sqlite3.SQLITE_NOTADB:
        return ApiError(500, "store_failed", "this is not a store of episodes, as `serve --episodes` makes")
    advice = "; is the disk full?" if kind == sqlite3.SQLITE_IOERR else ""
    return ApiError(500, "store_failed", f"the store of episodes failed: {error}{advice}")
