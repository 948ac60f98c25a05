"""HTTP/1.1 connections to one engine, straight over `httptools`.

A general client costs more for each event than all of the parsing does; docs/performance.md has the figures.
"""

import asyncio
from collections.abc import Callable
from time import monotonic

import httptools

_KEEP_ALIVE = 3  # SGLang closes an idle connection after 5 s
_MOST_UNREAD = 1 << 18


class Connection(asyncio.Protocol):
    """Carries one exchange at a time. Its failures are `TimeoutError` and `ConnectionError`."""

    def __init__(self, on_idle: Callable[["Connection"], None]) -> None:
        self.status = 0
        self.closed = False
        self._loop = asyncio.get_running_loop()
        self._on_idle = on_idle
        self._unread: list[bytes] = []
        self.on_body = self._unread.append
        self._parser = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._failure: OSError | None = None
        self._ended = self._released = self._gathering = False
        self._unread_size = 0
        self._heard = 0.0

    async def send(self, request: list[bytes], patience: float) -> None:
        """Returns when the status has come. From now on, `patience` is the longest silence allowed."""
        self.status, self._ended, self._released, self._heard = 0, False, False, monotonic()
        self._set_timer(patience, self._check_silence, patience)
        self._transport.writelines(request)
        while not self.status:
            if self.closed:
                raise self._failure or ConnectionResetError("the connection closed before a reply")
            await self._wait()

    async def read(self) -> bytes:
        """All of the body that has come; empty at its end, or where the connection was lost."""
        self._gathering = False
        while not self._unread:
            if self._failure:
                raise self._failure
            if self._ended or self.closed:
                return b""
            self._resume()
            await self._wait()
        data = b"".join(self._unread)
        self._unread.clear()
        self._resume()
        return data

    def gather(self) -> asyncio.Future[None] | None:
        """A wait that more of the body does not end, though the body's end does. None if that is here already."""
        if self._ended or self.closed:
            return None
        self._gathering = True
        return self._wait()

    def release(self, *, reusable: bool) -> None:
        """If `reusable`, the body's end is at most moments away. Otherwise closing tells the engine to stop."""
        self._released = True
        if not reusable or self.closed:
            self.close()
            return
        self._resume()
        self._set_timer(_KEEP_ALIVE, self.close)
        if self._ended:
            self._rest()

    def close(self) -> None:
        self.closed = True
        self._transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._heard = monotonic()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(ConnectionError("the reply is not HTTP"))
        self._unread_size += len(data)
        if self._unread_size > _MOST_UNREAD and not self.closed:
            self._transport.pause_reading()
        elif self._gathering and not self._ended:
            return
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        if self._timer:
            self._timer.cancel()
        self._wake()

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_message_complete(self) -> None:
        self._ended = True
        if not self._parser.should_keep_alive():
            self.close()
        elif self._released:
            self._rest()

    def _rest(self) -> None:
        self._unread.clear()
        self._gathering = False
        self._on_idle(self)

    def _resume(self) -> None:
        if self._unread_size > _MOST_UNREAD and not self.closed:
            self._heard = monotonic()  # the silence was our doing
            self._transport.resume_reading()
        self._unread_size = 0

    def _wait(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _check_silence(self, patience: float) -> None:
        """One timer for the whole exchange, since setting one for each event would cost as much as the event."""
        left = patience if self._unread_size > _MOST_UNREAD else self._heard + patience - monotonic()
        if left > 0:
            self._set_timer(left, self._check_silence, patience)
        elif not self._ended:
            self._fail(TimeoutError())

    def _set_timer(self, seconds: float, action: Callable[..., None], *arguments: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, action, *arguments)

    def _fail(self, failure: OSError) -> None:
        self._failure = failure
        self.close()
