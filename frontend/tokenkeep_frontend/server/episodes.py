"""The store, as one worker's event loop uses it."""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from ..episodes.database import LOCK_SECONDS, locked
from ..episodes.records import Episode
from ..episodes.store import Store, ended
from ..errors import ApiError, bad_request
from ..turns.racing import racing
from .http import Exchange, in_thread

log = logging.getLogger("tokenkeep")

Result = TypeVar("Result")

_ID = re.compile(r"[A-Za-z0-9._-]{1,128}")
_POLL_SECONDS = 0.1
_SWEEP_SECONDS = 60


def episode_id(exchange: Exchange) -> str:
    given = exchange.parameters["episode"]
    if not _ID.fullmatch(given):
        raise bad_request(None, "an episode's ID has 1 to 128 letters, digits, `.`, `_` and `-`")
    return given


class Episodes:
    def __init__(self, path: Path, ttl: float | None) -> None:
        self.store = Store(path, writable=True)
        self._writing = asyncio.Lock()
        self._calls: dict[asyncio.Future[None], int] = {}
        """For each call in flight, what ends it, and its episode's key."""
        self._watching: asyncio.Task[None] | None = None
        self._sweeping = asyncio.create_task(self._sweep(ttl)) if ttl else None

    async def write(self, work: Callable[[], Result]) -> Result:
        """Writers queue here, since SQLite would have each hold a thread and sleep."""
        try:
            async with asyncio.timeout(LOCK_SECONDS):
                await self._writing.acquire()
        except TimeoutError:
            raise locked() from None
        try:
            return await in_thread(work)
        finally:
            self._writing.release()

    async def open(self, episode_id: str) -> Episode:
        episode = await asyncio.to_thread(self.store.find, episode_id)
        episode = episode or await self.write(lambda: self.store.open(episode_id))
        if episode.status != "open":
            raise ended()
        return episode

    async def while_open(self, episode: Episode, work: Awaitable[Result]) -> Result:
        """Await `work`, or cancel it if the episode ends first."""
        over = asyncio.get_running_loop().create_future()
        self._calls[over] = episode.key
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch())
        try:
            async with racing(work, over) as working:
                if working.done():
                    return working.result()
                raise ended()
        finally:
            del self._calls[over]

    def close(self) -> None:
        for task in self._watching, self._sweeping:
            if task:
                task.cancel()
        self.store.close()

    async def _watch(self) -> None:
        """Any worker may finish an episode, and the store is all that they share."""
        while self._calls:
            await asyncio.sleep(_POLL_SECONDS)
            keys = set(self._calls.values())
            with suppress(ApiError):  # each call meets the same failure when it stores its turn
                gone = keys - await asyncio.to_thread(self.store.still_open, keys)
                for over, key in self._calls.items():
                    if key in gone and not over.done():
                        over.set_result(None)

    async def _sweep(self, ttl: float) -> None:
        while True:
            try:
                await self.write(partial(self.store.touch, set(self._calls.values())))
                while await self.write(partial(self.store.expire_oldest, ttl)):
                    pass
            except ApiError as error:
                log.error("Old episodes are not removed: %s", error.message)
            await asyncio.sleep(min(_SWEEP_SECONDS, ttl / 4))
