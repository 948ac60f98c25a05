"""Connections to PostgreSQL.

psycopg's own pool reconnects in the background, ever more rarely, and has its callers wait out a timeout meanwhile.
Here a caller learns of an outage at once, and the first one after it succeeds.
"""

import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg

Connection = psycopg.Connection[Any]

ANSWER_SECONDS = 30
"""A database that takes longer counts as away. One that is frozen still acknowledges packets, so TCP cannot tell."""

_TICK_SECONDS = 1


class Pool:
    def __init__(self, connect: Callable[[], Connection], size: int) -> None:
        self._connect = connect
        self._size = size
        self._lock = threading.Condition()
        self._busy = 0
        """How many are in use, or are being opened."""
        self._idle: list[Connection] = []
        self._awaited: dict[Connection, float] = {}
        """Since when each has been waiting for its answer."""
        self._failure: psycopg.OperationalError | None = None
        self._fails_until = self._full_until = 0.0
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="tokenkeep-postgres", daemon=True).start()

    @contextmanager
    def connection(self) -> Iterator[Connection]:
        connection = self._take()
        try:
            yield connection
        except psycopg.Error:
            connection.close()  # its server may have become a standby
            raise
        finally:
            with self._lock:
                self._idle.append(connection)
                self._busy -= 1
                self._lock.notify()

    @contextmanager
    def awaiting(self, connection: Connection) -> Iterator[None]:
        with self._lock:
            self._awaited[connection] = time.monotonic()
        try:
            yield
        finally:
            with self._lock:
                del self._awaited[connection]

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            self._close_idle()

    def _take(self) -> Connection:
        """A database that is full refuses a new connection, and those that we have still work."""
        while True:
            with self._lock:
                while not (idle := self._take_idle()) and self._busy and self._is_full():
                    self._lock.wait()
                self._busy += 1
            try:
                return idle or self._open()
            except psycopg.Error:
                with self._lock:
                    self._busy -= 1
                    self._full_until = time.monotonic() + _TICK_SECONDS
                    self._lock.notify()
                    if not self._busy and not self._idle:
                        raise

    def _is_full(self) -> bool:
        return self._busy >= self._size or time.monotonic() < self._full_until

    def _take_idle(self) -> Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if _is_usable(connection):
                return connection
            connection.close()
        return None

    def _open(self) -> Connection:
        """After an attempt that was slow to fail, the queue behind it fails at once."""
        started = time.monotonic()
        if self._failure and started < self._fails_until:
            raise self._failure.with_traceback(None)
        try:
            return self._connect()
        except psycopg.OperationalError as error:
            now = time.monotonic()
            self._failure, self._fails_until = error, now + (now - started) / 2
            raise

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            with self._lock:
                for connection, since in self._awaited.items():
                    if time.monotonic() - since > ANSWER_SECONDS:
                        _break(connection)
                        self._close_idle()

    def _close_idle(self) -> None:
        while self._idle:
            self._idle.pop().close()


def _is_usable(connection: Connection) -> bool:
    """This needs no round trip: an idle connection has something to read only if the server has closed it."""
    if connection.closed:
        return False
    poll = select.poll()
    poll.register(connection.fileno(), select.POLLIN)
    return not poll.poll(0)


def _break(connection: Connection) -> None:
    """Shuts down its socket, so that the thread that is waiting on it fails and closes it."""
    with suppress(OSError, psycopg.Error), socket.socket(fileno=socket.dup(connection.fileno())) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)
