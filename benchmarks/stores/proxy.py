"""Stands between servers and PostgreSQL on loopback, and notes each round trip from the bytes that pass.

A trip is all that a client sends before the database next answers on that connection.
"""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count

import uvloop

from ..processes import HOST

_CHUNK = 1 << 20


@dataclass
class Trip:
    connection: int
    is_first: bool
    """On its connection, which it sets up."""
    data: bytearray = field(default_factory=bytearray)
    statements: list[str] = field(default_factory=list)
    syncs: int = 0
    """How many times the database will say that it is ready for more."""


class Proxy:
    def __init__(self, database_port: int) -> None:
        self.port = 0
        self.trips: list[Trip] = []
        """In the order that they began. Logging in is left out."""
        self._database_port = database_port
        self._numbers = count()

    @contextmanager
    def running(self) -> Iterator["Proxy"]:
        loop = uvloop.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._relay, HOST, 0))
        self.port = server.sockets[0].getsockname()[1]
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield self
        finally:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            server.close()
            if relays := asyncio.all_tasks(loop):
                loop.run_until_complete(asyncio.wait(relays, timeout=10))
            loop.close()

    def in_place_of(self, url: str) -> str:
        return url.replace(f":{self._database_port}/", f":{self.port}/") + "?sslmode=disable&gssencmode=disable"

    async def _relay(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_database, to_database = await asyncio.open_connection(HOST, self._database_port)
        session = _Session(next(self._numbers), self.trips)

        async def up() -> None:
            with suppress(ConnectionError):
                while data := await from_client.read(_CHUNK):
                    session.sent(data)
                    to_database.write(data)
            to_database.close()

        async def down() -> None:
            with suppress(ConnectionError):
                while data := await from_database.read(_CHUNK):
                    session.answered()
                    to_client.write(data)
            to_client.close()

        await asyncio.gather(up(), down())


class _Session:
    """Reads one client's side of PostgreSQL's protocol. A message is a letter, its length, and a body."""

    def __init__(self, number: int, trips: list[Trip]) -> None:
        self._number, self._trips = number, trips
        self._unread = bytearray(b"\0")  # the first message has no letter
        self._prepared: dict[bytes, str] = {}
        self._trip: Trip | None = None
        self._is_new = True

    def answered(self) -> None:
        self._trip = None

    def sent(self, data: bytes) -> None:
        self._unread += data
        while len(self._unread) >= 5:
            end = 1 + int.from_bytes(self._unread[1:5])
            if len(self._unread) < end:
                return
            self._take(bytes(self._unread[:end]))
            del self._unread[:end]

    def _take(self, message: bytes) -> None:
        letter = message[:1]
        if letter in (b"\0", b"p", b"X"):  # logging in and out
            return
        if self._trip is None:
            self._trip = Trip(self._number, self._is_new)
            self._is_new = False
            self._trips.append(self._trip)
        self._trip.data += message
        self._trip.syncs += letter in (b"Q", b"S")
        words = message[5:].split(b"\0", 2)
        if letter == b"Q":  # a query as text
            self._trip.statements.append(words[0].decode())
        elif letter == b"P":  # prepares a statement under a name
            self._prepared[words[0]] = words[1].decode()
        elif letter == b"B":  # binds the statement of that name
            self._trip.statements.append(self._prepared[words[1]])
