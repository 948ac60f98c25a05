"""A batch of finished episodes, fetched and padded by the client, against only reading the same bytes."""

import asyncio
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import msgspec

from tokenkeep.client import AsyncClient, Client, pad
from tokenkeep.client.server import AT_ONCE

from . import processes
from .bench import Bench
from .engine import Script
from .load import CHAT
from .processes import AS_TRAINER, Server
from .replies import Incomplete

TABLE = "Fetching and padding a batch"
RATIO = "× the plain read"
LARGE, SMALL = "long episodes", "short episodes"
WAYS = SYNC, ASYNC = "`Client`", "`AsyncClient`"

_KEY = AS_TRAINER["authorization"].removeprefix("Bearer ")
_PLAIN: dict[str, Any] = {
    "params": {"format": "safetensors"},
    "headers": AS_TRAINER,
    "trust_env": False,
    "timeout": 180,
}
_REPLY_SHARE = 0.2


def measure(bench: Bench) -> None:
    count, length = (8, 3_000) if bench.quick else (256, 30_000)
    sizes = {LARGE: (length, 10), SMALL: (300, 2)}
    bench.results.note(TABLE, f"{count} episodes, of {length:,} tokens in 10 turns, or of 300 tokens in 2.")
    bench.results.note(TABLE, f"`Client` fetches one at a time, and `AsyncClient` {AT_ONCE}. So does its plain read.")
    with (
        tempfile.TemporaryDirectory() as scratch,
        processes.engine() as engine,
        processes.tokenkeep(bench.folder, engine, *processes.keeping(Path(scratch, "store"))) as server,
    ):
        for size, (tokens, turns) in sizes.items():
            answer = bench.writer.workload("plain", int(tokens * _REPLY_SHARE / turns))
            scripts = msgspec.json.encode([Script(answer.ids)])
            httpx.post(engine.url("/scripts"), content=scripts, trust_env=False).raise_for_status()
            batch = _Batch(bench, server, size, _play(server, count, tokens // turns - len(answer.ids), turns), tokens)
            for _ in bench.repeats(7):
                batch.one_at_a_time()
                asyncio.run(batch.together())


def _play(server: Server, count: int, words: int, turns: int) -> list[str]:
    def play(_: int) -> str:
        messages: list[dict[str, Any]] = []
        with client.episode() as rollout:
            for _ in range(turns):
                messages.append({"role": "user", "content": " word" * words})
                reply = http.post(rollout.url + CHAT, json={"messages": messages}).raise_for_status()
                messages.append(reply.json()["choices"][0]["message"])
            rollout.finish(1, roles=())
        return rollout.id

    with (
        Client(server.url(""), _KEY) as client,
        httpx.Client(headers=AS_TRAINER, trust_env=False, timeout=180) as http,
        ThreadPoolExecutor(4) as pool,
    ):
        return list(pool.map(play, range(count)))


class _Batch:
    def __init__(self, bench: Bench, server: Server, size: str, ids: list[str], tokens: int) -> None:
        self._results, self._server, self._size, self._ids, self._tokens = bench.results, server, size, ids, tokens
        self._url = server.url("")

    def one_at_a_time(self) -> None:
        with httpx.Client(base_url=self._url, **_PLAIN) as http, self._timed(SYNC, plain=True):
            for each in self._ids:
                http.get(f"/episodes/{each}").raise_for_status()
        with Client(self._url, _KEY) as client, self._timed(SYNC):
            batch = pad(sample for each in self._ids for sample in client.samples(each))
        self._check(batch)

    async def together(self) -> None:
        queue = asyncio.Semaphore(AT_ONCE)

        async def read(episode_id: str) -> None:
            async with queue:
                (await http.get(f"/episodes/{episode_id}")).raise_for_status()

        async with httpx.AsyncClient(base_url=self._url, **_PLAIN) as http, AsyncClient(self._url, _KEY) as client:
            with self._timed(ASYNC, plain=True):
                await asyncio.gather(*map(read, self._ids))
            with self._timed(ASYNC):
                episodes = await asyncio.gather(*map(client.samples, self._ids))
                batch = pad(sample for samples in episodes for sample in samples)
        self._check(batch)

    @contextmanager
    def _timed(self, way: str, *, plain: bool = False) -> Iterator[None]:
        row, results = f"{self._size}, {way}", self._results
        plain_row = f"{row}'s plain read"
        started, ours, theirs = time.monotonic(), time.process_time(), self._server.cpu_seconds()
        yield
        spent = {
            "ms": time.monotonic() - started,
            "ms of the client's CPU": time.process_time() - ours,
            "ms of the server's CPU": self._server.cpu_seconds() - theirs,
        }
        for column, seconds in spent.items():
            results.add(TABLE, plain_row if plain else row, column, seconds * 1e3)
        if not plain:
            results.add(TABLE, row, RATIO, spent["ms"] * 1e3 / results.values(TABLE, plain_row, "ms")[-1])

    def _check(self, batch: dict[str, Any]) -> None:
        rows, width = batch["input_ids"].shape
        if rows != len(self._ids) or width < self._tokens or not batch["attention_mask"].all():
            raise Incomplete(f"the batch has {rows} samples, of at most {width} tokens")
