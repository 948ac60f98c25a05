"""The course of a run: many streams at once, an engine that stays away, and then rounds of everything together."""

import asyncio
import random
import sys
import time
from collections import deque
from itertools import count

from ..processes import Server
from .backend import Backend
from .client import Client
from .faults import Fault, inject
from .harness import Harness, Rollout
from .kinds import Job, Kind, Kinds
from .outages import Excuses
from .sizes import SETTLING_SECONDS, Size
from .tally import Event, Tally
from .verdict import Moment
from .workers import Level, Workers

EVENTS: list[Event] = [
    each for each in Event if each not in (Event.HOST_KILL, Event.DATABASE_CRASH, Event.STORE_RETRY, Event.FED)
]


class Soak:
    def __init__(
        self, size: Size, kinds: Kinds, server: Server, backend: Backend, workers: Workers, tally: Tally
    ) -> None:
        self.moments: list[Moment] = []
        self.rounds: list[Moment] = []
        """The moments after each round."""
        self._size, self._kinds, self._tally = size, kinds, tally
        self._backend, self._workers = backend, workers
        self._client = Client(lambda: server, kinds, tally, Excuses(backend.outages, workers.outages))
        self._harness = Harness(self._client, tally)
        self._numbers = count()
        self._chance = random.Random(0)
        self._started = time.monotonic()

    async def run(self) -> None:
        try:
            await self._workers.wait_until_serving()
            await self._settle("Idle")
            await self._hold()
            await self._strand()
            for number in range(1, self._size.rounds + 1):
                await self._round()
                self.rounds.append(await self._settle(f"After round {number}"))
        finally:
            await self._client.close()

    async def _hold(self) -> None:
        streams = self._size.held_streams
        async with asyncio.TaskGroup() as group:
            await self._open(group, self._kinds.held, streams)
            self._note(f"{self._client.reading:,} streams open")
            if (running := await self._backend.running()) < streams:
                self._tally.fail(f"Only {running} of {streams} streams ran at once")

    async def _strand(self) -> None:
        async with asyncio.TaskGroup() as group:
            streams = await self._open(group, self._kinds.stranded, self._size.clients)
            async with self._backend.dead():
                await asyncio.wait(streams)

    async def _open(self, group: asyncio.TaskGroup, kind: Kind, many: int) -> list[asyncio.Task[None]]:
        """Returns when all have begun, or one has ended."""
        streams = [group.create_task(self._client.ask(kind)) for _ in range(many)]
        while self._client.reading < many and not any(stream.done() for stream in streams):  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        return streams

    async def _round(self) -> None:
        size, backend = self._size, self._backend
        jobs = deque(self._kinds.shuffled(size.requests // size.rounds, self._chance))
        engine_faults: list[Fault] = [backend.update_weights] * size.updates + [backend.restart] * size.engine_kills
        self._chance.shuffle(engine_faults)
        async with asyncio.TaskGroup() as group:
            group.create_task(inject(engine_faults, lambda: len(jobs)))
            group.create_task(inject([self._workers.kill_one] * size.worker_kills, lambda: len(jobs)))
            for _ in range(size.clients):
                group.create_task(self._work(jobs))

    async def _work(self, jobs: deque[Job]) -> None:
        while jobs:
            job = jobs.popleft()
            if isinstance(job, Kind):
                await self._client.ask(job)
            else:
                number = next(self._numbers)
                async for _ in self._harness.play(Rollout(job, number, f"soak-{number}")):
                    pass

    async def _settle(self, name: str) -> Moment:
        await self._client.disconnect()
        workers, deadline = self._workers, time.monotonic() + SETTLING_SECONDS
        while True:
            running = await self._backend.running()
            connections = await asyncio.to_thread(workers.connections)
            if not (running or connections) or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.2)
        if running or connections:
            self._tally.fail(f"{name}: {running} generations and {connections} connections were left")
        return self._note(name)

    def _note(self, name: str) -> Moment:
        workers, requests = self._workers, self._tally.outcomes.total()
        moment = Moment(name, requests, *map(Level.of, (workers.survivor, workers.victim, workers.supervisor)))
        self.moments.append(moment)
        seconds, violations = time.monotonic() - self._started, self._tally.violations.total()
        print(f"{seconds:4.0f} s, {requests:7,} requests, {violations} violations: {name}", file=sys.stderr)
        return moment
