"""The client for all that is asked of engines and routers, but for generating."""

import asyncio
from contextlib import suppress
from typing import Any

import httpx
import msgspec

from ...errors import ApiError, engine_fault, engine_timeout, engine_unreachable
from ...settings import EngineSettings
from .address import Address, default_tls
from .refusals import refusal_in_body

_TIMEOUT = 25  # SGLang's own health check gives up after 20 s
_ABORTS_AT_ONCE = 16


class Control:
    def __init__(self, address: Address, settings: EngineSettings) -> None:
        self._client = httpx.AsyncClient(
            headers={name.encode(): value.encode() for name, value in address.headers.items()},
            # These must reach what `/generate` reaches: by no proxy, and with the same certificates.
            trust_env=False,
            verify=default_tls(),
            timeout=httpx.Timeout(_TIMEOUT, connect=settings.connect_timeout),
            limits=httpx.Limits(max_keepalive_connections=0),  # they are rare, and a kept connection may be dead
        )
        self._aborts: set[asyncio.Task[None]] = set()
        self._abort_slots = asyncio.Semaphore(_ABORTS_AT_ONCE)

    async def ask(self, url: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """The answer of a route that an engine may not have; empty if it has not."""
        response = await self.request(url, body)
        if response.status_code in (401, 403) or response.status_code >= 500:
            raise refusal_in_body(response.status_code, response.content)
        if response.status_code == 200:
            with suppress(msgspec.DecodeError, UnicodeError):
                return msgspec.json.decode(response.content, type=dict[str, Any])
        return {}

    async def request(self, url: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            return await self._client.request("POST" if body else "GET", url, json=body)
        except httpx.TimeoutException:
            raise engine_timeout() from None
        except httpx.ConnectError as error:
            raise engine_unreachable(error) from None
        except httpx.RequestError as error:
            raise engine_fault(f"broke off: {error}") from None
        except AttributeError as error:
            # On uvloop, a connection that is reset as it opens has no socket left, which anyio does not expect.
            if error.name != "getpeername":
                raise
            raise engine_unreachable("it reset the connection") from None

    def abort_soon(self, address: Address, rid: str) -> None:
        task = asyncio.create_task(self._abort(address, rid))
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)

    async def close(self) -> None:
        if self._aborts:
            await asyncio.wait(self._aborts, timeout=2)
        for task in self._aborts:
            task.cancel()
        await self._client.aclose()

    async def _abort(self, address: Address, rid: str) -> None:
        async with self._abort_slots:
            with suppress(ApiError):  # the closed connection will do it too, later
                await self.request(f"{address.url}/abort_request", {"rid": rid})
