"""Puts one load on one frontend, checks every reply, and says what it cost."""

import asyncio
import gc
import random
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec
import uvloop

from .engine import Script, State
from .processes import Server, check_loopback
from .replies import Incomplete, Received
from .workloads import Workload

CHAT = "/v1/chat/completions"
_RAMP_SECONDS = 1

Reads = list[tuple[float, bytes]]


@dataclass(frozen=True)
class Frontend:
    server: Server
    engine: Server
    kind: str = "tokenkeep"
    """Or `dynamo`, or `relay`."""

    def ask(self, request: dict[str, Any], seed: int) -> tuple[str, dict[str, Any]]:
        """The URL and body for a chat request, in this frontend's spelling."""
        if self.kind == "relay":
            job = {"input_ids": [0], "sampling_params": {"sampling_seed": seed}, "rid": f"{seed:032}"}
            return self.server.url("/generate"), job | {"stream": True, "return_logprob": request["logprobs"]}
        body = request | {"seed": seed}
        if self.kind == "dynamo" and body.pop("return_token_ids", False):
            body["nvext"] = {"extra_fields": ["completion_token_ids"]}
        return self.server.url(CHAT), body


@dataclass(frozen=True)
class Outcome:
    microseconds: float
    """Of the frontend's CPU for each token, the requests' own cost included."""
    delays: list[float]
    """Milliseconds from the engine's write of each token to the client's read of its logprob, sorted."""
    busy: float
    """The share of a core that the frontend took while all streams were open; 0 if they were not paced."""
    rate: float
    """The tokens a second that the engine kept up on its slowest stream."""
    overlap: float
    """The seconds for which the engine ran all streams at once. A frontend that falls behind starts some late."""
    omitted: set[str]

    def delay(self, percentile: int) -> float:
        return self.delays[len(self.delays) * percentile // 100]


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


def run(
    frontend: Frontend,
    workload: Workload,
    request: dict[str, Any],
    *,
    streams: int,
    rate: float | None,
    cumulative: bool = False,
) -> Outcome:
    script = Script(workload.ids, rate, cumulative, timed=True)
    gc.disable()  # a pause of the client's would count as the frontend's delay
    try:
        seconds, busy, replies, state = uvloop.run(_drive(frontend, script, request, streams))
    finally:
        gc.enable()
    check_loopback(frontend.server)
    check_loopback(frontend.engine)
    delays: list[float] = []
    omitted: set[str] = set()
    for seed, reads in enumerate(replies):
        received, sent = Received(), state.sent[seed]
        if not request["stream"]:
            received.add(b"".join(data for _, data in reads))
        for arrived, data in reads if request["stream"] else ():
            known = len(received.logprobs)
            received.feed(data)
            delays += [(arrived - left) * 1e3 for left in sent[known : len(received.logprobs)]]
        omitted.update(received.check(workload, request, peer=frontend.kind == "dynamo"))
    slowest = min((len(sent) - 1) / (sent[-1] - sent[0]) for sent in state.sent.values())
    overlap = min(sent[-1] for sent in state.sent.values()) - max(sent[0] for sent in state.sent.values())
    return Outcome(
        seconds / (streams * len(workload.ids)) * 1e6, sorted(delays), busy, slowest, max(overlap, 0), omitted
    )


async def _drive(
    frontend: Frontend, script: Script, request: dict[str, Any], streams: int
) -> tuple[float, float, list[Reads], State]:
    cpu_seconds, duration = frontend.server.cpu_seconds, len(script.ids) / script.rate if script.rate else 0
    # Streams in lock-step would share wake-ups, and so cost less. These start at random times.
    chance, ramp = random.Random(0), min(_RAMP_SECONDS, duration / 4) if streams > 1 else 0

    async def watch() -> float:
        await asyncio.sleep(ramp)
        used, started = cpu_seconds(), time.monotonic()
        await asyncio.sleep(duration - ramp)
        return (cpu_seconds() - used) / (time.monotonic() - started) if duration else 0

    async def read(seed: int) -> Reads:
        url, body = frontend.ask(request, seed)
        await asyncio.sleep(chance.random() * ramp)
        async with http.post(url, json=body) as response:
            if response.status != 200:
                raise Incomplete(f"status {response.status}: {await response.text()}")
            # Parsing waits until the load is over, so that the client takes little of the machine.
            return [(time.monotonic(), data) async for data in response.content.iter_any()]

    async with session() as http:
        await set_scripts(http, frontend.engine, [script])
        before = cpu_seconds()
        busy, replies = await asyncio.gather(watch(), asyncio.gather(*map(read, range(streams))))
        return cpu_seconds() - before, busy, replies, await engine_state(http, frontend.engine)
