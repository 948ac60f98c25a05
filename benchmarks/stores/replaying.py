"""The most turns a second that the database takes, when no frontend shares its cores.

The bytes that a server sent for some episodes are sent again, to several databases of the one PostgreSQL at once.
Each copy has a database of its own, because the statements hold keys that an empty store gave.
"""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psycopg

from ..postgres import Postgres
from ..replies import Incomplete
from . import meters
from .proxy import Trip

COPIES = 8


def replay(postgres: Postgres, start: list[Trip], measured: list[Trip], turns: int) -> tuple[float, float]:
    """Gives turns a second, and the database's ms of CPU for each."""
    urls = [postgres.new_database() for _ in range(COPIES)]
    with ExitStack() as stack:
        copies = [_Copy(url, {trip.connection for trip in start + measured}, stack) for url in urls]
        for copy in copies:
            copy.send(start)
        cpu, started = meters.Cpu(postgres), time.monotonic()
        with ThreadPoolExecutor(COPIES) as pool:
            list(pool.map(lambda copy: copy.send(measured), copies))
        seconds, used = time.monotonic() - started, cpu.seconds()
    if (stored := [meters.stored_turns(url) for url in urls]) != [turns] * COPIES:
        raise Incomplete(f"replays of {turns} turns stored {stored}")
    return turns * COPIES / seconds, used * 1e3 / (turns * COPIES)


class _Copy:
    def __init__(self, url: str, connections: set[int], stack: ExitStack) -> None:
        """psycopg logs in, and its socket is then used directly."""
        self._sockets = {}
        for number in connections:
            connection = psycopg.connect(url, sslmode="disable", gssencmode="disable")
            stack.callback(connection.close)
            end = stack.enter_context(socket.socket(fileno=socket.dup(connection.fileno())))
            end.settimeout(60)
            self._sockets[number] = end, stack.enter_context(end.makefile("rb"))

    def send(self, trips: list[Trip]) -> None:
        for trip in trips:
            end, answers = self._sockets[trip.connection]
            end.sendall(trip.data)
            awaited = trip.syncs
            while awaited:
                header = answers.read(5)
                body = answers.read(int.from_bytes(header[1:]) - 4)
                if header[:1] in (b"E", b""):
                    raise Incomplete(f"a replayed statement failed: {body!r}")
                awaited -= header[:1] == b"Z"  # ready for more
