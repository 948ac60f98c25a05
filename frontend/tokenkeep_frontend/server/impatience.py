"""The two time-outs that uvicorn lacks: for a client's headers, and for its reading."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


def impatient_protocol(patience: float) -> type[asyncio.Protocol]:
    class Protocol(HttpToolsProtocol):
        """Hangs up on a client that has stalled. That ends its generation like any other hang-up."""

        _awaiting_headers: asyncio.TimerHandle | None = None
        _awaiting_read: asyncio.TimerHandle | None = None

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            self._await_headers()

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self._await_headers()

        def on_headers_complete(self) -> None:
            _cancel(self._awaiting_headers)
            super().on_headers_complete()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._await_read(None)

        def resume_writing(self) -> None:
            super().resume_writing()
            _cancel(self._awaiting_read)

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            _cancel(self._awaiting_headers)
            _cancel(self._awaiting_read)

        def _await_headers(self) -> None:
            _cancel(self._awaiting_headers)
            self._awaiting_headers = self.loop.call_later(patience, self.transport.abort)

        def _await_read(self, unsent_before: int | None) -> None:
            """A large reply may take a slow client long. Only one that takes nothing at all has stalled."""
            unsent = self.transport.get_write_buffer_size()
            if unsent == unsent_before:
                self.transport.abort()
            else:
                self._awaiting_read = self.loop.call_later(patience, self._await_read, unsent)

    return Protocol


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
