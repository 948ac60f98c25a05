"""What the parts that put a load on a server share."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import msgspec

from .engine import Script, State
from .processes import Server
from .replies import Incomplete, Received

CHAT = "/v1/chat/completions"

Reads = list[tuple[float, bytes]]


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=180))


async def set_scripts(http: aiohttp.ClientSession, engine: Server, scripts: list[Script]) -> None:
    async with http.post(engine.url("/scripts"), data=msgspec.json.encode(scripts), raise_for_status=True):
        pass


async def engine_state(http: aiohttp.ClientSession, engine: Server) -> State:
    async with http.get(engine.url("/state"), raise_for_status=True) as response:
        return msgspec.json.decode(await response.read(), type=State)


@asynccontextmanager
async def beside_a_stream(
    http: aiohttp.ClientSession, server: Server, engine: Server, request: dict[str, Any]
) -> AsyncIterator[list[float]]:
    """Streams script 1 meanwhile. Afterwards, the list has the seconds that each of its tokens took."""
    arrivals: list[float] = []
    delays: list[float] = []

    async def read(response: aiohttp.ClientResponse) -> None:
        received = Received()
        async for data in response.content.iter_any():
            received.feed(data)
            arrivals.extend([time.monotonic()] * (len(received.logprobs) - len(arrivals)))

    async with http.post(server.url(CHAT), json=request | {"seed": 1}, raise_for_status=True) as stream:
        reading = asyncio.create_task(read(stream))
        yield delays
        await asyncio.sleep(0.2)  # freeing a reply may stall, too
        if reading.done():
            raise Incomplete("the other stream ended too early")
        reading.cancel()
    sent = (await engine_state(http, engine)).sent[1]
    delays += [arrived - left for arrived, left in zip(arrivals, sent, strict=False)]
