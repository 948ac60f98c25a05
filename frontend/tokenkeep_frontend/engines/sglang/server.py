"""One HTTP server: an engine, or the router in front of some."""

import asyncio
import math
from contextlib import suppress
from time import monotonic
from typing import Any

import msgspec

from ...errors import ApiError
from ...settings import EngineSettings
from .aborts import Aborter
from .address import Address
from .control import Control
from .info import ServerInfo
from .pool import Pool

_SERVER_INFO_TIMEOUT = 3
_SUSPECT_SECONDS = 30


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
                told = await self.ask("server_info") or await self.ask("get_server_info")
            if told:
                self.info = msgspec.convert(told, ServerInfo)

    def close(self) -> None:
        self.pool.close()
        self.aborter.close()
