"""What the servers hold open, seen from their descriptors and from the database."""

from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from ..processes import Server
from .database import Database
from .verdict import SPARE_FILES

_MOST_TO_DATABASE = 8  # for each worker, as docs/guides/deploy.md promises


@dataclass(frozen=True)
class Held:
    """By one server."""

    database_ports: set[int]
    """Its own end of each connection to the database."""
    other_connections: int
    descriptors: int
    megabytes: float

    @property
    def files(self) -> int:
        """With any socket that was broken and never closed. It is exact only while no connection comes or goes."""
        return self.descriptors - len(self.database_ports) - self.other_connections

    @staticmethod
    def of(server: Server, database: Database) -> "Held":
        process = server.process
        ends = [
            (each.laddr, each.raddr) for each in process.net_connections("tcp4") if each.status != psutil.CONN_LISTEN
        ]
        ports = {own[1] for own, other in ends if own and other[1:] == (database.port,)}
        return Held(ports, len(ends) - len(ports), process.num_fds(), server.megabytes())


@dataclass(frozen=True)
class Census:
    servers: list[Held]
    sessions: dict[int, str]

    @staticmethod
    def of(servers: list[Server], database: Database) -> "Census":
        return Census([Held.of(server, database) for server in servers], database.sessions())

    def excess(self) -> Iterator[str]:
        """What is wrong under any load."""
        for held in self.servers:
            if len(held.database_ports) > _MOST_TO_DATABASE:
                yield f"A server has {len(held.database_ports)} connections to the database"

    def leaks(self, idle: "Census") -> Iterator[str]:
        """What is wrong once the load is over."""
        yield from self.excess()
        for held, first in zip(self.servers, idle.servers, strict=True):
            if held.other_connections:
                yield f"A server has {held.other_connections} other connections left"
            if held.files > first.files + SPARE_FILES:
                yield f"A server's open files grew from {first.files} to {held.files}"
        ports = {port for held in self.servers for port in held.database_ports}
        if ports != self.sessions.keys():
            yield f"The servers have {len(ports)} connections to the database, which has {len(self.sessions)} sessions"
        if any(state.startswith("idle in transaction") for state in self.sessions.values()):
            yield "A transaction was left open"
