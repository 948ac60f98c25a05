"""Two servers on one database. One is never killed, so that a leak has the whole run to show in it."""

import asyncio
from contextlib import ExitStack
from pathlib import Path

from .. import processes
from ..processes import Server
from . import verdict
from .backend import Backend
from .client import RESUME_SECONDS
from .tally import Event, Tally


class Servers:
    def __init__(self, folder: Path, backend: Backend, store: str, tally: Tally) -> None:
        self.killed: list[Server] = []
        self._folder, self._backend, self._store, self._tally = folder, backend, store, tally
        self._processes = ExitStack()
        self._requests = 0
        try:
            self.serving = [self._start(), self._start()]
            """The first is the one that survives."""
        except BaseException:
            self._processes.close()
            raise

    def close(self) -> None:
        for server in self.serving + self.killed:
            self._tally.violations.update(verdict.tracebacks(server.log))
        self._processes.close()

    def next(self) -> Server:
        """Round robin."""
        self._requests += 1
        return self.serving[self._requests % len(self.serving)]

    async def kill_one(self) -> None:
        """Returns when its replacement serves."""
        victim = self.serving.pop()
        self.killed.append(victim)
        victim.process.kill()
        self._tally.events[Event.HOST_KILL] += 1
        self.serving.append(await asyncio.to_thread(self._start))

    def _start(self) -> Server:
        flags = [*processes.keeping(self._store), "--resume-timeout", str(RESUME_SECONDS), "--drain-timeout", "1"]
        return self._processes.enter_context(processes.tokenkeep(self._folder, self._backend.server, *flags))
