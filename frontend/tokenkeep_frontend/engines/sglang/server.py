"""One HTTP server: an engine, or the router in front of some."""

import asyncio
import logging
import math
from contextlib import suppress
from time import monotonic
from typing import Any

import httpx
import msgspec
from msgspec.json import encode

from ...errors import ApiError, engine_fault, engine_timeout, engine_unreachable
from ...settings import EngineSettings
from ...terminal import printable
from ..base import Load, Weights
from .info import ServerInfo
from .pool import Address, Pool, default_tls
from .refusals import load_of, refusal_in_body

log = logging.getLogger("tokenkeep")

WITHOUT_ABORTS = "A reply that ends at a stop string will have unknown weight_versions."

_ABORTS_AT_ONCE = 32
_TIMEOUT, _ABORT_TIMEOUT, _SERVER_INFO_TIMEOUT = 25, 10, 3
_SUSPECT_SECONDS = 30


def new_client(address: Address, settings: EngineSettings) -> httpx.AsyncClient:
    """The client for all requests to engines and routers, except those that generate or abort."""
    return httpx.AsyncClient(
        headers={name.encode(): value.encode() for name, value in address.headers.items()},
        # These must reach what `/generate` reaches: by no proxy, and with the same certificates.
        trust_env=False,
        verify=default_tls(),
        timeout=httpx.Timeout(_TIMEOUT, connect=settings.connect_timeout),
        limits=httpx.Limits(max_keepalive_connections=0),  # These requests are rare, and a kept connection may be dead.
    )


class Server:
    def __init__(self, address: Address, settings: EngineSettings, client: httpx.AsyncClient) -> None:
        self.address = address
        self.pool = Pool(address, "generate", settings)
        key = settings.backend_admin_key
        self._admin = Address(address.url, key, "--backend-admin-key") if key else address
        self._aborts = Pool(self._admin, "abort_request", settings)
        """Each reply that ends at a stop string asks for an abort, so that has to be cheap."""
        self._abort_slots = asyncio.Semaphore(_ABORTS_AT_ONCE)
        self._refused_last_abort = False
        self.in_flight = 0
        self.failed_at = -math.inf
        self.card: dict[str, Any] = {}
        """The first model that `/v1/models` lists. It is empty until the server has answered."""
        self.adapters: set[str] = set()
        """The names of the LoRA adapters that `/v1/models` lists."""
        self.info: ServerInfo | None = None
        """None until the server has answered `/server_info`."""
        self._client = client
        self._settings = settings

    def at(self, url: str) -> "Server":
        """A `Server` for another URL, with the same key, settings and client."""
        return Server(Address(url, self._settings.backend_api_key), self._settings, self._client)

    @property
    def wants_admin_key(self) -> bool:
        """Whether the engine has an admin key, and we were given none."""
        return bool(self.info and self.info.admin_api_key) and not self._settings.backend_admin_key

    @property
    def refuses_aborts(self) -> bool:
        return self.wants_admin_key or self._refused_last_abort

    @property
    def is_suspect(self) -> bool:
        """Whether the server has never answered, or has failed lately."""
        return not self.card or monotonic() - self.failed_at < _SUSPECT_SECONDS

    @property
    def may_have_adapters(self) -> bool:
        if self.info is None:
            return bool(self.card)
        return bool(self.info.enable_lora or self.adapters)

    async def ask(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """The JSON answer of an optional route. It is empty if the engine lacks the route."""
        response = await self._request(path, body)
        if response.status_code in (401, 403) or response.status_code >= 500:
            raise refusal_in_body(response.status_code, response.content)
        if response.status_code == 200:
            with suppress(msgspec.DecodeError, UnicodeError):
                return msgspec.json.decode(response.content, type=dict[str, Any])
        return {}

    async def status_of(self, path: str) -> int:
        return (await self._request(path)).status_code

    async def read_card(self) -> None:
        cards = (await self.ask("v1/models")).get("data")
        self.card = cards[0] if cards else {}
        self.adapters = {card["id"] for card in cards or () if card.get("parent")}

    async def read_info(self) -> None:
        """Read `/server_info`. It goes through SGLang's scheduler and may hang, so a failure keeps the old info."""
        with suppress(ApiError, TimeoutError, msgspec.ValidationError):
            async with asyncio.timeout(_SERVER_INFO_TIMEOUT):
                told = await self.ask("server_info")
            if told:
                self.info = msgspec.convert(told, ServerInfo)

    async def abort(self, rid: str) -> bool:
        """Returns whether the engine accepted the abort. It also accepts an ID that it does not know."""
        try:
            async with asyncio.timeout(_ABORT_TIMEOUT), self._abort_slots:
                connection = await self._aborts.post([encode({"rid": rid})], {}, answers_at_once=True)
                connection.release(reusable=True)
        except (ApiError, TimeoutError, ConnectionError):
            return False
        if connection.status != 200 and not self._refused_last_abort:
            problem = f"the engine at {self.address.url} refuses /abort_request with status {connection.status}"
            if connection.status in (401, 403):
                problem += ": give its --admin-api-key as --backend-admin-key"
            log.warning("%s. %s", printable(problem), WITHOUT_ABORTS)
        self._refused_last_abort = connection.status != 200
        return connection.status == 200

    async def load_weights(self, weights: Weights) -> Load:
        url, headers = self.address.url, {name.encode(): value.encode() for name, value in self._admin.headers.items()}
        body = weights.options | {"model_path": weights.model_path, "weight_version": weights.weight_version}
        timeout = httpx.Timeout(self._settings.idle_timeout, connect=self._settings.connect_timeout)
        try:
            response = await self._client.post(
                f"{url}/update_weights_from_disk", json=body, headers=headers, timeout=timeout
            )
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            return Load(url, "unreachable", f"it cannot be reached: {error}")
        except httpx.RequestError as error:
            return Load(url, "unknown", f"it gave no answer: {type(error).__name__}")
        return load_of(url, response.status_code, response.content)

    def close(self) -> None:
        self.pool.close()
        self._aborts.close()

    async def _request(self, path: str, body: dict[str, Any] | None = None) -> httpx.Response:
        try:
            return await self._client.request("POST" if body else "GET", f"{self.address.url}/{path}", json=body)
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
