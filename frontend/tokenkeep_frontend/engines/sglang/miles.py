"""The router of the trainer miles.

It passes every route on to its idlest engine, so it looks like an engine. It drops nothing of a request, but it holds
a stream back until its end, passes on no hang-up, and knows nothing of conversations or adapters.
"""

from contextlib import suppress
from typing import Any

from ...errors import ApiError, engine_unavailable
from ..base import Job
from .request import Request
from .router import Router, ask_all
from .server import Server


async def is_miles_router(front: Server) -> bool:
    """Early releases of SGLang's router have `/list_workers` too, but they also have `/readiness`."""
    with suppress(ApiError):
        return "urls" in await front.ask("list_workers") and await front.status_of("readiness") not in (200, 503)
    return False


class MilesRouter(Router):
    name = "miles' router"
    passes_hang_ups = False

    async def refresh(self) -> None:
        await super().refresh()
        if not self.engines:
            raise engine_unavailable("the router has no engine yet")
        if not self.reachable:  # it has to stand in for them
            await ask_all([self._front])
            self.engines = [self._front]

    def choose(self, job: Job, request: Request) -> list[Server]:
        if request.is_streamed or job.routing.affinity or job.adapter:
            return self._reachable_for(job) or [self._front]
        return [self._front]

    async def _check_readiness(self) -> None:
        if not await self._list():
            raise engine_unavailable("the router has no engine")

    async def _list(self) -> list[dict[str, Any]]:
        urls = (await self._front.ask("list_workers")).get("urls") or []
        return [{"url": url} for url in urls]
