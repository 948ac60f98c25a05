"""One HTTP server: an engine, or the router in front of some."""

import asyncio
import logging
import math
from contextlib import suppress
from time import monotonic
from typing import Any

import msgspec
from msgspec.json import encode

from ...errors import ApiError
from ...settings import EngineSettings
from ...terminal import printable
from .control import Control
from .info import ServerInfo
from .pool import Address, Pool

_SERVER_INFO_TIMEOUT = 3
_SUSPECT_SECONDS = 30


log = logging.getLogger("tokenkeep")

WITHOUT_ABORTS = "A reply that ends at a stop string will have unknown weight_versions."

_ABORTS_AT_ONCE = 32
_ABORT_TIMEOUT = 10


class Server:
    def __init__(self, address: Address, settings: EngineSettings, control: Control) -> None:
        self.address = address
        self.pool = Pool(address, "generate", settings)
        self.aborter = Aborter(address, settings)
        self.in_flight = 0
        self.failed_at = -math.inf
        self.card: dict[str, Any] = {}
        """From `/v1/models`."""
        self.adapters: set[str] = set()
        """From there too."""
        self.info: ServerInfo | None = None
        """None until it has told."""
        self._control = control
        self._has_admin_key = bool(settings.backend_admin_key)

    @property
    def wants_admin_key(self) -> bool:
        """It has one, and we were given none."""
        return bool(self.info and self.info.admin_api_key) and not self._has_admin_key

    @property
    def refuses_aborts(self) -> bool:
        return self.wants_admin_key or self.aborter.was_refused

    @property
    def is_suspect(self) -> bool:
        """It has never answered, or lately took no connection."""
        return not self.card or monotonic() - self.failed_at < _SUSPECT_SECONDS

    @property
    def may_have_adapters(self) -> bool:
        if self.info is None:
            return bool(self.card)
        return bool(self.info.enable_lora or self.adapters)

    async def ask(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        return await self._control.ask(f"{self.address.url}/{path}", body)

    async def status_of(self, path: str) -> int:
        return (await self._control.request(f"{self.address.url}/{path}")).status_code

    async def read_card(self) -> None:
        cards = (await self.ask("v1/models")).get("data")
        self.card = cards[0] if cards else {}
        self.adapters = {card["id"] for card in cards or () if card.get("parent")}

    async def read_info(self) -> None:
        """This goes through the scheduler, and may hang while the engine is well. What was known then stands."""
        with suppress(ApiError, TimeoutError, msgspec.ValidationError):
            async with asyncio.timeout(_SERVER_INFO_TIMEOUT):
                told = await self.ask("server_info")
            if told:
                self.info = msgspec.convert(told, ServerInfo)

    def close(self) -> None:
        self.pool.close()
        self.aborter.close()


class Aborter:
    """Each reply that ends at a stop string asks for an abort, so that has to be cheap."""

    def __init__(self, address: Address, settings: EngineSettings) -> None:
        if settings.backend_admin_key:
            address = Address(address.url, settings.backend_admin_key, "--backend-admin-key")
        self.was_refused = False
        """The engine's last answer was no."""
        self._url = address.url
        self._pool = Pool(address, "abort_request", settings)
        self._slots = asyncio.Semaphore(_ABORTS_AT_ONCE)

    async def abort(self, rid: str) -> bool:
        """Returns whether the engine took it. It also takes an ID that it does not know."""
        try:
            async with asyncio.timeout(_ABORT_TIMEOUT), self._slots:
                status = await self._post(rid)
        except (ApiError, TimeoutError, ConnectionError):
            return False
        is_refused = status != 200
        if is_refused and not self.was_refused:
            self._explain(status)
        self.was_refused = is_refused
        return not is_refused

    def close(self) -> None:
        self._pool.close()

    async def _post(self, rid: str) -> int:
        connection = await self._pool.post([encode({"rid": rid})], {}, answers_at_once=True)
        connection.release(reusable=True)
        return connection.status

    def _explain(self, status: int) -> None:
        problem = f"the engine at {self._url} refuses /abort_request with status {status}"
        if status in (401, 403):
            problem += ": give its --admin-api-key as --backend-admin-key"
        log.warning("%s. %s", printable(problem), WITHOUT_ABORTS)
