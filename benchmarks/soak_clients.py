"""The soak's kinds of request: how the client and the engine behave in each, and what must come of it."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import aiohttp

from . import load
from .engine import Script
from .processes import Server
from .replies import Incomplete, Received
from .workloads import Workload, Writer

WRONG = "WRONG"
MIX = {
    "streams text": 0.3,
    "streams a call": 0.2,
    "is not streamed": 0.2,
    "hangs up in a stream": 0.12,
    "hangs up, not streamed": 0.04,
    "reads slowly": 0.016,
    "stops reading": 0.004,
    "loses the engine in a stream": 0.08,
    "loses the engine, not streamed": 0.04,
}
"""Each kind's share of the requests."""

_STALL_SECONDS = 120


@dataclass(frozen=True)
class _Kind:
    workload: Workload
    rate: float | None = 50
    streamed: bool = True
    alternatives: int = 0
    drop_after: int | None = None


class Clients:
    def __init__(
        self, writer: Writer, server: Server, engine: Server, control: aiohttp.ClientSession, *, hold_seconds: float
    ) -> None:
        self.open = 0
        """The replies that are being read."""
        self._server, self._engine, self._control = server, engine, control
        self._http = load.session()
        self._numbers = count()
        text, call = writer.workload("reasoning", 40), writer.workload("tool", 60)
        # If nothing stopped a generation of this, it would outlast the soak's patience.
        endless = writer.workload("plain", 100_000)
        self._kinds = {
            "is held open": _Kind(text, rate=len(text.ids) / hold_seconds),
            "streams text": _Kind(text),
            "streams a call": _Kind(call),
            "is not streamed": _Kind(call, streamed=False),
            "hangs up in a stream": _Kind(endless),
            "hangs up, not streamed": _Kind(endless, streamed=False),
            # Many alternatives fill the buffers on the way.
            "reads slowly": _Kind(writer.workload("reasoning", 400), rate=None, alternatives=20),
            "stops reading": _Kind(endless, rate=300, alternatives=100),
            "loses the engine in a stream": _Kind(text, drop_after=20),
            "loses the engine, not streamed": _Kind(text, streamed=False, drop_after=20),
        }

    async def set_scripts(self) -> None:
        scripts = [Script(kind.workload.ids, kind.rate, drop_after=kind.drop_after) for kind in self._kinds.values()]
        await load.set_scripts(self._control, self._engine, scripts)

    async def running(self) -> set[int]:
        return (await load.engine_state(self._control, self._engine)).running

    async def disconnect(self) -> None:
        """Closes the idle connections, which the server would otherwise keep open."""
        await self._http.close()
        self._http = load.session()

    async def close(self) -> None:
        await self._http.close()

    async def ask(self, name: str) -> str:
        """Makes one request, and says what came of it."""
        kind = self._kinds[name]
        seed = next(self._numbers) * len(self._kinds) + list(self._kinds).index(name)  # unique, and picks the script
        request = kind.workload.request(kind.alternatives, return_token_ids=True, stream=kind.streamed, seed=seed)
        try:
            if name.startswith("hangs up"):
                return await self._hang_up(request)
            if name == "stops reading":
                return await self._stall(request)
            received = await self._read(request, pause=0.1 if name == "reads slowly" else 0)
            if kind.drop_after is None:
                received.check(kind.workload, request)
                return "whole"
            if received.finish or not received.error or received.ids != kind.workload.ids[: len(received.ids)]:
                return f"{WRONG}: no error, or wrong tokens before it"
            return f"error {received.error['code']}"
        except (Incomplete, aiohttp.ClientError, TimeoutError) as error:
            return f"{WRONG}: {error!r}"

    async def _post(self, request: dict[str, Any]) -> aiohttp.ClientResponse:
        return await self._http.post(self._server.url(load.CHAT), json=request)

    async def _read(self, request: dict[str, Any], *, pause: float) -> Received:
        received = Received()
        async with await self._post(request) as response:
            if response.content_type == "application/json":
                received.add(await response.read())
                return received
            self.open += 1
            try:
                async for data in response.content.iter_chunked(16384):
                    received.feed(data)
                    if pause:
                        await asyncio.sleep(pause)
            finally:
                self.open -= 1
        return received

    async def _hang_up(self, request: dict[str, Any]) -> str:
        # A stream is left after its first bytes. Other requests are left wherever they are, mostly at the engine.
        with suppress(TimeoutError):
            async with asyncio.timeout(None if request["stream"] else 3), await self._post(request) as response:
                response.raise_for_status()
                await response.content.readany()
                response.close()
        return "abandoned"

    async def _stall(self, request: dict[str, Any]) -> str:
        async with await self._post(request) as response:
            response.raise_for_status()
            async with asyncio.timeout(_STALL_SECONDS):
                while request["seed"] in await self.running():  # noqa: ASYNC110
                    await asyncio.sleep(0.5)
            try:
                await response.read()
            except aiohttp.ClientPayloadError:
                return "cut off, as a broken HTTP reply"
        return f"{WRONG}: it ended as if it were whole"
