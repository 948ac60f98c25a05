"""When to send a job again, and when to give up."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from time import monotonic

from ..errors import ABORTED, FAULT, ApiError

_FIRST_WAIT, _LONGEST_WAIT = 0.05, 2.0

Retries = Callable[[ApiError], Awaitable[None]]
"""Waits until a failed job may be sent again, or raises to give up.

One `Retries` serves one break in generation, which lasts until the output grows again.
"""


class TimedRetries:
    def __init__(self, timeout: float, check_engine: Callable[[ApiError], Awaitable[None]]) -> None:
        """`check_engine` is told of the last failure, and raises unless the engine may be given a job."""
        self._timeout = timeout
        self._check_engine = check_engine
        self._sent_at = monotonic()
        self._deadline = self._sent_at + timeout
        self._delay = _FIRST_WAIT
        self._had_last_try = False
        """A flag is needed beside the deadline, since a timer may wake early and each try may move the deadline."""

    async def __call__(self, error: ApiError) -> None:
        if error.code in (ABORTED, FAULT):
            # The job was on the engine until now (paused, queued or generating), so that time does not count.
            self._deadline += monotonic() - self._sent_at
        while not self._had_last_try and (left := self._deadline - monotonic()) > 0:
            # One weight update breaks thousands of jobs, and they should not all come back at once.
            pause = self._delay * random.uniform(0.5, 1)
            self._had_last_try = pause >= left
            await asyncio.sleep(min(left, pause))
            self._delay = min(2 * self._delay, _LONGEST_WAIT)
            try:
                async with asyncio.timeout(max(left, _LONGEST_WAIT)):
                    await self._check_engine(error)
            except TimeoutError:
                break
            except ApiError as failure:
                if not failure.retryable:
                    raise
                error = failure
            else:
                self._sent_at = monotonic()
                return
        raise error.adding(f"It was tried again for {self._timeout:g} s (--resume-timeout)")
