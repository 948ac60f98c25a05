"""One HTTP exchange, over plain ASGI: a framework's layers would each be paid for on every token."""

import asyncio
import contextvars
import logging
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Mapping, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from ..api.dialect import Request
from ..core.cancellation import abandoned
from ..engines.aborting import racing
from ..engines.base import new_id
from ..errors import ApiError
from ..pacing.pieces import Encoded
from .output import ChunkedOutput, HungUp, wait_until_written
from .protocol import SOCKET

log = logging.getLogger("tokenkeep")

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

Result = TypeVar("Result")

JSON = "application/json"

_TINY_BODY, _HUGE_BODY = 1 << 11, 1 << 18
_FOR_HUGE = ThreadPoolExecutor(2, "tokenkeep-huge")
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def _as_api_error(failure: BaseException) -> ApiError:
    if isinstance(failure, ApiError):
        return failure
    if isinstance(failure, asyncio.CancelledError):
        return ApiError(503, "shutting_down", "the server shut down before the reply was complete")
    # Only the traceback is logged, since an exception's message may quote a prompt.
    log.error("Unexpected %s:\n%s", type(failure).__name__, "".join(traceback.format_tb(failure.__traceback__)))
    return ApiError(500, "internal_error", f"tokenkeep failed unexpectedly: {type(failure).__name__}")


async def in_thread(work: Callable[[], Result], executor: ThreadPoolExecutor | None = None) -> Result:
    """If this is cancelled, the work learns of it from `stop_if_abandoned`."""
    context, no_longer_awaited = contextvars.copy_context(), threading.Event()
    context.run(abandoned.set, no_longer_awaited)
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, context.run, work)
    finally:
        no_longer_awaited.set()


class Exchange:
    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self.id = new_id()
        self.arrived = time.time()
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.head_size = len(scope["raw_path"]) + len(scope["query_string"]) + sum(map(len, chain(*scope["headers"])))
        self.parameters: dict[str, str] = {}
        """The values of the `{name}` parts of the route's path."""
        self.data = b""
        """The body, once it is read."""
        self.id_headers: Sequence[bytes] = ()
        """The names of the response headers that carry `id`."""
        self.status: int | None = None
        """None until the response has begun."""
        self.names: Mapping[str, str] = {}
        """For errors: what the client calls our fields, once its request is read."""
        self.request: Request | None = None
        """The parsed request, on a route that generates. It is None until the body is read."""
        self.summary = ""
        """Text to append to the request's line in the log."""
        self.on_error: Callable[[ApiError], Awaitable[None]] | None = None
        """Is called once with the request's error, before the client gets it."""
        self._size = 0
        self._query: bytes = scope["query_string"]
        self._socket = scope["extensions"][SOCKET]
        self._receive = receive
        self._send = send

    async def body(self, limit: int, timeout: float) -> bytes:  # noqa: ASYNC109
        """`timeout` is the longest silence allowed."""
        too_large = ApiError(413, "body_too_large", f"the body is larger than {limit} bytes (--max-body-bytes)")
        if int(self.headers.get(b"content-length", 0)) > limit:
            raise too_large
        parts: list[bytes] = []
        while True:
            try:
                async with asyncio.timeout(timeout):
                    message = await self._receive()
            except TimeoutError:
                raise ApiError(408, "body_timeout", "the request's body stopped arriving") from None
            if message["type"] == "http.disconnect":
                raise HungUp
            parts.append(message.get("body", b""))
            self._size += len(parts[-1])
            if self._size > limit:
                raise too_large
            if not message.get("more_body"):
                self.data = b"".join(parts)
                return self.data

    async def failed(self, failure: BaseException) -> ApiError:
        """The error to tell the client of."""
        error = _as_api_error(failure).renamed(self.names)
        on_error, self.on_error = self.on_error, None
        if on_error:
            await on_error(error)
        return error

    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self._query.decode("latin-1")))

    async def offload(self, work: Callable[[], Result], *, reads_store: bool = False) -> Result:
        """Run work on this request's body off the event loop. Huge bodies queue apart, so they delay no others."""
        if self._size <= _TINY_BODY and not reads_store:  # the work costs less than handing it to a thread
            return work()
        return await in_thread(work, _FOR_HUGE if self._size > _HUGE_BODY else None)

    async def while_connected(self, work: Awaitable[Result]) -> Result:
        """Await `work`, or cancel it and raise `HungUp` if the client goes. The body must have been read."""
        async with racing(work, self._receive()) as working:
            if working.done():
                return working.result()
            raise HungUp

    async def respond(self, status: int, body: Encoded, content_type: str = JSON) -> None:
        if not isinstance(body, bytes):
            await self.end(self._output(partial(self._begin, status, content_type, [])), body)
            return
        await self._begin(status, content_type, [(b"content-length", b"%d" % len(body))])
        await self._send({"type": "http.response.body", "body": body, "more_body": True})
        # Wait for the write, so that the log shows a client that hung up before it had the body.
        await wait_until_written(self._socket["transport"], self._socket["flow"])
        await self._send({"type": "http.response.body", "body": b""})

    async def fail(self, error: ApiError, body: bytes) -> None:
        headers = [(b"content-length", b"%d" % len(body))]
        if error.is_final:  # the SDKs would try a 409 or a 502 again
            headers.append((b"x-should-retry", b"false"))
        elif error.status in (429, 503):
            headers.append((b"retry-after", b"1"))
        await self._begin(error.status, JSON, headers)
        await self._send({"type": "http.response.body", "body": body})

    def event_stream(self) -> ChunkedOutput:
        """The response begins with the first thing that is written to it."""
        return self._output(partial(self._begin, 200, "text/event-stream; charset=utf-8", _STREAM_HEADERS))

    async def end(self, output: ChunkedOutput, last: Encoded) -> None:
        output.write(last)
        await output.drain()
        await self._send({"type": "http.response.body", "body": b""})

    def _output(self, begin: Callable[[], Awaitable[None]]) -> ChunkedOutput:
        return ChunkedOutput(self._socket["transport"], self._socket["flow"], begin)

    async def _begin(self, status: int, content_type: str, headers: Headers) -> None:
        ours = [(b"content-type", content_type.encode()), *((name, self.id.encode()) for name in self.id_headers)]
        await self._send({"type": "http.response.start", "status": status, "headers": ours + headers})
        self.status = status
