"""The store, as one worker's event loop uses it, and that worker's calls in flight."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from tokenkeep import Vocabulary

from ..episodes.records import Call, Episode, Error, FailedCall, NewTurns
from ..episodes.store import LEASE_SECONDS, Store, ended
from ..episodes.tree import Nearest
from ..errors import ApiError, bad_request
from ..generation.aborting import racing
from .http import Exchange, in_thread

log = logging.getLogger("tokenkeep")

Result = TypeVar("Result")

_ID = re.compile(r"[A-Za-z0-9._-]{1,128}")
_POLL_SECONDS = 0.1
_RENEW_SECONDS = LEASE_SECONDS / 5
_SWEEP_SECONDS = 60
_MESSAGE_LENGTH = 1000
_MOST_WAITING_ERRORS = 10_000


def episode_id(exchange: Exchange) -> str:
    given = exchange.parameters["episode"]
    if not _ID.fullmatch(given):
        raise bad_request(None, "an episode's ID has 1 to 128 letters, digits, `.`, `_` and `-`")
    return given


class Episodes:
    def __init__(self, store: Store, ttl: float | None) -> None:
        self.store = store
        self._writer = ThreadPoolExecutor(1, "tokenkeep-store")
        self._generating: dict[asyncio.Future[None], int] = {}
        """For each call that is generating, what ends it, and its episode's key."""
        self._begun: dict[str, bool] = {}
        """For each call that the store has been told of, whether it is in flight there."""
        self._ended: set[str] = set()
        """The calls whose end the store is still to be told of."""
        self._failed: list[FailedCall] = []
        """Those whose errors are still to be stored."""
        self._storing_errors = asyncio.Lock()
        self._tasks = [asyncio.create_task(self._watch()), asyncio.create_task(self._keep_reporting())]
        if ttl:
            self._tasks.append(asyncio.create_task(self._sweep(ttl)))

    async def write(self, work: Callable[[], Result]) -> Result:
        """Writes wait their turn, however many there are, and behind no other work."""
        return await in_thread(work, self._writer)

    @contextmanager
    def following(self, exchange: Exchange) -> Iterator[None]:
        """Around a harness's request to generate, so that the store learns of it however it ends."""
        wanted = episode_id(exchange)
        exchange.on_error = partial(self._note_error, exchange.id, wanted, exchange.arrived)
        try:
            yield
        except BaseException as failure:
            may_be_retried = not isinstance(failure, ApiError) or not failure.is_final
            if may_be_retried and exchange.id not in self._begun:
                self.store.turn_away(wanted)
            raise
        finally:
            if self._begun.pop(exchange.id, False):
                self._ended.add(exchange.id)

    async def begin(self, call: Call, *, opens: bool) -> tuple[Episode, str | None] | None:
        """The call's episode, and the ID of the request whose reply it asks for again, if it does.

        None if there is no such episode, unless the call `opens` it.
        """
        while True:
            try:
                begun = await self.write(partial(self.store.begin, call, opens=opens))
            except asyncio.CancelledError:
                self._ended.add(call.id)  # the write may have been under way
                raise
            if begun is None:
                return None
            episode, earlier = begun
            if earlier is None or earlier.is_answered:
                self._begun[call.id] = True
                return episode, earlier.id if earlier else None
            await asyncio.sleep(_POLL_SECONDS)

    async def while_open(self, episode: Episode, work: Awaitable[Result]) -> Result:
        """Await `work`, or cancel it if the episode ends first."""
        over = asyncio.get_running_loop().create_future()
        self._generating[over] = episode.key
        try:
            async with racing(work, over) as working:
                if working.done():
                    return working.result()
                raise ended()
        finally:
            del self._generating[over]

    async def add(
        self, episode: Episode, call: Call, new: NewTurns, vocabulary: Vocabulary
    ) -> tuple[list[int], Nearest]:
        added = await self.write(partial(self.store.add, episode, call, new, vocabulary))
        self._begun[call.id] = False
        return added

    async def store_errors(self) -> None:
        """A burst of them takes one transaction. If the store fails, they wait for the next."""
        async with self._storing_errors:
            if failed := list(self._failed):
                with suppress(ApiError):
                    await self.write(partial(self.store.add_errors, failed))
                    del self._failed[: len(failed)]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.store_errors()
        if self._ended:
            with suppress(ApiError):
                await self._report()
        self._writer.shutdown(cancel_futures=True)
        self.store.close()

    async def _note_error(self, call_id: str, episode: str, arrived: float, error: ApiError) -> None:
        """A trainer may finish the episode as soon as its harness has the error, so the store has it first."""
        if error.status == 410 or len(self._failed) >= _MOST_WAITING_ERRORS:
            return
        kept = Error(error.status, error.code, error.message[:_MESSAGE_LENGTH], time.time())
        self._failed.append(FailedCall(call_id, episode, arrived, kept, opens=error.status not in (404, 429)))
        if error.status != 429:  # a server that has no room must not hold requests for the store
            await self.store_errors()

    async def _watch(self) -> None:
        """Any worker may finish an episode, and the store is all that they share."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            keys = set(self._generating.values())
            if not keys:
                continue
            with suppress(ApiError):  # each call meets the same failure when it stores its turn
                gone = keys - await asyncio.to_thread(self.store.still_open, keys)
                for over, key in self._generating.items():
                    if key in gone and not over.done():
                        over.set_result(None)

    async def _keep_reporting(self) -> None:
        renewed = time.monotonic()
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            in_flight = []
            if time.monotonic() - renewed > _RENEW_SECONDS:
                renewed, in_flight = time.monotonic(), list(self._begun)
            if in_flight or self._ended:
                with suppress(ApiError):  # the news waits, and the calls themselves tell of the failure
                    await self._report(in_flight)
            await self.store_errors()

    async def _report(self, in_flight: Collection[str] = ()) -> None:
        ended = set(self._ended)
        await self.write(partial(self.store.report, in_flight, ended))
        self._ended -= ended

    async def _sweep(self, ttl: float) -> None:
        while True:
            try:
                while await self.write(partial(self.store.expire_oldest, ttl)):
                    pass
            except ApiError as error:
                log.error("Old episodes are not removed: %s", error.message)
            await asyncio.sleep(min(_SWEEP_SECONDS, ttl / 4))
