"""The client for all that is asked of engines and routers, but for generating and aborting."""

from contextlib import suppress
from typing import Any

import httpx
import msgspec

from ...errors import engine_fault, engine_timeout, engine_unreachable
from ...settings import EngineSettings
from .pool import Address, default_tls
from .refusals import refusal_in_body

_TIMEOUT = 25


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

    async def close(self) -> None:
        await self._client.aclose()
