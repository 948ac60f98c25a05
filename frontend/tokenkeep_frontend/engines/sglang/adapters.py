"""The LoRA adapters that engines have, which a trainer may change at any moment.

An engine's list is not the last word: an adapter that it has evicted is not listed, and is loaded again when a request
names it. So the lists only say where to go first, and it is for the engines to refuse a name.
"""

import asyncio
import math
from time import monotonic

from ...errors import ApiError, engine_timeout
from ..base import Job
from .server import Server

_ASKED_AT_ONCE = 16
_ASKING_TIMEOUT = 5


class AdapterLists:
    def __init__(self) -> None:
        self.seen: set[str] = set()
        """Every adapter name ever listed. A name that was forgotten would be taken to mean the base model."""
        self._lock = asyncio.Lock()
        self._asked_at = -math.inf
        self._failure: ApiError | None = None

    async def read(self, engines: list[Server]) -> list[str]:
        """The adapters' names as of now. Only engines with LoRA are asked, and this raises if none of them answers."""
        engines = [engine for engine in engines if engine.may_have_adapters]
        if not engines:
            return []
        wanted_at = monotonic()
        async with self._lock:
            # Waiting callers share the next reading, since a reading already under way may have missed a new adapter.
            if self._asked_at <= wanted_at:
                asked_at = monotonic()
                self._failure = await _ask_all([engine for engine in engines if not engine.is_suspect] or engines)
                self._asked_at = asked_at
        if self._failure:
            raise self._failure.with_traceback(None)
        return self.note(engines)

    def note(self, engines: list[Server]) -> list[str]:
        """The names that the engines listed when they were last asked."""
        names = sorted({name for engine in engines for name in engine.adapters})
        self.seen.update(names)
        return names


def adapter_refusal(job: Job, error: ApiError) -> ApiError | None:
    """The error for the client, if the engine's is about the job's adapter. SGLang says so only in words."""
    if job.adapter and error.code == "engine_refused" and "LoRA adapter" in error.message:
        return job.adapter.refused(error.message)
    return None


async def _ask_all(engines: list[Server]) -> ApiError | None:
    """Returns a failure only if all fail."""
    slots = asyncio.Semaphore(_ASKED_AT_ONCE)

    async def ask(engine: Server) -> ApiError | None:
        try:
            async with slots, asyncio.timeout(_ASKING_TIMEOUT):
                await engine.read_card()
        except (ApiError, TimeoutError) as error:
            engine.failed_at = monotonic()  # so that the next requests do not wait for it
            return error if isinstance(error, ApiError) else engine_timeout()
        return None

    failures = await asyncio.gather(*map(ask, engines))
    return failures[0] if all(failures) else None
