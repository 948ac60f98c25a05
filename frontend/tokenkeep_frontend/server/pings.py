"""A sign of life on a silent stream. Harnesses and proxies give up on one that sends nothing."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from .output import ChunkedOutput, HungUp

_TICK_SECONDS = 1.0
_SILENT_TICKS = 15


class Pings:
    """Checks the output for silence once a second, so that no write has to set a timer."""

    def __init__(self, output: ChunkedOutput, ping: Callable[[], None]) -> None:
        """`ping` writes a ping to the output, or does nothing if the request cannot send one yet."""
        self._output = output
        self._ping = ping
        self._loop = asyncio.get_running_loop()
        self._silent_ticks = 0
        self._sending: asyncio.Task[None] | None = None
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)

    def close(self) -> None:
        self._timer.cancel()
        if self._sending:
            self._sending.cancel()

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        self._silent_ticks = 0 if self._output.has_written else self._silent_ticks + 1
        self._output.has_written = False
        # A client that has not taken the last ping needs no other.
        if self._silent_ticks >= _SILENT_TICKS and (self._sending is None or self._sending.done()):
            self._ping()
            self._sending = self._loop.create_task(self._send())

    async def _send(self) -> None:
        with suppress(HungUp):  # the request's own task learns of that too
            await self._output.drain()
