"""Asking one engine to abort a request. Each reply that ends at a stop string does so, so it has to be cheap."""

import asyncio
import logging

from msgspec.json import encode

from ...errors import ApiError
from ...settings import EngineSettings
from ...terminal import printable
from .address import Address
from .pool import Pool

log = logging.getLogger("tokenkeep")

WITHOUT_ABORTS = "A reply that ends at a stop string will have unknown weight_versions."

_AT_ONCE = 32
_TIMEOUT = 10


class Aborter:
    def __init__(self, address: Address, settings: EngineSettings) -> None:
        if settings.backend_admin_key:
            address = Address(address.url, settings.backend_admin_key, "--backend-admin-key")
        self.was_refused = False
        """The engine's last answer was no."""
        self._url = address.url
        self._pool = Pool(address, "abort_request", settings)
        self._slots = asyncio.Semaphore(_AT_ONCE)

    async def abort(self, rid: str) -> bool:
        """Returns whether the engine took it. It also takes an ID that it does not know."""
        try:
            async with asyncio.timeout(_TIMEOUT), self._slots:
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
