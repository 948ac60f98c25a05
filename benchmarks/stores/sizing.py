"""What a run needs of its database: disk, CPU and connections."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

import aiohttp
import msgspec
import uvloop

from .. import load
from ..bench import Bench
from ..postgres import Postgres
from ..processes import AS_TRAINER
from ..prompts.conversations import Author
from ..replies import Incomplete
from . import hosts, meters, replaying
from .hosts import CHAT, Episode, Hosts
from .proxy import Proxy

TABLE = "Sizing"
_AT_ONCE = 64
_TURN_TOKENS = 1000
_MOST_ROWS = 1000  # a tenth of the turns in the smallest full store


class Sizing:
    def __init__(self, bench: Bench, author: Author, folder: Path, postgres: Postgres) -> None:
        self._bench, self._author, self._folder, self._postgres = bench, author, folder, postgres

    def long_episodes(self) -> None:
        """One after the other, in an empty store."""
        count, calls = (2, 10) if self._bench.quick else (10, 100)
        url, row = self._postgres.new_database(), f"Episodes of {calls} turns"
        with (
            Proxy(self._postgres.port).running() as proxy,
            hosts.started(self._folder, proxy.in_place_of(url), 1) as one,
        ):
            episodes = [Episode(one, self._author.conversation(calls * _TURN_TOKENS, calls)) for _ in range(count)]
            first, stored, logged = len(proxy.trips), meters.stored_bytes(url), meters.logged_bytes(url)
            for episode in episodes:
                episode.play(calls)
            stored, logged = meters.stored_bytes(url) - stored, meters.logged_bytes(url) - logged
            start, measured = proxy.trips[:first], proxy.trips[first:]
            self._finish(row, one, episodes, calls)
        turns, tokens = count * calls, sum(episode.tokens for episode in episodes)
        self._add(f"{row}: new tokens in a turn", tokens / turns)
        self._add(f"{row}: sampled tokens in a turn", sum(episode.sampled for episode in episodes) / turns)
        self._add(f"{row}: bytes on disk for a turn", stored / turns)
        self._add(f"{row}: bytes on disk for a token", stored / tokens)
        self._add(f"{row}: bytes of write-ahead log for a turn", logged / turns)
        for _ in self._bench.repeats(3):
            rate, cpu = replaying.replay(self._postgres, start, measured, turns)
            self._add(f"{row}, replayed to the database alone: turns a second", rate)
            self._add(f"{row}, replayed to the database alone: its ms of CPU for a turn", cpu)

    def under_load(self, url: str) -> None:
        """Many short episodes at once, whose turns alternate between two servers."""
        count, calls = (32, 3) if self._bench.quick else (512, 5)
        row = f"Episodes of {calls} turns, {_AT_ONCE} at once on two hosts, in the full store"
        written = self._author.conversation(calls * _TURN_TOKENS, calls)
        call = written.rounds[0].call  # the engine has one script for all
        conversation = replace(written, rounds=[replace(each, call=call) for each in written.rounds])
        bodies = [msgspec.json.encode(CHAT.write(conversation.until(number))) for number in range(calls)]
        rows = self._rows_read(url)
        with hosts.started(self._folder, url) as two:
            two.script(call)
            episodes = [Episode(two, conversation) for _ in range(count)]

            async def play(http: aiohttp.ClientSession, number: int, episode: Episode) -> None:
                for turn, body in enumerate(bodies):
                    target = two.servers[(number + turn) % 2].url(episode.path + CHAT.route)
                    async with http.post(target, data=body, headers=episode.headers, raise_for_status=True) as response:
                        CHAT.check(await response.read(), call, peer=False)

            cpu = meters.Cpu(self._postgres)
            seconds = uvloop.run(_for_each(episodes, play))
            self._add(f"{row}: turns a second", count * calls / seconds)
            self._add(f"{row}: the database's ms of CPU for a turn", cpu.seconds() * 1e3 / (count * calls))
            self._add(f"{row}: connections for a worker", meters.connections(url) / len(two.servers))
            self._finish(row, two, episodes, calls)
        read = (self._rows_read(url) - rows) / (count * calls)
        self._add(f"{row}: rows read for a turn, with its share of opening and finishing", read)
        if read > _MOST_ROWS:
            raise Incomplete(f"a turn read {read:,.0f} rows, so some query scans the store")

    def _finish(self, row: str, running: Hosts, episodes: list[Episode], turns: int) -> None:
        """As safetensors, which is what the client asks for."""

        async def finish(http: aiohttp.ClientSession, number: int, episode: Episode) -> None:
            server = running.servers[number % len(running.servers)]
            target = server.url(f"{episode.path}/finish?format=safetensors")
            async with http.post(target, json={"reward": 1}, headers=AS_TRAINER, raise_for_status=True) as response:
                data = await response.read()
            header = msgspec.json.decode(data[8 : 8 + int.from_bytes(data[:8], "little")])
            samples = msgspec.json.decode(header["__metadata__"]["episode"])["samples"]
            if [len(sample["turns"]) for sample in samples] != [turns]:
                raise Incomplete(f"an episode of {turns} turns did not finish as one sample of as many")

        cpu, used = meters.Cpu(self._postgres), sum(server.cpu_seconds() for server in running.servers)
        seconds = uvloop.run(_for_each(episodes, finish))
        used = sum(server.cpu_seconds() for server in running.servers) - used
        self._add(f"{row}: finishes a second", len(episodes) / seconds)
        self._add(f"{row}: the frontend's ms of CPU for a finish", used * 1e3 / len(episodes))
        self._add(f"{row}: the database's ms of CPU for a finish", cpu.seconds() * 1e3 / len(episodes))

    def _rows_read(self, url: str) -> int:
        deadline = time.monotonic() + 30
        while meters.connections(url):
            if time.monotonic() > deadline:
                raise Incomplete("connections outlived their servers")
            time.sleep(0.05)
        return meters.rows_read(url)

    def _add(self, row: str, value: float) -> None:
        self._bench.results.add(TABLE, row, "Measured", value)


async def _for_each(
    episodes: Sequence[Episode], work: Callable[[aiohttp.ClientSession, int, Episode], Awaitable[None]]
) -> float:
    """Gives the seconds that all took."""
    waiting, started = enumerate(episodes), time.monotonic()

    async def take_some(http: aiohttp.ClientSession) -> None:
        for number, episode in waiting:
            await work(http, number, episode)

    async with load.session() as http:
        await asyncio.gather(*(take_some(http) for _ in range(_AT_ONCE)))
    return time.monotonic() - started
