"""The database, and what is done to it."""

import asyncio

import psycopg

from ..postgres import Postgres
from .outages import Outages
from .tally import Event, Tally

_AWAY_SECONDS = 1


class Database:
    def __init__(self, postgres: Postgres, tally: Tally) -> None:
        self.outages = Outages()
        self.url = postgres.new_database()
        self.port = postgres.port
        self._postgres = postgres
        self._tally = tally

    async def crash(self) -> None:
        """Returns when it has recovered."""
        with self.outages.during():
            await asyncio.to_thread(self._postgres.stop)
            self._tally.events[Event.DATABASE_CRASH] += 1
            await asyncio.sleep(_AWAY_SECONDS)
            await asyncio.to_thread(self._postgres.start)

    def sessions(self) -> dict[int, str]:
        """The state of each client's connection, by the client's port."""
        query = """
            SELECT client_port, state FROM pg_stat_activity
            WHERE backend_type = 'client backend' AND pid != pg_backend_pid()
        """
        with psycopg.connect(self.url) as connection:
            return dict(connection.execute(query).fetchall())
