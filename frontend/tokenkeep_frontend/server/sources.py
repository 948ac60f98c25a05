"""Where a server's answers come from: a live engine, or recordings."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..api.dialect import Dialect, Request
from ..engines.base import Engine
from ..engines.recorded import RecordedEngine
from ..engines.service import Service
from ..errors import ApiError
from ..model.model import Model
from ..recordings.folder import RecordingFolder
from ..recordings.replay import recorded_plan
from ..turns.ask import Ask
from ..turns.plan import Plan
from ..turns.planning import make_plan
from .http import Exchange


class Planned(NamedTuple):
    request: Request
    plan: Plan
    engine: Engine


class Source(Protocol):
    async def plan(self, exchange: Exchange, dialect: Dialect, body: dict[str, Any], created: int) -> Planned: ...

    async def model(self) -> Model: ...

    async def models(self) -> dict[str, int | None]:
        """Each model's context length, by its name."""

    async def check_health(self) -> None: ...

    def note(self, error: ApiError) -> None:
        """Learn from a request's failure."""

    async def close(self) -> None: ...


class Live:
    def __init__(self, service: Service) -> None:
        self.service = service

    async def plan(self, exchange: Exchange, dialect: Dialect, body: dict[str, Any], created: int) -> Planned:
        # A bad request is a 400 even while the engine is away.
        request, ask = await exchange.offload(partial(_read, dialect, body, exchange.headers))
        model = await self.service.ready()
        plan = await exchange.offload(partial(make_plan, model, ask, exchange.id, created))
        return Planned(request, plan, self.service.engine)

    async def model(self) -> Model:
        return self.service.model or await self.service.ready()

    async def models(self) -> dict[str, int | None]:
        try:
            model = await self.service.ready()
        except ApiError:
            if not self.service.model:
                raise
            model = self.service.model
        return {model.name: model.context_length}

    async def check_health(self) -> None:
        await self.service.check_health(briefly=True)

    def note(self, error: ApiError) -> None:
        self.service.note(error)

    async def close(self) -> None:
        await self.service.close()


class Replayed:
    def __init__(self, folder: Path) -> None:
        self.recordings = RecordingFolder(folder)

    async def plan(self, exchange: Exchange, dialect: Dialect, body: dict[str, Any], created: int) -> Planned:
        recording = self.recordings.find(dialect.route, body)
        return Planned(*recorded_plan(recording, body), RecordedEngine(recording))

    async def model(self) -> Model:
        raise ApiError(404, "not_recorded", "a server that replays has no tokenizer")

    async def models(self) -> dict[str, int | None]:
        return dict.fromkeys(sorted(self.recordings.models))

    async def check_health(self) -> None:
        """Recordings are always there."""

    def note(self, error: ApiError) -> None:
        """A recorded failure says nothing about the present."""

    async def close(self) -> None:
        """Nothing is held open."""


def _read(dialect: Dialect, body: dict[str, Any], headers: dict[bytes, bytes]) -> tuple[Request, Ask]:
    request = dialect.read(body)
    return request, request.ask(headers)
