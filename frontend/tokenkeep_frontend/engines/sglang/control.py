"""All that is asked of the engine but `/generate`."""

import asyncio
import ssl
from contextlib import suppress
from typing import Any

import httpx
import msgspec

from ...errors import ApiError, engine_fault, engine_timeout, engine_unavailable, engine_unreachable
from ...settings import EngineSettings
from ..base import EngineFacts
from .address import Address
from .refusals import refusal_in_body

_TIMEOUT = 25  # SGLang's own health check gives up after 20 s
_SERVER_INFO_TIMEOUT = 3
_ABORTS_AT_ONCE = 4
_CUMULATIVE = "the engine resends all tokens in every event: start it with --incremental-streaming-output."


class Control:
    def __init__(self, address: Address, settings: EngineSettings) -> None:
        self._client = httpx.AsyncClient(
            base_url=address.url,
            headers={name.encode(): value.encode() for name, value in address.headers.items()},
            # These must reach what `/generate` reaches: by no proxy, and with the same certificates.
            trust_env=False,
            verify=address.tls or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            timeout=httpx.Timeout(_TIMEOUT, connect=settings.connect_timeout),
            limits=httpx.Limits(max_keepalive_connections=0),  # they are rare, and a kept connection may be dead
        )
        self._is_router = False
        self._server_info: dict[str, Any] | None = None
        self._aborts: set[asyncio.Task[None]] = set()
        self._abort_slots = asyncio.Semaphore(_ABORTS_AT_ONCE)

    async def facts(self) -> EngineFacts:
        info = await self._ask("model_info")
        self._is_router = not info
        if self._is_router:
            info = await self._ask("get_model_info")
        cards = (await self._ask("v1/models")).get("data") or [{}]
        tokenizer = info.get("tokenizer_path") or info.get("model_path")
        if self._is_router and not tokenizer:
            await self.health()  # a router with no engine yet knows nothing
        if self._server_info is None:  # only once, since it goes through the engine's scheduler
            with suppress(ApiError, TimeoutError):
                self._server_info = await asyncio.wait_for(self._ask("server_info"), _SERVER_INFO_TIMEOUT)
        cumulative = (self._server_info or {}).get("incremental_streaming_output") is False
        return EngineFacts(
            tokenizer=tokenizer,
            name=info.get("served_model_name") or cards[0].get("id"),
            context_length=cards[0].get("max_model_len"),
            warnings=(_CUMULATIVE,) if cumulative else (),
        )

    async def tokenize(self, text: str) -> list[int] | None:
        with suppress(ApiError):
            return (await self._ask("tokenize", {"prompt": text, "add_special_tokens": False})).get("tokens")
        return None

    async def health(self) -> None:
        status = 404
        if self._is_router:  # its /health is about the router alone
            status = (await self._request("readiness")).status_code
        if status == 404:
            status = (await self._request("health")).status_code
        if status != 200:
            raise engine_unavailable(f"the engine's health check answers {status}")

    def abort_soon(self, rid: str) -> None:
        task = asyncio.create_task(self._abort(rid))
        self._aborts.add(task)
        task.add_done_callback(self._aborts.discard)

    async def close(self) -> None:
        if self._aborts:
            await asyncio.wait(self._aborts, timeout=2)
        for task in self._aborts:
            task.cancel()
        await self._client.aclose()

    async def _abort(self, rid: str) -> None:
        async with self._abort_slots:
            with suppress(ApiError):  # the closed connection will do it too, later
                await self._request("abort_request", {"rid": rid})

    async def _ask(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """The answer of a route that an engine may not have; empty if it has not."""
        response = await self._request(path, body)
        if response.status_code in (401, 403) or response.status_code >= 500:
            raise refusal_in_body(response.status_code, response.content)
        if response.status_code == 200:
            with suppress(msgspec.DecodeError, UnicodeError):
                return msgspec.json.decode(response.content, type=dict[str, Any])
        return {}

    async def _request(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            return await self._client.request("POST" if body else "GET", path, json=body)
        except httpx.TimeoutException:
            raise engine_timeout() from None
        except httpx.ConnectError as error:
            raise engine_unreachable(error) from None
        except httpx.RequestError as error:
            raise engine_fault(f"broke off: {error}") from None
