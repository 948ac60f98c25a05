"""A question to the engine that is asked in the background, and whose last answer is always at hand."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic

from ..errors import ApiError, engine_fault

BRIEFLY = 0.4
"""Seconds. An engine that is well, or plainly gone, has answered by then."""


class Probe:
    """Callers that arrive while a question is under way share its answer."""

    def __init__(self, ask: Callable[[], Awaitable[None]]) -> None:
        self.failure: ApiError | None = None
        """The error from the last question that ended, or None if it succeeded."""
        self._ask = ask
        self._task: asyncio.Task[None] | None = None
        self._started = 0.0

    async def wait(self) -> None:
        """Ask, and wait for the answer however long it takes."""
        await asyncio.shield(self._start())

    async def wait_briefly(self) -> None:
        """Ask, and wait until `BRIEFLY` after the question began. So one that hangs delays only the first callers."""
        task = self._start()
        left = self._started + BRIEFLY - monotonic()
        if left > 0:
            await asyncio.wait([task], timeout=left)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    def _start(self) -> asyncio.Task[None]:
        if self._task is None or self._task.done():
            self._task, self._started = asyncio.create_task(self._run()), monotonic()
        return self._task

    async def _run(self) -> None:
        try:
            await self._ask()
        except ApiError as error:
            self.failure = error
        except Exception as error:  # nobody may be waiting for this task, to see it raised
            self.failure = engine_fault(f"gave an answer that could not be used: {type(error).__name__}: {error}")
        else:
            self.failure = None
