"""Requests to one engine, over pooled connections. The network's exceptions are translated here and nowhere else."""

import asyncio
import ssl
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from urllib.parse import quote, urlsplit

from ..errors import ApiError, CommandError, engine_fault
from ..settings import EngineSettings
from .connection import Connection

UNREACHABLE = "engine_unreachable"

_AT_ONCE = 0.25  # a dead connection fails within a round trip


class Client:
    def __init__(self, settings: EngineSettings) -> None:
        self.url = (settings.backend or "").rstrip("/").removesuffix("/v1")
        port = None
        with suppress(ValueError):
            url = urlsplit(self.url)
            port = url.port or {"http": 80, "https": 443}.get(url.scheme)
        if not port or url.scheme not in ("http", "https") or not url.hostname or "@" in url.netloc or url.query:
            raise CommandError("--backend takes a URL such as http://127.0.0.1:30000; a key goes in --backend-api-key")
        key = (settings.backend_api_key or "").strip()
        if not key.isprintable():
            raise CommandError("--backend-api-key holds a control character")
        self._address = url.hostname, port
        self._tls = ssl.create_default_context() if url.scheme == "https" else None
        self._prefix = quote(url.path, safe="/%")
        self._headers = f"host: {url.netloc}\r\ncontent-type: application/json\r\n"
        self._headers += f"authorization: Bearer {key}\r\n" if key else ""
        self._connect_timeout = settings.connect_timeout
        self._idle: deque[Connection] = deque()

    async def request(self, path: str, body: list[bytes], patience: float, *, streamed: bool = False) -> Connection:
        """A connection whose reply has begun, for the caller to release. Use it inside `translated`.

        It is sent once more if a pooled connection turns out to be dead before anything was generated.
        """
        head = f"{'POST' if body else 'GET'} {self._prefix}/{path} HTTP/1.1\r\n{self._headers}"
        message = [f"{head}content-length: {sum(map(len, body))}\r\n\r\n".encode(), *body]
        while self._idle and self._idle[-1].closed:
            self._idle.pop()
        if self._idle:
            sent = monotonic()
            try:
                return await _exchange(self._idle.pop(), message, patience)
            except ConnectionResetError:
                # A stream's status comes before its first token. Other replies' comes after their last.
                if not streamed and monotonic() - sent > _AT_ONCE:
                    raise
        return await _exchange(await self._connect(), message, patience)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _connect(self) -> Connection:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(self._connect_timeout):
                return (await loop.create_connection(lambda: Connection(self._keep), *self._address, ssl=self._tls))[1]
        except TimeoutError:
            raise
        except OSError as error:
            raise ApiError(502, UNREACHABLE, f"the engine is unreachable: {error.strerror or error}") from None

    def _keep(self, connection: Connection) -> None:
        while self._idle and self._idle[0].closed:
            self._idle.popleft()
        self._idle.append(connection)


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise ApiError(504, "engine_timeout", "the engine did not answer in time") from None
    except ConnectionError as error:
        raise engine_fault(f"broke off: {error}") from None


async def read_all(connection: Connection) -> bytes:
    parts = []
    while part := await connection.read():
        parts.append(part)
    return b"".join(parts)


async def _exchange(connection: Connection, message: list[bytes], patience: float) -> Connection:
    try:
        await connection.send(message, patience)
    except BaseException:
        connection.close()
        raise
    return connection
