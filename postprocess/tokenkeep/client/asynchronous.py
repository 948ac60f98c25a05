"""The client for asyncio. It has the methods of `Client`, and belongs to one event loop."""

import asyncio
import os
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import aclosing, asynccontextmanager, nullcontext
from typing import Any, Self, SupportsFloat, Unpack

import httpx

from . import calls
from .calls import TRAINED_ROLES, Call, Result, Settings
from .errors import ClientError
from .feed import FinishedEpisode, polls
from .rollout import BaseRollout
from .sample import Sample
from .server import AT_ONCE, DEFAULT_URL, STILL_PAUSED, Answer, Attempts, Server, transport_options


class AsyncRollout(BaseRollout):
    """An open episode. Give the harness `base_url` and `api_key`."""

    def __init__(self, client: "AsyncClient", episode_id: str, api_key: str) -> None:
        super().__init__(client._server.url, episode_id, api_key)
        self._client = client

    async def finish(
        self,
        reward: SupportsFloat | None = None,
        *,
        rewards: Mapping[str, SupportsFloat] | None = None,
        metadata: Any = None,
        roles: Collection[str] = TRAINED_ROLES,
    ) -> list[Sample]:
        """Ends the episode and its calls in flight, and gives its samples of these roles. It can be repeated."""
        return await self._client._send(self._finishing(reward, rewards, metadata, roles))

    async def _leave(self, cause: BaseException | None) -> None:
        """Finish the episode if it is still open. A separate task does so, which a second cancellation cannot stop."""

        async def leave() -> None:
            with self._leaving(cause) as call:
                await self._client._send(call)

        if not self._is_finished:
            task = asyncio.create_task(leave())
            self._client._leaving.add(task)
            task.add_done_callback(self._client._leaving.discard)
            await asyncio.shield(task)


class AsyncClient:
    """The asyncio version of `Client`, with the same arguments."""

    def __init__(
        self, url: str = DEFAULT_URL, key: str | None = None, *, timeout: float = 120, retry_for: float = 60
    ) -> None:
        self._server = Server(url, key, timeout, retry_for)
        self._http = httpx.AsyncClient(transport=httpx.AsyncHTTPTransport(**transport_options()))
        self._queue = asyncio.Semaphore(AT_ONCE)
        self._leaving: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        try:
            await asyncio.gather(*self._leaving, return_exceptions=True)
        finally:
            await self._http.aclose()

    @asynccontextmanager
    async def episode(self, **settings: Unpack[Settings]) -> AsyncIterator[AsyncRollout]:
        """Opens an episode. If the block ends without `finish`, the episode is finished with a null reward."""
        rollout = AsyncRollout(self, *await self._send(calls.open_episode(settings)))
        try:
            yield rollout
        except BaseException as cause:
            await rollout._leave(cause)
            raise
        await rollout._leave(None)

    async def samples(self, episode_id: str, *, roles: Collection[str] = TRAINED_ROLES) -> list[Sample]:
        return await self._send(calls.samples(episode_id, roles))

    async def delete(self, episode_id: str) -> None:
        await self._send(calls.delete(episode_id))

    async def feed(
        self, cursor: int = 0, *, group: str | None = None, wait: float | None = None
    ) -> AsyncIterator[FinishedEpisode]:
        """Yields episodes in the order that they finish.

        The feed ends only if `wait` seconds pass without an episode.
        """
        for call in polls(cursor, group, wait):
            for episode in await self._send(call):
                yield episode

    async def update_weights(
        self, model_path: str | os.PathLike[str], weight_version: str | int | None = None, **fields: Any
    ) -> str:
        """Pauses, loads `model_path` on every engine, continues, and returns the version.

        `fields` go to the engines.
        """
        return await self._send(calls.update_weights(model_path, weight_version, fields))

    @asynccontextmanager
    async def paused(self, weight_version: str | int | None = None) -> AsyncIterator[None]:
        """The engines are idle inside the block. If it raises, generation stays paused."""
        try:
            await self._send(calls.pause())
            yield
        except BaseException as cause:
            cause.add_note(STILL_PAUSED)
            raise
        await self._send(calls.go_on(weight_version))

    async def abort_all(self) -> None:
        """Ends every call in flight, with the tokens that it has so far."""
        await self._send(calls.abort_all())

    async def _send(self, call: Call[Result]) -> Result:
        attempts = Attempts(self._server, call)
        while True:
            try:
                async with self._queue if call.wait is None else nullcontext():
                    return attempts.result(await self._attempt(attempts))
            except (ClientError, httpx.RequestError) as failure:
                delay = attempts.delay_after(failure)
            await asyncio.sleep(delay)

    async def _attempt(self, attempts: Attempts[Any]) -> Answer:
        async with aclosing(await self._http.send(attempts.request(), stream=True)) as response:
            answer = Answer(response.status_code, bytearray())
            async for part in response.aiter_bytes():
                answer.data += part
                if attempts.has_enough(answer):
                    break
        return answer
