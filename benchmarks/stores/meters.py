"""What the database has used so far."""

import time
from contextlib import suppress
from typing import Any

import psutil
import psycopg

from ..postgres import Postgres


class Cpu:
    """Of all its processes, from when this is made."""

    def __init__(self, postgres: Postgres) -> None:
        self._parent = psutil.Process(postgres.pid)
        self._before = self._clocks()

    def seconds(self) -> float:
        """A process that has ended is left out, so ask while the connections are open."""
        return sum(seconds - self._before.get(pid, 0) for pid, seconds in self._clocks().items())

    def _clocks(self) -> dict[int, float]:
        clocks = {}
        for process in self._parent, *self._parent.children():
            with suppress(OSError):
                clocks[process.pid] = time.clock_gettime(~process.pid << 3 | 2)
        return clocks


def value_of(url: str, query: str) -> Any:
    with psycopg.connect(url) as connection:
        return connection.execute(query).fetchall()[0][0]


def stored_bytes(url: str) -> int:
    """Tables and indexes."""
    return int(value_of(url, "SELECT pg_database_size(current_database())"))


def logged_bytes(url: str) -> int:
    """Written to the write-ahead log, by the whole server."""
    return int(value_of(url, "SELECT pg_current_wal_lsn() - '0/0'"))


def stored_turns(url: str) -> int:
    return int(value_of(url, "SELECT count(*) FROM tokenkeep.turns"))


def connections(url: str) -> int:
    query = (
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'tokenkeep' AND datname = current_database()"
    )
    return int(value_of(url, query))


def rows_read(url: str) -> int:
    """By scans and through indexes. A connection has reported all of its own only once it has closed."""
    scanned = "SELECT sum(seq_tup_read) FROM pg_stat_user_tables"
    return int(value_of(url, f"SELECT ({scanned}) + sum(idx_tup_read) FROM pg_stat_user_indexes"))
