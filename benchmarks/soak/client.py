"""Makes one request, behaves as its kind says, and judges what came of it."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any

import aiohttp
import msgspec

from .. import load
from ..processes import AS_TRAINER, Server
from .kinds import Habit, Kind, Kinds, Outcome
from .outages import Excuses
from .reply import Reply, Wrong
from .tally import Tally

RESUME_SECONDS = 5
STORE_AWAY = "store_unavailable"

_STALL_SECONDS = 120
_HANG_UP_SECONDS = 0.3
_BREAKS = (aiohttp.ClientPayloadError, aiohttp.ClientConnectionError)


@dataclass(frozen=True)
class Request:
    kind: Kind
    path: str
    body: dict[str, Any]
    headers: dict[str, str]


class Client:
    def __init__(self, next_server: Callable[[], Server], kinds: Kinds, tally: Tally, excuses: Excuses) -> None:
        self.reading = 0
        """How many streams have begun and not ended."""
        self._next_server, self._kinds, self._tally, self._excuses = next_server, kinds, tally, excuses
        self._http = load.session()
        self._numbers = count()

    async def disconnect(self) -> None:
        """Closes the idle connections, which the server would otherwise keep open."""
        await self._http.close()
        self._http = load.session()

    async def close(self) -> None:
        await self._http.close()

    def body(self, kind: Kind, *, with_tokens: bool = True) -> dict[str, Any]:
        """No two have the same prompt, so no reply could pass for another's."""
        number = next(self._numbers)
        return kind.workload.request(
            kind.alternatives if with_tokens else None,
            messages=[{"role": "user", "content": f"Go on with {number}."}],
            return_token_ids=with_tokens,
            stream=kind.streamed,
            seed=self._kinds.seed(kind, number),
        )

    async def ask(self, kind: Kind) -> None:
        # A slow reader may finish long after its worker was killed, and would pass a dead connection on.
        headers = {"connection": "close"} if kind.habit is Habit.READS_SLOWLY else {}
        await self.send(Request(kind, load.CHAT, self.body(kind), headers))

    async def send(self, request: Request) -> tuple[Outcome, Reply]:
        reply = Reply()
        try:
            outcome = await self._judge(request, reply)
        except (Wrong, aiohttp.ClientError, msgspec.DecodeError, TimeoutError) as error:
            self._tally.fail(f"{request.kind.name}: {str(error) or 'it timed out'}")
            outcome = Outcome.WRONG
        self._tally.outcomes[request.kind.name, outcome] += 1
        return outcome, reply

    async def as_trainer(self, method: str, path: str, body: dict[str, Any] | None = None) -> bytes | None:
        """Returns None if it is to be sent again."""
        server, started = self._next_server(), time.monotonic()
        try:
            async with self._http.request(method, server.url(path), json=body, headers=AS_TRAINER) as response:
                data = await response.read()
        except _BREAKS as error:
            self._excuse_break(error, server, started)
            return None
        if response.status == 503 and STORE_AWAY.encode() in data and self._excuses.database.any_since(started):
            return None
        if response.status != 200:
            raise Wrong(f"status {response.status}: {data[:200]!r}")
        return data

    async def _judge(self, request: Request, reply: Reply) -> Outcome:
        kind, server, started = request.kind, self._next_server(), time.monotonic()
        try:
            outcome = await self._behave(server, request, reply)
        except _BREAKS as error:
            self._excuse_break(error, server, started)
            outcome = Outcome.BROKEN
        if reply.error:
            self._excuse_error(kind, reply.error.code, started)
            self._tally.errors[reply.error.code] += 1
            outcome = Outcome.ERROR
        if outcome is Outcome.WHOLE:
            reply.check_whole(kind.workload, request.body.get("top_logprobs"))
            self._tally.count_seams(reply.weights)
        else:
            reply.check_partial(kind.workload)
        return outcome

    def _excuse_break(self, error: Exception, server: Server, started: float) -> None:
        if server in self._excuses.killed_servers:
            return
        if isinstance(error, aiohttp.ClientConnectorError):
            raise Wrong("the server took no connection")
        if not self._excuses.worker.any_since(started):
            raise Wrong(f"the connection broke, and no worker was killed: {error!r}")

    def _excuse_error(self, kind: Kind, code: str, started: float) -> None:
        if code == STORE_AWAY and self._excuses.database.any_since(started):
            return
        if code not in ("engine_fault", "engine_unreachable", "engine_unavailable", "engine_aborted"):
            raise Wrong(f"the error {code}")
        if not kind.script.always_drops and not self._excuses.engine.any_since(started):
            raise Wrong(f"the error {code}, although the engine was there to resume on")
        if time.monotonic() - started < RESUME_SECONDS * 0.99:  # a timer may wake early
            raise Wrong(f"the error {code}, before --resume-timeout was over")

    async def _behave(self, server: Server, request: Request, reply: Reply) -> Outcome:
        """A reply that was read to its end counts as whole here, whatever it holds."""
        kind, url = request.kind, server.url(request.path)
        # A request that is not streamed is left wherever it is, mostly at the engine.
        patience = _HANG_UP_SECONDS if kind.habit is Habit.HANGS_UP and not kind.streamed else None
        try:
            async with asyncio.timeout(patience):
                response = await self._http.post(url, json=request.body, headers=request.headers)
        except TimeoutError:
            if patience is None:
                raise
            return Outcome.ABANDONED
        async with response:
            if response.content_type == "application/json":
                reply.read_whole(await response.read())
                if (response.status == 200) != (reply.error is None):
                    raise Wrong(f"status {response.status} does not fit the body")
            elif kind.habit is Habit.HANGS_UP:
                reply.feed(await response.content.readany())
                response.close()
                return Outcome.ABANDONED
            elif kind.habit is Habit.STALLS:
                return await self._stall(response, reply)
            else:
                await self._read(response, reply, pause=0.05 if kind.habit is Habit.READS_SLOWLY else 0)
        return Outcome.WHOLE

    async def _read(self, response: aiohttp.ClientResponse, reply: Reply, *, pause: float = 0) -> None:
        self.reading += 1
        try:
            async for data in response.content.iter_chunked(16384):
                reply.feed(data)
                if pause:
                    await asyncio.sleep(pause)
        finally:
            self.reading -= 1

    async def _stall(self, response: aiohttp.ClientResponse, reply: Reply) -> Outcome:
        transport = response.connection and response.connection.transport
        # The server's close waits behind the unread bytes, so only a write shows it. HTTP ignores an empty line.
        async with asyncio.timeout(_STALL_SECONDS):
            while transport and not transport.is_closing():
                transport.write(b"\r\n")
                await asyncio.sleep(0.25)
        with suppress(*_BREAKS):
            await self._read(response, reply)
            return Outcome.WHOLE
        return Outcome.CUT_OFF
