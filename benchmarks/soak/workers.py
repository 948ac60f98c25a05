"""The server's two workers. One is never killed, so that a leak has the whole run to show in it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import psutil

from .. import load
from ..processes import Server
from .outages import Outages
from .tally import Event, Tally

_STORE_FILES = (".db", ".db-wal", ".db-shm")


@dataclass(frozen=True)
class Level:
    megabytes: float
    files: int
    """All that are open, sockets included."""
    database_files: int
    """The store's and the metrics', which are opened when first needed, and kept."""
    cpu_seconds: float

    @staticmethod
    def of(process: psutil.Process) -> "Level":
        databases = sum(file.path.endswith(_STORE_FILES) for file in process.open_files())
        return Level(process.memory_info().rss / 1e6, process.num_fds(), databases, sum(process.cpu_times()[:2]))


class Workers:
    def __init__(self, server: Server, tally: Tally) -> None:
        self.outages = Outages()
        self.supervisor = server.process
        self._server = server
        self._tally = tally
        self.survivor, self.victim = self._listed()

    async def kill_one(self) -> None:
        """Returns when its replacement serves."""
        with self.outages.during():
            self.victim.kill()
            self._tally.events[Event.WORKER_KILL] += 1
            while self.victim.is_running():  # noqa: ASYNC110
                await asyncio.sleep(0.02)
            await asyncio.sleep(0.1)  # for the clients to see that their idle connections to it are closed
        while len(listed := self._listed()) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        self.victim = next(worker for worker in listed if worker != self.survivor)
        await self.wait_until_serving()

    async def wait_until_serving(self) -> None:
        """Workers share their socket, so only a connection that each has accepted shows that both are up."""
        for worker in self.survivor, self.victim:
            while not await self._accepts(worker):  # noqa: ASYNC110
                await asyncio.sleep(0.3)

    def connections(self) -> int:
        """How many both have open, to clients and to the engine."""
        sockets = [*self.survivor.net_connections("tcp4"), *self.victim.net_connections("tcp4")]
        return sum(each.status != psutil.CONN_LISTEN for each in sockets)

    def stop(self) -> None:
        """Waits for the supervisor, which has a folder to remove, and leaves no worker behind."""
        with suppress(psutil.NoSuchProcess):
            family = [self.supervisor, *self.supervisor.children()]
            self.supervisor.terminate()
            psutil.wait_procs([self.supervisor], timeout=10)
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    async def _accepts(self, worker: psutil.Process) -> bool:
        if not worker.is_running():
            raise psutil.NoSuchProcess(worker.pid)
        async with load.session() as http:

            async def connect() -> None:
                async with http.get(self._server.url("/v1/models")) as response:
                    await response.read()

            await asyncio.gather(*(connect() for _ in range(8)))
            connections = await asyncio.to_thread(worker.net_connections, "tcp4")
        return any(each.raddr and each.laddr[1:] == (self._server.port,) for each in connections)

    def _listed(self) -> list[psutil.Process]:
        """`multiprocessing` has another child, which tracks its resources."""
        workers = []
        for child in self.supervisor.children():
            with suppress(psutil.NoSuchProcess):
                if "--multiprocessing-fork" in child.cmdline():
                    workers.append(child)
        return workers
