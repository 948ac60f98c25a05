"""What we add to uvicorn's HTTP protocol. This leans on its internals, so pyproject.toml pins its versions."""

import asyncio
import fcntl
import struct
import termios
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..api.conventions import OPENAI
from ..core import limits
from ..errors import ApiError

_REFUSAL = (
    b"HTTP/1.1 431 Request Header Fields Too Large\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n%b"
)

SOCKET = "tokenkeep.socket"
"""The ASGI extension that has a request's `transport`, and its `flow` control."""


def headers_too_large() -> ApiError:
    return ApiError(
        431, "headers_too_large", f"the request's URL and headers are larger than {limits.HEADER_BYTES} bytes"
    )


def protocol_with_timeout(timeout: float) -> type[asyncio.Protocol]:
    class Protocol(HttpToolsProtocol):
        """Hangs up on a client that stalls in its headers or in its reading, which ends its generation too."""

        _header_timer: asyncio.TimerHandle | None = None
        _read_timer: asyncio.TimerHandle | None = None

        _bytes_outside_body = 0

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._time_headers()

        def data_received(self, data: bytes) -> None:
            """Limit the bytes outside the body: the parser would collect a header of any length, in quadratic time."""
            self._bytes_outside_body += len(data)
            super().data_received(data)
            if self._bytes_outside_body > limits.HEADER_BYTES and not self.transport.is_closing():
                if self.cycle is None or self.cycle.response_complete:
                    body = OPENAI.error_body(headers_too_large())
                    self.transport.write(_REFUSAL % (len(body), body))
                self.transport.close()

        def on_body(self, body: bytes) -> None:
            self._bytes_outside_body = 0
            super().on_body(body)

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self.scope["extensions"] = {SOCKET: {"transport": self.transport, "flow": self.flow}}
            self._time_headers()

        def on_headers_complete(self) -> None:
            self._bytes_outside_body = 0
            _cancel(self._header_timer)
            super().on_headers_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._time_reading(None)

        def resume_writing(self) -> None:
            super().resume_writing()
            _cancel(self._read_timer)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            _cancel(self._header_timer)
            _cancel(self._read_timer)

        def _time_headers(self) -> None:
            _cancel(self._header_timer)
            self._header_timer = self.loop.call_later(timeout, self.transport.abort)

        def _time_reading(self, unsent_before: int | None) -> None:
            """Hang up on a client that has read nothing since the last check. One that is only slow may go on."""
            unsent = self.transport.get_write_buffer_size() + _unsent_in_kernel(self.transport)
            if unsent == unsent_before:
                self.transport.abort()
            else:
                self._read_timer = self.loop.call_later(timeout, self._time_reading, unsent)

    return Protocol


def _unsent_in_kernel(transport: asyncio.Transport) -> int:
    """The bytes in the socket's send buffer.

    The kernel holds megabytes, and takes more only when much of that is gone. So our own buffer alone would not show
    that a slow client is reading.
    """
    with suppress(OSError):  # only Linux tells
        count = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        return int(struct.unpack("i", count)[0])
    return 0


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
