"""The store, as one worker's event loop uses it, and that worker's calls in flight."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from tokenkeep import Vocabulary

from ..core.cancellation import is_abandoned
from ..engines.aborting import racing
from ..episodes.limits import LimitReached
from ..episodes.records import Begun, Call, Episode, Error, FailedCall, NewTurns
from ..episodes.store import Store, ended
from ..episodes.tree import Nearest
from ..errors import ApiError, bad_request
from .http import Exchange, in_thread
from .keys import ISSUED, is_issued

log = logging.getLogger("tokenkeep")

Result = TypeVar("Result")

POLL_SECONDS = 0.1

_ID = re.compile(rf"[A-Za-z0-9._-]{{1,128}}|{ISSUED}[0-9a-f]{{32}}")
# A waiting call sleeps this long for each call ahead of it, so only the first ones ask often.
_SECONDS_FOR_A_PLACE = 0.03
_SWEEP_SECONDS = 60
_MESSAGE_LENGTH = 1000
_MOST_WAITING_ERRORS = 10_000
_ERRORS_AT_ONCE = 100  # A batch is small, since its episodes are locked while it is stored.


def episode_id(exchange: Exchange) -> str:
    given = exchange.parameters["episode"]
    if not _ID.fullmatch(given):
        raise bad_request(None, "an episode's ID has 1 to 128 letters, digits, `.`, `_` and `-`")
    return given


@dataclass
class _Begun:
    """A call that the store has been told of."""

    endings: int
    """The store's count of episodes that ended during a call, when this call's was last known to be open."""
    over: asyncio.Future[None]
    """This future is done once the call's episode has ended."""
    is_stored: bool = False


class Episodes:
    def __init__(self, store: Store, ttl: float | None) -> None:
        self.store = store
        self._writer = ThreadPoolExecutor(store.writers, "tokenkeep-store")
        self._begun: dict[str, _Begun] = {}
        self._endings = -1
        self._ended: set[str] = set()
        """The calls whose end the store is still to be told of."""
        self._failed: list[FailedCall] = []
        """The failed calls whose errors are still to be stored."""
        self._storing_errors = asyncio.Lock()
        self._tasks = [asyncio.create_task(self._keep_reporting())]
        if ttl:
            self._tasks.append(asyncio.create_task(self._sweep(ttl)))

    async def write(self, work: Callable[[], Result]) -> Result:
        """Run a write on the store's own threads, so that it queues only behind other writes."""
        return await in_thread(work, self._writer)

    @contextmanager
    def following(self, exchange: Exchange) -> Iterator[None]:
        """Wraps a harness's request to generate, so that the store learns how the request ends, even if it fails."""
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
            begun = self._begun.pop(exchange.id, None)
            if not (begun and begun.is_stored):  # The store may hold a place even for a call that never began.
                self._ended.add(exchange.id)

    async def begin(self, call: Call, *, opens: bool) -> Begun | None:
        """Tell the store of a call, and wait for its turn. Returns None for an absent episode, unless `opens`."""
        loop = asyncio.get_running_loop()

        def begin() -> Begun | None:
            try:
                return self.store.begin(call, opens=opens)
            finally:
                if is_abandoned():  # The request was cancelled, and its end may have been stored before its beginning.
                    loop.call_soon_threadsafe(lambda: self._ended.add(call.id))

        while True:
            endings = self._endings
            begun = await self.write(begin)
            if begun is None:
                return None
            if not begun.waits_for:
                self._begun[call.id] = _Begun(endings, loop.create_future())
                return begun
            await asyncio.sleep(min(begun.waits_for * _SECONDS_FOR_A_PLACE, 1))

    async def while_open(self, call: Call, work: Awaitable[Result]) -> Result:
        """Await `work`, or cancel it if the call's episode ends first."""
        async with racing(work, self._begun[call.id].over) as working:
            if working.done():
                return working.result()
            raise ended()

    async def end_calls_of_ended(self, endings: int, reader: ThreadPoolExecutor) -> None:
        """Cancel this worker's calls whose episodes have ended, which any worker may have caused.

        `endings` counts the episodes that ended during a call. The store is asked only when that count changes.
        """
        self._endings = endings
        unsure = {call_id: begun for call_id, begun in self._begun.items() if begun.endings != endings}
        if not unsure:
            return
        wanted = await in_thread(partial(self.store.still_wanted, list(unsure)), reader)
        for call_id, begun in unsure.items():
            begun.endings = endings
            if call_id not in wanted and not begun.over.done():
                begun.over.set_result(None)

    async def add(
        self, episode: Episode, call: Call, new: NewTurns, vocabulary: Vocabulary
    ) -> tuple[list[int], Nearest]:
        added = await self.write(partial(self.store.add, episode, call, new, vocabulary))
        self._begun[call.id].is_stored = True
        return added

    async def store_errors(self) -> None:
        """Store the waiting errors in batches. If the store fails, they wait for the next try."""
        async with self._storing_errors:
            with suppress(ApiError):
                for _ in range(0, len(self._failed), _ERRORS_AT_ONCE):
                    failed = self._failed[:_ERRORS_AT_ONCE]
                    await self.write(partial(self.store.add_errors, failed))
                    del self._failed[: len(failed)]

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self.store_errors()
        await self._report()
        self._writer.shutdown(cancel_futures=True)
        self.store.close()

    async def _note_error(self, call_id: str, episode: str, arrived: float, error: ApiError) -> None:
        """Store a call's error before the harness gets it, since a trainer may finish the episode right afterwards."""
        limit = error.limit if isinstance(error, LimitReached) else None
        if (error.status == 410 and not limit) or len(self._failed) >= _MOST_WAITING_ERRORS:
            return
        kept = Error(error.status, error.code, error.message[:_MESSAGE_LENGTH], time.time())
        opens = error.status not in (404, 429) and not is_issued(episode)
        self._failed.append(FailedCall(call_id, episode, arrived, kept, opens, limit))
        if error.status != 429:  # A server that is full must not keep requests waiting for the store.
            await self.store_errors()

    async def _keep_reporting(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await self._report()
            await self.store_errors()

    async def _report(self) -> None:
        call_ids, self._ended = self._ended, set()
        try:
            if call_ids:
                await self.write(partial(self.store.end, call_ids))
        except ApiError:  # These calls are reported next time. Requests show the store's failure by themselves.
            self._ended |= call_ids

    async def _sweep(self, ttl: float) -> None:
        while True:
            try:
                while await self.write(partial(self.store.expire_oldest, ttl)):
                    pass
            except ApiError as error:
                log.error("Old episodes are not removed: %s", error.message)
            await asyncio.sleep(min(_SWEEP_SECONDS, ttl / 4))
