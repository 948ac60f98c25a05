"""The course of a run on PostgreSQL: all episodes are opened, and then take their turns while things die."""

import asyncio
import random
import sys
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from ..report import table
from .backend import Backend
from .client import Client
from .connections import Census
from .database import Database
from .faults import Fault, inject
from .harness import Harness, Rollout
from .kinds import Kinds, Outcome
from .outages import Excuses
from .servers import Servers
from .sizes import SETTLING_SECONDS, ClusterSize
from .tally import Event, Tally

EVENTS: list[Event] = [each for each in Event if each not in (Event.DROP, Event.WORKER_KILL)]


class Soak:
    def __init__(
        self, size: ClusterSize, kinds: Kinds, servers: Servers, backend: Backend, database: Database, tally: Tally
    ) -> None:
        self._size, self._kinds, self._tally = size, kinds, tally
        self._servers, self._backend, self._database = servers, backend, database
        excuses = Excuses(backend.outages, database=database.outages, killed_servers=servers.killed)
        self._client = Client(servers.next, kinds, tally, excuses)
        self._harness = Harness(self._client, tally)
        self._chance = random.Random(0)
        self._started = time.monotonic()
        self._steps_left = 0
        """Turns and finishes."""
        self._is_over = False
        self._moments: list[tuple[str, int, Census]] = []

    async def run(self) -> None:
        try:
            idle = await self._note("Idle")
            rollouts = await self._open_all()
            await self._note(f"{len(rollouts):,} episodes open")
            async with asyncio.TaskGroup() as group:
                group.create_task(self._follow_feed({rollout.id for rollout in rollouts}))
                await self._play_all(rollouts)
                self._is_over = True
            if left := await self._open_ids():
                self._tally.fail(f"{len(left)} episodes are still open")
            await self._settle(idle)
        finally:
            await self._client.close()

    def levels(self) -> list[str]:
        header = ["Moment", "Requests", "Database's sessions", "Surviving server: MB", "Connections to the database"]
        header += ["Other connections", "All descriptors"]
        rows = []
        for name, requests, census in self._moments:
            held = census.servers[0]
            numbers = [requests, len(census.sessions), held.megabytes, len(held.database_ports)]
            rows.append([name, *(f"{number:,.0f}" for number in [*numbers, held.other_connections, held.descriptors])])
        return table(header, rows)

    async def _open_all(self) -> list[Rollout]:
        slots = asyncio.Semaphore(self._size.clients)

        async def open_one(number: int) -> Rollout:
            episode = self._chance.choice(self._kinds.episodes)
            # With no turn to spare, a failed turn or a retry that counted on any server would end in a 410.
            turns = sum(turn.kind.expected is Outcome.WHOLE for turn in episode)
            async with slots:
                opened = await self._ask("POST", "/episodes", {"limits": {"turns": turns}})
            return Rollout(episode, number, opened["id"], {"authorization": f"Bearer {opened['api_key']}"})

        rollouts = await asyncio.gather(*map(open_one, range(self._size.episodes)))
        if await self._open_ids() != {rollout.id for rollout in rollouts}:
            self._tally.fail("The episodes that are listed as open are not those that were opened")
        return rollouts

    async def _play_all(self, rollouts: list[Rollout]) -> None:
        size, backend = self._size, self._backend
        plays = deque(map(self._harness.play, rollouts))
        self._steps_left = sum(len(rollout.episode) + 1 for rollout in rollouts)
        engine_faults: list[Fault] = [backend.update_weights] * size.updates + [backend.restart] * size.engine_kills
        self._chance.shuffle(engine_faults)
        # These come one after the other, since a server does not start while its database is away.
        store_faults: list[Fault] = [self._crash, self._kill_server] * size.crashes
        async with asyncio.TaskGroup() as group:
            group.create_task(inject(engine_faults, lambda: self._steps_left if plays else 0))
            group.create_task(inject(store_faults, lambda: self._steps_left if plays else 0))
            for _ in range(size.clients):
                group.create_task(self._work(plays))

    async def _work(self, plays: deque[AsyncIterator[None]]) -> None:
        """An episode goes to the back of the queue after each turn, so all stay open for most of the run."""
        while plays:
            play = plays.popleft()
            self._steps_left -= 1
            async for _ in play:
                plays.append(play)
                break

    async def _kill_server(self) -> None:
        await self._note("Before a server is killed")
        await self._servers.kill_one()

    async def _crash(self) -> None:
        await self._note("Before the database crashes")
        await self._database.crash()

    async def _follow_feed(self, ids: set[str]) -> None:
        """As an asynchronous trainer does, on each server in turn."""
        cursor, fed = 0, []
        while True:
            was_over = self._is_over
            page = await self._ask("GET", f"/episodes?cursor={cursor}&wait=1")
            if was_over and not page["data"]:
                break
            cursor = page["cursor"]
            fed += [episode["id"] for episode in page["data"]]
        self._tally.events[Event.FED] = len(fed)
        if missed := ids - set(fed):
            self._tally.fail(f"The feed missed {len(missed)} episodes")
        if len(fed) != len(set(fed)):
            self._tally.fail(f"The feed repeated {len(fed) - len(set(fed))} episodes")

    async def _open_ids(self) -> set[str]:
        ids: set[str] = set()
        after = ""
        while True:
            page = await self._ask("GET", f"/episodes?status=open&limit=1000{after}")
            ids.update(episode["id"] for episode in page["data"])
            if not page["has_more"]:
                return ids
            after = f"&after={page['last_id']}"

    async def _settle(self, idle: Census) -> None:
        await self._client.disconnect()
        deadline = time.monotonic() + SETTLING_SECONDS
        while True:
            problems = list((await self._census()).leaks(idle))
            if running := await self._backend.running():
                problems.append(f"{running} generations were left")
            if not problems or time.monotonic() > deadline:
                break
            await asyncio.sleep(0.2)
        self._tally.violations.update(problems)
        await self._note("At the end")

    async def _ask(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        return msgspec.json.decode(await self._harness.as_trainer(method, path, body))

    async def _census(self) -> Census:
        return await asyncio.to_thread(Census.of, self._servers.serving, self._database)

    async def _note(self, name: str) -> Census:
        census, requests = await self._census(), self._tally.outcomes.total()
        self._tally.violations.update(census.excess())
        self._moments.append((name, requests, census))
        seconds, violations = time.monotonic() - self._started, self._tally.violations.total()
        print(f"{seconds:4.0f} s, {requests:7,} requests, {violations} violations: {name}", file=sys.stderr)
        return census
