"""A response's body, written as it is made."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

from uvicorn.protocols.http.flow_control import FlowControl

from ..pacing.pieces import Encoded, pieces_of
from ..pacing.slices import yield_to_others

_CHUNK = b"%x\r\n%b\r\n"
_WRITE_SIZE = 1 << 15


class HungUp(Exception):
    pass


async def wait_until_written(transport: asyncio.Transport, flow: FlowControl) -> None:
    """Wait until all but the last few kilobytes are written. Raises `HungUp` if the client goes meanwhile."""
    if flow.write_paused:
        await flow.drain()
        if transport.is_closing():
            raise HungUp


class ChunkedOutput:
    """Writes chunks straight to the client's transport. ASGI's `send` is a coroutine, so it would need a task.

    What cannot be written at once waits in a backlog, in order, for `drain`: all that comes before the response has
    begun, and what is still to be encoded.
    """

    def __init__(self, transport: asyncio.Transport, flow: FlowControl, begin: Callable[[], Awaitable[None]]) -> None:
        self.has_written = False
        """Whether anything was written since `Pings` last cleared this flag."""
        self._transport = transport
        self._flow = flow
        self._begin: Callable[[], Awaitable[None]] | None = begin
        self._backlog: deque[Iterator[bytes]] = deque()
        self._is_direct = False
        self._draining = asyncio.Lock()

    def write(self, data: Encoded) -> bool:
        if self._is_direct and type(data) is bytes and not self._transport.is_closing():
            if data:  # an empty chunk would end the body
                self._transport.write(_CHUNK % (len(data), data))
                self.has_written = True
            return not self._flow.write_paused
        self._backlog.append(iter(pieces_of(data)))
        self._is_direct = False
        return False

    async def drain(self) -> None:
        """This may be cancelled and called again: no byte is held across a wait."""
        async with self._draining:
            if self._begin and self._backlog:
                await self._begin()
                self._begin = None
            while self._backlog:
                self._write_chunk(self._take_from_backlog())
                if self._backlog:
                    await self._flow.drain()
                    await yield_to_others()
            self._is_direct = self._begin is None
            await wait_until_written(self._transport, self._flow)

    def _take_from_backlog(self) -> bytes:
        pieces, size = [], 0
        while self._backlog and size < _WRITE_SIZE:
            piece = next(self._backlog[0], None)
            if piece is None:
                self._backlog.popleft()
            else:
                pieces.append(piece)
                size += len(piece)
        return b"".join(pieces)

    def _write_chunk(self, data: bytes) -> None:
        if self._transport.is_closing():
            raise HungUp
        if data:
            self._transport.write(_CHUNK % (len(data), data))
            self.has_written = True
