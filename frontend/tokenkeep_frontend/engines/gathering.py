"""Under load, streams take turns on a shared beat, so that one write carries several tokens."""

import asyncio

from aiohttp import StreamReader

BUSY_STREAMS = 16
"""With fewer streams open there is CPU to spare, and nothing waits."""


class Beat:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.streams = 0
        self._waiting: list[asyncio.Future[None]] = []

    def next(self) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_later(self.seconds, self._strike)
        self._waiting.append(future := loop.create_future())
        return future

    def _strike(self) -> None:
        waiting, self._waiting = self._waiting, []
        for future in waiting:
            _wake(future)


class Gatherer:
    """One stream's place on the beat. The end of the stream cuts its wait short."""

    def __init__(self, beat: Beat, content: StreamReader) -> None:
        self._beat = beat
        self._content = content
        self._wait: asyncio.Future[None] | None = None
        content.on_eof(lambda: _wake(self._wait))

    def pause(self) -> asyncio.Future[None] | None:
        if self._beat.streams < BUSY_STREAMS or self._content.is_eof():
            return None
        self._wait = self._beat.next()
        return self._wait


def _wake(future: asyncio.Future[None] | None) -> None:
    if future and not future.done():
        future.set_result(None)
