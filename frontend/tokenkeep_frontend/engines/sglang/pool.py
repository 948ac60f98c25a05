"""Requests to one route of an engine, over pooled connections."""

import asyncio
import ssl
from collections import deque
from contextlib import suppress
from functools import cache
from time import monotonic
from urllib.parse import quote, urlsplit

from ...errors import CommandError, EngineDown, engine_unreachable
from ...settings import EngineSettings
from .connection import Connection, RequestParts, State

_PORTS = {"http": 80, "https": 443}
_ROUND_TRIP = 0.25  # seconds within which a dead connection fails


@cache
def default_tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class Address:
    """Where an engine is, and the key that it wants."""

    def __init__(self, url: str, key: str | None, key_flag: str = "--backend-api-key") -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        port = None
        with suppress(ValueError):
            parts = urlsplit(self.url)
            port = parts.port or _PORTS.get(parts.scheme)
        if not port or parts.scheme not in _PORTS or not parts.hostname or "@" in parts.netloc or parts.query:
            raise CommandError("--backend takes a URL such as http://127.0.0.1:30000; a key goes in --backend-api-key")
        key = (key or "").strip()
        if not key.isprintable():
            raise CommandError(f"{key_flag} holds a control character")
        self.host, self.port, self.authority = parts.hostname, port, parts.netloc
        self.path = quote(parts.path, safe="/%")
        self.tls = default_tls() if parts.scheme == "https" else None
        self.headers = {"authorization": f"Bearer {key}"} if key else {}


class Pool:
    def __init__(self, address: Address, route: str, settings: EngineSettings) -> None:
        self._address = address
        self._settings = settings
        headers = {"host": address.authority, "content-type": "application/json", **address.headers}
        lines = [f"POST {address.path}/{route} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
        self._head = "\r\n".join(lines).encode()
        self._idle: deque[Connection] = deque()

    async def post(self, body: RequestParts, headers: dict[bytes, bytes], *, answers_at_once: bool) -> Connection:
        """A connection whose reply has begun, for the caller to release.

        The request is sent once more if a pooled connection turns out to be dead before anything was generated.
        """
        head = b"\r\n".join([self._head, *(b"%s: %s" % header for header in headers.items())])
        request = [b"%s\r\ncontent-length: %d\r\n\r\n" % (head, sum(map(len, body))), *body]
        if connection := self._take_idle():
            sent = monotonic()
            try:
                return await self._send(connection, request)
            except ConnectionResetError:
                # An unstreamed reply's status comes only after its last token. So a late reset may mean that the engine
                # has already generated, and such a request is not sent again.
                if not answers_at_once and monotonic() - sent > _ROUND_TRIP:
                    raise
        return await self._send(await self._connect(), request)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _send(self, connection: Connection, request: RequestParts) -> Connection:
        try:
            await connection.send(request, self._settings.idle_timeout)
        except BaseException:
            connection.close()
            raise
        return connection

    async def _connect(self) -> Connection:
        loop, address = asyncio.get_running_loop(), self._address
        try:
            async with asyncio.timeout(self._settings.connect_timeout):
                _, connection = await loop.create_connection(
                    lambda: Connection(self._put_idle), address.host, address.port, ssl=address.tls
                )
        except TimeoutError:
            raise EngineDown(504, "engine_timeout", "the engine took no connection in time", retryable=True) from None
        except OSError as error:
            raise engine_unreachable(error.strerror or error) from None
        return connection

    def _take_idle(self) -> Connection | None:
        """The newest idle connection, which the engine is the least likely to have closed."""
        while self._idle:
            connection = self._idle.pop()
            if connection.state is State.IDLE:
                return connection
        return None

    def _put_idle(self, connection: Connection) -> None:
        while self._idle and self._idle[0].state is State.CLOSED:
            self._idle.popleft()
        self._idle.append(connection)
