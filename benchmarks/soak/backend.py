"""The engine's process, and what is done to it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path

import aiohttp
import msgspec

from .. import processes
from .engine import State
from .outages import Outages
from .tally import Event, Tally


class Backend:
    def __init__(self, playbook: Path, tally: Tally) -> None:
        self.outages = Outages()
        self._playbook = playbook
        self._tally = tally
        self._version = 0
        self._counted = State()
        self._process = ExitStack()
        self.server = self._start(None)

    def close(self) -> None:
        self._process.close()

    async def running(self) -> int:
        """How many generations are. This also brings the tally up to date."""
        state, counted = msgspec.json.decode(await self._ask("GET", "/state"), type=State), self._counted
        self._tally.events[Event.ABORT] += state.aborted - counted.aborted
        self._tally.events[Event.DROP] += state.dropped - counted.dropped
        self._counted = state
        return state.running

    async def update_weights(self) -> None:
        self._version += 1
        await self._ask("POST", "/update", str(self._version))
        self._tally.events[Event.UPDATE] += 1

    @asynccontextmanager
    async def dead(self) -> AsyncIterator[None]:
        """Kills the engine, and afterwards starts another on its port, with the next weights."""
        await self.running()
        with self.outages.during():
            self.server.process.kill()
            self._tally.events[Event.ENGINE_KILL] += 1
            self._tally.killed_versions.add(str(self._version))
            await asyncio.to_thread(self.close)
            yield
            self._version += 1
            self._counted = State()
            self.server = await asyncio.to_thread(self._start, self.server.port)

    async def restart(self) -> None:
        async with self.dead():
            pass

    def _start(self, port: int | None) -> processes.Server:
        engine = processes.engine(str(self._playbook), str(self._version), module=f"{__package__}.engine", port=port)
        return self._process.enter_context(engine)

    async def _ask(self, method: str, path: str, body: str | None = None) -> bytes:
        async with aiohttp.request(method, self.server.url(path), data=body, raise_for_status=True) as response:
            return await response.read()
