"""Many episodes at once on one worker. All must succeed."""

import asyncio
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
import uvloop

from . import load, processes
from .bench import Bench
from .engine import Script
from .processes import AS_TRAINER, Server
from .replies import Incomplete

TABLE = "Bursts on one worker"
_TURNS = 2
_BUILT_AT_ONCE = 8


class _Sample(msgspec.Struct):
    turns: list[msgspec.Raw]


class _Finished(msgspec.Struct):
    samples: list[_Sample]


def measure(bench: Bench) -> None:
    short, long, length = (200, 20, 2_000) if bench.quick else (4_000, 600, 100_000)
    with (
        tempfile.TemporaryDirectory() as scratch,
        processes.engine() as engine,
        processes.tokenkeep(bench.folder, engine, *processes.keeping(Path(scratch, "store"))) as server,
    ):
        uvloop.run(_bursts(bench, server, engine, short, long, length))


async def _bursts(bench: Bench, server: Server, engine: Server, short: int, long: int, length: int) -> None:
    async with load.session() as http:
        await load.set_scripts(http, engine, [Script(bench.writer.workload("plain", 20).ids)])
        rollouts = _Rollouts(http, server)
        row = f"{short:,} episodes, each opened, played for two turns and finished"
        await _at_once(bench, server, row, short, rollouts.whole)
        for start in range(0, long, _BUILT_AT_ONCE):
            numbers = range(start, min(long, start + _BUILT_AT_ONCE))
            await asyncio.gather(*(rollouts.play(f"long-{number}", length // _TURNS) for number in numbers))
        row = f"Finishing {long:,} episodes of {length:,} tokens, as JSON"
        await _at_once(bench, server, row, long, lambda number: rollouts.finish(f"long-{number}"))


async def _at_once(bench: Bench, server: Server, row: str, count: int, work: Callable[[int], Awaitable[None]]) -> None:
    before, started = server.reset_peak(), time.monotonic()
    outcomes = await asyncio.gather(*map(work, range(count)), return_exceptions=True)
    if failures := [outcome for outcome in outcomes if outcome]:
        raise Incomplete(f"{row}: {len(failures)} failed, the first with {failures[0]!r}")
    add = partial(bench.results.add, TABLE, row)
    add("seconds", time.monotonic() - started)
    add("MB more at the peak", (server.peak() - before) / 1e6)


class _Rollouts:
    def __init__(self, http: aiohttp.ClientSession, server: Server) -> None:
        self._http = http
        self._server = server

    async def whole(self, number: int) -> None:
        await self._send("PUT", f"short-{number}", {"sampling": {"temperature": 1}})
        await self.play(f"short-{number}", 20)
        await self.finish(f"short-{number}")

    async def play(self, name: str, words: int) -> None:
        messages = []
        for _ in range(_TURNS):
            messages.append({"role": "user", "content": " word" * words})
            reply = await self._send("POST", name + load.CHAT, {"messages": messages})
            messages.append(msgspec.json.decode(reply)["choices"][0]["message"])

    async def finish(self, name: str) -> None:
        finished = msgspec.json.decode(await self._send("POST", f"{name}/finish", {"reward": 1}), type=_Finished)
        if [len(sample.turns) for sample in finished.samples] != [_TURNS]:
            raise Incomplete("an episode lacks its one sample")

    async def _send(self, method: str, path: str, body: dict[str, Any]) -> bytes:
        url = self._server.url(f"/episodes/{path}")
        async with self._http.request(method, url, json=body, headers=AS_TRAINER) as response:
            data = await response.read()
        if response.status != 200:
            raise Incomplete(data[:200].decode(errors="replace"))
        return data
