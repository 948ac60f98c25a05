"""One HTTP/1.1 connection for `/generate` or `/abort_request`, straight over `httptools`.

A general client costs more for each event than all of the parsing does.
"""

import asyncio
from collections.abc import Callable
from enum import Enum, auto
from time import monotonic

import httptools

RequestParts = list[bytes | memoryview]
"""They are written one after another, and never joined."""

READ_SIZE = 1 << 15
"""The most that is handed over at once."""

_MOST_UNREAD = 1 << 16
_KEEP_ALIVE = 3  # SGLang closes an idle connection after 5 s


class State(Enum):
    """IDLE → SENT → IN_BODY → COMPLETE or DISCARDING → IDLE. Any state may lead to CLOSED, and nothing leaves that."""

    IDLE = auto()
    SENT = auto()
    """No final status has come. An interim one, such as 103, changes nothing."""
    IN_BODY = auto()
    COMPLETE = auto()
    """The whole reply has come, and the caller has not released the connection."""
    DISCARDING = auto()
    """The caller has released it, and the body's last bytes are still to come."""
    CLOSED = auto()


_IN_BODY = State.IN_BODY  # looking up a member of an enum is slow, and this one is needed for every event


class Connection(asyncio.Protocol):
    """Carries one exchange at a time. Its failures are `TimeoutError` and `ConnectionError`."""

    def __init__(self, on_idle: Callable[["Connection"], None]) -> None:
        self.state = State.IDLE
        self.status = 0
        self._loop = asyncio.get_running_loop()
        self._on_idle = on_idle
        self._parsed: list[bytes] = []
        self.on_body = self._parsed.append
        self._parser = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport
        self._unread = bytearray()
        self._paused = False
        self._consumer: Callable[[bytes], bool] | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._failure: Exception | None = None
        self._last_heard = 0.0

    async def send(self, request: RequestParts, timeout: float) -> None:  # noqa: ASYNC109
        """Returns when the `status` has come. From now on, `timeout` is the longest silence allowed."""
        if self.state is State.CLOSED:
            raise ConnectionResetError("the connection closed before the request")
        assert self.state is State.IDLE
        self.state, self.status, self._last_heard = State.SENT, 0, monotonic()
        self._set_timer(timeout, self._check_silence, timeout)
        self._transport.writelines(request)
        while self.state is State.SENT:
            await self._wait()
        if not self.status:
            raise self._failure or ConnectionResetError("the connection closed before a reply")

    async def read(self) -> bytes:
        """More of the body; empty at its end, or where the connection was lost."""
        while not self._unread and self.state is State.IN_BODY:
            await self._wait()
        if not self._unread and self._failure:
            raise self._failure
        data = bytes(self._unread[:READ_SIZE])
        del self._unread[:READ_SIZE]
        self.resume()
        return data

    async def divert(self, consumer: Callable[[bytes], bool]) -> None:
        """Hand the body to `consumer` as it comes, from the socket's own callback, for as long as it returns true.

        This also returns when there is something to `read`: bytes that came before, too many at once, or the end.
        What the consumer raises ends the exchange, and is raised here.
        """
        if self._unread or self.state is not State.IN_BODY:
            return
        self._consumer = consumer
        try:
            await self._wait()
        finally:
            self._consumer = None
        if self._failure and not self._unread:
            raise self._failure

    def pause(self) -> None:
        """Let the body pile up in the kernel, until `resume`."""
        if not self._paused and self.state is _IN_BODY:
            self._paused = True
            self._transport.pause_reading()

    def resume(self) -> None:
        """It stays paused while too much is unread."""
        if self._paused and self.state is not State.CLOSED and len(self._unread) <= _MOST_UNREAD:
            self._paused, self._last_heard = False, monotonic()  # the silence was our doing
            self._transport.resume_reading()

    async def read_short(self) -> bytes:
        """The whole of a body that should be short, or its start if it is not."""
        body = b""
        while len(body) < READ_SIZE and (data := await self.read()):
            body += data
        return body

    def release(self, *, reusable: bool) -> None:
        """If `reusable`, the body's end is at most moments away. Otherwise closing tells the engine to stop."""
        if not reusable or self.state is State.CLOSED:
            self.close()
            return
        self._unread.clear()
        self.resume()
        self._set_timer(_KEEP_ALIVE, self.close)
        if self.state is State.COMPLETE:
            self._become_idle()
        else:
            self.state = State.DISCARDING

    def close(self) -> None:
        self.state = State.CLOSED
        self._transport.abort()
        self._wake()

    # Called by the event loop.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._last_heard = monotonic()
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._fail(ConnectionError("it sent something other than one HTTP reply to each request"))
        body = b"".join(self._parsed)
        self._parsed.clear()
        # If the parser failed or the connection closed, there is no consumer now, and the body is left for `read`.
        if self._consumer and len(body) <= READ_SIZE:
            try:
                if self._consumer(body) and self.state is _IN_BODY:
                    return
            except Exception as failure:
                self._fail(failure)
        elif self.state is not State.IDLE and self.state is not State.DISCARDING:
            self._keep(body)
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self.state = State.CLOSED
        if self._timer:
            self._timer.cancel()
        self._wake()

    # Called by the parser.

    def on_message_begin(self) -> None:
        if self.state is not State.SENT:
            raise ConnectionError  # a reply that nobody asked for would be taken for the next request's

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self.state, self.status = State.IN_BODY, status

    def on_message_complete(self) -> None:
        if self.state is State.SENT:
            return
        if self.state is State.CLOSED or not self._parser.should_keep_alive():
            self.close()
        elif self.state is State.DISCARDING:
            self._become_idle()
        else:
            self.state = State.COMPLETE

    def _keep(self, body: bytes) -> None:
        self._unread += body
        if len(self._unread) > _MOST_UNREAD:
            self.pause()

    def _become_idle(self) -> None:
        self.state = State.IDLE
        self._on_idle(self)

    def _wait(self) -> asyncio.Future[None]:
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        self._consumer = None  # at once: more may come before the task runs, and must queue up behind what is unread
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _check_silence(self, timeout: float) -> None:
        """One timer for the whole exchange, since setting one for each event would cost as much as the event."""
        left = timeout if self._paused else self._last_heard + timeout - monotonic()
        if left > 0:
            self._set_timer(left, self._check_silence, timeout)
        elif self.state in (State.SENT, State.IN_BODY):
            self._fail(TimeoutError())

    def _set_timer(self, seconds: float, action: Callable[..., None], *arguments: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._loop.call_later(seconds, action, *arguments)

    def _fail(self, failure: Exception) -> None:
        self._failure = self._failure or failure
        self.close()
