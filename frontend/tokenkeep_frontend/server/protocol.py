"""What we add to uvicorn's HTTP protocol. This leans on its internals, so pyproject.toml pins its versions."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

SOCKET = "tokenkeep.socket"
"""The ASGI extension that has a request's `transport`, and its `flow` control."""


def protocol_with_timeout(timeout: float) -> type[asyncio.Protocol]:
    class Protocol(HttpToolsProtocol):
        """Hangs up on a client that stalls in its headers or in its reading, which ends its generation too."""

        _header_timer: asyncio.TimerHandle | None = None
        _read_timer: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._time_headers()

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self.scope["extensions"] = {SOCKET: {"transport": self.transport, "flow": self.flow}}
            self._time_headers()

        def on_headers_complete(self) -> None:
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
            """A large reply may take a slow client long. Only one that takes nothing at all has stalled."""
            unsent = self.transport.get_write_buffer_size()
            if unsent == unsent_before:
                self.transport.abort()
            else:
                self._read_timer = self.loop.call_later(timeout, self._time_reading, unsent)

    return Protocol


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
