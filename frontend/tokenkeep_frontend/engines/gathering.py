"""Under load, streams take turns on a shared beat, so that one pass of work and one write serve several tokens."""

import asyncio

BUSY_STREAMS = 16
"""With fewer streams open there is CPU to spare, and nothing waits."""


class Beat:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.streams = 0
        self._waits: list[asyncio.Future[None]] = []

    def end_at_next(self, wait: asyncio.Future[None]) -> asyncio.Future[None]:
        if not self._waits:
            asyncio.get_running_loop().call_later(self.seconds, self._strike)
        self._waits.append(wait)
        return wait

    def _strike(self) -> None:
        waits, self._waits = self._waits, []
        for wait in waits:
            if not wait.done():
                wait.set_result(None)
