"""Where a server's answers come from: a live engine, or recordings."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..api.plan import Plan
from ..api.routes import ROUTES
from ..engines.base import Engine
from ..engines.recorded import RecordedEngine
from ..errors import ApiError
from ..replaying import Shelf, recorded_plan
from .http import Exchange

if TYPE_CHECKING:
    from ..model import Model
    from ..service import Service


class Live:
    def __init__(self, service: "Service") -> None:
        self.service = service
        self.check_health = service.check_health
        self.note = service.note
        self.close = service.close

    async def plan(self, exchange: Exchange, body: dict[str, Any]) -> tuple[Plan, Engine]:
        from ..api.planning import plan_request  # imports transformers, which a replay does without

        request = await exchange.offload(partial(ROUTES[exchange.path].parse, body))
        return await exchange.offload(partial(plan_request, await self.service.ready(), request)), self.service.engine

    async def model(self) -> "Model":
        return self.service.model or await self.service.ready()

    async def models(self) -> dict[str, int | None]:
        """Each model's context length, by its name."""
        try:
            model = await self.service.ready()
        except ApiError:
            if not self.service.model:
                raise
            model = self.service.model
        return {model.name: model.context_length}


class Replayed:
    def __init__(self, folder: Path) -> None:
        self.shelf = Shelf(folder)

    async def plan(self, exchange: Exchange, body: dict[str, Any]) -> tuple[Plan, Engine]:
        recording = self.shelf.find(exchange.path, body)
        return recorded_plan(recording, body), RecordedEngine(recording)

    async def model(self) -> "Model":
        raise ApiError(404, "not_recorded", "a server that replays has no tokenizer")

    async def models(self) -> dict[str, int | None]:
        return dict.fromkeys(sorted(self.shelf.models))

    async def check_health(self) -> None:
        """Recordings are always there."""

    def note(self, error: ApiError) -> None:
        """A recorded failure says nothing about the present."""

    async def close(self) -> None:
        """Nothing is held open."""


Source = Live | Replayed
