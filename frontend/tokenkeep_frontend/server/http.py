"""One HTTP exchange, over plain ASGI: a framework's layers would each be paid for on every token."""

import asyncio
import logging
import traceback
from collections.abc import Awaitable, Callable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from msgspec.json import encode

from ..api.plan import new_id
from ..errors import ApiError

log = logging.getLogger("tokenkeep")

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

Result = TypeVar("Result")

_HUGE = 1 << 18
_FOR_HUGE = ThreadPoolExecutor(2, "tokenkeep-huge")
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class HungUp(Exception):
    pass


def as_api_error(failure: BaseException) -> ApiError:
    if isinstance(failure, ApiError):
        return failure
    if isinstance(failure, asyncio.CancelledError):
        return ApiError(503, "shutting_down", "the server shut down before the reply was complete")
    # An exception's own message may quote a prompt.
    log.error("Unexpected %s:\n%s", type(failure).__name__, "".join(traceback.format_tb(failure.__traceback__)))
    return ApiError(500, "internal_error", f"tokenkeep failed unexpectedly: {type(failure).__name__}")


class Exchange:
    def __init__(self, scope: Message, receive: Receive, send: Send) -> None:
        self.id = new_id()
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.status: int | None = None
        """None until the response has begun."""
        self.error_event: Callable[[ApiError], bytes] | None = None
        """How to report a failure once a stream has begun."""
        self.summary = ""
        """More for the log."""
        self._size = 0
        self._receive = receive
        self._send = send

    async def body(self, limit: int, patience: float) -> bytes:
        too_large = ApiError(413, "body_too_large", f"the body is larger than {limit} bytes (--max-body-bytes)")
        if int(self.headers.get(b"content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        while True:
            try:
                message = await asyncio.wait_for(self._receive(), patience)
            except TimeoutError:
                raise ApiError(408, "body_timeout", "the request's body stopped arriving") from None
            if message["type"] == "http.disconnect":
                raise HungUp
            body += message.get("body", b"")
            self._size = len(body)
            if self._size > limit:
                raise too_large
            if not message.get("more_body"):
                return bytes(body)

    async def offload(self, work: Callable[[], Result]) -> Result:
        """Run work on this request's body off the event loop. Huge bodies queue apart, and keep no other waiting."""
        return await asyncio.get_running_loop().run_in_executor(_FOR_HUGE if self._size > _HUGE else None, work)

    async def while_connected(self, work: Awaitable[bytes]) -> bytes:
        """Await `work`, or cancel it and raise `HungUp` if the client goes. The body must have been read."""
        working, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait([working, hang_up], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                return working.result()
            raise HungUp
        finally:
            hang_up.cancel()
            if working.cancel():
                await asyncio.wait([working])

    async def respond(self, status: int, body: bytes, content_type: str = "application/json") -> None:
        headers = [(b"content-length", b"%d" % len(body))]
        if status in (429, 503):
            headers.append((b"retry-after", b"1"))
        await self._start(status, content_type, headers)
        await self._send({"type": "http.response.body", "body": body})

    async def fail(self, error: ApiError) -> None:
        if self.status is None:
            await self.respond(error.status, encode({"error": error.fields()}))
        elif self.error_event:
            await self.write(self.error_event(error), last=True)

    async def write(self, events: bytes, *, last: bool = False) -> None:
        if self.status is None:
            await self._start(200, "text/event-stream; charset=utf-8", _STREAM_HEADERS)
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    async def _start(self, status: int, content_type: str, headers: list[tuple[bytes, bytes]]) -> None:
        self.status = status
        ours = [(b"content-type", content_type.encode()), (b"x-request-id", self.id.encode())]
        await self._send({"type": "http.response.start", "status": status, "headers": ours + headers})
